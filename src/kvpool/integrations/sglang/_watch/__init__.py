"""SGLang with its own allocators, and kvpool's shadow of them."""
