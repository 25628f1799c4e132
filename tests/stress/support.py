"""A small engine on real memory, and a way to run what might crash."""

import ctypes
import functools
import gc
import logging
import os
import signal
import sys
import traceback

import torch
from rigs.pools import Pools

import kvpool

KV = kvpool.KVSpec(layers=2, heads=2, head_dim=4, dtype=torch.float32)
STATE = kvpool.StateSpec(layers=1, tensors={"ssm": ((5,), torch.float32)})


class World(Pools):
    """One of everything, with pages of four tokens."""

    def __init__(self, strict=None, *, pages=64, on_violation=None):
        self.ledger = ledger = kvpool.Ledger(strict=strict, on_violation=on_violation)
        self.kv = kvpool.KVPool(ledger, KV, pages=pages, page_size=4)
        self.mamba = kvpool.StatePool(ledger, STATE, slots=pages // 2)
        self.rows = kvpool.SlotPool(ledger, slots=pages // 2, name="rows")
        self.host = kvpool.BackupStore(ledger, capacity_bytes=1 << 16)
        self.cache = kvpool.PrefixCache(self.kv)
        self.tables = kvpool.PageTables(self.kv, max_seqs=4, max_len=64, max_new_tokens=64)
        self.pools = self.kv, self.mamba, self.rows, self.host

    def serve(self, owner_id):
        """A request's whole life, through most of the library."""
        with self.ledger.owner(owner_id) as req:
            (seq,) = self.cache.match(req, list(range(9)))
            state, _ = self.ledger.alloc(req, self.mamba, self.rows)
            new = 9 - seq.tokens
            self.ledger.extend([seq, state], new)
            with self.ledger.pin([req], "forward"):
                step = self.tables.fill([seq], new)
                for layer in range(KV.layers):
                    self.kv.write(layer, step.locations, *torch.ones(2, new, 2, 4))
                self.ledger.commit([seq, state], new)
            self.cache.insert([seq], list(range(9)))
            seq.fork(req).release()
            seq, state = self.host.save(req).restore()
            assert len(seq.pages) == 3
            assert req.leases[-2:] == (seq, state)
            assert any(holder.id == owner_id for holder in self.ledger.holders())

    def assert_all_returned(self):
        self.ledger.audit()
        assert self.ledger.holders() == []
        assert self.is_empty()

    def reclaim(self):
        try:
            self.ledger.check()
        except kvpool.OrphanError as error:
            error.reclaim(pins=True)


def forked(test):
    """Runs a test in a child, so that a crash fails it alone and its settings die with it."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        if pid := os.fork():
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            assert code == 0, f"the child ended with {code}: see its stderr"
            return
        code = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(300)  # a deadlock must not hang the suite
            gc.freeze()  # or each collection would walk all of torch
            torch.set_num_threads(1)  # the parent's OpenMP threads do not exist here
            logging.getLogger("kvpool").propagate = False
            logging.getLogger("kvpool").addHandler(logging.NullHandler())
            unraisable = []
            sys.unraisablehook = lambda lost: unraisable.append(repr(lost.exc_value))
            test(*args, **kwargs)
            assert not unraisable
            code = 0
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stderr.flush()
            os._exit(code)

    return run


def process_bytes(field):
    """A line of /proc/self/status, such as VmRSS."""
    # Or what earlier tests freed would stay resident, and be reused without showing.
    ctypes.CDLL(None).malloc_trim(0)
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith(field))
