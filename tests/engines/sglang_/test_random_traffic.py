"""Healthy servers are never accused, whatever the clients do.

`make soak-sglang` runs every set-up here, with more requests. Without it, only the QUICK ones run.
"""

import os

import pytest

from tools.engines.sglang.rig import servers, traffic

SOAK = int(os.environ.get("KVPOOL_SOAK", "0"))
QUICK = ("transfers", "windows-fused-late")

ROUGH = ["probes:abort_anywhere", "probes:slow_wire"]
LATE = ["late_copies:install"]
PAIR = {"prefill": {}, "changes": ROUGH}
FAILING = {"env": {"SGLANG_TEST_DISAGG_FAILURE_PROB": "0.002"}}
MAMBA = ["cpu_glue:interpret_mamba_kernels", *ROUGH]
HYBRID = {"model": "hybrid", "max_mamba_cache_size": 40, "chunked_prefill_size": 64}
WINDOW = {"model": "window", "max_total_tokens": 768, "swa_full_tokens_ratio": 0.5}
WINDOW["changes"] = ["cpu_glue:allow_windows", *ROUGH]
HOST_POOL = {
    "disaggregation_decode_retraction_backup": "host_pool",
    "hicache_mem_layout": "layer_first",
    "hicache_io_backend": "kernel",
    "hicache_ratio": 4,
    "changes": ["cpu_glue:allow_host_pool", *ROUGH],
}
# "shows" must be in the last server's log. "slow" set-ups run kernels in Triton's interpreter,
# and it gives their longest prompt.
SET_UPS = {
    "transfers": PAIR | FAILING,
    "transfers-late": PAIR | FAILING | {"page_size": 1, "changes": ROUGH + LATE},
    "transfers-hybrid": PAIR
    | HYBRID
    | {"changes": MAMBA, "page_size": 1, "disable_overlap_schedule": True, "slow": 30},
    "transfers-windows": PAIR | WINDOW,
    "transfers-host-pool": PAIR | {"decode": HOST_POOL, "shows": "loaded from the host pool"},
    "transfers-optimistic": {
        "prefill": {"optimistic_prefill_attempts": 2},
        "decode": {"disaggregation_decode_enable_radix_cache": True},
        "changes": ROUGH,
    },
    "transfers-two-stages": {"prefill": {"pp_size": 2}, "changes": ["probes:slow_wire"]},
    "transfers-two-stages-each": {"prefill": {}, "pp_size": 2, "changes": ["probes:slow_wire"]},
    "windows": WINDOW | {"page_size": 1},
    "windows-fused-late": WINDOW
    | {"changes": ["cpu_glue:fuse_decode", *WINDOW["changes"], *LATE], "shows": "fused decode"},
    "extra-buffer": HYBRID
    | {"mamba_radix_cache_strategy": "extra_buffer", "mamba_track_interval": 64, "slow": 70}
    | {"changes": [*MAMBA, "cpu_glue:allow_extra_buffer"]},
    "two-ranks": {"tp_size": 2},
    "two-stages": {"pp_size": 2},
    "speculation": {
        "speculative_algorithm": "NGRAM",
        "speculative_num_draft_tokens": 4,
        "speculative_ngram_max_bfs_breadth": 1,
        "changes": ["cpu_glue:allow_speculation", *ROUGH],
        "slow": 90,
    },
}


@pytest.mark.parametrize("name", SET_UPS if SOAK else QUICK)
def test_random_traffic_raises_no_alarm_and_leaves_the_books_exact(name, model, tmp_path):
    options = dict(SET_UPS[name])
    options["model_path"] = model(options.pop("model", "attention"))
    shows, slow, count = options.pop("shows", ""), options.pop("slow", None), SOAK or 40
    with servers.cluster(tmp_path, **options) as cluster:
        seen = traffic.run(cluster, count // 4 if slow else count, slow or 90, bool(slow))
        print(name, dict(seen))
        assert cluster.reports() == []
        assert not seen["lost"], [server.log[-3000:] for server in cluster.servers]
        for server in cluster.servers:
            assert "cannot tell which request" not in server.log
            for books in traffic.books_when_idle(server):
                assert books["shadow"] == books["real"]
                assert set(books["holders"]) <= {"radix tree"}
        assert cluster.reports() == []
        assert shows in cluster.decode.log
    assert seen["length"]
    assert seen["pauses"]
    assert seen["num_retractions"] or slow
    assert seen["spec_verify_ct"] or name != "speculation"
