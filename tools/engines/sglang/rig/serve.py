"""Starts a real engine, sends it the job's waves, and records the answers."""

import itertools
import json
import multiprocessing
import os
import pkgutil
import site
import time

rooms = itertools.count(1)


def detach(job):
    os.setsid()
    with open(job["log"], "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.environ.update(job["env"])
    if not job["spawn"]:
        fork_only()


def fork_only():
    """SGLang spawns its processes, and each then spends half a minute on imports."""
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *args, **kwargs: None


def http(job):
    """A whole server, after the job's changes to SGLang, each named as `module:function`."""
    from sglang.srt.entrypoints import http_server
    from sglang.srt.server_args import ServerArgs

    detach(job)
    http_server._freeze_gc_after_server_warmup = lambda args: None  # it takes ten seconds
    for name in job["changes"]:
        pkgutil.resolve_name(f"{__package__}.{name}")()
    http_server.launch_server(ServerArgs(**job["engine"]))


def main(job):
    import sglang

    detach(job)
    site.addsitedir(job["folder"])  # where the rig is installed as a plugin
    engine = sglang.Engine(**job["engine"])
    try:
        for wave in job["waves"]:
            while wave["flush"] and not engine.flush_cache().success:
                time.sleep(0.1)  # the last step of the wave before is still in flight
            events = list(send(engine, wave, "disaggregation_mode" in job["engine"]))
            with open(os.environ["RIG_EVENTS"], "a") as file:
                file.writelines(json.dumps(e | {"wave": wave["name"]}) + "\n" for e in events)
    finally:
        engine.shutdown()


def send(engine, wave, disaggregated):
    from fastapi import HTTPException

    prompts, lengths = zip(*wave["requests"].values(), strict=True)
    sampling = {"temperature": 0, "ignore_eos": True} | wave["sampling"]
    peer = {}
    if disaggregated:
        peer["bootstrap_host"] = ["127.0.0.1"] * len(prompts)
        peer["bootstrap_port"] = [29700] * len(prompts)
        peer["bootstrap_room"] = [next(rooms) for _ in prompts]
    try:
        answers = engine.generate(
            input_ids=list(prompts),
            sampling_params=[sampling | {"max_new_tokens": length} for length in lengths],
            rid=[f"{wave['name']}/{name}" for name in wave["requests"]],
            **peer,
        )
    except (HTTPException, ValueError) as error:
        yield {"kind": "failure", "text": str(error)}
        return
    for answer in answers:
        info = answer["meta_info"]
        event = {"kind": "answer", "rid": info["id"], "tokens": answer["output_ids"]}
        event["end"] = info["finish_reason"]["type"]
        yield event | {key: info.get(key, 0) for key in ("cached_tokens", "num_retractions")}
