"""Faults around the radix tree of one server. A rid `FAULT/victim...` sets one off."""

import os
import time
from pathlib import Path
from unittest import mock

from sglang.srt.managers.scheduler_components import request_retirer
from sglang.srt.mem_cache import common
from sglang.srt.mem_cache.kv.alloc.demand import KVDemand
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache as Tree
from sglang.srt.session.streaming_session import StreamingSession

from tools.engines.sglang.rig.probes import Scheduler, around, say


def strikes(req, *faults):
    fault, _, role = req.rid.partition("/")
    if fault not in faults or not role.startswith("victim") or hasattr(req, "struck"):
        return None
    req.struck = True
    say(f"fault in {req.rid}")
    return fault


def has_lock(req, tree):
    """Until a pass of it is cached it may lock only the root, and losing that is no fault."""
    return req.lock is not None and not tree.is_root(req.lock.node)


def row_of(req, tree):
    return tree.req_to_token_pool.req_to_token[req.kv.req_pool_idx, : req.kv.kv_allocated_len]


def at_release():
    faults = ("leak", "double-free", "double-release", "crash", "hang")

    @around(request_retirer, "release_kv_cache")
    def release_wrongly(_, req, tree, **kwargs):
        release = common.release_kv_cache  # by its module, so that kvpool's hook is called
        of_locks = ("lock", "unlock-twice") if has_lock(req, tree) else ()
        fault = req.finished() and strikes(req, *faults, *of_locks)
        tokens, lock = row_of(req, tree).clone().long(), req.lock
        if fault == "lock":
            req.lock, kwargs["checkpoint"] = None, False
        if fault == "unlock-twice":
            kwargs["checkpoint"] = False
        if fault not in ("leak", "crash", "hang"):
            release(req, tree, **kwargs)
        if fault == "double-free":  # the whole row, though the tree has kept most of it
            tree.token_to_kv_pool_allocator.free(tokens)
        elif fault == "double-release":
            release(req, tree, **kwargs)
        elif fault == "unlock-twice":
            tree.unlock(lock)
        elif fault == "crash":
            raise KeyError("an unrelated bug")
        elif fault == "hang":
            time.sleep(600)


def at_retraction():
    @around(request_retirer.RequestRetirer, "retract")
    def keep_lock(retract, retirer, req, **kwargs):
        if has_lock(req, retirer.tree_cache) and strikes(req, "retracted-lock"):
            req.lock = None
        return retract(retirer, req, **kwargs)


def in_rows():
    @around(Tree, "_checkpoint_into_tree")
    def keep_row(checkpoint, tree, req, **kwargs):
        """The insert frees the request's copy of a prefix, and its row still points at that."""
        table = tree.req_to_token_pool

        def write_unless_changed(where, values):
            if (table.req_to_token[where] == values).all() or not strikes(req, "stale-row"):
                table.req_to_token[where] = values

        if req.finished():
            return checkpoint(tree, req, **kwargs)
        with mock.patch.object(table, "write", write_unless_changed):
            return checkpoint(tree, req, **kwargs)

    @around(Scheduler, "get_next_batch_to_run")
    def disturb(plan, scheduler, *args, **kwargs):
        tree, planned = scheduler.tree_cache, plan(scheduler, *args, **kwargs)
        batch = planned.batch_to_run
        for req in batch.reqs if batch and batch.forward_mode.is_decode() else ():
            if len(req.output_ids) >= 2 and req.kv.cache_protected_len:
                if strikes(req, "early-unlock"):
                    tree.unlock(req.lock)
                    req.lock = None
                elif strikes(req, "scribble"):
                    row_of(req, tree)[: tree.page_size] = 0
                elif strikes(req, "own-page"):  # which it will free
                    row_of(req, tree)[req.kv.cache_protected_len :] = 0
                elif strikes(req, "early-window"):
                    kv = scheduler.token_to_kv_pool_allocator
                    tree.release_swa(req.lock)
                    wanted = dict.fromkeys(kv.window_pool_names(), kv.size_swa)
                    tree.evict_for_alloc(KVDemand(window_tokens=wanted))
        for req in batch.reqs if batch and batch.forward_mode.is_extend() else ():
            if req.kv.cache_protected_len and strikes(req, "chunk"):
                row_of(req, tree)[: tree.page_size] = 0
        return planned


def in_evictions():
    """Set off by files: the tree forgets to free a page of one eviction, or those of every one."""
    once, always = (Path(os.environ["RIG_FOLDER"], name) for name in ("lose-a-page", "lose-all"))

    @around(Tree, "_drain_device_frees")
    def forget(drain, tree, frees):
        if always.exists():
            frees.clear()
        elif once.exists() and any(frees.values()):
            once.unlink()
            runs = next(runs for runs in frees.values() if runs)
            runs[0] = runs[0][tree.page_size :]
        return drain(tree, frees)


def in_sessions():
    """Set off by the session's id."""

    @around(StreamingSession, "release_session")
    def close_wrongly(close, sessions, id):
        if id.startswith(("session-prefix/victim", "session-leak/victim")):
            say(f"fault in {id}")
            if id.startswith("session-leak"):
                return None
            sessions.slots[id].kv.cache_protected_len = 0  # so it frees the tree's pages too
        return close(sessions, id)


def install():
    for faults in (at_release, at_retraction, in_rows, in_evictions, in_sessions):
        faults()
