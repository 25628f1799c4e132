"""Runs a scenario once for each acquiring call in it, with that call failing."""

import os
import sys
import traceback
from collections.abc import Callable, Coroutine, Generator

import kvpool
from kvpool import CallSite, Ledger, Pool, PoolExhaustedError, _internal
from kvpool._util.text import quoted
from kvpool.testing._trial import Trial

_LIBRARY = os.path.dirname(kvpool.__file__) + os.sep


class ExplorationError(AssertionError):
    """A scenario went wrong when its acquiring call number `call`, at `site`, failed.

    If it went wrong with no call failing, `call` is 0 and `site` is None.
    """

    __module__ = "kvpool.testing"

    def __init__(self, message: str, call: int = 0, site: CallSite | None = None) -> None:
        super().__init__(message)
        self.call, self.site = call, site


def explore(scenario: Callable[[Ledger], object]) -> int:
    """Calls `scenario(ledger)` as it is, and then with its Nth acquiring call failing, for each N.

    Each run gets a new strict ledger, on which the scenario makes its pools. The failure is a
    `PoolExhaustedError`, which the scenario may handle or let escape. The first run that leaks,
    makes an ownership error (even one that it catches) or raises anything else ends the search with
    `ExplorationError`. Returns the number of calls that were failed.
    """
    if not callable(scenario):
        raise TypeError(f"scenario must be a callable, got {type(scenario).__name__}")
    calls = _Run(failing=0).play(scenario)
    if not calls:
        raise ValueError("the scenario must acquire from pools on the ledger it is given: none did")
    for call in range(1, calls + 1):
        if (made := _Run(failing=call).play(scenario)) < call:
            raise ValueError(
                f"the scenario must repeat itself: it made {calls} acquiring calls, and then {made}"
            )
    return calls


class _Run(Trial):
    def __init__(self, failing: int) -> None:
        super().__init__()
        self._failing, self._calls = failing, 0
        self._site: CallSite | None = None
        self._when = "with no call failing"
        _internal.on_acquire(self.ledger, self._acquiring)

    def _acquiring(self, pool: Pool) -> None:
        self._calls += 1
        if self._calls == self._failing:
            self._site = _caller()
            self._when = (
                f"when acquiring call {self._calls} found {quoted(pool.name)} full, at {self._site}"
            )
            raise PoolExhaustedError(pool, 1, 0, 0, False)

    def play(self, scenario: Callable[[Ledger], object]) -> int:
        """Returns how many acquiring calls it made."""
        escaped = result = None
        try:
            result = scenario(self.ledger)
        except Exception as error:
            escaped = error
        if isinstance(result, Coroutine | Generator):
            result.close()
            raise TypeError(f"scenario must run when called, got a {type(result).__name__}")
        problems = [f"{v.kind}: {v.message}" for v in _internal.journal(self.ledger).violations]
        expected = isinstance(escaped, PoolExhaustedError) and self._site is not None
        if escaped is not None and not expected and not problems:
            problems.append(f"{type(escaped).__name__}: {escaped}")
        if problems := problems + self.finish():
            message = "\n".join([f"the scenario went wrong {self._when}", *problems])
            raise ExplorationError(message, self._failing, self._site) from escaped
        return self._calls


def _caller() -> CallSite:
    innermost, *callers = (
        CallSite(frame.f_code.co_filename, line, frame.f_code.co_name)
        for frame, line in traceback.walk_stack(sys._getframe())
        if not frame.f_code.co_filename.startswith(_LIBRARY)
    )
    return innermost._replace(role="failed", callers=tuple(callers))
