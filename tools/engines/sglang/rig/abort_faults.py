"""Faults that SGLang's prefill server has had, put back. A rid `FAULT/victim` sets one off."""

import os
import time
from pathlib import Path

from sglang.srt.disaggregation.prefill import PrefillBootstrapQueue
from sglang.srt.disaggregation.utils import prepare_abort
from sglang.srt.managers.io_struct import AbortReq
from sglang.srt.mem_cache.common import release_kv_cache

from tools.engines.sglang.rig.probes import MooncakeTransferEngine, Scheduler, around, say


def named(reqs, *starts):
    return [req for req in reqs if req.rid.startswith(starts)]


def stall_writes():
    """A write waits for as long as the server's folder has a file called `stall`."""
    flag = Path(os.environ["RIG_FOLDER"], "stall")

    @around(MooncakeTransferEngine, "batch_transfer_sync")
    def stalled(write, *args, **kwargs):
        if flag.exists():
            say(f"a write stalls for {flag.read_text()}")
        while flag.exists():
            time.sleep(0.01)
        return write(*args, **kwargs)


def unretired():
    @around(Scheduler, "process_batch_result_disagg_prefill")
    def abort_during_the_pass(process, scheduler, batch, result):
        for req in named(batch.reqs, "unretired/"):
            scheduler.abort_request(AbortReq(rid=req.rid))
        return process(scheduler, batch, result)

    @around(Scheduler, "_retire_aborted_prefill_result")
    def only_answer(retire, scheduler, req):
        if req.rid != "unretired/victim":
            return retire(scheduler, req)
        say(f"fault in {req.rid}")
        req.update_finish_state()
        req.disagg_kv_sender.abort()
        return True


def exception():
    @around(Scheduler, "process_batch_result_disagg_prefill")
    def swallow(process, scheduler, batch, result):
        if not named(batch.reqs, "exception/victim"):
            return process(scheduler, batch, result)
        return say("fault in exception/victim")


def grammar():
    """A grammar rejects the first token, and its handler frees the KV that is being sent."""
    freed = set()

    @around(Scheduler, "process_disagg_prefill_transfer_queue")
    def reject_token(process, scheduler):
        for req in named(scheduler.disagg_prefill_transfer_queue, "grammar"):
            if not req.finished():
                prepare_abort(req, "the grammar rejected a token", status_code=500)
                if req.rid.endswith("/victim"):
                    say(f"fault in {req.rid}")
                    freed.add(req)
                    release_kv_cache(req, scheduler.tree_cache, checkpoint=False)
        return process(scheduler)

    @around(Scheduler, "_release_transferred_req")
    def release_unguarded(release, scheduler, req):
        if req in freed and req.rid.startswith("grammar-twice"):
            release_kv_cache(req, scheduler.tree_cache, checkpoint=True)
        return release(scheduler, req)


def pause():
    """A pause merges the last prefill batch into the running batch, which nothing filters."""
    launched = []

    @around(Scheduler, "run_batch")
    def remember(run, scheduler, batch, *args, **kwargs):
        launched[:] = batch.reqs
        return run(scheduler, batch, *args, **kwargs)

    @around(Scheduler, "pause_generation")
    def merge(call, scheduler, order):
        call(scheduler, order)
        for req in launched:
            say(f"paused during {req.rid}")
            if req.rid == "pause/victim":
                say(f"fault in {req.rid}")
                scheduler.running_batch.reqs.append(req)


def one_stage_drops():
    @around(PrefillBootstrapQueue, "add")
    def drop(add, queue, req, *args, **kwargs):
        add(queue, req, *args, **kwargs)
        if queue.pp_rank == 1 and req.rid == "stage/victim":
            say(f"fault in {req.rid}")
            prepare_abort(req, "aborted")
            queue.request_retirer.release(req, checkpoint=False)


def install():
    for fault in (stall_writes, unretired, exception, grammar, pause, one_stage_drops):
        fault()
