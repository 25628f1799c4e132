"""The shapes that one recurrent layer keeps for a request, on one rank."""

from collections.abc import Callable

from kvpool.models._config import Config

Shapes = dict[str, tuple[int, ...]]
Recurrent = Callable[[Config, int], Shapes]


def _columns(config: Config, key: str, default: int = 4) -> int:
    """The convolution's newest input is the current token, which needs no keeping."""
    return config.size(key, default, least=2) - 1


def _mamba2(heads: int, head_dim: int, groups: int, state: int, columns: int) -> Shapes:
    channels = heads * head_dim + 2 * groups * state
    return {"conv": (channels, columns), "ssm": (heads, head_dim, state)}


def mamba2(config: Config, tp: int) -> Shapes:
    return _mamba2(
        config.split("num_heads", tp),
        config.size("head_dim", 64),
        config.split_or_copy("n_groups", tp, 8),
        config.size("state_size", 128),
        _columns(config, "conv_kernel"),
    )


def nemotron_h(config: Config, tp: int) -> Shapes:
    return _mamba2(
        config.split("mamba_num_heads", tp),
        config.size("mamba_head_dim", 64),
        config.split_or_copy(config.spelling("mamba_n_groups", "n_groups"), tp, 8),
        config.size("ssm_state_size", 128),
        _columns(config, config.spelling("mamba_d_conv", "conv_kernel")),
    )


def _expanded(config: Config) -> int:
    return config.size("mamba_expand", 2) * config.size("hidden_size")


def _mamba2_of_width(config: Config, tp: int, width: int) -> Shapes:
    head_dim, rest = divmod(width, config.size("mamba_n_heads"))
    if rest:
        raise config.expected("mamba_n_heads", f"a divisor of the Mamba width, {width}")
    if config.get("mamba_d_head") not in (None, "auto", head_dim):
        raise config.expected("mamba_d_head", f"{head_dim}, the Mamba width over mamba_n_heads")
    return _mamba2(
        config.split("mamba_n_heads", tp),
        head_dim,
        config.split_or_copy("mamba_n_groups", tp, 1),
        config.size("mamba_d_state", 256),
        _columns(config, "mamba_d_conv"),
    )


def bamba(config: Config, tp: int) -> Shapes:
    return _mamba2_of_width(config, tp, _expanded(config))


def falcon_h1(config: Config, tp: int) -> Shapes:
    width = config.size("mamba_d_ssm") if config.has("mamba_d_ssm") else _expanded(config)
    return _mamba2_of_width(config, tp, width)


def jamba(config: Config, tp: int) -> Shapes:
    channels = config.size("mamba_expand", 2) * config.split("hidden_size", tp)
    return {
        "conv": (channels, _columns(config, "mamba_d_conv")),
        "ssm": (channels, config.size("mamba_d_state", 16)),
    }


def delta_net(config: Config, tp: int) -> Shapes:
    key_heads = config.split("linear_num_key_heads", tp)
    value_heads = config.split("linear_num_value_heads", tp)
    key_dim = config.size("linear_key_head_dim", 128)
    value_dim = config.size("linear_value_head_dim", 128)
    channels = 2 * key_heads * key_dim + value_heads * value_dim
    return {
        "conv": (channels, _columns(config, "linear_conv_kernel_dim")),
        "ssm": (value_heads, key_dim, value_dim),
    }


def kimi_delta(config: Config, tp: int) -> Shapes:
    """Moonshot's files nest these settings, and transformers also writes them at the top."""
    nested = config.section("linear_attn_config") if config.has("linear_attn_config") else None

    def setting(inner: str, outer: str) -> tuple[Config, str]:
        return (nested, inner) if nested and nested.has(inner) else (config, outer)

    source, key = setting("num_heads", "linear_num_heads")
    heads = source.split(key, tp)
    source, key = setting("head_dim", "linear_head_dim")
    dim = source.size(key, 128)
    columns = _columns(*setting("short_conv_kernel_size", "linear_conv_kernel_dim"))
    return {"conv": (3 * heads * dim, columns), "ssm": (heads, dim, dim)}


def bailing(config: Config, tp: int) -> Shapes:
    """Kimi's delta attention, with the heads of the latent layers."""
    heads = config.split("num_attention_heads", tp)
    # transformers saves the rotary width as head_dim, and this one under another name.
    dim = config.size(config.spelling("linear_head_dim", "head_dim"), 128)
    columns = _columns(config, "short_conv_kernel_size")
    return {"conv": (3 * heads * dim, columns), "ssm": (heads, dim, dim)}


def lightning(config: Config, tp: int) -> Shapes:
    heads = config.split("num_attention_heads", tp)
    dim = config.size("head_dim", config.size("hidden_size") // (heads * tp))
    return {"ssm": (heads, dim, dim)}


def short_conv(config: Config, tp: int) -> Shapes:
    return {"conv": (config.split("hidden_size", tp), _columns(config, "conv_L_cache", 3))}
