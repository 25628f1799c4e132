"""vLLM with its own allocator, and kvpool's shadow of it."""
