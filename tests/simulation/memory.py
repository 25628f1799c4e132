"""The pools' real bytes, and the texts that say what they should be."""

import numpy as np
import torch

import kvpool

MAX_LEN, MAX_ROWS, MAX_NEW = 40, 3, 8
JUNK = -7


class Text:
    """Token ids, and for each a number that depends on all the ids up to it."""

    def __init__(self, random, start=()):
        more = random.randint(max(len(start) + 2, 6), MAX_LEN - 4) - len(start)
        self.ids = [*start, *random.choices(range(3), k=more)]
        self.prompt = random.randint(1, len(self.ids) - 1)
        total = 1
        self.sums = np.array([total := (total * 1_000_003 + i + 1) % 2**61 for i in self.ids])


class Pages:
    """A KV pool whose token is one number in its key, and another in its value and its index."""

    def __init__(self, ledger, name, pages, page_size, window=None):
        extra = {"index": ((1,), torch.int64)}
        spec = kvpool.KVSpec(1, 1, 1, dtype=torch.int64, window=window, extra=extra)
        self.pool = kvpool.KVPool(ledger, spec, pages=pages, page_size=page_size, name=name)
        self.page_size, self.window = page_size, window or MAX_LEN
        keys, values = self.pool.keys(0), self.pool.values(0)
        self.keys, self.values = flat(keys), flat(values)
        self.key_pages, self.value_pages = [*map(flat, keys)], [*map(flat, values)]
        self.index_pages = [*map(flat, self.pool.extra("index", 0))]

        self.tables = kvpool.PageTables(
            self.pool, max_seqs=MAX_ROWS, max_len=MAX_LEN, max_new_tokens=MAX_ROWS * MAX_NEW
        )
        self.by_rows = kvpool.PageTables(
            self.pool,
            max_seqs=64,
            max_len=MAX_LEN,
            max_new_tokens=MAX_ROWS * MAX_NEW,
            format="rows",
        )
        step = self.by_rows.fill([], 1, pad_to=MAX_ROWS)
        self.homes, self.table = flat(step.rows), [*map(flat, step.table)]
        # The buffers never move, so these views serve every step, as a CUDA graph's would.
        step = self.tables.fill([], 1, pad_to=MAX_ROWS)
        self.locations = flat(step.locations.as_strided([MAX_ROWS * MAX_NEW], [1]))
        self.lengths, self.rows = flat(step.lengths), [*map(flat, step.block_table)]

    def write(self, pages, request, start, valid, stop):
        """The tokens up to `valid` are the request's, and those from there to `stop` are junk."""
        size, keys, values = self.page_size, self.keys, self.values
        for i in range(start, stop):
            location = pages[i // size] * size + i % size
            if i < valid:
                keys[location] = request.keys[i]
                values[location] = request.values[i]
            else:
                keys[location] = values[location] = JUNK
            self.index_pages[pages[i // size]][i % size] = values[location]

    def verify(self, pages, request, stop):
        """What attention would read after `stop` tokens is what the request wrote."""
        first = (stop - self.window) // self.page_size if stop > self.window else 0
        start, pages = first * self.page_size, pages[first:]
        keys = b"".join(map(self.key_pages.__getitem__, pages))
        values = b"".join(map(self.value_pages.__getitem__, pages))
        assert keys.startswith(request.keys[start:stop]), f"wrong keys in {self.pool.name}"
        assert values.startswith(request.values[start:stop]), f"wrong values in {self.pool.name}"
        index = b"".join(map(self.index_pages.__getitem__, pages))
        assert index.startswith(request.values[start:stop]), f"wrong index in {self.pool.name}"

    def verify_tables(self, seqs, counts):
        self.tables.fill(seqs, counts)
        self.by_rows.fill(seqs, counts)
        assert all(self.table[self.homes[i]] == self.rows[i] for i in range(len(seqs)))
        size, locations = self.page_size, []
        for seq, count, row, length in zip(seqs, counts, self.rows, self.lengths, strict=False):
            pages = seq.pages
            assert length == seq.tokens
            assert row.tolist() == pages + [0] * (len(row) - len(pages))
            locations += [pages[i // size] * size + i % size for i in range(length - count, length)]
        assert self.locations[: len(locations)].tolist() == locations


class States:
    """A state pool whose two layers hold the key and the value of the last token consumed."""

    def __init__(self, ledger, slots):
        spec = kvpool.StateSpec(layers=2, tensors={"ssm": ((1,), torch.int64)})
        self.pool = kvpool.StatePool(ledger, spec, slots=slots)
        self.keys, self.values = map(flat, self.pool.tensor("ssm"))

    def write(self, slot, request, tokens):
        self.keys[slot], self.values[slot] = request.keys[tokens - 1], request.values[tokens - 1]

    def spoil(self, slot):
        self.keys[slot] = JUNK

    def verify(self, slot, request, tokens):
        expected = (request.keys[tokens - 1], request.values[tokens - 1]) if tokens else (0, 0)
        assert (self.keys[slot], self.values[slot]) == expected, "wrong state"


def flat(tensor):
    return memoryview(tensor.view(-1).numpy())
