"""Which of a call's arguments may change its keys in ways that no stamp describes."""

from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedModel

from kvpool.integrations.transformers import _images

_STAMPED = "input_ids", "inputs_embeds", "attention_mask", "position_ids"
_CACHE = "cache", "past_key_values", "use_cache"
_OUTPUTS = "return_dict", "output_attentions", "output_hidden_states", "output_router_logits"
_LOGITS = "logits_to_keep", "labels", "shift_labels", "num_items_in_batch"
_KNOWN = frozenset((*_STAMPED, *_CACHE, *_OUTPUTS, *_LOGITS))


def callers_own(model: PreTrainedModel, inputs: Mapping[str, Any]) -> list[str]:
    """Models take any keyword, so each counts unless it is known to be harmless or is stamped."""
    given = {name for name, value in inputs.items() if value is not None}
    own = given - _KNOWN - _images.arguments(model) - {"is_causal"}
    if (causal := inputs.get("is_causal")) is None:
        causal = getattr(model.config.get_text_config(), "is_causal", None)  # few configs have it
    if causal is not None and not causal:
        own.add("is_causal")
    return sorted(own)
