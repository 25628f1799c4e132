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
    yield (owner := ledger.owner("A"))
    owner.retire()


@pytest.fixture
def b(ledger):
    yield (owner := ledger.owner("B"))
    owner.retire()
