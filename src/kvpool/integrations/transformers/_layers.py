"""transformers' cache layers, over a pool's pages. Each serves one forward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import pad
from transformers.cache_utils import CacheLayerMixin, LinearAttentionLayer

from kvpool import KVLease, KVPool
from kvpool.integrations.transformers._gradients import refuse_between


class Span:
    """Where one pass writes and reads in one pool. Short rows are padded on the left."""

    def __init__(self, pool: KVPool, seqs: Sequence[KVLease], new: int) -> None:
        self.pool, self.new = pool, new
        self.past = max(seq.committed for seq in seqs)
        self.visible = min(self.past, pool.spec.window - 1) if pool.spec.window else self.past
        rows = [s.locations(max(s.committed - self.visible, 0), s.committed + new) for s in seqs]
        self.reads = torch.stack([pad(row, (self.visible + new - len(row), 0)) for row in rows])
        self.writes = self.reads[:, self.visible :].flatten().contiguous()
        ragged = any(len(row) < self.visible + new for row in rows)
        self.padding = self.reads < pool.page_size if ragged else None

    def gather(self, pages: torch.Tensor) -> torch.Tensor:
        tokens = pages.flatten(0, 1)[self.reads]
        if self.padding is not None:
            # Anyone may write to page 0, and a mask does not hide a NaN.
            tokens[self.padding] = 0
        return tokens.transpose(1, 2).contiguous()


class AttentionLayer(CacheLayerMixin):
    def __init__(self, span: Span, index: int) -> None:
        CacheLayerMixin.__init__(self)  # type: ignore[no-untyped-call]
        self.span, self.index = span, index
        self.is_sliding = span.pool.spec.window is not None
        self.is_initialized = True
        self.written = False

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """The pool is there already."""

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        span, pool = self.span, self.span.pool
        k, v = (each.detach().transpose(1, 2).flatten(0, 1) for each in (key_states, value_states))
        if pool.spec.is_mla:
            # transformers passes the latent as the key and its rotary part as the value.
            pool.write(self.index, span.writes, torch.cat([k, v], dim=-1))
            latent = span.gather(pool.latent(self.index).unsqueeze(2))
            k, v = latent[..., : k.shape[-1]].contiguous(), latent[..., k.shape[-1] :].contiguous()
        else:
            pool.write(self.index, span.writes, k, v)
            k, v = span.gather(pool.keys(self.index)), span.gather(pool.values(self.index))
        self.written = True
        return refuse_between(k, key_states), refuse_between(v, value_states)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.span.visible + query_length, self.span.past - self.span.visible

    def get_seq_length(self) -> int:
        return self.span.past + (self.span.new if self.written else 0)

    def get_max_length(self) -> int:
        return self.span.pool.spec.window or -1


class RecurrentLayer(LinearAttentionLayer):
    """Also stands for a layer that keeps nothing."""

    def __init__(self, past: int) -> None:
        super().__init__()
        self.past = past

    def get_seq_length(self) -> int:
        """The stock layer counts the columns that it is given, and a loaded state has but a few."""
        return self.past


class HybridLayer(LinearAttentionLayer, AttentionLayer):  # type: ignore[no-untyped-call]
    """Attention and a recurrence side by side, as in Falcon-H1."""

    is_compileable = False

    def __init__(self, span: Span, index: int) -> None:
        LinearAttentionLayer.__init__(self)
        AttentionLayer.__init__(self, span, index)

    def get_seq_length(self) -> int:
        return AttentionLayer.get_seq_length(self)
