"""What a row in the table of model types says."""

from kvpool.models import _attention as attention
from kvpool.models import _compressed as compressed
from kvpool.models import _indexers as indexers
from kvpool.models import _layouts as layouts
from kvpool.models import _recurrent as recurrent
from kvpool.models import _rests as rests


class Family:
    """A model type's rules, and transformers' defaults for the keys that a saved config omits."""

    def __init__(
        self,
        layout: layouts.Layout = layouts.full,
        attention: attention.Attention = attention.grouped,
        recurrent: recurrent.Recurrent | None = None,
        *,
        handles: tuple[str, ...] = (),
        indexer: indexers.Indexer | None = None,
        pools: compressed.Pools | None = None,
        rest: rests.Rest | None = None,
        window: tuple[str, ...] = ("sliding_window",),
        **defaults: int,
    ) -> None:
        self.layout = layout
        self.attention = attention
        self.recurrent = recurrent
        self.handles = handles
        self.indexer = indexer
        self.pools = pools  # in place of all the rules above
        self.rest = rest
        self.window = window  # the names of its size
        self.defaults = defaults

    @property
    def is_latent(self) -> bool:
        return "kv_lora_rank" in self.handles
