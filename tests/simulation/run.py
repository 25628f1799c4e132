"""The seeded loop: moves by their weights, a recount now and then, and empty pools at the end."""

import contextlib
import logging

from simulation.watched import Watched

MOVES = {
    "launch": 900,
    "finish": 500,
    "admit": 130,
    "restore": 40,
    "end_transfer": 60,
    "abort_retracted": 3,
    "fail_forward": 4,
    "update_weights": 1,
    "update_adapter": 3,
    "release_pin_twice": 1,
    "drop_pin": 1,
    "nap": 2,
    "end_send": 10,
}
MOVES_ON_A_REQUEST = {
    "insert": 150,
    "capture": 100,
    "send": 40,
    "move": 40,
    "retract": 15,
    "fork": 10,
    "abort": 15,
    "take_block": 30,
    "free_block": 10,
    "send_block": 15,
    "release_twice": 1,
    "use_after_release": 1,
    "share_uncommitted": 1,
    "cache_under_another_salt": 1,
    "fork_a_capture_that_is_ahead": 5,
    "drop_owner": 1,
    "unlist_owner": 1,
}


class Simulation(Watched):
    flags = ""

    def __init__(self, seed, strict=False):
        super().__init__(seed, strict)
        self.seed = seed
        self.moves = [
            (getattr(type(self), name), name in MOVES_ON_A_REQUEST)
            for name, weight in (MOVES | MOVES_ON_A_REQUEST).items()
            for _ in range(weight)
        ]

    def run_to(self, operations):
        with self.reporting():
            while self.operations < operations:
                for _ in range(8):
                    for move, takes_request in self.rng.choices(self.moves, k=64):
                        if not takes_request:
                            move(self)
                        elif self.running:
                            move(self, self.pick(self.running))
                    self.ledger.check(self.live())
                self.recount()

    def recount(self):
        self.ledger.audit()
        self.recount_blocks()
        self.recount_memory()
        assert self.slots.usage().held == len(self.running) + len(self.retracted)

    def recount_memory(self):
        for i, pool in enumerate(self.pools[:2]):
            pages = {page for request in self.running for page in request.leases[i].pages}
            kept = sum(request.backup.kept for request in self.retracted)
            assert 0 <= pool.usage().held - len(pages - {0}) <= kept
        captures = sum(request.capture is not None for request in self.running)
        assert self.states.pool.usage().held == len(self.running) + captures

    def shut_down(self):
        with self.reporting():
            for request in self.running + self.retracted:
                self.end(request, "shutting down")
            self.settle()
            self.update_weights()
            self.ledger.check([])
            self.recount()
            assert not self.ledger.holders()
            for pool in self.pools:
                assert pool.usage().free == pool.usage().capacity, f"{pool.name} lost units"

    @contextlib.contextmanager
    def reporting(self):
        # Each dropped handle is logged, and a long run drops a hundred thousand.
        logger = logging.getLogger("kvpool")
        disabled, logger.disabled = logger.disabled, True
        try:
            yield
        except Exception as error:
            strict = " --strict" if self.ledger.strict else ""
            error.add_note(
                f"to repeat: PYTHONPATH=tests python -m simulation --seed {self.seed}"
                f" --operations {self.operations + 1}{strict}{self.flags}"
            )
            raise
        finally:
            logger.disabled = disabled
