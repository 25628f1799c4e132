"""Sizes a model's KV and recurrent state from its Hugging Face config."""

from kvpool.models._model import ModelSpec, from_config

__all__ = ["ModelSpec", "from_config"]
