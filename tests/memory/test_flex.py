"""A real paged kernel reads a step in place."""

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention

import kvpool
from kvpool.integrations import flex

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def compare(device, format, window, kernel, strict):
    ledger = kvpool.Ledger(strict=strict)
    spec = kvpool.KVSpec(1, 2, 16, dtype=torch.float32, window=window)
    kv = kvpool.KVPool(ledger, spec, pages=40, page_size=16, device=device)
    tables = kvpool.PageTables(kv, max_seqs=4, max_len=256, max_new_tokens=256, format=format)

    def write(seq):
        rows = torch.randn(2, seq.tokens - seq.committed, 2, 16, device=device)
        kv.write(0, seq.locations(seq.committed), *rows)

    with ledger.owner("req") as req:
        first = kv.alloc(req, 70)
        write(first)
        first.commit()
        seqs, new = [first, first.fork(req), kv.alloc(req, 0)], [1, 5, 140]
        ledger.extend(seqs, new)
        for seq in seqs:
            write(seq)
        mask = flex.block_mask(kv, tables.fill(seqs, new, pad_to=4))
        query = torch.randn(sum(new) + 1, 4, 16, device=device)
        found = flex.attend(query, kv, 0, mask, kernel=kernel)
        assert not found[-1].any()
        for seq, q, out in zip(seqs, query[:-1].split(new), found[:-1].split(new), strict=True):
            k, v = (each.transpose(0, 1) for each in kv.read(0, seq))
            at = torch.arange(seq.tokens, device=device)
            behind = at[-len(q) :, None] - at
            sees = (behind >= 0) & (behind < (window or 999))
            expected = scaled_dot_product_attention(q.transpose(0, 1), k, v, sees, enable_gqa=True)
            torch.testing.assert_close(out, expected.transpose(0, 1), atol=2e-3, rtol=2e-3)
        blocks = zip(mask.kv_indices[0, 0].tolist(), mask.kv_num_blocks[0, 0].tolist(), strict=True)
        everyone = {page for seq in seqs for page in seq.pages} - {0}
        assert [set(pages[:count]) for pages, count in blocks] == [everyone, set(seqs[2].pages)]


@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize("format", ["block_table", "rows"])
def test_flex_attention_equals_attention_on_gathered_tokens(device, format, window):
    compare(device, format, window, flex_attention, strict=True)


@pytest.mark.ignores_strict
def test_the_compiled_kernel_reads_no_poisoned_page(device):
    compare(device, "rows", 20, torch.compile(flex_attention, dynamic=False), strict=True)


@pytest.mark.ignores_strict
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_result_depends_only_on_the_tokens_attended_to(device, compiled):
    ledger, spec = (
        kvpool.Ledger(strict=False),
        kvpool.KVSpec(1, 1, 16, dtype=torch.float32, window=6),
    )
    kv = kvpool.KVPool(ledger, spec, pages=6, page_size=16, device=device)
    tables = kvpool.PageTables(kv, max_seqs=3, max_len=32, max_new_tokens=16)
    kernel = torch.compile(flex_attention, dynamic=False) if compiled else flex_attention
    query, rows = torch.randn(4, 1, 16, device=device), torch.randn(6, 1, 16, device=device)
    with ledger.owner("req") as req:
        healthy, neighbour = ledger.alloc(req, (kv, 9), (kv, 2))
        mask = flex.block_mask(kv, tables.fill([healthy, neighbour], [1, 2], pad_to=3))

        def attend(elsewhere, neighbours_last):
            kv.keys(0).fill_(elsewhere)
            kv.values(0).fill_(elsewhere)
            kv.write(0, healthy.locations(3), rows, rows)
            kv.write(0, neighbour.locations(), rows[:2], rows[:2])
            kv.write(0, neighbour.locations(1), rows[:1], rows[:1] + neighbours_last)
            return flex.attend(query, kv, 0, mask, kernel=kernel)

        clean = attend(0, 0)
        for garbage in torch.nan, torch.inf, 3e38:
            torch.testing.assert_close(attend(garbage, 0), clean)
        found = attend(0, torch.inf)
        torch.testing.assert_close(found[[0, 1, 3]], clean[[0, 1, 3]])
        assert not found[2].isfinite().any(), "a request's own overflow must still show"


def test_what_it_cannot_read_in_place_is_refused():
    kv = kvpool.KVPool(
        kvpool.Ledger(), kvpool.KVSpec(1, 2, 16), pages=2, page_size=16, layout="HND"
    )
    tables = kvpool.PageTables(kv, max_seqs=1, max_len=16, max_new_tokens=1, format="csr")
    with pytest.raises(ValueError, match='"block_table" or "rows"'):
        flex.block_mask(kv, tables.fill([], 1, pad_to=1))
    with pytest.raises(ValueError, match="NHD"):
        flex.attend(torch.zeros(1, 2, 16), kv, 0, None)
