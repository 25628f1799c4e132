import kvpool_floor
import pytest

import kvpool

CALLS = 1000  # in a round: one call is too short for the timer
SPEC = kvpool.KVSpec(layers=1, heads=1, head_dim=1)


@pytest.mark.parametrize("log_pages", [None, 13, 17, 24])
@pytest.mark.parametrize("tokens", [16, 1024, 16384])
def test_alloc_and_release(measure, tokens, log_pages):
    group = f"alloc and release, {tokens} tokens"
    if log_pages is None:
        pool = kvpool_floor.FreeList(1 << 13, 16)

        def bare():
            for _ in range(CALLS):
                pool.alloc(tokens).release()

        return measure(group, "bare free list", bare, calls=CALLS)

    ledger = kvpool.Ledger(strict=False)
    kv = kvpool.KVPool(ledger, SPEC, pages=1 << log_pages, page_size=16, device="meta")
    owner = ledger.owner("bench")

    def checked():
        for _ in range(CALLS):
            kv.alloc(owner, tokens).release()

    return measure(group, f"kvpool, 2**{log_pages} pages", checked, calls=CALLS)


@pytest.mark.parametrize("format", ["block_table", "csr"])
def test_decode_step(measure, device, format):
    steps = 64
    ledger = kvpool.Ledger(strict=False)
    kv = kvpool.KVPool(ledger, SPEC, pages=1 << 16, page_size=16, device=device)
    tables = kvpool.PageTables(kv, max_seqs=256, max_len=4096, max_new_tokens=256, format=format)
    owners = [ledger.owner(i) for i in range(256)]

    def decode():
        seqs = [kv.alloc(owner, 1024 + owner.id % 16) for owner in owners]
        ledger.commit(seqs, [seq.tokens for seq in seqs])
        for _ in range(steps):
            ledger.extend(seqs, 1)
            tables.fill(seqs, 1)
            pin = ledger.pin(owners, "decode")
            ledger.commit(seqs, 1)
            pin.release()
            ledger.check(owners)
        for seq in seqs:
            seq.release()

    measure(f"decode step, 256 requests, {device}", format, decode, calls=steps, device=device)
