"""Hugging Face models with their KV and recurrent state in kvpool's pools."""

from kvpool.integrations.transformers import _version  # noqa: F401  # before the imports that break
from kvpool.integrations.transformers._cache import PagedCache
from kvpool.integrations.transformers._model import PagedModel

__all__ = ["PagedCache", "PagedModel"]
