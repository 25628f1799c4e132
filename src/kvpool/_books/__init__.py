"""The Python side of the books. It never imports torch."""
