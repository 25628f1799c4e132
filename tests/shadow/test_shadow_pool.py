import json
import random
from collections import Counter

import numpy as np
import pytest
import torch
from prometheus_client import CollectorRegistry

import kvpool
from kvpool._cli import main
from kvpool.integrations.prometheus import LedgerCollector
from kvpool.shadow import ShadowPool


def admit(blocks, owner, indices):
    blocks.acquire(owner, indices)


def finish(blocks, owner, indices):
    blocks.release(owner, indices)


def test_a_stale_free_names_both_requests_and_their_lines(blocks, a, b):
    admit(blocks, a, [1, 2])
    finish(blocks, a, [1, 2])
    blocks.acquire(b, [2])
    with pytest.raises(kvpool.DoubleReleaseError, match='twice by "A", but "B" holds it') as caught:
        blocks.release(a, [2])
    here = "test_a_stale_free_names_both_requests_and_their_lines"
    assert [site.function for site in caught.value.sites] == ["admit", "finish", here, here]
    assert blocks.holders(2) == [b]


def test_a_unit_that_is_handed_out_twice_always_raises():
    ledger = kvpool.Ledger(on_violation=lambda error: None)
    pages = ShadowPool(ledger, units=4, name="kv")
    with ledger.owner("A") as a, ledger.owner("B") as b:
        pages.acquire(a, [0])
        with pytest.raises(kvpool.CorruptionError, match='handed to "B" while "A" holds it'):
            pages.acquire(b, [1, 0])
        assert pages.held_by(b) == []


def test_on_violation_takes_a_wrong_free_which_then_changes_nothing():
    errors = []
    ledger = kvpool.Ledger(on_violation=errors.append)
    pages = ShadowPool(ledger, units=4, name="kv")
    with ledger.owner("A") as a, ledger.owner("B") as b:
        pages.acquire(a, [0])
        assert pages.release(a, [0, 1]) is False
        assert pages.transfer(a, [0, 0], b) is False
        assert pages.release(a, [0]) is True
    assert [type(error) for error in errors] == [kvpool.DoubleReleaseError] * 2


def test_an_owner_that_keeps_a_unit_is_an_orphan_until_it_is_reclaimed(ledger, blocks, a, b):
    blocks.acquire(a, [1, 2])
    blocks.share(b, [2])
    with pytest.raises(kvpool.OrphanError, match='2 blocks of "kv"') as caught:
        ledger.check(live=[b])
    caught.value.reclaim()
    assert (blocks.holders(1), blocks.holders(2)) == ([], [b])
    with pytest.raises(kvpool.UseAfterReleaseError):
        blocks.acquire(a, [3])


@pytest.mark.parametrize("form", [tuple, np.int32, np.int64, torch.tensor])
def test_indices_come_as_any_integer_array(blocks, a, form):
    blocks.acquire(a, form([8, 1]))
    assert blocks.held_by(a) == [1, 8]


@pytest.mark.parametrize("index", [-1, 0, 9, 2**40])
def test_an_index_outside_the_pool_is_refused_with_its_batch(blocks, a, index):
    with pytest.raises(ValueError, match=f"numbered from 1 to 8, got {index}"):
        blocks.acquire(a, [1, index])
    assert blocks.available == 8


def test_floats_and_the_owners_of_another_ledger_are_refused(blocks, a):
    with pytest.raises(TypeError):
        blocks.acquire(a, [1.0])
    with pytest.raises(ValueError, match="ledger"):
        blocks.acquire(kvpool.Ledger().owner("A"), [1])


def test_it_feeds_holders_snapshots_the_report_and_metrics(ledger, blocks, a, b, tmp_path, capsys):
    admit(blocks, a, [1, 2, 3])
    blocks.share(b, [3])
    with pytest.raises(kvpool.DoubleReleaseError):
        finish(blocks, b, [1])
    ledger.check()

    holdings = [(h.id, str(h.holdings[0])) for h in ledger.holders()]
    assert holdings == [("A", '3 blocks of "kv"'), ("B", '1 block of "kv"')]

    snapshot, page = tmp_path / "snapshot.json", tmp_path / "report.html"
    snapshot.write_text(json.dumps(ledger.snapshot()))
    assert main(["report", str(snapshot), "-o", str(page)]) == 0
    assert 'in admit\n    1 owner: 3 blocks of "kv"' in capsys.readouterr().out
    assert "DoubleReleaseError" in page.read_text()

    registry = CollectorRegistry()
    registry.register(LedgerCollector(ledger))
    held = {"ledger": "default", "pool": "kv", "unit": "block", "state": "held"}
    faults = {"ledger": "default", "kind": "DoubleReleaseError"}
    assert registry.get_sample_value("kvpool_units", held) == 3
    assert registry.get_sample_value("kvpool_violations_total", faults) == 1


@pytest.mark.parametrize("seed", range(8))
def test_random_calls_right_and_wrong_agree_with_a_counter_for_each_owner(ledger, blocks, seed):
    draw, outcomes = random.Random(seed), Counter()
    owners, model = [ledger.owner(n) for n in range(4)], [Counter() for _ in range(4)]
    for _ in range(600):
        who, to = draw.randrange(4), draw.randrange(4)
        call = draw.choice(["acquire", "share", "release", "release", "transfer", "retire"])
        mine = list(model[who].elements())
        among = mine if mine and call != "acquire" and draw.random() < 0.7 else range(1, 9)
        indices = draw.choices(among, k=draw.randrange(4))
        batch = Counter(indices)
        if call == "retire":
            owners[who].retire()
            owners[who], model[who] = ledger.owner(who), Counter()
            continue

        error = None
        if call == "acquire":
            taken = len(batch) < len(indices) or any(batch & held for held in model)
            error = kvpool.CorruptionError if taken else None
        elif call in ("release", "transfer") and batch - model[who]:
            error = kvpool.DoubleReleaseError
        arguments = owners[who], indices, *[owners[to]] * (call == "transfer")
        outcomes[call, error] += 1
        if error:
            with pytest.raises(error):
                getattr(blocks, call)(*arguments)
        else:
            getattr(blocks, call)(*arguments)
            model[who] = model[who] + batch if call in ("acquire", "share") else model[who] - batch
            if call == "transfer":
                model[to] += batch

        assert [blocks.held_by(o) for o in owners] == [sorted(m.elements()) for m in model]
        for index in range(1, 9):
            expected = [n for n, held in enumerate(model) for _ in range(held[index])]
            assert sorted(owner.id for owner in blocks.holders(index)) == expected
        used = len(set().union(*model))
        assert blocks.usage() == (8, used, 0, 0, 8 - used)
        ledger.audit()

    assert len(outcomes) == 7
    assert ledger.violations == sum(n for (_, error), n in outcomes.items() if error)
    for owner in owners:
        owner.retire()
    assert blocks.available == 8


def test_a_block_that_is_held_at_the_end_of_a_with_is_a_leak(ledger, blocks):
    with pytest.raises(kvpool.OrphanError, match="1 block") as leak, ledger.owner("A") as owner:
        blocks.acquire(owner, [3])
    assert blocks.available == 7
    leak.value.reclaim()


def test_an_error_that_leaves_a_with_is_not_hidden_and_neither_is_the_leak(ledger, blocks, caplog):
    def fail():
        with owner:
            blocks.acquire(owner, [3])
            raise KeyError("aborted")

    owner = ledger.owner("A")
    with pytest.raises(KeyError):
        fail()
    assert '"A" was closed while it holds 1 block' in caplog.text
    assert (ledger.violations, type(owner.reason), blocks.available) == (1, KeyError, 8)
    ledger.check(live=[])
