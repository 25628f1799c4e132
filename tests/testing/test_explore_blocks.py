"""The fault explorer on a scheduler whose memory is with its workers."""

import pytest
from rigs.sharing import ids
from rigs.workers import Cluster

import kvpool
from kvpool.testing import ExplorationError, explore


def test_whichever_call_fails_it_plans_nothing_and_can_be_made_again(device):
    failed, totals = [], set()

    def serve(ledger):
        c, work = Cluster(device, ledger=ledger), []

        def retried(call, *arguments):
            work.append(c.step())
            try:
                return call(*arguments)
            except kvpool.PoolExhaustedError as error:
                failed.append(error.pool.name)
                assert c.step() == {}
                return call(*arguments)

        def prefill(owner, tokens):
            leases = retried(c.cache.match, owner, ids(tokens))
            start = leases[0].committed
            retried(ledger.extend, leases, tokens - start)
            work.append(c.step())
            assert c.have(leases, ids(start))
            c.forward(leases, ids(tokens), start)
            ledger.commit(leases, tokens - start)
            return leases

        with c.owner() as first:
            c.insert(prefill(first, 8), ids(8))
        with c.owner() as crowd:
            retried(ledger.alloc, crowd, *[c.states] * 32)
        with c.owner() as req, c.owner() as sample:
            for lease in prefill(req, 11):
                retried(lease.fork, sample)
            leases = retried(retried(c.host.save, sample).restore)
            retried(leases[-1].capture, sample)
            work.append(c.step())
            assert c.have(leases, ids(11))
        totals.add(repr(work))
        c.finish()

    assert explore(serve) == len(failed) >= 12
    assert "host" in failed
    assert len(totals) == 1


def test_a_scheduler_that_drops_the_plan_of_a_failed_step_is_found(device):
    def serve(ledger):
        c = Cluster(device, ledger=ledger)
        for _ in range(2):
            with c.owner() as req:
                try:
                    c.states.alloc(req)
                    c.full.alloc(req, 8)
                except kvpool.PoolExhaustedError:
                    c.blocks.take_plan()
            c.step()

    with pytest.raises(ExplorationError, match="one was skipped") as caught:
        explore(serve)
    assert caught.value.call == 2
