"""A small server with a leak, a double release and a transfer that never ends."""

from types import SimpleNamespace

import kvpool

PROMPT = list(range(7_654_300, 7_654_341))


def admit(ledger, kv, rows, name, tokens):
    owner = ledger.owner(name)
    seq, _ = ledger.alloc(owner, (kv, tokens), rows)
    seq.commit()
    return owner, seq


def stage(*, strict=True, name="req-17", label="send", reason="grammar rejected a token"):
    errors = []
    ledger = kvpool.Ledger(strict=strict, on_violation=errors.append)
    kv = kvpool.KVPool(ledger, kvpool.KVSpec(1, 1, 8), pages=64, page_size=4, device="meta")
    rows = kvpool.SlotPool(ledger, slots=8, name="rows")
    cache = kvpool.PrefixCache(kv)
    ledger.check()
    with ledger.owner("first") as first:
        seq = kv.alloc(first, len(PROMPT))
        seq.commit()
        cache.insert([seq], PROMPT)
        ledger.check()
    with ledger.owner("second") as second:
        cache.match(second, PROMPT[:9])
    host = kvpool.BackupStore(ledger, capacity_bytes=4096)
    live = [admit(ledger, kv, rows, number, 16)[0] for number in range(3)]
    host.save(live[2])
    ledger.check(live=live)
    forgotten, _ = admit(ledger, kv, rows, "forgotten", 20)
    aborted, seq = admit(ledger, kv, rows, name, 24)
    pin = ledger.pin([seq], label)
    aborted.retire(reason)
    seq.release()
    ledger.check(live=live)

    def end():
        pin.release()
        for owner in (*live, forgotten):
            owner.retire("the test is over")

    return SimpleNamespace(ledger=ledger, kv=kv, cache=cache, errors=errors, end=end)
