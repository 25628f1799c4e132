"""The adapter's only imports from vLLM. `_contract` lists what it uses of them."""

# ruff: noqa: F401

from kvpool.integrations.vllm._contract import VERSION

try:
    import vllm
except ModuleNotFoundError as error:
    if error.name != "vllm":
        raise
    raise ModuleNotFoundError(
        "kvpool.integrations.vllm needs vLLM: install kvpool in vLLM's environment", name="vllm"
    ) from error

if not vllm.__version__.startswith(f"{VERSION}."):
    raise ImportError(
        f"this kvpool supports vLLM {VERSION} only, and vLLM {vllm.__version__} is installed: "
        f"pip install 'vllm=={VERSION}.*'"
    )

from vllm import envs
from vllm.distributed.kv_events import (
    MEDIUM_CPU,
    MEDIUM_GPU,
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
)
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.distributed.parallel_state import get_tp_group
from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.v1.core.kv_cache_coordinator import (
    _validate_prefix_cache_retention_interval,
    replay_boundaries,
)
from vllm.v1.core.kv_cache_planning import kv_cache_groups_tp_replicas
from vllm.v1.core.kv_cache_utils import (
    generate_block_hash_extra_keys,
    generate_lookahead_block_hash_extra_keys,
    maybe_convert_block_hash,
    to_event_extra_keys,
)
from vllm.v1.core.sched import scheduler as scheduler_module
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    CircularBufferManager,
    DFlashSlidingWindowManager,
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
    get_kv_cache_kind,
)
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_cache_interface import (
    get_reusable_prefix_length,
    is_mamba_prefill_checkpoint_valid,
)
from vllm.v1.metrics.loggers import StatLoggerManager
from vllm.v1.metrics.stats import PrefixCacheStats
from vllm.v1.request import RequestStatus
