"""What a request's pages are cached under: all that its KV depends on."""

import hashlib
from array import array
from collections.abc import Mapping
from typing import Any

import torch

from kvpool import _internal

_APART = 1 << 63  # set in a digest's words, so that none is a real token's id


class Key:
    """A salt and 64-bit ids. Digests stand in for images and embeddings.

    Where a draft layer's KV depends on the next `lookahead` tokens, the ids are shifted by as many
    and the first ones move into the salt. So a page's ids end with what its last token saw.
    """

    __slots__ = ("_lookahead", "_request_ids", "ids", "salt")

    def __init__(self, request: Any, page: int, lookahead: int, reloads: Mapping[int, int]) -> None:
        """`reloads` counts, for an adapter's id, how often it has had other weights."""
        self._request_ids, self._lookahead = request._all_token_ids, lookahead
        self.ids = ids = array("Q", _internal.pack_ids(self._request_ids, 0))
        if request.prompt_embeds is not None:
            _put_embeddings(ids, request, page)
        for item in request.mm_features:
            start, length = item.mm_position.offset, item.mm_position.length
            _put_digest(ids, start, start + length, repr((item.identifier, length)).encode())
        lora = request.lora_request
        # The worker knows an adapter's weights by its id alone.
        adapter = lora and (lora.lora_name, lora.lora_path, lora.lora_int_id)
        parts = (
            request.cache_salt,
            adapter,
            lora and reloads.get(lora.lora_int_id),
            [*ids[:lookahead]],
        )
        self.salt = repr([part or None for part in parts]) if any(parts) else None
        del ids[:lookahead]

    def catch_up(self) -> int:
        """Takes in the tokens that were generated since, and returns how many ids there are."""
        self.ids.frombytes(_internal.pack_ids(self._request_ids, len(self.ids) + self._lookahead))
        return len(self.ids)

    def for_lookup(self) -> "array[int]":
        """A hit stops short of the last id, which shifted ids already do."""
        self.catch_up()
        return self.ids + array("Q", [0]) if self._lookahead else self.ids


def agree(one: Key, other: Key, tokens: int) -> bool:
    return one.salt == other.salt and one.ids[:tokens] == other.ids[:tokens]


def _put_embeddings(ids: "array[int]", request: Any, page: int) -> None:
    rows, is_token = request.prompt_embeds, request.prompt_is_token_ids or ()
    data = rows.detach().cpu().contiguous().view(torch.uint8).numpy()
    for start in range(0, len(rows), page):
        stop = min(start + page, len(rows))
        _put_digest(ids, start, stop, data[start:stop].tobytes() + bytes(is_token[start:stop]))


def _put_digest(ids: "array[int]", start: int, stop: int, data: bytes) -> None:
    """Replaces the ids with a digest of them and `data`, repeated. Four hold all 256 bits."""
    count = len(old := ids[start:stop])
    words = [word | _APART for word in array("Q", hashlib.sha256(old.tobytes() + data).digest())]
    ids[start:stop] = (array("Q", words) * (count // 4 + 1))[:count]
