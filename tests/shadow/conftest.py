import pytest

import kvpool
from kvpool.shadow import ShadowPool


@pytest.fixture
def ledger():
    return kvpool.Ledger()


@pytest.fixture
def blocks(ledger):
    return ShadowPool(ledger, units=8, first=1, name="kv", unit="block")


@pytest.fixture
def a(ledger):
    with ledger.owner("A") as owner:
        yield owner


@pytest.fixture
def b(ledger):
    with ledger.owner("B") as owner:
        yield owner
