"""The same scheduler and the same faults, on one Blocks whose pools' pages differ."""

from rigs.workers import work_in
from simulation.run import Simulation
from simulation.workers import Pages, States, Workers

import kvpool


class Planned(Simulation):
    flags = " --workers"

    def make_memory(self, roomy_host):
        rng = self.rng
        full, window, self.page_size = rng.choice([(4, 2, 4), (2, 4, 4), (3, 2, 6), (3, 3, 3)])
        self.blocks = kvpool.Blocks(self.ledger, rng.randint(50, 80) // full + 50 // window)
        self.host = self.blocks.host_store(150 if roomy_host else 35)
        self.workers = Workers(self.blocks, self.host, self.ledger.strict, self.seen)
        self.full = Pages(self.workers, "full", full)
        self.window = Pages(self.workers, "window", window, rng.randint(3, 9))
        self.states = States(self.workers)

    def lend_memory(self):
        self.workers.lend_memory()

    def refused(self, kind, call, *arguments):
        for _ in range(2):  # a copy that waited for the first plan is in the second
            self.workers.current()
        super().refused(kind, call, *arguments)
        assert not self.blocks.take_plan()

    def pages_of(self, request):
        """With the numbers of their writes, which tell two computations of a token apart."""
        pairs = zip((self.full, self.window), request.leases, strict=False)
        return [pages.read(seq.pages, request.done).tolist() for pages, seq in pairs]

    def retract(self, request):
        saved = self.pages_of(request)
        blocks = sum(len(set(seq.pages) - {0}) for seq in request.leases[:2]) + 1
        super().retract(request)
        if request.backup:
            request.saved = saved
            self.workers.current()
            copied = work_in(self.workers.last).get("saved", 0)
            if copied + request.backup.kept < blocks:
                self.seen["backup that refers"] += 1

    def verify(self, request):
        super().verify(request)
        if saved := vars(request).pop("saved", None):
            assert self.pages_of(request) == saved, "restored another computation"

    def recount_memory(self):
        held = {page for r in self.running for seq in r.leases[:2] for page in seq.pages} - {0}
        states = sum(1 + (request.capture is not None) for request in self.running)
        kept = sum(request.backup.kept for request in self.retracted)
        assert 0 <= self.blocks.usage().held - len(held) - states <= kept
        self.workers.current()
        if self.workers.last:
            self.refused(ValueError, self.workers.copiers[0].run, self.workers.last)
            self.seen["repeated plan"] += 1
