"""A model together with pools of its sizes."""

from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakSet

import torch
from transformers import Cache, PreTrainedModel

from kvpool import KVLease, KVPool, Ledger, StateLease, StatePool
from kvpool._util.arguments import instance
from kvpool.integrations.transformers import _arguments, _calls, _images, _inputs, _stamps
from kvpool.integrations.transformers._pass import Pass, Row, checked_rows
from kvpool.integrations.transformers._rope import Rope
from kvpool.models import from_config
from kvpool.models._config import Config
from kvpool.models._families import FAMILIES
from kvpool.models._places import places
from kvpool.models._spec import type_of
from kvpool.models._wrappers import SIZED_WRAPPERS

_THREE_AXES = "positions in three dimensions"
_ELSEWHERE = ["BailingMoeV2_5ForCausalLM", "LongcatFlashNgramForCausalLM", "bailing_moe"]
_ELSEWHERE += ["bailing_moe_v3_vl_text", "deepseek_vl_v2_text", "gigachat3_5", "iquest_q1"]
_ELSEWHERE += ["interns2_mobius_text", "k2_horizon", "mimo_v2", "phi4mm", "plamo3"]
_UNSERVED = {
    **{name: "an indexer" for name, family in FAMILIES.items() if family.indexer},
    **{name: "compressed attention" for name, family in FAMILIES.items() if family.pools},
    **dict.fromkeys(("inkling_text", "inkling2_text", "inkling2_loop_text"), "convolved keys"),
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text", "hunyuan_vl_text"), _THREE_AXES),
    **dict.fromkeys(("glm4v_text", "glm4v_moe_text", "glm_ocr_text"), _THREE_AXES),
    **dict.fromkeys(("paddleocr_vl_text", "ernie4_5_moe_vl"), _THREE_AXES),
    **dict.fromkeys(_ELSEWHERE, "code that is not part of transformers"),
    **dict.fromkeys(SIZED_WRAPPERS, "inputs other than text, which are untested for this type"),
    "llama4_text": "chunked attention",
    "mimo_v2_flash": "a window that is one token wider than its config says",
    "mistral4": "queries scaled by their position, which is untested here",
    **dict.fromkeys(("muse_glimmer_text", "muse_spark_text"), "no head outside its wrapper"),
    "step3p5": "layers with settings of their own",
}


class PagedModel:
    """Pools sized from `model`'s config, in its dtype and on its device.

    Each KV pool gets `pages`; `slots` counts only for a model with recurrent state. A *row* is one
    request's leases, one for each of `pools`, as `PrefixCache(*pools).match` returns them.

    Each token records the inputs that it was computed under, in 16 more bytes for each KV pool,
    and each layer of a state takes 20 more. Reading that record waits for the device. A model
    with no attention, on several devices, or that `from_config` refuses is a ValueError.
    """

    __module__ = "kvpool.integrations.transformers"

    def __init__(
        self,
        ledger: Ledger,
        model: PreTrainedModel,
        *,
        pages: int,
        page_size: int = 16,
        slots: int = 16,
    ) -> None:
        instance("model", model, PreTrainedModel)
        if len(devices := {str(weight.device) for weight in model.parameters()}) > 1:
            raise ValueError(f"model must be on one device, got {sorted(devices)}")
        config = model.config.to_dict()
        for name in model.config.get_text_config().model_type, type_of(Config(config)):
            if why := _UNSERVED.get(name):
                raise ValueError(f"kvpool can size a {name}, but cannot run it here: it has {why}")
        config["dtype"] = model.dtype
        # transformers caches in the model's dtype, whatever the checkpoint's quantization asks for.
        spec = from_config(config, kv_dtype=model.dtype)
        if not spec.kv:
            raise ValueError(
                f"model must have an attention layer, got a {model.config.model_type} with none"
            )
        self.model = model
        self._places = places(config, spec)
        self._rope = Rope(model)
        self._keyword = _calls.cache_keyword(model)
        # The leases whose images are known to be their own request's.
        self._known: WeakSet[KVLease | StateLease] = WeakSet()
        spec = _stamps.with_room(spec)
        self.kv = tuple(
            KVPool(
                ledger,
                each,
                pages=pages,
                page_size=page_size,
                device=model.device,
                name="kv" if index == 0 else f"kv{index}",
            )
            for index, each in enumerate(spec.kv)
        )
        self.state = None
        if spec.state is not None:
            self.state = StatePool(ledger, spec.state, slots=slots, device=model.device)
        self._ledger = ledger

    @property
    def pools(self) -> tuple[KVPool | StatePool, ...]:
        """`kv`, then `state` if there is one."""
        return self.kv if self.state is None else (*self.kv, self.state)

    @torch.no_grad()
    def forward(
        self,
        rows: Iterable[Sequence[KVLease | StateLease]],
        input_ids: torch.Tensor | Sequence[Sequence[int]],
        *,
        same_inputs: bool = False,
        **model_kwargs: Any,
    ) -> torch.Tensor:
        """Logits for `[rows, new]` tokens, which follow each row's committed ones.

        Rows may differ in length. The books are the caller's: extend and pin before, commit after.
        A pass that would not give each row the logits of its whole text, run alone, is refused.
        `same_inputs` vouches that a hit, fork or backup was computed from this request's inputs.

        It refuses a padded row, new images for Qwen's models, and a state that does not hold
        exactly its committed tokens. So commit a row's last pass first, and capture a state only
        after `forward`.

        Under LongRoPE and dynamic NTK, keys depend on whether the longest row is past the switch
        (`original_max_position_embeddings` or `max_position_embeddings`). A pass cannot cross it,
        nor have rows or hits on both sides: compute the row again with a first chunk that ends
        past it, and give long and short prompts their own passes and salts. Under dynamic NTK,
        only `generate()` can go on from a row that is past it.
        """
        checked = checked_rows(self.pools, rows)
        device = self.kv[0].device
        ids = torch.as_tensor(input_ids, device=device)
        if ids.dim() != 2 or len(ids) != len(checked) or not ids.numel():
            raise ValueError(
                f"input_ids must be [{len(checked)} rows, new tokens] and not empty, "
                f"got {list(ids.shape)}"
            )
        new = ids.shape[1]
        for lease in (lease for row in checked for lease in row):
            if (room := lease.tokens - lease.committed) < new:
                raise ValueError(
                    f"{lease!r} must have room for {new} new tokens, got {room}: extend it first"
                )
        step = self._begin(checked, new)
        lengths = [row[0].committed for row in checked]
        _images.check_plain_positions(self.model, model_kwargs)
        _images.place_mask(self.model, max(lengths), new, model_kwargs)
        cached, rotation = _stamps.read(step), 0
        _inputs.check_unpadded(cached)
        known = [same_inputs or self._knows(row) for row in checked]
        _inputs.check_known(cached, known, _arguments.callers_own(self.model, model_kwargs))
        starts = [n + _stamps.last(each).shift for n, each in zip(lengths, cached, strict=True)]
        if self._rope:
            rotation = self._rope.rotation(max(starts) + new)
            self._rope.check_neighbours([start + new for start in starts])
            self._rope.check_cached(cached, rotation, max(starts) + new)
            self._rope.forget()
        inputs = dict(input_ids=ids, **model_kwargs, **{self._keyword: Cache(layers=step.layers)})
        stamps = _inputs.plain_stamps(self.model, cached, rotation, inputs)
        past, first = torch.tensor([lengths, starts], device=device)[..., None]
        mask = torch.arange(-max(lengths), new, device=device) >= -past
        logits: torch.Tensor = self.model(
            attention_mask=mask.long(),
            position_ids=first + torch.arange(new, device=device),
            use_cache=True,
            return_dict=True,
            **inputs,
        ).logits
        self._finish(step, stamps)
        return logits

    def _knows(self, row: Row) -> bool:
        return all(lease in self._known for lease in row)

    def _finish(self, step: Pass, stamps: Sequence[Sequence[_stamps.Stamp]]) -> None:
        step.save()
        _stamps.write(step, stamps)
        self._known.update(lease for row in step.rows for lease in row)

    def _begin(self, rows: Sequence[Row], new: int) -> Pass:
        if self.kv[0].device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise NotImplementedError("a pass cannot be captured in a CUDA graph: its pages change")
        if (
            self.model.config.model_type == "jamba"
            and new > 1
            and any(r[0].committed for r in rows)
        ):
            raise NotImplementedError(
                f"transformers' Jamba continues a state only one token at a time, got {new} tokens"
            )
        return Pass(self.kv, self.state, self._places, rows, new)
