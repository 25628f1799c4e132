"""Sizes a model's KV and recurrent state from its Hugging Face config."""

from kvpool.models._spec import ModelSpec, from_config

__all__ = ["ModelSpec", "from_config"]
