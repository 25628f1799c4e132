"""The pools' tensors, and all else of the core that needs torch."""
