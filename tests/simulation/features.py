"""What else a scheduler does to a running request: cache, fork, move, retract and send it."""

from rigs.pools import overwrite
from simulation.memory import MAX_LEN, Text
from simulation.scheduler import Request, Scheduler

from kvpool import InFlightError, PoolExhaustedError


class Features(Scheduler):
    def __init__(self, seed, strict):
        super().__init__(seed, strict)
        self.transfers = []

    def insert(self, request):
        full, window, state = request.leases
        checkpoint = None
        if request.done < self.page_size:
            return
        if request.done == request.planned and request.done % self.page_size == 0:
            try:
                checkpoint = state.fork(request.owner)
                self.operations += 1
            except PoolExhaustedError:
                self.seen["refused checkpoint"] += 1
        start = request.known if self.random() < 0.5 else 0
        request.known = request.done
        self.cache.insert(
            (full, window),
            request.text.ids[start : request.done],
            start=start,
            checkpoint=checkpoint,
            salt=request.salt,
            windows=self.pick(("all", "all", "last")),
        )
        self.operations += checkpoint is not None or request.weights == self.weights[request.salt]

    def capture(self, request):
        """A checkpoint behind the forwards in flight, which must then have run on the state."""
        if request.done == request.planned or request.planned % self.page_size:
            return
        if request.capture or request.drafting:
            return
        state = request.leases[2]
        self.states.verify(state.slot, request, max(request.done, request.captured))
        self.states.write(state.slot, request, request.planned)
        request.captured = request.planned
        try:
            request.capture = state.capture(request.owner)
            self.operations += 1
        except PoolExhaustedError:
            self.seen["refused checkpoint"] += 1

    def fork(self, parent):
        if parent.done != parent.planned or parent.done > MAX_LEN - 6:
            return
        text = Text(self.rng, parent.text.ids[: parent.done])
        self.texts[self.owners % len(self.texts)] = text
        child = Request(self.new_owner(), text, parent.salt, parent.weights)
        self.begin(child, lambda: tuple(lease.fork(child.owner) for lease in parent.leases))
        if not child.ended:
            self.operations += 2
            self.seen["fork"] += 1

    def move(self, request):
        """To another owner, with forwards and transfers in flight."""
        old, request.owner = request.owner, self.new_owner()
        self.hand_over(request, old)
        old.close()
        self.operations += 5
        self.seen["move"] += 1

    def hand_over(self, request, old):
        request.leases = tuple(lease.move_to(request.owner) for lease in request.leases)
        request.slot = request.slot.move_to(request.owner)
        request.capture = request.capture and request.capture.move_to(request.owner)

    def make_room(self, request):
        if self.random() < 0.5:
            self.retract(request)
        else:
            super().make_room(request)

    def retract(self, request):
        pinned = request.done != request.planned or any(t[1] is request for t in self.transfers)
        try:
            request.backup = self.host.save(request.owner, keep_shared=self.random() < 0.5)
        except InFlightError:
            assert pinned
            self.seen["save in flight"] += 1
        except PoolExhaustedError:
            self.verify(request)
            self.seen["refused save"] += 1
        else:
            assert not pinned
            self.seen["kept pages" if request.backup.kept else "save"] += 1
            self.operations += 1
            self.running.remove(request)
            self.retracted.append(request)

    def restore(self):
        if not self.retracted:
            return
        request = self.pick(self.retracted)
        try:
            request.leases = request.backup.restore()
        except PoolExhaustedError:
            assert not request.backup.released
            self.seen["refused restore"] += 1
            return
        self.operations += 1
        request.backup = None
        self.retracted.remove(request)
        self.running.append(request)
        self.verify(request)
        self.seen["restore"] += 1

    def send(self, request):
        full, window, _ = request.leases
        if request.done and len(self.transfers) < 3:
            pin = self.ledger.pin((full, window), "transfer")
            self.operations += 1
            self.transfers.append(
                (pin, request, request.done, full.committed_pages(), window.pages)
            )

    def deliver(self):
        """A transfer, in any order, reads its pages only now. Returns its pin."""
        index = int(self.random() * len(self.transfers))
        pin, request, tokens, full, window = self.transfers.pop(index)
        self.full.verify(full, request, tokens)
        self.window.verify(window, request, tokens)
        self.seen["transfer after the end" if request.ended else "transfer"] += 1
        return pin

    def end_transfer(self):
        if self.transfers:
            self.deliver().release()
            self.operations += 1

    def settle(self):
        while self.forwards or self.transfers:
            self.finish()
            self.end_transfer()

    def nap(self):
        """Everything leaves the device, which is then overwritten."""
        self.settle()
        for request in list(self.running):
            self.retract(request)
        for request in self.running + [r for r in self.retracted if r.backup.kept]:
            self.end(request, "a trainer needs the memory")
        keep = self.random() < 0.7
        self.ledger.sleep(keep_host_cache=keep)
        if not keep:
            self.weights = {salt: version + 1 for salt, version in self.weights.items()}
        self.lend_memory()
        self.ledger.wake()
        self.operations += 2
        self.seen["sleep"] += 1

    def lend_memory(self):
        overwrite(self.pools[:3])

    def update_weights(self):
        self.cache.clear()
        self.operations += 1
        self.weights = {salt: version + 1 for salt, version in self.weights.items()}
        self.seen["cache clear"] += 1

    def update_adapter(self):
        self.cache.forget(1)
        self.operations += 1
        self.weights[1] += 1
        self.seen["forgotten salt"] += 1
