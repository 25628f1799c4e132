"""What kvpool's books can serve. Anything else stops start-up."""

import dataclasses
import operator
from collections.abc import Iterator
from typing import Any

from kvpool.integrations.vllm import _contract, _settings, _vllm
from kvpool.integrations.vllm._serve.groups import CHUNKED, KINDS, RING, STATE


def refusal(reason: str) -> RuntimeError:
    return RuntimeError(
        f"kvpool cannot serve this vLLM: {reason}. To keep vLLM's own allocator and have kvpool "
        "watch it, name kvpool.integrations.vllm.Scheduler"
    )


def require_settings(vllm_config: Any) -> None:
    for path, (value, reason) in _contract.REFUSED_SETTINGS.items():
        part, _, name = path.partition(".")
        config = getattr(vllm_config, part)
        if config is not None and operator.attrgetter(name)(config) != value:
            raise refusal(reason)
    parallel = vllm_config.parallel_config
    if (
        _settings.read(vllm_config).host_memory
        and parallel.distributed_executor_backend == "external_launcher"
    ):
        raise refusal("host_memory needs one scheduler for all workers, not an external launcher")
    for part, served in _contract.SERVED_SETTINGS.items():
        config = getattr(vllm_config, part)
        for field in dataclasses.fields(config):
            known = (
                field.name in served.split() or f"{part}.{field.name}" in _contract.REFUSED_SETTINGS
            )
            default = getattr(field.default, "default", field.default)  # in pydantic's Field
            if not known and getattr(config, field.name) != default:
                raise refusal(f"kvpool does not know the setting {part}.{field.name}")


def require_cache(vllm_config: Any, config: Any, options: dict[str, Any]) -> None:
    """`config` and `options` are the arguments of vLLM's own manager."""
    for reason in _objections(vllm_config, config, options):
        raise refusal(reason)


def _objections(vllm_config: Any, config: Any, options: dict[str, Any]) -> Iterator[str]:
    groups, page = config.kv_cache_groups, options["scheduler_block_size"]
    for name in options.keys() - _contract.MANAGER_OPTIONS.split():
        yield f"kvpool does not know its cache manager's option {name}"
    for group in groups:
        if group.manager_cls not in KINDS:
            yield f"it has a cache group of {group.manager_cls.__name__}"
        params = group.manager_config.params
        chunked = KINDS[group.manager_cls] == CHUNKED
        if chunked and options["enable_caching"] and params.attention_chunk_size % page:
            yield f"its attention's chunks are not whole blocks of {page} tokens"
    states = [group for group in groups if KINDS[group.manager_cls] == STATE]
    if len({(group.block_size, group.manager_config) for group in states}) > 1:
        yield "its state groups differ in their blocks"
    if states and any(group.prefix_replay_tokens for group in groups):
        yield "a replay would feed its states the same tokens twice"
    unit = vllm_config.cache_config.prefix_match_unit
    if states and options["enable_caching"] and unit not in (None, page):
        yield f"--prefix-match-unit {unit} needs hits inside a block"
    if any(group.manager_cls is _vllm.DFlashSlidingWindowManager for group in groups):
        needed = sum(_most_blocks(group, vllm_config) for group in groups)
        if needed >= config.num_blocks:
            yield (
                f"with its drafter's whole window, the longest request needs {needed} blocks, and "
                f"there are {config.num_blocks - 1}: lower --max-model-len"
            )


def _most_blocks(group: Any, vllm_config: Any) -> int:
    rules = group.manager_cls
    if rules is _vllm.DFlashSlidingWindowManager:
        rules = _vllm.SlidingWindowManager
    most: int = rules.max_allocated_blocks_per_request(
        group.manager_config, group.block_size, group.dcp_sharded, vllm_config
    )
    return most


def require_connector(connector: Any, *, beside_a_host_tier: bool) -> None:
    """One of vLLM's own must be on the list. Any other must ask for nothing but block ids, which it
    may hold and free."""
    if connector is None:
        return
    cls, base = type(connector), _vllm.KVConnectorBase_V1
    theirs: Any = next(c for c in cls.__mro__ if _package(c) == "vllm" and issubclass(c, base))
    name = theirs.__name__
    if cls is theirs and name == "MultiConnector":
        for each in connector._connectors:
            require_connector(each, beside_a_host_tier=beside_a_host_tier)
        return
    if cls.bind_kv_cache_manager is not theirs.bind_kv_cache_manager:
        raise refusal(f"{cls.__name__} works on vLLM's own cache manager, not only on block ids")
    if (
        (theirs is not base and name not in _contract.CONNECTORS)
        or (cls is not theirs and name in _contract.CONNECTOR_OPTIONS)
        or any(_package(each) in _contract.REFUSED_PACKAGES for each in cls.__mro__)
    ):
        raise refusal(f"{cls.__name__} has not been run on kvpool's books")
    if name in _contract.CONNECTOR_OPTIONS:
        served = _contract.CONNECTOR_OPTIONS[name].split()
        for option, value in connector._kv_transfer_config.kv_connector_extra_config.items():
            if option not in served and f"{option}={value}" not in served:
                raise refusal(f"{name} has not been run on kvpool's books with {option}={value}")
    if name == "OffloadingConnector":
        if beside_a_host_tier:
            raise ValueError("kvpool: host_memory takes the place of vLLM's offloading: give one")
        _require_whole_states(connector._kv_cache_config.kv_cache_groups)
    if name == "MooncakeStoreConnector" and connector.connector_scheduler.enable_partial_hash_hits:
        raise refusal(f"{name} would store and hit inside this model's state blocks")


def _require_whole_states(groups: list[Any]) -> None:
    """OffloadingConnector can end a hit on a block of any group, and then loads the state of a
    later token, or no ring."""
    ends = [group.block_size for group in groups if group.prefix_cacheable]
    for group in groups:
        kind = KINDS[group.manager_cls]
        if kind in (STATE, RING) and any(end % group.block_size for end in ends):
            raise ValueError(
                f"kvpool: OffloadingConnector can end a hit inside a {kind}'s block of "
                f"{group.block_size} tokens, which gives wrong tokens: use host_memory in its place"
            )


def _package(cls: type) -> str:
    return cls.__module__.partition(".")[0]
