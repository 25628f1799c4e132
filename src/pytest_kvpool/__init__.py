"""The `kvpool_ledger` fixture.

Every pytest run loads this module, so it stands outside the package and imports kvpool only for a
test that asks for the fixture.
"""

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from kvpool import Ledger

__all__ = ["kvpool_ledger"]

_RAN_TO_ITS_END = pytest.StashKey[bool]()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.when == "call":
        item.stash[_RAN_TO_ITS_END] = report.passed
    return report


@pytest.fixture
def kvpool_ledger(request: pytest.FixtureRequest) -> Iterator["Ledger"]:
    """A strict kvpool Ledger. The test fails if it leaves anything held, or memory damaged."""
    from kvpool.testing._trial import Trial

    trial = Trial()
    yield trial.ledger
    problems = trial.finish()
    # A test that failed or skipped half-way never reached its own clean-up.
    if problems and request.node.stash.get(_RAN_TO_ITS_END, False):
        pytest.fail("\n".join(problems), pytrace=False)
