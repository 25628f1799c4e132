"""Ranks that agree on how requests end, and KV and state sent between processes."""

from kvpool.distributed._link import Receiver, Sender
from kvpool.distributed._transfer import Transfer
from kvpool.distributed._vote import Vote, agree

__all__ = ["Receiver", "Sender", "Transfer", "Vote", "agree"]
