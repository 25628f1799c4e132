"""What the engine adapters share, on an allocator small enough to need no engine."""

import pytest

import kvpool
from kvpool.integrations._engine.hooks import Hook, apply_hooks
from kvpool.integrations._engine.watch import Watch
from kvpool.shadow import ShadowPool


class Allocator:
    def alloc(self, count):
        return list(range(count))

    def free(self, indices):
        return len(indices)


def doubled(original, *args):
    return original(*args) * 2


def test_hooks_apply_to_an_object_or_to_a_class(monkeypatch):
    monkeypatch.setattr(Allocator, "free", Allocator.free)
    one = Allocator()
    hooks = [Hook("one.alloc", "count", doubled), Hook("all.free", "self indices", doubled)]
    apply_hooks("engine", hooks, {"one": one, "all": Allocator})
    assert (one.alloc(1), Allocator().alloc(1), Allocator().free([1])) == ([0, 0], [0], 2)


def test_one_hook_that_does_not_fit_leaves_the_others_unapplied():
    one = Allocator()
    hooks = [Hook("one.alloc", "count", doubled), Hook("one.free", "pages", doubled)]
    with pytest.raises(RuntimeError, match=r"one.free takes \(indices\), not \(pages\)"):
        apply_hooks("engine", hooks, {"one": one})
    assert one.alloc(1) == [0]


def test_a_request_that_is_no_longer_listed_is_named_after_its_grace():
    watch = Watch("engine", "raise")
    pages = ShadowPool(watch.ledger, units=4, name="kv")
    pages.acquire(watch.owner("A"), [0])
    watch.step([], grace=1)
    with pytest.raises(kvpool.OrphanError, match='"A"'):
        watch.step([], grace=1)
    watch.close()


def test_log_mode_tells_of_a_leak_once_and_lets_its_id_be_used_again(caplog):
    watch = Watch("engine", "log")
    pages = ShadowPool(watch.ledger, units=4, name="kv")
    pages.acquire(watch.owner("A"), [0])
    watch.finish("A")
    pages.acquire(watch.owner("A"), [1])
    watch.step(["A"])
    watch.step(["A"])
    assert caplog.text.count("OrphanError") == 1
    assert [holder.id for holder in watch.ledger.holders()] == ["A", "A#2"]
    watch.close()
