import pickle
import sys
from types import SimpleNamespace

import pytest
import torch

from kvpool import KVPool, KVSpec, StatePool, StateSpec

SPEC = KVSpec(2, 3, 8)
STATE = StateSpec(2, {"conv": ([3, 5], torch.bfloat16), "step": ((), torch.int64)})


def test_specs_count_their_bytes():
    assert KVSpec(32, 8, 128).bytes_per_token == 128 << 10
    assert KVSpec(2, 3, 8, v_head_dim=4, dtype=torch.float8_e4m3fn).bytes_per_token == 72
    assert KVSpec.mla(61, 576).bytes_per_token == 70_272
    assert STATE.bytes_per_slot == 76


def test_specs_are_values():
    specs = [KVSpec(2, 1, 8), KVSpec.mla(2, 8), STATE]
    assert len({*specs, *pickle.loads(pickle.dumps(specs)), KVSpec(2, 1, 8, v_head_dim=8)}) == 3


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda _: KVSpec(0, 1, 1), ValueError, "layers must be at least 1, got 0"),
        (lambda _: KVSpec(1, 1.0, 1), TypeError, "heads must be an int, got float"),
        (lambda _: KVSpec(1, 1, 1, v_head_dim=0), ValueError, "v_head_dim"),
        (lambda _: KVSpec(1, 1, 1, dtype="float16"), TypeError, "torch.dtype"),
        (lambda _: KVSpec.mla(1, 0), ValueError, "latent_dim"),
        (lambda _: StateSpec(1, {}), ValueError, "at least one tensor"),
        (lambda _: StateSpec(1, {"a": (3, torch.int8)}), TypeError, "shape, dtype"),
        (lambda _: StateSpec(1, {"a": ((0,), torch.int8)}), ValueError, "each size of 'a'"),
        (lambda it: KVPool(it, STATE, pages=1, page_size=1), TypeError, "must be a KVSpec"),
        (lambda it: KVPool(it, SPEC, pages=0, page_size=1), ValueError, "pages"),
        (lambda it: KVPool(it, SPEC, pages=1, page_size=0), ValueError, "page_size"),
        (lambda it: KVPool(it, SPEC, pages=1, page_size=1, layout="nhd"), ValueError, "layout"),
        (lambda it: KVPool(it, SPEC, pages=1 << 28, page_size=1 << 20), ValueError, "at most"),
        (lambda it: StatePool(it, STATE, slots=0), ValueError, "slots"),
        (lambda it: StatePool(it, STATE, slots=1, device="gpu"), ValueError, "got 'gpu'"),
        (lambda it: StatePool(it, STATE, slots=1, device="mps"), ValueError, "got 'mps'"),
        (lambda it: StatePool(it, STATE, slots=1, device=0), TypeError, "device must be"),
    ],
)
def test_a_bad_size_or_device_is_named(ledger, make, error, message):
    with pytest.raises(error, match=message):
        make(ledger)


def test_cuda_without_the_module_says_how_to_build_it(ledger, monkeypatch):
    monkeypatch.setitem(sys.modules, "kvpool._cuda", None)
    with pytest.raises(RuntimeError, match="without its CUDA module.*nvcc.*install kvpool again"):
        KVPool(ledger, SPEC, pages=1, page_size=1, device="cuda")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_without_a_gpu_says_so(ledger):
    pytest.importorskip("kvpool._cuda")
    with pytest.raises(RuntimeError, match="no GPU was found.*nvidia-smi|install a CUDA build"):
        StatePool(ledger, STATE, slots=1, device="cuda:0")


def test_a_gpu_that_torch_cannot_use_blames_torch(ledger, monkeypatch):
    monkeypatch.setitem(sys.modules, "kvpool._cuda", SimpleNamespace(device_count=lambda: 1))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="install a CUDA build"):
        StatePool(ledger, STATE, slots=1, device="cuda")
