"""Which kind each layer is, by each family's own rule."""

from collections.abc import Callable

from kvpool.models._config import Config

FULL = "full_attention"
SLIDING = "sliding_attention"
RECURRENT = "linear_attention"
BOTH = "hybrid"
NEITHER = "mlp"

Layout = Callable[[Config], list[str]]

_WINDOWED = {FULL: FULL, SLIDING: SLIDING}
_HYBRID = {FULL: FULL, "attention": FULL, RECURRENT: RECURRENT, "mamba": RECURRENT}
_SPARSE = dict.fromkeys(("indexed_attention", "deepseek_sparse_attention"), FULL)
_HY_SPARSE = {**_SPARSE, "sparse_attention": FULL, "sparse": FULL}


def _where(config: Config, kind: str, test: Callable[[int], bool]) -> list[str]:
    return [kind if test(layer) else FULL for layer in range(config.layer_count())]


def _listed_or(rule: Layout, meanings: dict[str, str] = _WINDOWED) -> Layout:
    return lambda config: (
        config.per_layer("layer_types", meanings) if config.has("layer_types") else rule(config)
    )


def _uniform(config: Config, kind: str) -> list[str]:
    """For models that never read `layer_types`: one that disagrees was meant for other code."""
    if config.has("layer_types"):
        return config.per_layer("layer_types", {kind: kind})
    return [kind] * config.layer_count()


def _window_is_on(config: Config) -> bool:
    return config.flag("use_sliding_window") and config.has("sliding_window")


def full(config: Config) -> list[str]:
    if config.has("sliding_window") and config.get("use_sliding_window") is not False:
        raise config.expected("sliding_window", "null, since this model type has no window")
    return _uniform(config, FULL)


def windowed_if_set(config: Config) -> list[str]:
    return _uniform(config, SLIDING if config.has("sliding_window") else FULL)


def windowed_if_on(config: Config) -> list[str]:
    return _uniform(config, SLIDING if _window_is_on(config) else FULL)


def full_every(period: int, key: str | None = None, *, others: str = SLIDING) -> Layout:
    """Every `period`th layer has full attention; the config may set the period under `key`."""

    def rule(config: Config) -> list[str]:
        step = config.size(key, period) if key else period
        return _where(config, others, lambda layer: (layer + 1) % step != 0)

    return _listed_or(rule, _WINDOWED if others == SLIDING else _HYBRID)


mistral = _listed_or(windowed_if_set)
full_unless_listed = _listed_or(lambda config: _uniform(config, FULL))
delta_net = full_every(4, "full_attention_interval", others=RECURRENT)
qwen4 = _listed_or(delta_net, {**_HYBRID, **_SPARSE, "qwen_sparse_attention": FULL})
glm5 = _listed_or(full_every(4, others=RECURRENT), _HYBRID | _SPARSE)
hy_v4 = _listed_or(full, _HY_SPARSE)
hy_v4_flash = _listed_or(lambda config: _uniform(config, FULL), {**_HY_SPARSE, SLIDING: SLIDING})


def listed(config: Config) -> list[str]:
    """For types whose loaders disagree on what an omitted list means."""
    return config.per_layer("layer_types", _WINDOWED)


@_listed_or
def muse(config: Config) -> list[str]:
    last = config.layer_count() - 1
    return _where(config, SLIDING, lambda layer: (last - layer) % 4 != 0)


@_listed_or
def cohere2_moe(config: Config) -> list[str]:
    """The first layers, which have no experts, have a period of their own."""
    dense = config.size("first_k_dense_replace", 0, least=0)
    first = config.size("prefix_dense_sliding_window_pattern", 1)
    rest = config.size("sliding_window_pattern", 4)
    return _where(
        config, SLIDING, lambda n: ((n + 1) % first if n < dense else (n - dense + 1) % rest) != 0
    )


def _qwen_layers(config: Config, test: Callable[[int, int], bool]) -> list[str]:
    if config.has("layer_types"):
        on = config.flag("use_sliding_window")
        return config.per_layer("layer_types", _WINDOWED if on else {FULL: FULL})
    if not _window_is_on(config):
        return _uniform(config, FULL)
    bound = config.size("max_window_layers", least=0)
    return _where(config, SLIDING, lambda layer: test(layer, bound))


def qwen(config: Config) -> list[str]:
    return _qwen_layers(config, lambda layer, bound: layer >= bound)


def qwen2_moe(config: Config) -> list[str]:
    return _qwen_layers(config, lambda layer, bound: layer % 2 == 0 and layer < bound)


@_listed_or
def smollm3(config: Config) -> list[str]:
    if not _window_is_on(config):
        return _uniform(config, FULL)
    if not config.has("no_rope_layers"):
        step = config.size("no_rope_layer_interval", 4)
        return _where(config, SLIDING, lambda layer: (layer + 1) % step == 0)
    has_rope = config.one_a_layer("no_rope_layers", config.layer_count())
    return _where(config, SLIDING, lambda layer: not has_rope[layer])


def gemma4(config: Config) -> list[str]:
    kinds = [*full_every(6)(config)[:-1], FULL]
    # The last layers may read the KV of earlier ones, and keep none.
    shared = config.size("num_kv_shared_layers", 0, least=0, most=len(kinds) - 1)
    return kinds[: len(kinds) - shared] + [NEITHER] * shared


def indexed(config: Config) -> list[str]:
    """An indexer chooses among the tokens, so all are kept."""
    return _listed_or(full, {**_SPARSE, FULL: FULL, "minimax_m3_sparse": FULL})(config)


def mistral_large4(config: Config) -> list[str]:
    kinds = indexed(config)
    if not config.has("kv_source_layers"):
        return kinds
    sources = config.integers("kv_source_layers", range(len(kinds)))
    if len(sources) != len(kinds):
        raise config.expected("kv_source_layers", "a list with one entry a layer")
    return _where(config, NEITHER, lambda layer: sources[layer] != layer)


def dots3(config: Config) -> list[str]:
    for key in "use_dsa", "use_sliding_window":
        if config.get(key) is False:
            raise config.refusal(key, "is false, which its loaders read differently")
    if config.has("layer_types"):
        return config.per_layer("layer_types", _WINDOWED | _SPARSE)
    return _where(config, SLIDING, lambda layer: layer >= 2 and layer % 4 != 1)


def llama4(config: Config) -> list[str]:
    """A chunk's tokens all lie within a window of its size."""
    if config.has("layer_types"):
        return config.per_layer("layer_types", {FULL: FULL, "chunked_attention": SLIDING})
    if not config.get("no_rope_layers"):
        return full_every(4, "no_rope_layer_interval")(config)
    has_rope = config.one_a_layer("no_rope_layers", config.layer_count())
    return _where(config, SLIDING, lambda layer: bool(has_rope[layer]))


@_listed_or
def mimo(config: Config) -> list[str]:
    if config.has("hybrid_layer_pattern"):
        slides = config.one_a_layer("hybrid_layer_pattern", config.layer_count())
        return _where(config, SLIDING, lambda layer: bool(slides[layer]))
    return _where(config, SLIDING, lambda layer: layer > 0 and (layer + 1) % 6 != 0)


def exaone4(config: Config) -> list[str]:
    if config.has("sliding_window"):
        return full_every(4, "sliding_window_pattern")(config)
    return _uniform(config, FULL)


def step3(config: Config) -> list[str]:
    """Its `layer_types` may go on with the draft layers."""
    if isinstance(kinds := config.get("layer_types"), list):
        config = config.with_overrides({"layer_types": kinds[: config.layer_count()]})
    return full_unless_listed(config)


def longcat(config: Config) -> list[str]:
    """Each of its layers attends twice."""
    return [FULL] * (2 * config.layer_count("num_layers"))


def step5(config: Config) -> list[str]:
    kinds = config.get(config.spelling("layer_types_with_mtp", "layer_types"))
    if not isinstance(kinds, list):
        raise config.expected("layer_types", "a list with one entry a layer")
    return step3(config.with_overrides({"layer_types": kinds}))


def inkling(config: Config) -> list[str]:
    """Its loaders disagree on which list counts, and on what an omitted one means."""
    kinds = None
    if config.has("layer_types"):
        kinds = config.per_layer("layer_types", {"hybrid": FULL, "hybrid_sliding": SLIDING})
    if kinds and not config.has("local_layer_ids"):
        return kinds
    local = set(config.integers("local_layer_ids", range(config.layer_count())))
    slides = _where(config, SLIDING, lambda layer: layer in local)
    if kinds and kinds != slides:
        raise config.error("local_layer_ids", "and layer_types disagree")
    return slides


def inkling_loop(config: Config) -> list[str]:
    """The layers in the middle run several times, each with a cache of its own."""
    if config.flag("loop_share_cache"):
        raise config.refusal("loop_share_cache", "is set")
    kinds, loop = inkling(config), config.optional("loop_config")
    start = loop.size("core_start", config.size("loop_layer_index_start", 6))
    end = loop.size("core_end", config.size("loop_layer_index_end", 18), most=len(kinds))
    passes = config.size("loop_num_passes", loop.size("num_passes", 3), most=16)
    return kinds + kinds[start:end] * (passes - 1)


def iquest(config: Config) -> list[str]:
    if False in (config.get("use_hybrid_layers"), config.get("use_sliding_window")):
        return [FULL] * config.layer_count()
    parts = {
        "first_layers_types": [FULL],
        "hybrid_layers_types_block": [FULL, SLIDING, SLIDING, SLIDING],
        "last_layers_types": [FULL] * 3,
    }
    lists = config.with_defaults(parts).with_overrides({"num_hidden_layers": None})
    first, block, last = (
        [] if lists.get(key) == [] else lists.per_layer(key, _WINDOWED) for key in parts
    )
    kinds = first + block * config.size("num_hybrid_layers_block", 21, most=1024) + last
    if len(kinds) != config.layer_count():
        raise config.expected("num_hidden_layers", f"{len(kinds)}, as the lists of layers make")
    return kinds


def gpt2(config: Config) -> list[str]:
    return [FULL] * config.layer_count(config.spelling("num_hidden_layers", "n_layer"))


def nemotron_h(config: Config) -> list[str]:
    key = config.spelling("layer_types", "layers_block_type", "hybrid_override_pattern")
    if key == "hybrid_override_pattern":
        return config.per_layer(key, {"M": RECURRENT, "*": FULL, "-": NEITHER, "E": NEITHER})
    return config.per_layer(key, {**_HYBRID, "mlp": NEITHER, "moe": NEITHER})


def falcon_h1(config: Config) -> list[str]:
    return _uniform(config, BOTH)


def mamba2(config: Config) -> list[str]:
    return _uniform(config, RECURRENT)


def granite_hybrid(config: Config) -> list[str]:
    key = config.spelling("layers_block_type", "layer_types")
    return config.per_layer(key, _HYBRID) if config.has(key) else _uniform(config, RECURRENT)


def _attention_at(config: Config, key: str) -> list[str]:
    layers = config.integers(key, range(config.layer_count())) if config.has(key) else []
    attention = set(layers)
    return _where(config, RECURRENT, lambda layer: layer not in attention)


def bamba(config: Config) -> list[str]:
    return _attention_at(config, "attn_layer_indices")


def gigachat(config: Config) -> list[str]:
    if config.has("layer_types") or not config.has("full_attention_layers"):
        return config.per_layer("layer_types", _HYBRID)
    return _attention_at(config, "full_attention_layers")


def jamba(config: Config) -> list[str]:
    period = config.size("attn_layer_period", 8)
    offset = config.size("attn_layer_offset", 4, least=0, most=period - 1)
    return _where(config, RECURRENT, lambda layer: layer % period != offset)


def lfm2(config: Config) -> list[str]:
    if config.has("layer_types"):
        return config.per_layer("layer_types", {FULL: FULL, "conv": RECURRENT})
    if config.has("full_attn_idxs"):
        return _attention_at(config, "full_attn_idxs")
    return _uniform(config, FULL)


def lfm3(config: Config) -> list[str]:
    return config.per_layer("layer_types", {**_WINDOWED, "conv": RECURRENT})


def bailing(period: int) -> Layout:
    def rule(config: Config) -> list[str]:
        # vLLM and transformers disagree on the layers of an unfinished group.
        if config.layer_count() % (step := config.size("layer_group_size", period)):
            raise config.refusal("layer_group_size", "does not divide num_hidden_layers")
        return full_every(step, others=RECURRENT)(config)

    return _listed_or(rule, _HYBRID)


def lightning(config: Config) -> list[str]:
    period = config.size("layer_group_size", 1, least=0) or 1
    return _where(config, RECURRENT, lambda layer: (layer + 1) % period != 0)


def kimi_linear(config: Config) -> list[str]:
    if config.has("layer_types"):
        return config.per_layer("layer_types", _HYBRID)
    lists = config.section("linear_attn_config")
    numbers = range(1, config.layer_count() + 1)
    delta = lists.integers("kda_layers", numbers)
    if sorted(delta + lists.integers("full_attn_layers", numbers)) != list(numbers):
        problem = f"and full_attn_layers must together name layers 1 to {numbers[-1]}, once each"
        raise lists.error("kda_layers", problem)
    return _where(config, RECURRENT, lambda layer: layer + 1 in delta)
