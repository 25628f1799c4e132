"""A scheduler that never imports torch, and two worker processes whose tensors differ.

The model is a stand-in for a hybrid. A token's KV is a hash of every id up to it, and so is the
state after it. Each pass checks all that it reads, so one wrong copy would stop the program.
"""

import multiprocessing
import sys
from dataclasses import dataclass
from itertools import accumulate
from multiprocessing.connection import Connection

import kvpool

BLOCKS, HOST_BLOCKS, PAGE = 12, 32, 4


@dataclass
class Row:
    """What a worker is told of one request in a step."""

    ids: list[int]
    start: int  # the tokens before it have been computed
    pages: list[int]
    slot: int


def work(rank: int, pipe: Connection) -> None:
    import torch

    if rank == 0:  # a tensor for each of two layers
        layers = [torch.full((BLOCKS + 1, PAGE, 8), -1.0) for _ in range(2)]
    else:  # three narrower layers, side by side in each block
        layers = list(torch.full((BLOCKS + 1, 3, PAGE, 2), -1).unbind(1))
    copier = kvpool.BlockCopier(layers, host_blocks=HOST_BLOCKS)

    def forward(row: Row) -> bool:
        hashes = list(accumulate(row.ids, lambda h, id: (31 * h + id) % 65_521, initial=0))
        is_right = True
        for number, layer in enumerate(layers, 1):
            is_right &= bool((layer[row.slot] == number * hashes[row.start]).all())
            layer[row.slot] = number * hashes[-1]
            for token, value in enumerate(hashes[1:]):
                kv = layer[row.pages[token // PAGE], token % PAGE]
                if token < row.start:
                    is_right &= bool((kv == number * value).all())
                else:
                    kv.fill_(number * value)
        return is_right

    for plan, rows in iter(pipe.recv, None):
        copier.run(plan)
        pipe.send(all(map(forward, rows)))


@dataclass(eq=False)
class Request:
    owner: kvpool.Owner
    ids: list[int]
    leases: tuple  # its sequence and its state


class Scheduler:
    def __init__(self, workers: list[Connection]) -> None:
        self.workers, self.ledger = workers, kvpool.Ledger()
        self.blocks = blocks = kvpool.Blocks(self.ledger, BLOCKS)
        self.host = blocks.host_store(HOST_BLOCKS)
        pools = blocks.kv_pool("attention", page_size=PAGE), blocks.state_pool("states")
        self.cache = kvpool.PrefixCache(*pools, host=self.host)
        self.running: list[Request] = []
        self.retracted: list[tuple[Request, kvpool.Backup]] = []

    def admit(self, name: str, prompt: list[int]) -> None:
        hit, owner = self.cache.probe(prompt), self.ledger.owner(name)
        print(f"{name}: {hit.tokens} tokens hit, {hit.on_host} from the host")
        self.running.append(Request(owner, prompt, self.cache.match(owner, prompt)))

    def make_room(self) -> None:
        """Extends each running request to its last token, and retracts the newest until all fit."""
        while True:
            leases = [(lease, len(r.ids)) for r in self.running for lease in r.leases]
            try:
                return self.ledger.extend([x for x, _ in leases], [n - x.tokens for x, n in leases])
            except kvpool.PoolExhaustedError:
                request = self.running.pop()
                self.retracted.append((request, self.host.save(request.owner)))
                print(f"{request.owner.id}: retracted")

    def step(self) -> None:
        self.make_room()
        rows = []
        for request in self.running:
            seq, state = request.leases
            rows.append(Row(request.ids, seq.committed, seq.pages, state.slot))
        plan = self.blocks.take_plan()  # after the step's last allocation
        if plan:
            print(f"  {plan}")
        with self.ledger.pin([request.owner for request in self.running], "forward"):
            for worker in self.workers:
                worker.send((plan, rows))
            if not all(worker.recv() for worker in self.workers):
                raise SystemExit("a worker read wrong bytes")
        for request, row in zip(self.running, rows, strict=True):
            self.ledger.commit(request.leases, len(row.ids) - row.start)

    def run(self, length: int) -> None:
        """Generates until every request has that many tokens, and caches each as it ends."""
        while self.running or self.retracted:
            if not self.running:
                request, backup = self.retracted.pop()
                request.leases = backup.restore()
                self.running.append(request)
                print(f"{request.owner.id}: restored")
            self.step()
            for request in list(self.running):
                if len(request.ids) < length:
                    request.ids.append(request.ids[-1] + 1)
                    continue
                seq, state = request.leases
                self.cache.insert([seq], request.ids, checkpoint=state)
                request.owner.retire("finished")
                self.running.remove(request)


def main() -> None:
    context = multiprocessing.get_context("spawn")
    pipes, processes = [], []
    for rank in range(2):
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=work, args=(rank, theirs), daemon=True))
        processes[-1].start()
        theirs.close()  # so that a worker's death is an EOFError here
        pipes.append(ours)

    scheduler = Scheduler(pipes)
    scheduler.admit("first turn", list(range(12)))
    scheduler.run(length=16)
    scheduler.admit("long prompt", list(range(100, 144)))  # it takes every block
    scheduler.run(length=44)
    scheduler.admit("neighbour", list(range(200, 218)))
    scheduler.admit("second turn", list(range(18)))
    scheduler.run(length=24)  # they grow until only one fits

    for pipe, process in zip(pipes, processes, strict=True):
        pipe.send(None)
        process.join()
    scheduler.ledger.check(live=[])
    assert "torch" not in sys.modules
    print("every byte was right")


if __name__ == "__main__":
    main()
