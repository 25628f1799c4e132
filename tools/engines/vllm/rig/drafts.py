"""Drafts for any model, of which a known share is right: they come from texts given beforehand."""

import torch

from tools.engines.vllm.rig import models

COUNT = 3
LOOK_UP = {"method": "custom_class", "model": f"{__name__}.LookUp", "num_speculative_tokens": COUNT}


def eagle(layers=2):
    return {"method": "eagle", "model": models.eagle_head(layers), "num_speculative_tokens": COUNT}


class LookUp:
    """Like vLLM's n-gram drafter, it has no KV and cannot be scheduled ahead."""

    def __init__(self, config):
        pass

    def load_model(self, target):
        pass

    def propose(self, sampled, *_, **__):
        return [[] for _ in sampled]


def foresee(engine, texts):
    """Has the engine's drafter propose these texts, with every seventh token spoiled. An EAGLE head
    still runs, and so reads and writes its KV."""
    runner = engine.core.model_executor.driver_worker.model_runner

    def after(row, length):
        prompt = runner.requests[runner.input_batch.req_ids[row]].prompt_token_ids
        text = next((text for text in texts if text[: len(prompt)] == prompt), [])
        return [
            text[at] if at % 7 and at < len(text) else 0 for at in range(length, length + COUNT)
        ]

    def look_up(sampled, lengths, *_, **__):
        return [after(row, lengths[row]) if new else [] for row, new in enumerate(sampled)]

    def after_eagle(**given):
        type(runner.drafter).propose(runner.drafter, **given)
        last = given["token_indices_to_sample"]
        if last is None:
            last = given["common_attn_metadata"].query_start_loc[1:] - 1
        lengths = given["target_positions"][last] + 2
        return torch.tensor([after(*each) for each in enumerate(lengths.tolist())])

    runner.drafter.propose = look_up if isinstance(runner.drafter, LookUp) else after_eagle
