"""What only a real GPU can show of a copier: its streams, and that it does not wait."""

import gc

import pytest
import torch

import kvpool

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("size", [32 << 10, 1 << 20], ids=["kernel", "copy engines"])
def test_on_cuda_a_copy_to_the_host_follows_its_pass_and_precedes_the_reuse_of_its_blocks(size):
    ledger, count = kvpool.Ledger(strict=False), 64
    blocks = kvpool.Blocks(ledger, count)
    full = blocks.kv_pool("full", page_size=1)
    cache = kvpool.PrefixCache(full, host=blocks.host_store(count))
    tensor = torch.zeros(count + 1, size, dtype=torch.uint8, device="cuda:0")
    computed = torch.randint_like(tensor, 256)
    copier = kvpool.BlockCopier([tensor], host_blocks=count, strict=False)

    def round_trip(req, stall):
        cache.clear()
        seq = full.alloc(req, count)
        copier.run(blocks.take_plan())
        torch.cuda._sleep(stall)
        stalled = torch.cuda.current_stream().record_event()
        tensor.copy_(computed)
        seq.commit()
        cache.insert([seq], range(count))
        pages = seq.pages
        seq.release()
        crowd = full.alloc(req, count)
        copier.run(blocks.take_plan())
        tensor.zero_()
        crowd.release()
        (hit,) = cache.match(req, range(count + 1))
        copier.run(blocks.take_plan())
        waited = stalled.query()
        assert torch.equal(tensor[hit.pages], computed[pages])
        hit.release()
        return waited

    with ledger.owner("req") as req:
        gc.collect()  # freeing an earlier test's memory waits for the device,
        round_trip(req, stall=0)  # and so may the first launch of a kernel
        assert not round_trip(req, stall=2_000_000_000)
