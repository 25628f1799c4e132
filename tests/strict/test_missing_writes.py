"""A token that was committed though some layer never wrote it, or with `strict_writes` any."""

import pytest
import torch
from strict.support import SPEC, Rig, damage, headline

import kvpool

SHAPES = {"NHD": (SPEC, "NHD"), "HND": (SPEC, "HND"), "MLA": (kvpool.KVSpec.mla(2, 6), "NHD")}


def write(rig, layer, locations):
    spec, kv = rig.kv.spec, rig.kv
    zeros = torch.zeros(len(locations), spec.heads, spec.head_dim, dtype=spec.dtype)
    kv.write(layer, locations, *[zeros.to(kv.device)] * (1 if spec.is_mla else 2))


@pytest.fixture(autouse=True)
def _strict_writes(monkeypatch):
    monkeypatch.setenv("KVPOOL_STRICT_WRITES", "1")


@pytest.mark.parametrize(("spec", "layout"), SHAPES.values(), ids=SHAPES)
def test_the_first_token_that_a_layer_skipped_is_named(device, spec, layout):
    with Rig(device, spec, layout=layout) as rig:
        seq = rig.kv.alloc(rig.a, 8)
        write(rig, 0, seq.locations())
        write(rig, 1, seq.locations(0, 6))
        seq.commit(5)
        rig.check()  # zeros count as written
        seq.commit()
        assert headline(damage(rig.check)) == (
            'missing write: token 6 of "a" was committed, but layer 1 never wrote it, '
            'in page 2 of "kv"'
        )


def test_copies_and_reused_pages_are_judged_by_their_own_writes(device):
    with Rig(device, pages=2) as rig:
        parent = rig.prefill(rig.a, 2)
        parent.extend(1)
        rig.write(parent.locations(2))
        parent.fork(rig.b)
        parent.release()
        (child,) = rig.host.save(rig.b).restore()
        rig.ledger.audit()
        child.extend(1)
        child.commit()  # the parent's third token is not the child's
        assert "token 2 of" in headline(damage(rig.check))


def test_what_a_kernel_reads_past_the_end_is_finite(device):
    with Rig(device) as rig:
        (page,) = rig.prefill(rig.a, 1).pages
        for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn):
            assert rig.kv.keys(0)[page, 1:].view(dtype).float().abs().max() < 0.1


def test_it_implies_strict_mode_unless_that_was_refused(monkeypatch):
    monkeypatch.delenv("KVPOOL_STRICT", raising=False)
    assert kvpool.Ledger().strict
    assert not kvpool.Ledger(strict=False).strict
    assert not kvpool.Ledger(strict_writes=False).strict
    with pytest.raises(ValueError, match="part of strict mode"):
        kvpool.Ledger(strict=False, strict_writes=True)


@pytest.mark.parametrize(("spec", "layout"), SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("written", [0, 1])
def test_plain_strict_mode_names_a_skipped_layer_if_another_wrote(
    monkeypatch, device, spec, layout, written
):
    monkeypatch.delenv("KVPOOL_STRICT_WRITES")
    with Rig(device, spec, layout=layout) as rig:
        seq = rig.kv.alloc(rig.a, 8)
        write(rig, written, seq.locations(6))
        seq.commit(6)
        rig.check()  # a scheduler's test may commit without a model
        seq.commit()
        error = headline(damage(rig.check))
        assert f'token 6 of "a" was committed, but layer {1 - written} never wrote it' in error


def test_a_narrow_extra_may_hold_the_very_bytes_of_a_new_page(device):
    spec = kvpool.KVSpec(2, 2, 8, extra={"scales": ((4,), torch.uint8)})
    with Rig(device, spec) as rig:
        seq = rig.kv.alloc(rig.a, 1)
        for layer, byte in enumerate([0x0D, 1]):
            write(rig, layer, seq.locations())
            scales = torch.full((1, 4), byte, dtype=torch.uint8, device=device)
            rig.kv.write_extra("scales", layer, seq.locations(), scales)
        seq.commit()
        rig.check()
        assert rig.ledger.violations == 0
