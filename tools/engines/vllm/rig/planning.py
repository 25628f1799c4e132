"""A scheduler, set up by vLLM's own start-up from what the layers report."""

import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
from vllm.config import KVEventsConfig, KVTransferConfig, SpeculativeConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.gpu.spec_decode.multi_module_mtp.config import MultiModuleMTPSpeculatorConfig
from vllm.v1.worker.utils import allocate_kv_cache

from kvpool.integrations.vllm._serve import worker as copying
from tools.engines.vllm.rig import shapes, worker

MAX_LEN, LAYOUT = 131072, KVCacheLayout.LBHNC
CLASSES = {
    "stock": None,
    "watched": "kvpool.integrations.vllm.Scheduler",
    "pool": "kvpool.integrations.vllm.PoolScheduler",
}

_folder = tempfile.TemporaryDirectory()
_llama = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
Path(_folder.name, "config.json").write_text(
    json.dumps(_llama | {"max_position_embeddings": MAX_LEN})
)


class _WithModules(SpeculativeConfig):
    speculator_config = property(MultiModuleMTPSpeculatorConfig)


class Workers:
    """All that planning asks of an executor."""

    def __init__(self, layers, config):
        self._layers, self._config = layers, config
        self._count, self.host_blocks = config.parallel_config.world_size, 0

    def get_kv_cache_layer_configs(self):
        return [shapes.report(self._layers, self._config)] * self._count

    def get_supported_kv_cache_layouts(self):
        return [[LAYOUT.name]] * self._count

    def determine_available_memory(self):
        return [1 << 40] * self._count

    def set_kv_cache_layout(self, *_):
        pass

    compile_or_warm_up_model = set_kv_cache_layout

    def initialize_from_config(self, planned):
        self.planned = planned

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None):
        """Their caches have vLLM's shapes and no memory, so a host store is only noted."""
        if method is copying.install:
            self.host_blocks = args[0]
        elif method is copying.measure:
            return [method(self._worker(rank)) for rank in range(self._count)]
        return None

    def _worker(self, rank):
        planned = self.planned[rank]
        caches = allocate_kv_cache(planned, torch.device("meta"), LAYOUT)
        runner = SimpleNamespace(kv_cache_config=planned, kv_caches_by_layer=caches)
        parallel = self._config.parallel_config
        return SimpleNamespace(model_runner=runner, parallel_config=parallel, rank=rank)


class Core(EngineCore):
    """As much of an engine as plans the cache and makes the scheduler."""

    def __init__(self, layers, config):
        self.vllm_config, self.model_executor = config, Workers(layers, config)
        self._weight_version = "default"
        planned = self._initialize_kv_caches(config)
        block, hashed = resolve_kv_cache_block_sizes(planned, config)
        self.arguments = {
            "vllm_config": config,
            "kv_cache_config": planned,
            "block_size": block,
            "hash_block_size": hashed,
            "structured_output_manager": StructuredOutputManager(config),
            "collect_stats": True,
        }

    def block_bytes(self):
        return sum(size for _, size in self.collective_rpc(copying.measure))

    def make_scheduler(self):
        self.scheduler = self.vllm_config.scheduler_config.get_scheduler_cls()(**self.arguments)
        return self.scheduler


def configure(
    model="attention",
    *,
    kind="watched",
    overlap=False,
    blocks=64,
    budget=256,
    caching=True,
    connector=None,
    on_failure="recompute",
    drafts=0,
    drafter="ngram",
    interval=0,
    events=False,
    host=0,
    **options,
):
    """`model` is a name in `shapes.MODELS`, or layers. `drafter` is "ngram", "eagle" or "modules",
    which is MTP with a module for each draft. `host` is kvpool's host memory, in blocks.
    `options` are vLLM's. Unless they give a length, vLLM takes the longest that fits."""
    layers = shapes.MODELS[model] if isinstance(model, str) else model
    if connector:
        options["kv_transfer_config"] = KVTransferConfig(
            kv_connector=connector if isinstance(connector, str) else "SlowConnector",
            kv_role="kv_both",
            kv_connector_module_path=f"{__package__}.connector",
            kv_load_failure_policy=on_failure,
        )
    if drafts:
        head = {"method": "eagle", "model": _folder.name}
        options["speculative_config"] = {"num_speculative_tokens": drafts} | (
            {"method": "ngram", "prompt_lookup_max": 3} if drafter == "ngram" else head
        )
    defaults = {
        "model": _folder.name,
        "skip_tokenizer_init": True,
        "dtype": "float32",
        "enforce_eager": True,
        "worker_cls": f"{worker.__name__}.Worker",
        "scheduler_cls": CLASSES[kind],
        "async_scheduling": overlap,
        "block_size": layers[0].block if layers else None,
        "num_gpu_blocks_override": blocks,
        "max_model_len": -1,
        "max_num_seqs": min(256, budget),
        "max_num_batched_tokens": budget,
        "enable_prefix_caching": caching,
        "prefix_cache_retention_interval": interval,
        "kv_events_config": KVEventsConfig(True, publisher="null") if events else None,
    }
    config = EngineArgs(**defaults | options).create_engine_config()
    if drafts and drafter == "modules":  # only the folder of such a model would select it
        config.speculative_config.__class__ = _WithModules
        config.num_hash_lookahead_tokens = config._resolve_num_hash_lookahead_tokens()
    # A hybrid's own configuration sets this, and the folder is that of a plain model.
    for layer in layers:
        if layer.manager is MambaManager:
            whole = config.model_config.max_model_len
            config.cache_config.mamba_block_size = layer.block if caching else whole
    core = Core(layers, config)
    if host:
        config.additional_config.setdefault("kvpool", {})["host_memory"] = host * core.block_bytes()
    return core
