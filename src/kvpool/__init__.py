from kvpool._specs import KVSpec, StateSpec

__all__ = ["KVSpec", "StateSpec"]
