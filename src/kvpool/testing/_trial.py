"""A strict ledger for one test, and the verdict on it afterwards."""

from kvpool import CorruptionError, Holder, Ledger, OrphanError, _internal
from kvpool._util.text import plural

_MOST_LISTED = 5


class Trial:
    def __init__(self) -> None:
        self.ledger = Ledger(strict=True)

    def finish(self) -> list[str]:
        """What is damaged or still held, a paragraph each."""
        problems = []
        try:
            self.ledger.audit()
        except CorruptionError as error:
            problems.append(f"CorruptionError: {error}")
        finally:
            _internal.on_acquire(self.ledger, None)
            _internal.unlist(self.ledger)  # or its holders would be listed again at exit
        holders = [holder for holder in self.ledger.holders() if holder.holdings]
        problems += map(_leak, holders[:_MOST_LISTED])
        if len(holders) > _MOST_LISTED:
            problems.append(f"and {plural(len(holders) - _MOST_LISTED, 'more leak')}")
        if holders:
            self._reclaim()
        return problems

    def _reclaim(self) -> None:
        """Or each leak would be logged again, in whichever test the collector next runs."""
        try:
            self.ledger.check(live=[])
        except OrphanError as error:
            error.reclaim()


def _leak(holder: Holder) -> str:
    lines = [f"leak: {holder}"]
    if holder.kind == "owner":
        lines += [f"  acquired  {h.site}, {h}" for h in holder.holdings[:_MOST_LISTED]]
    return "\n".join(lines)
