"""A prefill and a decode server on kvpool's books, with vLLM's NIXL connector between them."""

import concurrent.futures
import contextlib

import pytest

from tools.engines.vllm.rig import models
from tools.engines.vllm.rig.serve import Served

LEASE = 6  # seconds for which the prefill server keeps blocks that nobody fetches


def serve(model, folder, number, overlap, **options):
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
        scheduler_cls="kvpool.integrations.vllm.PoolScheduler",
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
        **options,
    )


class Pair:
    def __init__(self, model, prefill, decode):
        self.model, self.prefill, self.decode = model, prefill, decode

    def offer(self, prompt):
        reply = self.prefill.complete(prompt, 1, kv_transfer_params={"do_remote_decode": True})
        return reply.json()["kv_transfer_params"]

    def answers_rightly(self, prompt, count=20, **changes):
        offered = self.offer(prompt) | changes
        fields = {"kv_transfer_params": offered, "ignore_eos": True, "return_token_ids": True}
        (choice,) = self.decode.complete(prompt, count, **fields).json()["choices"]
        return choice["token_ids"] == models.answer(self.model, prompt, count)


def wait_until_free(*servers):
    for server in servers:
        server.wait_until(lambda server=server: server.metric("vllm:kv_cache_usage_perc") == 0)


@contextlib.contextmanager
def started(model, folder, overlap, **options):
    """Both sides must end with clean books."""
    with (
        serve(model, folder / "prefill", 0, overlap, **options) as prefill,
        serve(model, folder / "decode", 1, overlap, **options) as decode,
    ):
        for server in prefill, decode:
            server.wait_until_up()
        yield Pair(model, prefill, decode)
        wait_until_free(prefill, decode)
        for server in prefill, decode:
            books = server.stop()
            assert (books["violation_counts"], books["holders"]) == ({}, [])


@pytest.mark.parametrize(
    ("model", "overlap"), [("attention", True), ("window", False), ("mamba2", True)]
)
def test_kv_crosses_and_both_sides_end_with_clean_books(tmp_path, model, overlap):
    with started(model, tmp_path, overlap) as pair:
        decode, shared = pair.decode, models.text(0, 70)
        for prompt in shared, shared + models.text(1, 26), shared, models.text(2, 5):
            assert pair.answers_rightly(prompt)
        assert decode.metric("vllm:external_prefix_cache_hits_total") >= 70
        # What was loaded is cached, but a state from inside a block is no checkpoint.
        assert (decode.metric("vllm:prefix_cache_hits_total") >= 64) == (model != "mamba2")
        assert decode.metric("vllm:nixl_num_failed_transfers_total") == 0
        wait_until_free(pair.prefill, decode)

        # The load fails, and the prompt is computed here.
        assert pair.answers_rightly(models.text(3, 70), remote_engine_id="gone", remote_port=8309)
        assert decode.metric("vllm:nixl_num_failed_transfers_total") > 0
        pair.prefill.complete(shared, 1)  # a step, in which it sees that the lease has run out


def test_a_loaded_prompts_last_token_finds_its_window_at_every_length(tmp_path):
    """It is computed again, and its window starts a token before that of the token after it."""
    lengths = range(64, 80)
    with started("window", tmp_path, overlap=True) as pair:
        assert [n for n in lengths if not pair.answers_rightly(models.text(n, n), 4)] == []
        loaded = pair.decode.metric("vllm:external_prefix_cache_hits_total")
        assert loaded >= sum(lengths) - len(lengths)
        assert pair.decode.metric("vllm:nixl_num_failed_transfers_total") == 0


def test_both_roles_hit_and_resume_from_their_hosts(tmp_path):
    host = {"additional_config": {"kvpool": {"host_memory": "64MiB"}}}
    with started("attention", tmp_path, True, num_gpu_blocks_override=16, **host) as pair:
        prompts = [models.text(n, 70) for n in range(5)]
        assert all(map(pair.answers_rightly, prompts))
        longer = [prompt + models.text(9, 20) for prompt in prompts]
        with concurrent.futures.ThreadPoolExecutor(2) as clients:
            assert all(clients.map(lambda prompt: pair.answers_rightly(prompt, 60), longer))
        for server in pair.prefill, pair.decode:
            server.wait_until(lambda s=server: s.metric("kvpool_host_hit_tokens_total") >= 128)
        assert pair.decode.metric("kvpool_retractions_total") > 0
        assert pair.decode.metric("vllm:nixl_num_failed_transfers_total") == 0
