"""`vllm serve` with kvpool's scheduler, asked over loopback."""

import os
import re
import sys

from tools.engines.vllm.rig import models
from tools.engines.vllm.rig.serve import Served

FACTS = "Paris is the capital of France. Berlin is the capital of Germany. " * 3


def test_it_gives_transformers_tokens_and_its_metrics_and_ends_without_a_report(tmp_path):
    with Served(
        models.SMOL,
        tmp_path,
        8100,
        {"VLLM_SERVER_DEV_MODE": "1"},
        scheduler_cls="kvpool.integrations.vllm.PoolScheduler",
        additional_config={"kvpool": {"host_memory": "128MiB"}},
        num_gpu_blocks_override=16,
        enable_prompt_tokens_details=True,
    ) as server:
        server.wait_until_up()

        def ask(city, **fields):
            prompt = f"{FACTS}{city} is the capital of"
            reply = server.complete(prompt, 6, return_token_ids=True, **fields).json()
            (choice,) = reply["choices"]
            assert choice["token_ids"] == models.answer(models.SMOL, choice["prompt_token_ids"], 6)
            hit = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
            return re.match(r" \w+", choice["text"])[0], hit

        assert ask("Madrid") == (" Spain", 0)
        assert ask("Tokyo") == (" Japan", 32)
        assert ask("Tokyo", cache_salt="tenant") == (" Japan", 0)
        server.wait_until(lambda: server.metric("vllm:prefix_cache_queries_total") > 3 * 32)
        assert server.metric("vllm:prefix_cache_hits_total") == 32
        server.wait_until(lambda: server.metric("kvpool_prefix_hit_tokens_total") == 32)
        server.wait_until(lambda: server.metric("kvpool_units", state="cached"))
        assert server.metric("kvpool_violations_total") == 0
        server.complete(list(range(100, 320)), 1)  # which takes the device
        server.complete(list(range(400, 440)), 1)
        assert ask("Oslo") == (" Norway", 32)
        server.wait_until(lambda: server.metric("kvpool_host_hit_tokens_total") == 32)
        assert server.metric("kvpool_host_bytes_total", direction="out") == 32 * 46080
        server.post("reset_prefix_cache")
        assert ask("Tokyo") == (" Japan", 0)

        with server.complete(FACTS, 170, ignore_eos=True, stream=True):
            server.wait_until(lambda: server.metric("vllm:kv_cache_usage_perc") > 0)
        server.wait_until(
            lambda: server.metric("vllm:kv_cache_usage_perc") == 0
        )  # the client has left

        with server.complete(FACTS, 8, ignore_eos=True, stream=True) as in_flight:
            events = in_flight.iter_lines()
            next(events)
            books = server.stop()
            assert b"data: [DONE]" in events
    assert books["violation_counts"] == {}
    assert books["holders"] == []
    # The environment and the checkout may well lie in folders named kvpool.
    log = server.log
    for folder in sys.prefix, os.getcwd():
        log = log.replace(f"{folder}/", "")
    assert not re.findall(r".*(?:kvpool(?!\.integrations\.vllm\.PoolScheduler)|Traceback).*", log)
