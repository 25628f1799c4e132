"""What the prefix cache knows of a lease's tokens, which must hold on the other side too."""

from typing import NamedTuple, Self

from kvpool import KVLease, StateLease, _internal


class Origin(NamedTuple):
    """JSON as it stands, so its salt is the name of a type and a text."""

    keyed: bool = False  # until it is matched or inserted, a lease may turn out to be of any salt
    kind: str = "none"
    text: str = ""
    outdated: bool = False

    @classmethod
    def of(cls, lease: KVLease | StateLease) -> Self:
        """Another thread may spend the lease, so each look tests that in the same step."""
        keyed = not lease.released and _internal.is_keyed(lease)
        salt = None if lease.released else _internal.salt_of(lease)
        outdated = lease.released or _internal.is_outdated(lease)
        if isinstance(salt, bytes):
            return cls(keyed, "bytes", salt.hex(), outdated)
        if isinstance(salt, int):
            return cls(keyed, "int", hex(salt), outdated)
        return cls(keyed, "none" if salt is None else "str", salt or "", outdated)

    @property
    def salt(self) -> str | int | bytes | None:
        if self.kind == "bytes":
            return bytes.fromhex(self.text)
        if self.kind == "int":
            return int(self.text, 16)
        return self.text if self.kind == "str" else None

    def conflict(self, receivers: "Origin") -> str | None:
        """Why what a sender has of this origin is not what the receiver wants."""
        if not (self.keyed and receivers.keyed) or self.salt == receivers.salt:
            return None
        return f"the sender's salt is {self.salt!r}, but the receiver's {receivers.salt!r}"

    def pass_to(self, lease: KVLease | StateLease) -> None:
        salt = self.salt
        if not lease.released:
            _internal.inherit(lease, self.keyed, salt, self.outdated)
