"""vLLM on kvpool's books, under a worker that follows what every block holds."""

import random

import pytest
from vllm.v1.request import RequestStatus

from tools.engines.vllm.rig.checker import CheckedServer
from tools.engines.vllm.rig.server import chats

MODELS = [
    *("attention", "latent", "window", "window-only", "wide-and-window"),
    *("hybrid", "hybrid-cow", "hybrid-uncached", "hybrid-inside", "states-and-window"),
]
SETTINGS = {
    "plain": {},
    "uncached": {"caching": False},
    "priorities": {"policy": "priority", "long_prefill_token_threshold": 48},
    "drafts": {"drafts": 3},
    "eagle": {"drafts": 2, "eagle": True},
    "every-page": {"interval": None, "drafts": 2},
    "every-64": {"interval": 64},
    "connector": {"connector": "IdsConnector"},
    "connector-fails": {"connector": "IdsConnector", "on_failure": "fail"},
    "eagle-connector": {"connector": "IdsConnector", "drafts": 2, "eagle": True},
}


def traffic(count):
    draw = random.Random(2)
    for prompt, outputs in chats(count):
        yield (
            prompt,
            outputs,
            {"priority": draw.randrange(3), "cache_salt": draw.choice([None, None, "tenant"])},
        )


@pytest.mark.parametrize("overlap", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("model", MODELS)
def test_no_request_reads_a_wrong_block_and_nothing_leaks(start, model, setting, overlap):
    blocks = {"window-only": 18, "wide-and-window": 34, "states-and-window": 80}.get(model, 50)
    options = SETTINGS[setting]
    server = start(
        model,
        server=CheckedServer,
        kind="pool",
        overlap=overlap,
        blocks=blocks,
        budget=96,
        # Once its whole prompt has fitted, a window has seldom to preempt.
        scheduler_reserve_full_isl="window" not in model or setting == "priorities",
        **options,
    )
    outputs = {}
    for step, (_, results) in enumerate(server.serve(traffic(60), load=10)):
        assert step < 20_000, "it has stalled"
        for id, tokens, _ in results:
            outputs.setdefault(id, []).extend(tokens)
        if step % 16 == 0:
            server.scheduler.ledger.audit()
    for request in server.requests:
        start_at, made = request.num_prompt_tokens, outputs.get(request.request_id, [])
        assert made == server.texts[request.request_id].tokens[start_at : start_at + len(made)]
    finished = [r for r in server.requests if r.status == RequestStatus.FINISHED_LENGTH_CAPPED]
    assert len(finished) > 20
    assert server.preemptions
    assert server.aborts
    assert bool(server.hits) == bool(server.manager.enable_caching or server.connector)
    assert bool(server.accepted) == ("drafts" in options)
    if server.connector:
        assert server.connector.seen.keys() == {"load", "failed load", "send"}
    assert (server.scheduler.ledger.holders(), server.manager.usage) == ([], 0)
    assert server.scheduler.ledger.violations == 0
