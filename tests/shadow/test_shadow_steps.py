"""`check_step` on another allocator's tables."""

import pytest

import kvpool
from kvpool.memcheck import check_step
from kvpool.shadow import ShadowLease, ShadowPool


@pytest.fixture
def pages(ledger):
    return ShadowPool(ledger, units=8, first=1, name="kv", page_size=4)


@pytest.fixture
def rows(pages, a, b):
    return [pages.acquire(a, [3, 1]), pages.acquire(b, [2])]


def test_an_owner_has_one_lease_while_it_holds_anything(pages, a):
    assert pages.acquire(a, []) is None
    lease = pages.acquire(a, [1])
    assert isinstance(lease, ShadowLease)
    assert pages.share(a, [1]) is lease


def test_a_table_that_still_points_at_a_freed_page_is_caught(pages, rows, a):
    table = [[3, 1], [2, 0], [-1, 0]]
    check_step(rows, block_table=table)
    pages.release(a, [1])
    message = r'row 0 \("A"\): block_table\[0, 1\] is page 1 of "kv", which is free'
    with pytest.raises(kvpool.CorruptionError, match=message) as caught:
        check_step(rows, block_table=table)
    assert [site.role for site in caught.value.sites] == ["acquired", "first released", "checked"]
    check_step(rows, block_table=table, lengths=[4, 4, 0])  # no kernel reads that far


def test_shared_pages_may_be_read_but_not_written(ledger, pages, rows):
    with ledger.owner("tree") as tree:
        cached, table = pages.acquire(tree, [5]), [[5, 1], [5, 2]]
        check_step(rows, block_table=table, locations=[4, 9], new=1, shared=[cached])
        with pytest.raises(kvpool.CorruptionError, match='held by "tree"'):
            check_step(rows, block_table=table)
        with pytest.raises(kvpool.CorruptionError, match=r"locations\[0\] is 20, in page 5"):
            check_step(rows, locations=[20, 9], shared=[cached])
        pages.release(tree, [5])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"locations": [9, 4], "new": 1}, 'held by "B"'),
        ({"locations": [4, 4]}, "are both 4"),
        ({"locations": [400]}, "which does not exist"),
        ({"block_table": [[1], [2], [2]]}, r"row 2 \(padding\)"),
    ],
)
def test_an_index_outside_its_row_is_named(rows, arguments, message):
    with pytest.raises(kvpool.CorruptionError, match=message):
        check_step(rows, **arguments)


def test_a_row_whose_request_has_freed_everything_is_a_use_after_release(pages, rows, b):
    pages.release(b, [2])
    with pytest.raises(kvpool.UseAfterReleaseError, match='"B"'):
        check_step(rows, block_table=[[1], [2]])


def test_slot_0_is_no_padding_where_the_allocator_hands_it_out(ledger, a, b):
    slots = ShadowPool(ledger, units=4, name="mamba", unit="slot")
    states = [slots.acquire(a, [0]), slots.acquire(b, [1])]
    check_step([], states=states, state_indices=[0, 1, -1])
    for indices in ([1, 0], [0, 1, 0]):
        with pytest.raises(kvpool.CorruptionError, match="state_indices"):
            check_step([], states=states, state_indices=indices)
