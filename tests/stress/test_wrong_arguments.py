"""Every public call, with arguments swapped for wrong ones at random."""

import contextlib
import functools
import random
import warnings

import numpy as np
import torch
from rigs.workers import Cluster
from stress.support import KV, STATE, World, forked

import kvpool
from kvpool.shadow import ShadowPool

TRIALS = 1500


def call(function, *args, **kwargs):
    return function, dict(enumerate(args)) | kwargs


class Scene(World):
    """Tokens in every state, and a right way to make each call."""

    def __init__(self, strict):
        super().__init__(strict, pages=16)
        ledger, kv, mamba, cache = self.ledger, self.kv, self.mamba, self.cache
        req, saved, ended = self.owners = [ledger.owner(i) for i in range(3)]
        seq, state, row = ledger.alloc(req, (kv, 9), mamba, self.rows)
        state.extend(9)
        ledger.commit([seq, state], 4)
        spent, _ = kv.alloc(ended, 1), kv.alloc(saved, 1)
        ended.retire()
        backup = self.host.save(saved)
        self.pin = ledger.pin([row], "send")
        shadow = ShadowPool(ledger, units=8, name="theirs")
        shadow.acquire(req, [1])
        self.pools = *self.pools, shadow
        self.things = [ledger, cache, self.pin, seq, state, row, spent, backup, KV, STATE]
        self.things += [*self.owners, *self.pools]
        at, k, ids = seq.locations(6), torch.ones(3, 2, 4), [1, 2, 3, 4]
        csr = kvpool.PageTables(kv, max_seqs=2, max_len=16, max_new_tokens=8, format="csr")
        theirs = [tuple(torch.zeros(2, 3, 4, 2, 4)) for _ in range(2)]
        sizes = {"max_seqs": 1, "max_len": 4, "max_new_tokens": 4}
        on = {"device": "cpu", "name": "new"}
        self.calls = [
            call(kvpool.Ledger, strict=True, on_violation=None, strict_budget=1),
            call(kvpool.Ledger, strict_writes=True),
            call(kvpool.KVSpec, 1, 1, 1, dtype=torch.half, v_head_dim=1, window=1),
            call(kvpool.KVSpec.mla, 1, 1, dtype=torch.half),
            call(kvpool.StateSpec, 1, {"ssm": ([1], torch.half)}),
            call(kvpool.KVPool, ledger, KV, pages=1, page_size=1, layout="HND", **on),
            call(kvpool.KVPool.over, ledger, KV, theirs, page_size=4, name="new", layout=None),
            call(kvpool.StatePool, ledger, STATE, slots=1, **on),
            call(kvpool.SlotPool, ledger, slots=1, name="new"),
            call(kvpool.BackupStore, ledger, capacity_bytes=1, name="new"),
            call(kvpool.PageTables, kv, **sizes, format="csr"),
            call(kvpool.PrefixCache, kv, mamba),
            call(ShadowPool, ledger, units=1, name="new", first=0, unit="block", page_size=2),
            call(ledger.owner, "new"),
            call(ledger.alloc, req, (kv, 1), mamba),
            call(ledger.extend, [seq], [5]),
            call(ledger.commit, [seq, state], [1, 1]),
            call(ledger.pin, [req, seq], "forward", timeout=1),
            call(ledger.check, None, grace=1),
            call(ledger.fence().wait, None),
            call(req.retire, "reason"),
            *(call(lease.move_to, saved) for lease in (seq, state, row, backup, spent)),
            *(call(method, 5) for method in (seq.extend, seq.commit, seq.truncate, state.commit)),
            *(call(method, 0, 4) for method in (seq.locations, seq.committed_pages)),
            call(seq.page_array, 0, 2),
            call(state.extend, 5),
            call(state.capture, req),
            call(mamba.indices, [state], pad_to=2),
            call(cache.forget, "salt"),
            call(cache.probe, ids, salt="salt", limit=2),
            call(cache.match, req, ids, limit=2),
            call(cache.insert, [seq], [*ids, 5], limit=4, windows="last"),
            call(seq.fork, saved, 3),
            call(kv.alloc, req, 1),
            *(call(method, req) for method in (state.fork, self.rows.alloc, self.host.save)),
            *(call(method, 0) for method in (kv.keys, kv.values, kv.latent, shadow.holders)),
            call(kv.read, 0, seq),
            *[call(kv.write, 0, at, k, k)] * 4,
            call(kv.move, at, seq.locations(0, 3)),
            call(mamba.alloc, req, zero=True),
            call(mamba.tensor, "ssm"),
            call(mamba.indices, [state]),
            call(self.tables.fill, [seq], [1], starts=[4], pad_to=2),
            call(self.tables.fill, [seq], 2, starts=torch.tensor([4]), pad_to=None),
            call(csr.fill, [seq], 2, starts=None, pad_to=2),
            call(cache.match, req, ids, salt=None),
            call(cache.peek, ids, salt=None),
            call(cache.insert, [seq], ids, checkpoint=None, salt="a"),
            *(call(method, req, [1]) for method in (shadow.acquire, shadow.share, shadow.release)),
            call(shadow.transfer, req, [1], saved),
            call(shadow.held_by, req),
            call(shadow.pin, req, [1], "send", timeout=1.0),
        ]

    def all_state(self):
        tensors = [self.mamba.tensor("ssm"), self.kv.keys(0), self.kv.values(0), self.kv.keys(1)]
        return self.books(), [tensor.numpy().tobytes() for tensor in tensors]


class BlocksScene(Cluster):
    """The same for a scheduler with workers. A refused call must also leave the next plan empty."""

    def __init__(self, strict):
        super().__init__("cpu", "full states", 16, 16, kvpool.Ledger(strict=strict))
        ledger, blocks, cache, host = self.ledger, self.blocks, self.cache, self.host
        self.serve(range(8))
        self.evict_device()
        backup = host.save(self.prefill(range(3))[0].owner)
        seq, state = self.prefill(range(100, 111))
        req, other, copier = seq.owner, self.owner(), self.workers.all[0].copier
        spare = kvpool.Blocks(ledger, 4, name="spare")
        pools = spare.kv_pool("pages", page_size=2), spare.state_pool("slots")
        pools[1].alloc(other)
        _, (number, steps) = (foreign := spare.take_plan()).__reduce__()
        plan = blocks.take_plan()
        self.things = [ledger, cache, seq, state, backup, copier, foreign, spare, *pools]
        self.things += [*self.owners, *self.pools, self.full, self.states]
        options = {"page_size": 4, "lend_checkpoints": True, "replace_idle": True}
        self.calls = [
            call(kvpool.Blocks, ledger, 4, name="new"),
            call(blocks.kv_pool, "new", page_size=2, window=3, chunk=None),
            call(blocks.state_pool, "new", zero=False),
            call(spare.host_store, 4, name="new"),
            call(kvpool.PrefixCache, *pools, host=None, **options),
            *[call(kvpool.BlockCopier, list(torch.ones(2, 5, 3)), host_blocks=2, strict=True)] * 4,
            call(kvpool.CopyPlan, number, steps),
            call(copier.run, plan),
            call(ledger.alloc, other, self.states, (self.full, 9)),
            call(self.states.alloc, other, zero=True),
            call(seq.fork, other, 3),
            *(call(method, other) for method in (state.fork, state.capture)),
            call(host.save, req, keep_shared=True),
            call(cache.match, other, range(9), salt=None, limit=8),
            call(cache.insert, [seq], range(100, 108), checkpoint=None, before_pass=False),
        ]

    def all_state(self):
        return self.books(), self.workers.all[0].all_bytes(), repr(self.blocks.take_plan())


@functools.cache
def wrong_values(kind):
    other = kind(strict=False)
    numbers = [-1, 0, 1, 2, 3, 67, 68, 1 << 48, (1 << 63) - 1, -(1 << 63), 1 << 64, True, 1.5]
    others = [None, float("nan"), "", "meta", "cuda:99", "\ud800\0", b"x", [], {}, {1}, object]
    arrays = [np.int64(1), np.arange(6)[::-2], np.ones(3), np.ones((3, 1), int), np.ones(3, ">i4")]
    tensors = [torch.tensor(1), torch.tensor([-(1 << 63)]), torch.tensor([(1 << 63) - 1])]
    return [*numbers, *others, *arrays, *tensors, torch.half, other, *other.things]


def warp(tensor, rng):
    """Nearly the tensor that was wanted."""
    dtypes = [torch.half, torch.float64, torch.int32, torch.uint8, torch.bool, torch.complex64]
    return rng.choice(
        [
            lambda: tensor.to(rng.choice(dtypes)),
            lambda: tensor.to("meta"),
            lambda: tensor.to_sparse(),
            lambda: torch.nested.nested_tensor([tensor]),
            lambda: tensor[rng.choice([None, 0, slice(1, None), slice(0)])],
            lambda: tensor.transpose(0, -1),
            lambda: tensor.transpose(0, -1).contiguous().transpose(0, -1),
            lambda: tensor[..., :1].expand(tensor.shape),
            lambda: torch.stack([tensor, tensor], -1)[..., 1],
            lambda: tensor.float().clone().requires_grad_(),
            lambda: tensor + rng.choice([-100, 60, 1 << 31, 1 << 62]),
        ]
    )()


def spoil(right, scene, rng):
    if isinstance(right, list | tuple) and right and rng.random() < 0.6:
        items, i = list(right), rng.randrange(len(right))
        items[i : i + 1] = rng.choice([[], [items[i]] * 2, *[[spoil(items[i], scene, rng)]] * 6])
        return items
    if isinstance(right, torch.Tensor) and rng.random() < 0.8:
        return warp(right, rng)
    return rng.choice(scene.things if rng.random() < 0.25 else wrong_values(type(scene)))


def error_of(function, args, kwargs):
    try:
        made = function(*args, **kwargs)
    except Exception as error:
        return error
    if isinstance(made, kvpool.Pin):
        made.release()
    return None


def fuzz(kind, strict, seed, trials):
    warnings.simplefilter("ignore")
    rng, scene, refused = random.Random(seed), kind(strict), 0
    for trial in range(trials):
        function, right = rng.choice(scene.calls)
        given = right | {
            key: spoil(right[key], scene, rng)
            for key in rng.choices(list(right), k=rng.choice([1, 1, 1, 2]))
        }
        args = [value for key, value in given.items() if isinstance(key, int)]
        kwargs = {key: value for key, value in given.items() if isinstance(key, str)}
        before = scene.all_state()
        error = error_of(function, args, kwargs)
        if error is None:
            # A write to a place that exists is no error, but strict mode is right to object.
            stray = strict and function.__name__ in ("write", "move")
            with contextlib.suppress(*[kvpool.CorruptionError] * stray):
                scene.ledger.audit()
        else:
            what = f"seed {seed}, trial {trial}: {function.__name__}: {error!r}"
            ordinary = TypeError | ValueError | MemoryError | kvpool.KVPoolError
            assert isinstance(error, ordinary) or "cuda:" in str(error), what
            if not isinstance(error, kvpool.OrphanError):  # that finding is meant to stay
                assert scene.all_state() == before, what
                refused += 1
                continue
        scene = kind(strict)
    return refused


@forked
def test_a_wrong_argument_raises_an_ordinary_error_and_changes_nothing(strict):
    assert fuzz(Scene, strict, 0, TRIALS) > TRIALS / 2


@forked
def test_a_wrong_argument_adds_nothing_to_a_plan_and_touches_no_worker(strict):
    assert fuzz(BlocksScene, strict, 0, TRIALS // 3) > TRIALS / 6
