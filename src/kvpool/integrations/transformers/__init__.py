"""Hugging Face models with their KV and recurrent state in kvpool's pools."""

from kvpool.integrations.transformers._cache import PagedCache
from kvpool.integrations.transformers._model import PagedModel

__all__ = ["PagedCache", "PagedModel"]
