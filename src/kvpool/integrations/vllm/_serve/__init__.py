"""kvpool in the place of vLLM's KV cache manager."""
