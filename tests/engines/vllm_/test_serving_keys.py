"""What goes into the cache's key, and when the cache forgets."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request

from tools.engines.vllm.rig.checker import CheckedServer

PROMPT = list(range(100, 170))


def image(name, offset=20):
    place = PlaceholderRange(offset=offset, length=30)
    return {"mm_features": [MultiModalFeatureSpec(None, "image", name, place)]}


def embeds(changed_row=None, **fields):
    rows = torch.arange(70 * 4).view(70, 4).to(torch.bfloat16)
    if changed_row is not None:
        rows[changed_row, 0] = -1
    return {"prompt_embeds": rows, "prompt_token_ids": None} | fields


def lora(name, path="/adapter", id=1, **fields):
    return {"lora_request": LoRARequest(name, id, path, **fields)}


def hit(server, first, second):
    """By the manager's own calls, since the rig has no encoder to schedule."""
    manager, found = server.manager, None
    for id, fields in ("first", first), ("second", second):
        fields = {"prompt_token_ids": PROMPT, "block_hasher": server.hasher} | fields
        request = Request(id, sampling_params=SamplingParams(), pooling_params=None, **fields)
        blocks, found, _ = manager.get_computed_blocks(request)
        new = request.num_tokens - found
        assert manager.allocate_slots(
            request, new, num_new_computed_tokens=found, new_computed_blocks=blocks
        )
        request.num_computed_tokens = request.num_tokens
        manager.free(request)
    return found


CASES = {
    "the same text": ({}, {}, 64),
    "the same salt": ({"cache_salt": "a"}, {"cache_salt": "a"}, 64),
    "another salt": ({"cache_salt": "a"}, {"cache_salt": "b"}, 0),
    "a salt and none": ({"cache_salt": "a"}, {}, 0),
    "the same adapter": (lora("a"), lora("a"), 64),
    "another adapter": (lora("a"), lora("b"), 0),
    "an adapter loaded anew": (lora("a"), lora("a", "/newer"), 0),
    "an adapter named as a salt": (lora("a"), {"cache_salt": "a"}, 0),
    "the same image": (image("cat"), image("cat"), 64),
    "another image": (image("cat"), image("dog"), 16),
    "an image and its placeholders": (image("cat"), {}, 16),
    "an image that has moved": (image("cat"), image("cat", 21), 16),
    "the same embeddings": (embeds(), embeds(), 64),
    "other embeddings": (embeds(), embeds(40), 32),
    "embeddings and token 0": (embeds(), {"prompt_token_ids": [0] * 70}, 0),
}


@pytest.mark.parametrize("kind", ["stock", "pool"])
@pytest.mark.parametrize(("first", "second", "tokens"), CASES.values(), ids=CASES)
def test_requests_share_just_what_they_have_in_common(start, kind, first, second, tokens):
    assert hit(start(kind=kind), first, second) == tokens


@pytest.mark.parametrize("kind", ["stock", "pool"])
@pytest.mark.parametrize(("changed", "tokens"), [(None, 64), (0, 0), (32, 16), (33, 32)])
def test_under_eagle_a_page_depends_on_the_token_after_it(start, kind, changed, tokens):
    second = [-token if at == changed else token for at, token in enumerate(PROMPT)]
    server = start(kind=kind, drafts=2, drafter="eagle")
    assert hit(server, {}, {"prompt_token_ids": second}) == tokens


@pytest.mark.parametrize("model", ["attention", "states-and-window"])
def test_the_cache_is_reset_only_when_nothing_is_held(start, model):
    server = start(model, kind="pool")
    server.submit("req", PROMPT, 50)
    for _ in range(4):
        server.step()
    assert not server.scheduler.reset_prefix_cache()
    assert server.scheduler.reset_prefix_cache(reset_running_requests=True)
    assert server.manager.make_prefix_cache_stats().reset
    assert [new.num_computed_tokens for new in server.schedule().scheduled_new_reqs] == [0]


@pytest.mark.parametrize("how", ["a new id", "in place", "in place, by the server", "removed"])
def test_an_adapter_with_other_weights_under_its_name_and_folder_hits_nothing_old(start, how):
    server = start(kind="pool", server=CheckedServer)
    core = SimpleNamespace(scheduler=server.scheduler, model_executor=mock.Mock())

    def cached(name, **fields):
        server.submit(name, PROMPT, 1, **lora("policy", **fields))
        server.drain()
        return server.started[name]

    assert (cached("first"), cached("again")) == (0, 64)
    if how == "in place, by the server":
        EngineCore.add_lora(core, lora("policy", load_inplace=True)["lora_request"])
    elif how == "removed":
        EngineCore.remove_lora(core, 1)
    id = 1 + (how == "a new id")
    assert cached("new", id=id, load_inplace=how == "in place") == 0
    assert cached("new again", id=id) == 64
