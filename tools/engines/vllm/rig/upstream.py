"""Runs vLLM's own scheduler tests on kvpool's schedulers, offline.

Usage: python -m tools.engines.vllm.rig.upstream SOURCE [--stock] [pytest's options]
SOURCE is vLLM's unpacked sdist. Each test in `EXCEPTIONS` must fail, and every other must pass.
"""

import argparse
import collections
import contextlib
import os
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import tokenizers
import transformers
from vllm.model_executor.models import registry
from vllm.v1.core.sched import async_scheduler, scheduler

from kvpool.integrations import vllm as adapter
from kvpool.integrations.vllm._base import Base
from kvpool.integrations.vllm._serve import scheduler as serving
from tools.engines.vllm.rig.upstream_exceptions import EXCEPTIONS, NOT_OFFLINE

FILES = {
    "core": "scheduler async_scheduler deferred_block_free mamba_align_chunk_split "
    "prefix_replay priority_preemption_bug swa_inflight_window_free worker_slot_overflow",
    "streaming_input": "scheduler_streaming",
    "kv_connector/unit": "remote_decode_lifecycle remote_prefill_lifecycle error_propagation "
    "kv_load_failure_recovery invalid_blocks_correctness cache_pollution_prevention",
}


class GroupTables:
    """The private tables that the tests read of a group's manager, made up from the books."""

    _null_block = SimpleNamespace(block_id=0, block_hash=None, is_null=True, ref_cnt=0)

    def __init__(self, manager, group):
        self._manager, self._group = manager, group

    @property
    def __class__(self):
        return self._manager.kv_cache_config.kv_cache_groups[self.place].manager_cls

    def __getattr__(self, name):
        return getattr(self._group, name)

    @property
    def req_to_blocks(self):
        manager, tables = self._manager, collections.defaultdict(list)
        counts = _reference_counts(manager)
        for id in manager.allocations:
            tables[id] = [
                SimpleNamespace(**b._asdict(), ref_cnt=counts[b.block_id])
                if b.block_id
                else self._null_block
                for b in manager.get_blocks(id).blocks[self.place]
            ]
        return tables

    @property
    def num_cached_block(self):
        return {id: h.cached_columns()[self.place] for id, h in self._manager.allocations.items()}


class PoolTables:
    """And those of the block pool."""

    def __init__(self, manager):
        self.get_num_free_blocks = manager.block_pool.get_num_free_blocks
        self.free_blocks = manager.block_pool.free_blocks
        self._manager, self.num_gpu_blocks = manager, manager.kv_cache_config.num_blocks

    @property
    def free_block_queue(self):
        return SimpleNamespace(num_free_blocks=self.get_num_free_blocks())

    @property
    def blocks(self):
        counts = _reference_counts(self._manager)
        return [SimpleNamespace(ref_cnt=counts[id]) for id in range(self.num_gpu_blocks)]


def _reference_counts(manager):
    tables = (table for id in manager.allocations for table in manager.get_block_ids(id))
    return collections.Counter(id for table in tables for id in table if id)


class Manager(serving.Manager):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.block_pool = PoolTables(self)
        self.coordinator.single_type_managers = [GroupTables(self, g) for g in self.groups.all]


class Plugin:
    def __init__(self, stock):
        self.stock = stock

    def pytest_collection_modifyitems(self, items):
        failing = NOT_OFFLINE if self.stock else NOT_OFFLINE | EXCEPTIONS
        reasons = {name: reason for reason, names in failing.items() for name in names}
        for item in items:
            for name in reasons.keys() & {item.name, item.originalname, Path(item.nodeid).name}:
                item.add_marker(pytest.mark.xfail(reason=reasons[name], strict=True))
        if self.stock:
            return
        serving.Manager = Manager
        # On a CPU their config is never asynchronous, whichever class they name.
        Base.__new__ = lambda cls, *_, **__: object.__new__(cls)
        serving.support.require_settings = lambda config: None  # some of which are mocks
        serving.start_up.require_memory = lambda *_: None
        ours = {
            id(scheduler.Scheduler): adapter.PoolScheduler,
            id(async_scheduler.AsyncScheduler): adapter.AsyncPoolScheduler,
        }
        for module in [module for name, module in sys.modules.items() if name.startswith("tests.")]:
            names = vars(module)
            names.update({name: ours[id(old)] for name, old in names.items() if id(old) in ours})


def _write_models():
    """The tests name models on the hub for their configs. Each name is a relative path too."""
    for name in "facebook/opt-125m", "facebook/opt-350m":
        transformers.OPTConfig(architectures=["OPTForCausalLM"]).save_pretrained(name)
    transformers.Qwen3Config(architectures=["Qwen3ForCausalLM"]).save_pretrained("Qwen/Qwen3-0.6B")
    words = tokenizers.models.WordLevel({"?": 0, "<image>": 1}, unk_token="?")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), additional_special_tokens=["<image>"]
    )
    config = transformers.LlavaConfig(
        architectures=["LlavaForConditionalGeneration"],
        text_config=transformers.LlamaConfig(
            architectures=["LlamaForCausalLM"], max_position_embeddings=4096
        ),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    vision = config.vision_config
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size=vision.image_size, crop_size=vision.image_size),
        tokenizer,
        patch_size=vision.patch_size,
        vision_feature_select_strategy=config.vision_feature_select_strategy,
        num_additional_image_tokens=1,
    )
    for part in config, processor:
        part.save_pretrained("llava-hf/llava-1.5-7b-hf")
    # vLLM's LLaVA imports Pixtral, which needs torchvision. A subprocess would miss the stand-in.
    sys.modules["vllm.model_executor.models.pixtral"] = mock.Mock(
        **dict.fromkeys(
            ["PixtralHFEncoderInfo", "PixtralHFVisionModel", "PixtralVisionConfig"], dict
        )
    )
    registry._run_in_subprocess = lambda inspect: inspect()


def main():
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("source", type=lambda path: Path(path).expanduser().resolve())
    parser.add_argument("--stock", action="store_true")
    given, options = parser.parse_known_args()
    files = [f"tests/v1/{at}/test_{name}.py" for at in FILES for name in FILES[at].split()]
    if not (given.source / files[0]).exists():
        parser.error(f"{given.source} is not vLLM's source: it has no {files[0]}")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.symlink(given.source / "tests", "tests")  # its vllm/ must not hide the installed one
        sys.path.insert(0, folder)
        _write_models()
        plain = ["--noconftest", "-c", os.devnull, "--rootdir", folder, "-W", "ignore", "-q"]
        return pytest.main([*plain, *files, *options], [Plugin(given.stock)])


if __name__ == "__main__":
    sys.exit(main())
