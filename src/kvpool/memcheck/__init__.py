"""Tools that find memory bugs and show who holds what."""

from kvpool.memcheck._step import check_step

__all__ = ["check_step"]
