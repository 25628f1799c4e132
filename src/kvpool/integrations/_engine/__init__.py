"""What the adapters for vLLM and SGLang share."""
