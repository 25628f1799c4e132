"""Drafts for any model, of which a known share is right: they come from texts given beforehand."""

import torch

from tools.engines.vllm.rig import models

COUNT = 3
NGRAM = {"method": "ngram", "prompt_lookup_max": 2, "num_speculative_tokens": COUNT}


def eagle(layers=2):
    return {"method": "eagle", "model": models.eagle_head(layers), "num_speculative_tokens": COUNT}


def foresee(engine, texts):
    """Has the engine's drafter propose these texts, with every seventh token spoiled. The drafter
    still runs, so an EAGLE head reads and writes its KV."""
    runner = engine.core.model_executor.driver_worker.model_runner
    own, requests = runner.speculator.propose, runner.req_states

    def after(row):
        length = int(requests.total_len.gpu[row])
        so_far = requests.all_token_ids.gpu[row, :length].tolist()
        text = next((text for text in texts if text[:length] == so_far), [])
        return [
            text[at] if at % 7 and at < len(text) else 0 for at in range(length, length + COUNT)
        ]

    def propose(batch, *args, **kwargs):
        own(batch, *args, **kwargs)
        return torch.tensor([after(row) for row in batch.idx_mapping.tolist()])

    runner.speculator.propose = propose
