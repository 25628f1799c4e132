"""What the transformers integration makes of sizes that are not those of transformers' cache."""

import copy

import pytest
from rigs.configs import CASES, HEADS, SIZED_ONLY, SIZES, SMALL

import kvpool
from kvpool.models._families import FAMILIES

transformers = pytest.importorskip("transformers", minversion="5.27")

from kvpool.integrations.transformers import PagedModel  # noqa: E402


def config_of(name, **settings):
    return transformers.AutoConfig.for_model(name, **copy.deepcopy(SIZES | SMALL | settings))


@pytest.mark.parametrize("form", ["FP8", "NVFP4"])
def test_a_quantized_checkpoint_is_cached_in_the_models_dtype(form):
    model = transformers.AutoModelForCausalLM.from_config(config_of("llama", **HEADS))
    model.config.quantization_config = {"quant_method": "modelopt", "kv_cache_quant_algo": form}
    assert PagedModel(kvpool.Ledger(), model, pages=2).kv[0].spec.dtype == model.dtype


@pytest.mark.parametrize(("name", "settings"), [*dict(SIZED_ONLY).items(), ("deepseek_v4", {})])
def test_a_type_that_is_only_sized_is_refused(name, settings):
    model = transformers.PreTrainedModel(config_of(name, **settings))
    with pytest.raises(ValueError, match=f"can size a {name}, but cannot run it"):
        PagedModel(kvpool.Ledger(), model, pages=2)


def test_a_wrapper_that_is_only_sized_is_refused_though_its_language_model_runs():
    model = transformers.PreTrainedModel(transformers.AutoConfig.for_model("internvl"))
    with pytest.raises(ValueError, match="can size a internvl, but cannot run it"):
        PagedModel(kvpool.Ledger(), model, pages=2)


# These two are other names of types that run.
@pytest.mark.parametrize(
    "name", sorted(FAMILIES.keys() - dict(CASES) - {"kimi_k2", "LongcatFlashForCausalLM"})
)
def test_every_type_that_no_test_runs_is_refused_by_name(name):
    config = config_of("llama")
    if name.endswith("CausalLM"):
        config.architectures = [name]
    else:
        config.model_type = name
    with pytest.raises(ValueError, match=f"can size a {name}, but cannot run it"):
        PagedModel(kvpool.Ledger(), transformers.PreTrainedModel(config), pages=2)
