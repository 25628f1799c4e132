import pytest
from simulation.planned import Planned
from simulation.run import Simulation

import kvpool

EVENTS = {
    *("cache hit", "cache clear", "fork", "move", "restore", "rejected draft", "completion"),
    *("abort", "abort in flight", "abort on the host", "late result", "failed forward"),
    *("transfer", "transfer after the end", "save in flight", "capture", "forgotten salt"),
    *(f"refused {call}" for call in ("admission", "growth", "checkpoint", "save", "restore")),
    *("DoubleReleaseError", "UseAfterReleaseError", "UncommittedError", "ValueError"),
    *("host hit", "save", "kept pages", "sleep"),
    *("dropped owner", "unlisted owner", "dropped pin"),
    *("shared block", "free under a send", "send after the end", "InFlightError"),
}


@pytest.mark.parametrize("strict", [False, True], ids=["plain", "strict"])
def test_every_fault_at_once_loses_no_unit_and_no_byte(strict):
    seen = set()
    for seed in range(8):
        simulation = Simulation(seed, strict)
        simulation.run_to(8000 if strict else 25_000)
        simulation.shut_down()
        seen |= simulation.seen.keys()
    assert seen == EVENTS


@pytest.mark.parametrize("strict", [False, True], ids=["plain", "strict"])
def test_workers_that_run_the_plans_have_the_same_bytes_through_every_fault(strict):
    seen = set()
    for seed in range(8):
        simulation = Planned(seed, strict)
        simulation.run_to(5000)
        simulation.shut_down()
        seen |= simulation.seen.keys()
    assert seen == EVENTS | {"repeated plan", "backup that refers", "late copy"}


@pytest.mark.parametrize("kind", [Simulation, Planned])
def test_a_seed_repeats_its_run(kind):
    def digest(seed):
        simulation = kind(seed)
        simulation.run_to(5000)
        digest = simulation.ledger.digest()
        simulation.shut_down()
        return digest

    assert digest(1) == digest(1) != digest(2)


def test_a_forgotten_owner_fails_the_run_and_names_its_seed():
    simulation = Simulation(41)
    simulation.run_to(1000)
    with simulation.ledger.owner("stranger") as stranger:
        simulation.full.pool.alloc(stranger, 0)
        with pytest.raises(kvpool.OrphanError, match="stranger") as caught:
            simulation.shut_down()
    assert "--seed 41 " in caught.value.__notes__[0]
