"""Wrong frees of a request called `FAULT/victim`, and a note of each result that goes out."""

from unittest import mock

from sglang.srt.managers.scheduler_components import request_retirer

from tools.engines.sglang.rig.probes import Scheduler, around, say


def install():
    launched = [0]

    @around(Scheduler, "run_batch")
    def count(run, scheduler, *args, **kwargs):
        launched[0] = scheduler.forward_ct + 1
        return run(scheduler, *args, **kwargs)

    @around(Scheduler, "process_batch_result")
    def note(process, scheduler, batch, result):
        say(f"the tokens of pass {batch.forward_iter} go out")
        return process(scheduler, batch, result)

    @around(request_retirer.RequestRetirer, "release")
    def release_wrongly(release, retirer, req, *, checkpoint):
        fault, _, role = req.rid.partition("/")
        if role != "victim":
            return release(retirer, req, checkpoint=checkpoint)
        say(f"fault in {req.rid} after pass {launched[0]} was launched")
        tree = retirer.tree_cache
        allocator, rows = tree.token_to_kv_pool_allocator, tree.req_to_token_pool
        if fault == "twice":
            last = rows.req_to_token[req.kv.req_pool_idx, [req.kv.kv_allocated_len - 1]]
            release(retirer, req, checkpoint=False)
            return allocator.free_full(last)
        with mock.patch.object(allocator, "free_swa_segment"):
            return release(retirer, req, checkpoint=False)
