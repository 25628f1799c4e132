"""Each fault is put into a running scheduler, and must be caught where it is made."""

import pytest

import kvpool


def functions(error, role):
    """The functions on the stack at one moment of an error's story."""
    site = next(site for site in error.sites if site.role == role)
    return [frame.function for frame in (site, *site.callers)]


def books(server):
    return [block.ref_cnt for block in server.pool.blocks], server.pool.get_num_free_blocks()


def on_transfer_done(server, blocks):
    server.pool.free_blocks(blocks)


@pytest.mark.parametrize("model", ["attention", "hybrid"])
def test_a_double_free_raises_before_the_pool_changes(busy, model):
    server = busy(model)
    blocks = server.blocks("req-A")
    server.abort("req-A")
    before = books(server)

    with pytest.raises(kvpool.DoubleReleaseError, match='already free(.|\n)*"req-A"') as caught:
        on_transfer_done(server, blocks)

    assert books(server) == before
    assert "allocate_slots" in functions(caught.value, "acquired")
    assert "finish_requests" in functions(caught.value, "first released")
    last = caught.value.sites[-1]
    assert (last.file, last.line) == (__file__, on_transfer_done.__code__.co_firstlineno + 1)


def test_a_stale_free_after_reuse_names_both_requests(busy):
    server = busy(caching=False)
    stale = server.blocks("req-A")
    server.abort("req-A")
    server.submit("req-C", [3] * 40)
    server.step()
    before = books(server)

    with pytest.raises(kvpool.DoubleReleaseError, match='but "req-C" holds it') as caught:
        on_transfer_done(server, stale)

    assert books(server) == before
    assert 'by "req-A"' in str(caught.value)
    assert "schedule" in functions(caught.value, "held since")
    assert functions(caught.value, "released")[0] == "on_transfer_done"


def test_a_request_that_frees_the_block_of_another_names_both(busy):
    server = busy()
    server.groups[0].req_to_blocks["req-A"].append(server.blocks("req-B")[0])
    with pytest.raises(kvpool.DoubleReleaseError, match='by "req-A", but "req-B" holds it'):
        server.abort("req-A")


def test_a_double_free_of_a_shared_prefix_is_caught_though_its_count_allows_it(busy):
    server = busy()
    server.submit("req-C", [1] * 40)
    server.step()
    prefix = server.blocks("req-A")[:2]
    server.abort("req-A")
    assert [block.ref_cnt for block in prefix] == [1, 1]
    with pytest.raises(kvpool.DoubleReleaseError, match='"req-C" holds it(.|\n)*"req-A"'):
        on_transfer_done(server, prefix)


def test_a_double_free_hidden_by_an_equal_leak_is_caught(busy):
    server = busy()
    table = server.groups[0].req_to_blocks["req-A"]
    table[1] = table[0]
    with pytest.raises(kvpool.DoubleReleaseError, match='twice by "req-A", in one call') as caught:
        server.abort("req-A")
    assert "finish_requests" in functions(caught.value, "released again")


def test_a_request_that_is_not_freed_is_named_as_it_ends(busy, monkeypatch):
    server = busy()
    monkeypatch.setattr(server.scheduler, "_free_request_blocks", lambda request: None)
    with pytest.raises(kvpool.OrphanError, match='3 blocks of "kv"') as caught:
        server.abort("req-A")
    assert caught.value.owner == "req-A"
    assert "allocate_slots" in functions(caught.value, "acquired")
    with pytest.raises(kvpool.OrphanError, match="req-A"):
        server.step()  # a broad `except` hides nothing


@pytest.mark.parametrize("connector", [False, True])
def test_a_finished_request_that_skips_its_clean_up_is_named_at_the_next_step(busy, connector):
    server = busy(connector=connector)
    server.scheduler._free_blocks = lambda request: None
    server.abort("req-A")
    with pytest.raises(kvpool.OrphanError) as caught:
        server.step()
    assert caught.value.owner == "req-A"


def test_a_request_that_falls_out_of_the_queues_is_named_at_the_next_step(busy):
    server = busy()
    server.scheduler.running.pop()
    with pytest.raises(kvpool.OrphanError, match="req-B"):
        server.step()


@pytest.mark.parametrize("caching", [True, False])
def test_a_leaked_mamba_state_is_named_as_its_request_ends(busy, caching):
    server = busy("hybrid", caching=caching)
    server.groups[1].free = server.groups[1].pop_blocks_for_free
    with pytest.raises(kvpool.OrphanError, match='1 block of "kv"') as caught:
        server.abort("req-A")
    assert caught.value.owner == "req-A"


def test_a_deferred_free_that_is_lost_is_named_at_the_next_step(busy):
    server = busy(overlap=True, connector=True)
    server.abort("req-A")
    server.scheduler.deferred_frees.clear()
    with pytest.raises(kvpool.OrphanError, match=r"req-A \(deferred free\)"):
        server.step()


def test_a_deferred_free_cannot_be_made_early(busy):
    server = busy(overlap=True, connector=True)
    blocks = server.blocks("req-A")
    server.abort("req-A")
    with pytest.raises(kvpool.DoubleReleaseError, match=r'"req-A \(deferred free\)" holds it'):
        on_transfer_done(server, blocks)


def test_a_copy_on_write_that_keeps_its_ends_is_named_at_the_next_step(start):
    server = start("hybrid-cow")
    server.scheduler._free_cow_retained_blocks = lambda blocks, fence: None
    server.submit("req-A", [1] * 85)
    assert any(server.step()[1] for _ in range(10))
    with pytest.raises(kvpool.OrphanError, match=r"req-A \(copy-on-write\)"):
        server.step()


def test_a_free_during_a_transfer_raises(busy):
    server = busy(connector=True)
    server.connector.ways = ["send"]
    server.abort("req-A")
    before = books(server)
    with pytest.raises(kvpool.InFlightError, match='"req-A" were freed during a connector'):
        server.manager.free(server.scheduler.requests["req-A"])
    assert books(server) == before


@pytest.mark.parametrize(
    ("way", "told"), [("send", "req-A"), ("offload", "references on 3 blocks")]
)
def test_a_hold_that_a_connector_never_ends_is_warned_of(busy, monkeypatch, way, told):
    monkeypatch.setenv("KVPOOL_WATCH_TIMEOUT", "0")
    server = busy(connector=True)
    server.connector.ways, server.network_up = [way], False
    blocks = server.blocks("req-A")
    server.abort("req-A")
    with pytest.warns(kvpool.StalledPinWarning, match=told) as warned:
        [server.step() for _ in range(3)]
    assert len(warned) == 1
    assert [block.ref_cnt for block in blocks] == [1, 1, 1]


def test_a_count_changed_behind_the_pool_is_noticed(busy):
    server = busy()
    block = server.blocks("req-A")[0]
    block.ref_cnt += 1
    server.abort("req-A")
    with pytest.raises(kvpool.CorruptionError, match=f"block {block.block_id} has a ref_cnt of 1"):
        server.step()


def test_log_mode_reports_each_fault_once_and_goes_on(busy, monkeypatch, caplog):
    monkeypatch.setenv("KVPOOL_WATCH", "log")
    server = busy()
    victim = server.blocks("req-B")[0]
    server.groups[0].req_to_blocks["req-A"][0] = victim
    server.abort("req-A")
    assert victim.ref_cnt == 1

    server.step()
    server.submit("req-A", [3] * 40, 5)
    for _ in server.serve([], load=1, aborts=0):
        pass

    logged = [record.message.split(":")[0] for record in caplog.records if record.name == "kvpool"]
    assert logged == ["kvpool.DoubleReleaseError", "kvpool.OrphanError"]
    (leak,) = server.scheduler.ledger.holders()
    assert (leak.id, leak.holdings[0].amount) == ("req-A", 1)
