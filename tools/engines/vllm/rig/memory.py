"""What every block holds. A token's KV, and a state, is a stamp: a hash of what it depends on."""

from vllm.v1.core import single_type_kv_cache_manager as managers


class Text:
    """A request's true tokens. The model's next token depends on all of them."""

    def __init__(self, request):
        lora = request.lora_request
        self.stamps, self.tokens = [hash((request.cache_salt, lora and lora.lora_int_id))], []
        for token in request.prompt_token_ids:
            self._add(token)

    def _add(self, token):
        self.tokens.append(token)
        self.stamps.append(hash((self.stamps[-1], token)))

    def upto(self, length):
        while len(self.tokens) < length:
            self._add(10 + self.stamps[-1] % 3)
        return self


class Memory:
    def __init__(self, scheduler):
        self.groups = scheduler.kv_cache_config.kv_cache_groups
        self.params = [group.manager_config.params for group in self.groups]
        self.shift = scheduler.num_hash_lookahead_tokens  # a draft's KV has seen the next tokens
        self.blocks, self.weights = {}, 0  # the second counts their updates

    def is_state(self, group):
        return self.groups[group].manager_cls is managers.MambaManager

    def is_ring(self, group):
        return self.groups[group].manager_cls is managers.CircularBufferManager

    def is_drafters(self, group):
        return self.groups[group].manager_cls is managers.DFlashSlidingWindowManager

    def kv(self, group, text, start, stop):
        stamps = text.upto(stop + self.shift).stamps
        stamps = stamps[start + 1 + self.shift : stop + 1 + self.shift]
        return [(group, self.weights, stamp) for stamp in stamps]

    def state(self, group, text, tokens):
        return group, self.weights, text.upto(tokens).stamps[tokens]

    def write(self, group, table, start, values, needed_from=0):
        """Tokens before `needed_from` may have no block."""
        size = self.groups[group].block_size
        for at, value in enumerate(values, start):
            if not table[at // size]:
                assert at < needed_from, "a write to the null block"
                continue
            block = self.blocks.get(table[at // size])
            if not isinstance(block, list) or len(block) != size:
                block = self.blocks[table[at // size]] = [None] * size
            block[at % size] = value

    def has(self, group, table, text, start, stop):
        size, found = self.groups[group].block_size, []
        for id in table[start // size : -(-stop // size)]:
            block = self.blocks.get(id)
            found += block if isinstance(block, list) else [None] * size
        return found[start % size :][: max(stop - start, 0)] == self.kv(group, text, start, stop)

    def window_start(self, group, tokens):
        """The first token that the one after so many reads."""
        params = self.params[group]
        if chunk := getattr(params, "attention_chunk_size", 0):
            return tokens // chunk * chunk
        window = getattr(params, "sliding_window", 0)
        return max(tokens - window + 1, 0) if window else 0

    def column(self, group, tokens):
        caching = self.params[group].enable_prefix_caching
        return (tokens - 1) // self.groups[group].block_size if caching else 0
