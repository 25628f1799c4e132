"""Images and other inputs that token ids do not determine, and the positions that they take."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.functional import pad
from transformers import PreTrainedModel

_MEDIA = "pixel_values", "pixel_values_videos", "input_features", "mm_encoder_outputs"
_GRIDS = "image_grid_thw", "video_grid_thw"
_DETAILS = "image_position_ids", "video_position_ids", "input_features_mask"
_PLACEHOLDERS = "image_token_id", "video_token_id", "audio_token_id"


def has_images(inputs: Mapping[str, Any]) -> bool:
    return any(len(inputs[name]) for name in _MEDIA if inputs.get(name) is not None)


def has_grids(inputs: Mapping[str, Any]) -> bool:
    return any(inputs.get(name) is not None for name in _GRIDS)


def moves_positions(model: PreTrainedModel) -> bool:
    """Under M-RoPE an image takes fewer positions than tokens, which shifts all that follows."""
    return hasattr(model.base_model, "rope_deltas")


def arguments(model: PreTrainedModel) -> set[str]:
    """Those that change no token before the first that `stand_ins` finds."""
    names = {*_MEDIA, *_GRIDS, *_DETAILS}
    if model.config.model_type == "gemma3":
        names.add("token_type_ids")
    elif model.config.model_type == "gemma4" or moves_positions(model):
        names.add("mm_token_type_ids")
    return names


def stand_ins(model: PreTrainedModel, inputs: Mapping[str, Any]) -> torch.Tensor | bool:
    """Which new tokens have content that no id tells: `[rows, new]`, or all, or none."""
    if inputs.get("inputs_embeds") is not None:
        return True
    ids: torch.Tensor = inputs["input_ids"]
    key = _two_way(model, inputs)
    marked = torch.ne(inputs[key][:, -ids.shape[1] :], 0) if key else False
    if not has_images(inputs):
        return marked
    known = [each for name in _PLACEHOLDERS if (each := getattr(model.config, name, None))]
    found = torch.isin(ids, ids.new_tensor(known))
    return found | marked if found.any() else True


def positions(model: PreTrainedModel, past: int, inputs: Mapping[str, Any]) -> torch.Tensor:
    """M-RoPE's `[3, rows, new]`, for a call that has images and no `position_ids`."""
    if past or inputs.get("input_ids") is None or inputs.get("mm_token_type_ids") is None:
        raise ValueError(
            f"{model.config.model_type} can number an image only in a first pass with input_ids "
            "and mm_token_type_ids: give position_ids, or use generate()"
        )
    base: Any = model.base_model
    names = "mm_token_type_ids", "attention_mask", *_GRIDS
    numbered: tuple[torch.Tensor, torch.Tensor] = base.get_rope_index(
        inputs["input_ids"], **{name: inputs.get(name) for name in names}
    )
    found, base.rope_deltas = numbered
    return found


def check_plain_positions(model: PreTrainedModel, inputs: Mapping[str, Any]) -> None:
    if moves_positions(model) and has_images(inputs):
        raise NotImplementedError(
            f"{model.config.model_type} gives images positions of their own (M-RoPE), "
            "which forward does not: use generate() with a PagedCache"
        )


def _two_way(model: PreTrainedModel, inputs: Mapping[str, Any]) -> str | None:
    """The input that marks tokens which attend to each other both ways, if it marks any."""
    name, key = model.config.model_type, None
    if name == "gemma3":
        key = "token_type_ids"
    elif name == "gemma4" and model.config.text_config.use_bidirectional_attention == "vision":
        key = "mm_token_type_ids"
    return key if key and inputs.get(key) is not None and inputs[key].any() else None


def place_mask(model: PreTrainedModel, past: int, new: int, inputs: dict[str, Any]) -> None:
    """Gemma finds an image's tokens by counting from position 0, even after cached tokens."""
    if not past or not (key := _two_way(model, inputs)):
        return
    types = inputs[key]
    # Without the cached tokens' types, an image at the very start may have begun among them.
    before = types[:, -new - 1] if types.shape[1] > new else 1
    if (types[:, -new] * before).any() and (new > 1 or has_images(inputs)):
        raise NotImplementedError(
            f"{model.config.model_type} attends both ways within an image, so a pass cannot begin "
            "inside one: begin it at least one token before the image"
        )
    inputs[key] = pad(types, (past + new - types.shape[1], 0))
