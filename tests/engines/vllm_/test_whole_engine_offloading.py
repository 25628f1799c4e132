"""The whole of vLLM in too little memory, with its OffloadingConnector, judged by its tokens."""

import pytest
from engines.vllm_.test_whole_engine import TIGHT, conversation, transformers_texts

from tools.engines.vllm.rig import offloading


def offloaded(engine, model, overlap):
    return engine(model, overlap=overlap, blocks=TIGHT[model][0], kv_offloading_size=1 / 16)


@pytest.mark.parametrize(
    ("model", "overlap"), [("attention", False), ("window", True), ("mamba2", True)]
)
def test_it_gives_transformers_tokens(engine, model, overlap):
    server = offloaded(engine, model, overlap)
    assert conversation(server.answer) == transformers_texts(model)
    assert server.counts["preemptions"]
    server.drain()
    assert server.reset_prefix_cache()
    text = transformers_texts(model)[0]
    assert server.answer([text[:73]], 8) == [text[73:81]]
    assert server.cached == [64]


def test_without_the_copies_it_does_not(engine, monkeypatch):
    monkeypatch.setattr(offloading.Stream, "submit", lambda *_: None)
    server = offloaded(engine, "attention", overlap=True)
    assert conversation(server.answer) != transformers_texts("attention")
