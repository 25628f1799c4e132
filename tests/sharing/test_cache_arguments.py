"""Token ids in every form, and calls that are refused and change nothing."""

import array
from functools import partial

import numpy as np
import pytest
import torch
from rigs.sharing import Rig, holds, ids, run, split

import kvpool

FORMS = {
    "tuple": tuple,
    "range": lambda x: range(x[0], x[-1] + 1),
    "numpy scalars": lambda x: list(np.array(x)),
    "array": lambda x: array.array("i", x),
    "strided": lambda x: np.repeat(x, 2)[::2],
    "reversed": lambda x: np.array(x[::-1], np.int32)[::-1],
    "unaligned": lambda x: np.frombuffer(b"\0" + np.array(x).tobytes(), np.int64, offset=1),
    "torch int32": lambda x: torch.tensor(x, dtype=torch.int32),
    "torch column": lambda x: torch.tensor([x, x]).T.contiguous()[:, 0],
} | {code: partial(np.array, dtype=code) for code in ("i1", "u1", "i2", "u2", "i4", "u4", "u8")}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_of_the_same_ids_is_the_same_prefix(rig, form):
    kv = rig.kv()
    cache = kvpool.PrefixCache(kv)
    cache.insert([rig.prefill(kv, ids(8))], form(ids(8)))
    assert cache.peek(ids(9)) == cache.peek(form(ids(9))) == 8
    assert holds(cache.match(rig.owner(), form(ids(9)))[0], ids(8))


def test_ids_on_the_device_are_copied_and_compared_in_all_their_bits(rig):
    kv = rig.kv()
    cache, prompt = kvpool.PrefixCache(kv), torch.tensor([-1, 2**40, 3, 4], device=rig.device)
    cache.insert([rig.prefill(kv, ids(4))], prompt)
    prompt.zero_()
    assert cache.peek([-1, 2**40, 3, 4, 5]) == 4
    assert cache.peek([-1, 0, 3, 4, 5]) == cache.peek([2**32 - 1, 2**40, 3, 4, 5]) == 0


@pytest.mark.parametrize(
    "bad",
    [
        *(None, 7, "text", [1.0], [[1]], [2**64], np.zeros(4), np.zeros(4, bool)),
        *(np.zeros((1, 4), int), torch.zeros(4), torch.zeros(4, dtype=torch.bfloat16)),
        *(torch.zeros(4, requires_grad=True), torch.zeros(4, dtype=torch.int64, device="meta")),
    ],
)
def test_what_is_not_a_row_of_integers_is_refused_by_name(rig, bad):
    kv = rig.kv()
    cache, seq = kvpool.PrefixCache(kv), rig.prefill(kv, ids(8))
    for call in cache.peek, partial(cache.match, seq.owner), partial(cache.insert, [seq]):
        with rig.refuses((TypeError, ValueError), "token_ids"):
            call(bad)


def test_a_cache_takes_kv_pools_of_one_page_size(rig):
    kv, states = rig.kv(), rig.states()
    wrong = [kv, kv], [kv, rig.kv(page_size=2)], [kv, states, states], [kv, Rig("cpu").kv()]
    for pools in [], [states], *wrong:
        with rig.refuses(ValueError):
            kvpool.PrefixCache(*pools)
    with pytest.raises(TypeError):
        kvpool.PrefixCache(kv, kvpool.SlotPool(rig.ledger, slots=1, name="rows"))
    cache = kvpool.PrefixCache(kv, states)
    with rig.refuses(ValueError, "one prefix cache"):
        kvpool.PrefixCache(kv)
    assert [rig.serve(cache, ids(8)) for _ in range(2)] == [0, 0]


def test_a_refused_insert_shares_nothing_and_keeps_the_checkpoint(rig):
    cache = kvpool.PrefixCache(rig.kv(), rig.kv(window=4), rig.states())
    full, window, state = cache.match(rig.owner(), [])
    run([full, state], ids(8))
    run([window], ids(7))
    stranger, spent = rig.prefill(rig.kv(), ids(8)), rig.prefill(window.pool, ids(8))
    spent.release()
    for kind, seqs in [
        (ValueError, [full]),
        (ValueError, [full, full]),
        (ValueError, [full, stranger]),
        (TypeError, [full, state]),
        (kvpool.UncommittedError, [full, window]),
        (kvpool.UseAfterReleaseError, [full, spent]),
    ]:
        with rig.refuses(kind):
            cache.insert(seqs, ids(8), checkpoint=state)
    full.release()
    assert split(full.pool) == (0, 0, 0, 8)


def test_a_cached_page_cannot_take_other_ids_or_cross_a_salt(rig):
    kv = rig.kv()
    cache, seq = kvpool.PrefixCache(kv), rig.prefill(kv, ids(8))
    cache.insert([seq], ids(8))
    with rig.refuses(ValueError, "another salt"):
        cache.insert([seq], ids(8), salt="other")
    with rig.refuses(ValueError, "other token ids: token 4 differs"):
        cache.insert([seq], ids(4) + ids(4))


def test_a_match_needs_an_open_owner_and_a_plain_salt(rig):
    cache, req = kvpool.PrefixCache(rig.kv()), rig.owner()
    for salt in 1.5, True, ("a",):
        with rig.refuses(TypeError, "salt"):
            cache.match(req, ids(5), salt=salt)
    req.retire("gone")
    with rig.refuses(kvpool.UseAfterReleaseError):
        cache.match(req, ids(5))
