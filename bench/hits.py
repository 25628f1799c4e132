"""Hits against memory, for LRU, ARC, kvpool's default and the optimum: `make bench-hits`."""

import argparse
import heapq
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

import kvpool
from kvpool._replay import traces
from kvpool._replay.traces.arrival import BLOCK_TOKENS, Arrival

TOKENS_IN_GIB, PAGE = 8192, 16  # of Llama-3.1-8B's KV
TRACES = {
    "mooncake_conversation.jsonl": ("Chats (Mooncake)", (30, 60, 150, 300, 600, 1200, 2400)),
    "agents_mixed.jsonl": ("Agents", (40, 60, 100, 150, 220, 300, 600)),
}


def with_kvpool(trace: Sequence[Arrival], tokens: int, eviction: Literal["adaptive", "lru"]) -> int:
    ledger, hits = kvpool.Ledger(), 0
    pool = kvpool.Blocks(ledger, tokens // PAGE).kv_pool("kv", page_size=PAGE)
    cache = kvpool.PrefixCache(pool, eviction=eviction)
    for arrival in trace:
        ids = np.repeat(arrival.blocks, BLOCK_TOKENS)[: min(arrival.named, tokens)]
        with ledger.owner("request") as request:
            (seq,) = cache.match(request, ids)
            hits += seq.tokens
            seq.extend(len(ids) - seq.tokens)
            seq.commit()
            cache.insert(seq, ids)
    return hits


class Arc:
    """Megiddo and Modha's: blocks seen once and again, ghosts of each, and a moving split."""

    def __init__(self, room: int) -> None:
        self.room, self.split = room, 0.0
        self.once, self.again, self.was_once, self.was_again = (
            OrderedDict[int, None]() for _ in range(4)
        )

    def __contains__(self, block: int) -> bool:
        return block in self.once or block in self.again

    def use(self, blocks: Sequence[int], _: Sequence[int]) -> None:
        for block in reversed(blocks):
            if block in self.was_once:
                step = max(len(self.was_again) / len(self.was_once), 1)
                self.split = min(self.split + step, self.room)
            elif block in self.was_again:
                self.split = max(self.split - max(len(self.was_once) / len(self.was_again), 1), 0)
            lists = self.once, self.again, self.was_once, self.was_again
            was_known = any(each.pop(block, 1) is None for each in lists)
            (self.again if was_known else self.once)[block] = None
        while len(self.once) + len(self.again) > self.room:
            is_once = len(self.once) > self.split or not self.again
            kept, ghosts = (self.once, self.was_once) if is_once else (self.again, self.was_again)
            ghosts[kept.popitem(last=False)[0]] = None
            if len(ghosts) > self.room:
                ghosts.popitem(last=False)


class Optimum:
    """Belady's: it knows the future, and evicts what is needed latest."""

    def __init__(self, room: int) -> None:
        self.room, self.needed_at = room, dict[int, int]()
        self.latest_first: list[tuple[int, int, int]] = []

    def __contains__(self, block: int) -> bool:
        return block in self.needed_at

    def use(self, blocks: Sequence[int], next_uses: Sequence[int]) -> None:
        for depth, (block, when) in enumerate(zip(blocks, next_uses, strict=True)):
            self.needed_at[block] = when
            heapq.heappush(self.latest_first, (-when, -depth, block))
        while len(self.needed_at) > self.room:
            when, _, block = heapq.heappop(self.latest_first)
            if self.needed_at.get(block) == -when:
                del self.needed_at[block]


def with_model(trace: Sequence[Arrival], cache: Arc | Optimum) -> int:
    hits = 0
    for arrival, next_uses in zip(trace, [*_next_uses_backwards(trace)][::-1], strict=True):
        blocks = arrival.blocks
        found = next((at for at, block in enumerate(blocks) if block not in cache), len(blocks))
        hits += min(found * BLOCK_TOKENS, arrival.named)
        cache.use(blocks, next_uses)
    return hits


def _next_uses_backwards(trace: Sequence[Arrival]) -> Iterator[list[int]]:
    used_at: dict[int, int] = {}
    for number in reversed(range(len(trace))):
        yield [used_at.get(block, len(trace)) for block in trace[number].blocks]
        used_at.update(dict.fromkeys(trace[number].blocks, number))


def shares(trace: Sequence[Arrival], gib: int) -> dict[str, float]:
    tokens, asked = gib * TOKENS_IN_GIB, sum(arrival.prompt for arrival in trace)
    hits = {
        "LRU": with_kvpool(trace, tokens, "lru"),
        "ARC": with_model(trace, Arc(tokens // BLOCK_TOKENS)),
        "kvpool": with_kvpool(trace, tokens, "adaptive"),
        "optimum": with_model(trace, Optimum(tokens // BLOCK_TOKENS)),
    }
    return {policy: 100 * count / asked for policy, count in hits.items()}


def draw(results: dict[str, dict[int, dict[str, float]]], path: Path) -> None:
    from matplotlib.figure import Figure

    styles = {"optimum": "k:", "kvpool": "C0-o", "ARC": "C1--", "LRU": "C7-"}
    figure = Figure(figsize=(4.5 * len(results), 3.4), layout="constrained")
    for place, (title, rows) in enumerate(results.items(), 1):
        axes = figure.add_subplot(1, len(results), place)
        for policy, style in styles.items():
            axes.plot(list(rows), [row[policy] for row in rows.values()], style, label=policy)
        axes.set(title=title, xscale="log", xlabel="memory, GiB", ylim=(0, None))
        axes.set_ylabel("prompt tokens hit, %")
        axes.set_xticks(list(rows), [f"{gib:,}" for gib in rows])
        axes.minorticks_off()
        axes.legend(frameon=False, loc="lower right")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traces", type=Path, required=True, help="the public traces' folder")
    parser.add_argument("--out", type=Path, default=Path("build/bench/hits.png"))
    args, results = parser.parse_args(), {}
    print("| Trace | Memory | LRU | ARC | kvpool | Optimum |\n|---|--:|--:|--:|--:|--:|")
    for file, (title, sizes) in TRACES.items():
        trace = traces.read(args.traces / file, None)[0]
        results[title] = {gib: shares(trace, gib) for gib in sizes}
        for gib, row in results[title].items():
            print(f"| {title} | {gib} GiB |", *(f"{share:.1f}% |" for share in row.values()))
    draw(results, args.out)


if __name__ == "__main__":
    main()
