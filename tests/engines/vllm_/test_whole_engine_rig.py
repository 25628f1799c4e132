"""The rig itself: what the other tests of the whole engine take on trust."""

import subprocess
import sys

import pytest
import vllm

from tools.engines.vllm.rig import drafts, models, quick_triton


def test_importing_the_package_leaves_vllm_alone():
    check = "import sys, tools.engines.vllm.rig; print('vllm' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "False\n"


@pytest.mark.parametrize(("temperature", "drafter"), [(1, None), (0, drafts.NGRAM)])
def test_vllms_kernels_do_in_numpy_what_they_do_in_tritons_interpreter(
    engine, monkeypatch, temperature, drafter
):
    def answers():
        server = engine("mamba2", kind="stock", speculative_config=drafter and dict(drafter))
        sampling = vllm.SamplingParams(temperature=temperature, top_p=0.9, seed=1, max_tokens=6)
        prompts = [models.text(1, 29), models.text(2, 13)] * 2
        return [each.outputs[0].token_ids for each in server.generate(prompts, sampling)]

    quick = answers()
    monkeypatch.setattr(quick_triton, "_translated", lambda _: None)
    assert answers() == quick


@pytest.mark.parametrize("model", ["attention", "latent", "window", "chunks", "experts", "mamba2"])
def test_a_hit_on_wrong_kv_changes_a_tiny_models_tokens(engine, model):
    server, prompt = engine(model, kind="stock"), models.text(1, 70)
    assert models.is_greedy(model, prompt, *server.answer([prompt], 8))
    server.erase_kv()
    assert not models.is_greedy(model, prompt, *server.answer([prompt], 8))
