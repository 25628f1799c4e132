"""The books' work that `make bench` has no peer for."""

from functools import partial

import pytest

import kvpool
from bench.compare.contenders import kvpool_
from bench.compare.work import Case


def test_decode_step_with_csr_tables(measure, device):
    work = kvpool_.decode_step(Case("decode_step", tokens=1024, device=device), "csr")
    steps = kvpool_.STEPS
    group = f"decode step, 256 requests, {device}"
    measure(group, "csr", partial(work.run, steps), calls=steps, device=device)


@pytest.mark.parametrize("pins", [800, 8000])
def test_retire_under_many_pins(measure, pins):
    ledger = kvpool.Ledger()
    kv = kvpool.KVPool(ledger, kvpool.KVSpec(1, 1, 8), pages=pins, page_size=16, device="meta")

    def run():
        with ledger.owner("req") as req:
            seq, held = kv.alloc(req, 0), []
            for _ in range(pins):
                seq.extend(16)
                held.append(ledger.pin([seq], "chunk"))
        for pin in held:
            pin.release()

    measure("a pin on each chunk of one sequence, then retire", f"{pins} pins", run)
