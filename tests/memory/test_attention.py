"""Attention that knows only what `fill` returned equals attention over each whole sequence.

`paged_attention` reads the tables by FlashAttention's and FlashInfer's rules: queries are a row's
last tokens, and a window of `w` is `w - 1` keys to the left of the query's own.
"""

from itertools import pairwise

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import kvpool

PAGE, HEADS, GROUP, DIM, V_DIM = 4, 2, 2, 8, 6


def rows_of(step, format):
    """Each row's pages and length."""
    if format == "block_table":
        return list(zip(step.block_table, step.lengths.tolist(), strict=True))
    pages = [step.indices[start:stop] for start, stop in pairwise(step.indptr.tolist())]
    lasts = step.last_page_len.tolist()
    return [(row, (len(row) - 1) * PAGE + last) for row, last in zip(pages, lasts, strict=True)]


def paged_attention(q, kv, step, format):
    outputs = []
    spans = pairwise(step.query_offsets.tolist())
    for (pages, length), (start, stop) in zip(rows_of(step, format), spans, strict=True):
        assert length <= step.max_length
        assert stop - start <= step.max_new
        tensors = [tensor[pages] for tensor in (kv.keys(0), kv.values(0))]
        if kv.layout == "HND":
            tensors = [tensor.transpose(1, 2) for tensor in tensors]
        k, v = (tensor.flatten(0, 1).repeat_interleave(GROUP, 1) for tensor in tensors)
        for end, query in enumerate(q[start:stop], length - (stop - start) + 1):
            seen = slice(max(end - (kv.spec.window or end), 0), end)
            weights = torch.einsum("hd,thd->ht", query, k[seen]).div(DIM**0.5).softmax(-1)
            outputs.append(torch.einsum("ht,thd->hd", weights, v[seen]))
    return torch.stack(outputs)


class Layer:
    """One attention layer, and three sequences whose queries, keys and values are known ahead."""

    def __init__(self, req, ledger, device, format, layout, window):
        spec = kvpool.KVSpec(1, HEADS, DIM, v_head_dim=V_DIM, dtype=torch.float32, window=window)
        self.kv = kvpool.KVPool(
            ledger, spec, pages=24, page_size=PAGE, device=device, layout=layout
        )
        self.tables = kvpool.PageTables(
            self.kv, max_seqs=5, max_len=32, max_new_tokens=32, format=format
        )
        self.format, self.ledger, self.req, self.truth = format, ledger, req, {}
        self.seqs = [self.kv.alloc(req, 0) for _ in range(3)]
        for seq in self.seqs:
            self.truth[seq] = self.dense(window)

    def dense(self, window):
        shapes = (HEADS * GROUP, DIM), (HEADS, DIM), (HEADS, V_DIM)
        q, k, v = (torch.randn(32, *shape) for shape in shapes)
        mask = torch.ones(32, 32, dtype=torch.bool).tril().triu(1 - (window or 32))
        heads_first = (tensor.transpose(0, 1) for tensor in (q, k, v))
        out = scaled_dot_product_attention(*heads_first, attn_mask=mask, enable_gqa=True)
        return [tensor.to(self.kv.device) for tensor in (q, k, v, out.transpose(0, 1))]

    def forward(self, seqs, new, padding=0, starts=None):
        step = self.tables.fill(seqs, new, starts=starts, pad_to=len(seqs) + padding)
        rows = [
            [tensor[seq.committed : seq.committed + count] for tensor in self.truth[seq]]
            for seq, count in zip(seqs, new, strict=True)
        ]
        rows += [[torch.randn_like(tensor[:1]) for tensor in rows[0]]] * padding
        q, k, v, expected = map(torch.cat, zip(*rows, strict=True))
        self.kv.write(0, step.locations, k, v)
        out = paged_attention(q, self.kv, step, self.format)
        torch.testing.assert_close(out[: sum(new)], expected[: sum(new)], atol=1e-4, rtol=1e-4)
        assert out.isfinite().all()

    def advance(self, seqs, new, padding=0):
        self.ledger.extend(seqs, new)
        self.forward(seqs, new, padding)
        self.ledger.commit(seqs, new)


@pytest.fixture(params=[None, 1, 6])
def window(request):
    return request.param


@pytest.fixture(params=["NHD", "HND"])
def layout(request):
    return request.param


@pytest.fixture(params=["block_table", "csr"])
def layer(request, req, ledger, device, layout, window):
    return Layer(req, ledger, device, request.param, layout, window)


def test_prefill_in_chunks_then_decode_in_a_changing_padded_batch(layer):
    a, b, c = layer.seqs
    layer.advance([a, b], [9, 4])
    layer.advance([c, a, b], [1, 7, 1], padding=1)
    layer.advance([b, c], [11, 2])
    for step in range(12):
        batch = [[a, b, c], [c, a], [b]][step % 3]
        layer.advance(batch, [1] * len(batch), padding=5 - len(batch))


def test_drafts_are_verified_from_where_the_accepted_ones_end(layer):
    seqs = layer.seqs[:2]
    layer.advance(seqs, [5, 8])
    for accepted in [1, 4], [3, 1], [4, 2], [2, 4]:
        layer.ledger.extend(seqs, [seq.committed + 8 - seq.tokens for seq in seqs])
        starts = [seq.committed for seq in seqs]
        if layer.format == "block_table":
            starts = torch.tensor(starts, device=layer.kv.device)
        layer.forward(seqs, [4, 4], padding=1, starts=starts)
        layer.ledger.commit(seqs, accepted)


def test_a_fork_and_a_hit_attend_to_pages_that_another_sequence_wrote(layer):
    cache, first = kvpool.PrefixCache(layer.kv), layer.seqs[0]
    layer.advance([first], [14])
    cache.insert([first], list(range(14)))
    (hit,), fork = cache.match(layer.req, list(range(20))), first.fork(layer.req)
    assert hit.tokens == 12
    layer.truth[hit] = layer.truth[fork] = layer.truth[first]
    first.release()
    layer.advance([hit, fork], [8, 3])
