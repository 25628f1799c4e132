"""Bugs of the kind that engines have, each set off by the name of a wave's `victim`."""

from unittest import mock

from sglang.srt.plugins.hook_registry import HookType, plugin_hook

from tools.engines.sglang.rig.recorder import SCHEDULER, listed, now, record

CHECKER = "sglang.srt.managers.scheduler_components.invariant_checker.SchedulerInvariantChecker."
stale = []


def own_tokens(req, tree):
    row = tree.req_to_token_pool.req_to_token[req.kv.req_pool_idx]
    return row[req.kv.cache_protected_len : req.kv.kv_allocated_len]


def double_free(release, req, tree):
    tokens = own_tokens(req, tree).clone()
    release(req, tree, checkpoint=False)
    tree.token_to_kv_pool_allocator.free_segment(tokens, start_pos=0)
    record("freed twice")


def stale_free(release, req, tree):
    stale.append((req, own_tokens(req, tree)[:1].clone()))
    release(req, tree, checkpoint=False)


def leak(release, req, tree):
    pass


def hidden_double_free(release, req, tree):
    """One page is freed in place of another, so every count comes out right."""
    tokens = own_tokens(req, tree)
    tokens[tree.page_size] = tokens[0]
    release(req, tree, checkpoint=False)


def leak_state(release, req, tree):
    with mock.patch.object(tree.token_to_kv_pool_allocator.state_slots, "free"):
        release(req, tree, checkpoint=False)


FAULTS = {f.__name__: f for f in (double_free, stale_free, leak, hidden_double_free, leak_state)}


@plugin_hook("sglang.srt.mem_cache.common.release_kv_cache", HookType.AROUND)
def release_wrongly(release, req, tree, *, checkpoint):
    if "victim" not in req.rid or now["wave"] not in FAULTS or not req.finished():
        return release(req, tree, checkpoint=checkpoint)
    record("fault")
    return FAULTS[now["wave"]](release, req, tree)


@plugin_hook("sglang.srt.mem_cache.common.discard_kv_cache_backup", HookType.AROUND)
def forget_backup(discard, req, tree):
    if now["wave"] != "leak_backup" or req.kv.retraction_backup is None:
        return discard(req, tree)
    return record("fault")


@plugin_hook(SCHEDULER + "process_batch_result")
def clean_up_late(result, scheduler, *args):
    tree = scheduler.tree_cache
    for req, token in stale[:]:
        if any(o.kv.holds_kv and token in own_tokens(o, tree) for o in listed(scheduler)):
            stale.clear()
            record("stale", rid=req.rid)
            tree.token_to_kv_pool_allocator.free(token)


@plugin_hook(CHECKER + "_check_idle_pools", HookType.AROUND)
def outlive_faults(check, checker):
    """SGLang's idle check stays on until the first fault, after which it would end the run."""
    if now["wave"] not in (*FAULTS, "leak_backup"):
        check(checker)
