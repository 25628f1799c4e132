"""The token ids that the two books know. Only those that the receiver lacks are sent."""

import base64
import hashlib
from array import array
from typing import NamedTuple, Self

from kvpool import KVLease, StateLease, _internal


def known_ids(lease: KVLease | StateLease, tokens: int) -> "array[int]":
    """Those of its hit and its inserts, among the first `tokens`."""
    return array("q", b"" if lease.released else _internal.known_ids(lease))[:tokens]


def _digest(ids: "array[int]") -> str:
    return hashlib.sha256(ids).hexdigest()


class SentIds(NamedTuple):
    """The sender's answer to how many ids the receiver knows. JSON as it stands."""

    digested: int
    digest: str
    packed: str  # those after the digested ones

    @classmethod
    def of(cls, ids: "array[int]", known: int) -> Self:
        shared = ids[:known]
        return cls(len(shared), _digest(shared), base64.b64encode(ids[known:]).decode())

    @property
    def rest(self) -> "array[int]":
        return array("q", base64.b64decode(self.packed))

    def pass_to(self, lease: KVLease | StateLease) -> None:
        rest = self.rest.tobytes()
        if not lease.released:
            _internal.inherit_ids(lease, self.digested, rest)

    def conflict(self, receivers: "array[int]") -> str | None:
        count = self.digested
        # A receiver that now knows fewer was truncated, and was compared before that.
        if len(receivers) >= count and _digest(receivers[:count]) != self.digest:
            return f"the sender's token ids differ from the receiver's among the first {count}"
        pairs = zip(self.rest, receivers[count:], strict=False)
        for index, (sent, own) in enumerate(pairs, count):
            if sent != own:
                return f"the sender's token {index} has the id {sent}, but the receiver's {own}"
        return None
