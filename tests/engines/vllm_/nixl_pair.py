"""A prefill and a decode server on kvpool's books, with vLLM's NIXL connector between them."""

import contextlib

import pytest

from tools.engines.vllm.rig import models
from tools.engines.vllm.rig.serve import Served

LEASE = 6  # seconds for which the prefill server keeps blocks that nobody fetches


def serve(model, folder, number, overlap):
    return Served(
        model,
        folder,
        8200 + number,
        {
            "NIXL_TELEMETRY_ENABLE": "n",
            "UCX_TLS": "tcp",
            "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(8300 + number),
        },
        scheduler_cls=f"kvpool.integrations.vllm.{'Async' * overlap}PoolScheduler",
        async_scheduling=overlap,
        skip_tokenizer_init=True,
        enable_prefix_caching=True,
        kv_transfer_config={
            "kv_connector": "NixlConnector",
            "kv_role": "kv_consumer" if number else "kv_producer",
            "kv_buffer_device": "cpu",
            "kv_load_failure_policy": "recompute",
            "kv_connector_extra_config": {"kv_lease_duration": LEASE},
        },
    )


@pytest.mark.parametrize(
    ("model", "overlap"), [("attention", True), ("window", False), ("mamba2", True)]
)
def test_kv_crosses_and_both_sides_end_with_clean_books(tmp_path, model, overlap):
    with contextlib.ExitStack() as stack:
        prefill, decode = servers = [
            stack.enter_context(serve(model, tmp_path / role, number, overlap))
            for number, role in enumerate(["prefill", "decode"])
        ]
        for server in servers:
            server.wait_until_up()

        def offer(prompt):
            reply = prefill.complete(prompt, 1, kv_transfer_params={"do_remote_decode": True})
            return reply.json()["kv_transfer_params"]

        def answers_rightly(prompt, offered):
            fields = {"kv_transfer_params": offered, "ignore_eos": True, "return_token_ids": True}
            (choice,) = decode.complete(prompt, 20, **fields).json()["choices"]
            return choice["token_ids"] == models.answer(model, prompt, 20)

        def wait_until_free(server):
            server.wait_until(lambda: server.metric("kv_cache_usage_perc") == 0)

        shared = models.text(0, 70)
        for prompt in shared, shared + models.text(1, 26), shared, models.text(2, 5):
            assert answers_rightly(prompt, offer(prompt))
        assert decode.metric("external_prefix_cache_hits_total") >= 70
        # What was loaded is cached, but a state from inside a block is no checkpoint.
        assert (decode.metric("prefix_cache_hits_total") >= 64) == (model != "mamba2")
        assert decode.metric("nixl_num_failed_transfers_total") == 0
        for server in servers:
            wait_until_free(server)

        prompt = models.text(3, 70)
        offered = offer(prompt) | {"remote_engine_id": "gone", "remote_port": 8309}
        assert answers_rightly(prompt, offered)  # the load fails, and it is computed here
        assert decode.metric("nixl_num_failed_transfers_total") > 0
        wait_until_free(decode)
        prefill.complete(shared, 1)
        wait_until_free(prefill)

        for server in servers:
            books = server.stop()
            assert (books["violation_counts"], books["holders"]) == ({}, [])
