"""The tensors and the host memory that a copier takes."""

import gc

import pytest
import torch

import kvpool
from kvpool import BlockCopier
from kvpool._util import host_memory


@pytest.fixture
def ledger():
    return kvpool.Ledger()


def round_trip(ledger, req, copier, count, between):
    """Saves all blocks but the last, and restores them one block further on."""
    blocks = kvpool.Blocks(ledger, count)
    full, host = blocks.kv_pool("full", page_size=1), blocks.host_store(count)
    (seq := full.alloc(req, count - 1)).commit()
    old, backup = seq.pages, host.save(req)
    copier.run(blocks.take_plan())
    between()
    full.alloc(req, 1)
    (seq,) = backup.restore()
    copier.run(blocks.take_plan())
    return old, seq.pages


LAYOUTS = {
    "keys and values apart": lambda raw: list(raw.view(2, 5, -1)),
    "keys and values by block": lambda raw: raw.view(5, 2, -1).unbind(1),
    "heads before tokens": lambda raw: [raw.view(5, 2, -1).transpose(1, 2)],
    "odd sizes with gaps": lambda raw: [raw.view(5, -1)[:, 1:4], raw.view(5, -1)[:, 7:-2]],
}


@pytest.mark.parametrize("size", [32, 2 << 20], ids=["small", "for the copy engines"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_blocks_at_any_stride_come_back_and_no_other_byte_changes(
    ledger, req, device, layout, size
):
    raw = torch.randint(1 << 62, (5 * size // 8,), device=device).view(torch.uint8)
    tensors, before = LAYOUTS[layout](raw), LAYOUTS[layout](raw.clone())
    copier = BlockCopier(iter(tensors), host_blocks=4)
    assert copier.block_bytes == sum(tensor[0].numel() for tensor in tensors)
    old, new = round_trip(ledger, req, copier, 4, raw.zero_)
    expected = torch.zeros_like(raw)
    for tensor, source in zip(LAYOUTS[layout](expected), before, strict=True):
        tensor[new] = source[old]
    assert torch.equal(raw, expected)


def test_a_copier_keeps_its_tensors_memory_and_notices_when_it_moves(ledger, req, device):
    blocks, tensor = kvpool.Blocks(ledger, 4), torch.ones(5, 1024, device=device)
    storage = tensor.untyped_storage()
    copier = BlockCopier([tensor])
    del tensor
    gc.collect()
    storage.resize_(0)
    blocks.state_pool("states").alloc(req)
    with pytest.raises((RuntimeError, ValueError), match="memory"):
        copier.run(blocks.take_plan())


ONE = torch.zeros(5, 4)


@pytest.mark.parametrize(
    ("tensors", "kind", "match"),
    [
        (ONE, TypeError, "a list of tensors, got Tensor"),
        (None, TypeError, "a list of tensors, got NoneType"),
        ({"layer": ONE}, TypeError, "a list of tensors, got dict"),
        ([ONE.numpy()], TypeError, "got ndarray"),
        ([], ValueError, "at least one"),
        ([ONE.to("meta")], ValueError, "must have memory"),
        ([ONE.to_sparse()], ValueError, "dense"),
        ([ONE[0, 0]], ValueError, r"count \+ 1 blocks"),
        ([ONE[:1]], ValueError, r"count \+ 1 blocks"),
        ([ONE[:, :0]], ValueError, r"count \+ 1 blocks"),
        ([ONE, torch.zeros(6, 4)], ValueError, r"tensors\[1\] of \[6, 4\] and tensors\[0\]"),
        ([ONE[:, ::2]], ValueError, "contiguous bytes"),
        ([ONE[:1].expand(5, 4)], ValueError, "contiguous bytes"),
        ([torch.zeros(2, 5, 4).transpose(0, 1)], ValueError, "keys and values as a tensor each"),
        ([ONE, ONE], ValueError, "overlap"),
        ([ONE[:, :3], ONE[:, 2:]], ValueError, "overlap"),
    ],
)
def test_bad_tensors_are_named(tensors, kind, match):
    with pytest.raises(kind, match=match):
        BlockCopier(tensors)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_other_bad_arguments_are_named():
    with pytest.raises(ValueError, match="sparse or nested"):
        BlockCopier([torch.nested.nested_tensor([ONE])])
    with pytest.raises(ValueError, match="host_blocks"):
        BlockCopier([ONE], host_blocks=-1)
    with pytest.raises(TypeError, match="host_blocks"):
        BlockCopier([ONE], host_blocks=1.5)
    with pytest.raises(TypeError, match="strict"):
        BlockCopier([ONE], strict="yes")
    with pytest.raises(TypeError, match="plan must be a CopyPlan, got NoneType"):
        BlockCopier([ONE]).run(None)


def test_more_host_memory_than_there_is_fails_at_the_start(device):
    with pytest.raises(MemoryError, match=r"host_blocks=16777216 needs 16\S* TiB of host memory"):
        BlockCopier([torch.zeros(2, 1 << 18, device=device)], host_blocks=1 << 24)


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    def join(membership, limits):
        for name, text in {"membership": membership, **limits}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(host_memory, "_MEMBERSHIP", tmp_path / "membership")
        monkeypatch.setattr(host_memory, "_GROUPS", tmp_path)

    return join


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/", {"memory.max": 4096}),
        ("0::/pod/worker", {"pod/worker/memory.max": "max", "pod/memory.max": 4096}),
        ("3:cpu:/a\n2:memory:/b", {"memory/b/memory.limit_in_bytes": 4096, "cpu/a/memory.max": 1}),
        ("2:memory:/not/mounted/here", {"memory/memory.limit_in_bytes": 4096}),
    ],
    ids=["v2", "v2, a parent's", "v1", "v1, in a container"],
)
def test_the_cgroups_limit_counts_too(cgroup, membership, limits):
    cgroup(membership, limits)
    assert BlockCopier([ONE], host_blocks=256).block_bytes == 16
    with pytest.raises(MemoryError, match="this process's cgroup allows 4"):
        BlockCopier([ONE], host_blocks=257)
