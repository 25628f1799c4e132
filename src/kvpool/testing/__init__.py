"""For testing a scheduler that uses kvpool."""

from kvpool.testing._explore import ExplorationError, explore

__all__ = ["ExplorationError", "explore"]
