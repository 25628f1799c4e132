"""A correct scheduler's main loop. `operations` counts the calls that change the books."""

from collections import Counter, deque
from random import Random

from simulation.memory import MAX_ROWS, Pages, States, Text

import kvpool
from kvpool import PoolExhaustedError


class Request:
    """`done` tokens are committed, and forwards in flight take it to `planned`."""

    done = planned = captured = 0
    known = 0  # the ids that its leases were last inserted under
    backup = capture = None
    blocks = ()
    ended = drafting = spoiled = matched = False

    def __init__(self, owner, text, salt, weights):
        self.owner, self.id = owner, owner.id
        self.text, self.salt, self.weights = text, salt, weights
        # A hit across a salt or an update of the weights reads as wrong bytes.
        keys = text.sums + (weights * 4 + (salt or 0))
        self.keys, self.values = keys.data, (~keys).data


class Scheduler:
    def __init__(self, seed, strict):
        self.rng = rng = Random(seed)
        self.random = rng.random
        self.ledger = ledger = kvpool.Ledger(strict=strict)
        self.metadata, self.seen = {}, Counter()
        self.make_memory(roomy_host=seed % 4 == 3)
        self.slots = kvpool.SlotPool(ledger, slots=6, name="metadata")
        self.cache = kvpool.PrefixCache(
            self.full.pool, self.window.pool, self.states.pool, host=self.host if seed % 2 else None
        )
        self.pools = self.full.pool, self.window.pool, self.states.pool, self.slots, self.host
        self.texts = [Text(rng)] * 6
        self.running, self.retracted, self.forwards = [], [], deque()
        self.operations = self.owners = 0
        self.weights = {None: 0, 1: 0}  # the version of the model, and of one adapter

    def make_memory(self, roomy_host):
        ledger, rng = self.ledger, self.rng
        self.page_size = size = rng.choice([2, 3, 4])
        self.full = Pages(ledger, "full", rng.randint(80, 110) // size, size)
        self.window = Pages(ledger, "window", rng.randint(60, 80) // size, size, rng.randint(3, 9))
        self.states = States(ledger, rng.randint(5, 7))
        self.host = kvpool.BackupStore(ledger, capacity_bytes=4500 if roomy_host else 1500)

    def pick(self, items):
        return items[int(self.random() * len(items))]

    def new_owner(self):
        self.owners += 1
        self.operations += 1
        return self.ledger.owner(self.owners)

    def end(self, request, reason):
        assert request.owner.retire(reason)
        self.operations += 1
        self.forget(request)

    def forget(self, request):
        request.ended = True
        (self.retracted if request.backup else self.running).remove(request)

    def verify(self, request):
        full, window, state = request.leases
        assert full.committed == window.committed == state.committed == request.done
        assert self.metadata[request.slot.slot] == request.id
        self.full.verify(full.pages, request, request.done)
        self.window.verify(window.pages, request, request.done)
        self.states.verify(state.slot, request, max(request.done, request.captured))

    def begin(self, request, acquire):
        """Runs the request if `acquire` and a metadata slot can both be had."""
        self.running.append(request)
        try:
            request.slot = self.slots.alloc(request.owner)
            self.operations += 1
            request.leases = acquire()
        except PoolExhaustedError:
            self.seen["refused admission"] += 1
            return self.end(request, "no room")
        self.operations += 1
        self.metadata[request.slot.slot] = request.id
        request.done = request.planned = request.leases[0].committed
        request.known = 0
        self.verify(request)

    def admit(self):
        if len(self.running) > 4:
            return
        text, salt = self.pick(self.texts), self.pick((None, None, None, 1))
        request = Request(self.new_owner(), text, salt, self.weights[salt])
        if self.random() < 0.2:
            wants = (self.full.pool, 0), (self.window.pool, 0), self.states.pool
            return self.begin(request, lambda: self.ledger.alloc(request.owner, *wants))
        prompt, request.matched = text.ids[: text.prompt], True
        options = {"salt": salt, "limit": self.pick((None, None, None, 9))}
        hit, on_host, *_ = self.cache.probe(prompt, **options)
        self.begin(request, lambda: self.cache.match(request.owner, prompt, **options))
        if hit and not request.ended:
            assert request.done == hit < len(prompt)
            self.seen["host hit" if on_host else "cache hit"] += 1

    def grow(self, request):
        """Makes room for a chunk, a token or a few drafts, and returns the forward's row."""
        start, text = request.planned, request.text
        if request.drafting or start == len(text.ids):
            return None
        valid = stop = start + 1
        if start < text.prompt:
            pages = start // self.page_size + 1 + (self.random() < 0.3)
            valid = stop = min(pages * self.page_size, text.prompt)
        elif start == request.done and self.random() < 0.2:
            stop += 3
            valid = min(start + 1 + int(self.random() * 4), len(text.ids))
        full, window, state = request.leases
        digest = self.ledger.digest()
        try:
            # A draft's pass keeps the state of the tokens that were accepted, and no others.
            self.ledger.extend(request.leases, (stop - start, stop - start, valid - start))
        except PoolExhaustedError:
            assert self.ledger.digest() == digest
            assert full.tokens == window.tokens == state.tokens == start
            self.seen["refused growth"] += 1
            return self.make_room(request)
        self.operations += 1
        request.planned, request.drafting = stop, valid < stop
        return request, start, valid, stop, full.pages, window.pages, state.slot

    def make_room(self, request):
        self.end(request, "out of memory")

    def launch(self):
        if not self.running:
            return self.admit()
        if len(self.forwards) > 2:
            self.finish()
        if self.random() < 0.9:
            row = self.running and self.grow(self.pick(self.running))
            rows = [row] if row else []
        else:
            batch = self.rng.sample(self.running, min(len(self.running), MAX_ROWS))
            rows = [row for request in batch if (row := self.grow(request))]
            counts = [stop - start for _, start, _, stop, *_ in rows]
            self.full.verify_tables([row[0].leases[0] for row in rows], counts)
            self.window.verify_tables([row[0].leases[1] for row in rows], counts)
        if rows:
            self.forwards.append((self.ledger.pin([row[0].owner for row in rows], "step"), rows))
            self.operations += 1

    def finish(self, failed=False):
        """The oldest forward runs only now, on the units it was given, whoever has ended since."""
        if not self.forwards:
            return
        pin, rows = self.forwards.popleft()
        states = self.states
        for request, start, valid, stop, full, window, slot in rows:
            if failed or request.spoiled:
                request.spoiled, valid = True, start
                states.spoil(slot)
            else:
                if self.random() < 0.15:
                    self.full.verify(full, request, start)
                    self.window.verify(window, request, start)
                if valid > request.captured:
                    states.verify(slot, request, start)
                    states.write(slot, request, valid)
            self.full.write(full, request, start, valid, stop)
            self.window.write(window, request, start, valid, stop)
            if request.ended:
                self.ledger.commit(request.leases, stop - start)
                self.seen["late result"] += 1
            elif failed:
                self.end(request, "the forward failed")
                self.seen["failed forward"] += 1
            else:
                self.accept(request, valid)
        pin.release()
        self.operations += 1

    def accept(self, request, valid):
        full, window, state = request.leases
        count, request.done = valid - request.done, valid
        if self.random() < 0.3:
            self.ledger.commit(request.leases, count)
            self.operations += 1
        else:
            full.commit(count)
            window.commit(count)
            state.commit(count)
            self.operations += 3
        if request.drafting:
            full.rollback()
            window.truncate(valid)
            self.operations += 2
            request.planned, request.drafting = valid, False
            self.seen["rejected draft"] += 1
        if request.capture:
            self.commit_capture(request, count)
        if valid == len(request.text.ids):
            self.verify(request)
            self.complete(request)

    def commit_capture(self, request, count):
        """It is cached once the forwards that it was queued behind have proved valid."""
        request.capture.commit(count)
        self.operations += 1
        if request.capture.committed == request.capture.tokens:
            capture, request.capture = request.capture, None
            self.states.verify(capture.slot, request, request.done)
            self.seen["capture"] += 1
            salt = None if request.matched else request.salt
            self.cache.insert(
                request.leases[:2], request.text.ids[: request.done], checkpoint=capture, salt=salt
            )

    def complete(self, request):
        self.seen["completion"] += 1
        if self.random() < 0.5:
            return self.end(request, "finished")
        for lease in request.owner.leases:
            lease.release()
        request.owner.close()
        self.operations += 5
        self.forget(request)
