import os
import subprocess
import sys

import pytest
from strict.support import PAGE_BYTES, Rig, damage, headline

import kvpool


def checks_until_damage(rig):
    for checks in range(1, 50):
        try:
            rig.check()
        except kvpool.CorruptionError:
            return checks
    return None


@pytest.mark.parametrize(("pages_a_check", "checks"), [(8, 1), (2, 4), (1, 8), (0.5, 15)])
def test_checks_reach_the_last_page_as_soon_as_the_budget_allows(device, pages_a_check, checks):
    with Rig(device, budget=int(pages_a_check * PAGE_BYTES)) as rig:
        rig.flip(8)
        assert checks_until_damage(rig) in ({checks} if device == "cpu" else {checks, checks + 1})


def test_the_rotation_goes_through_every_pool_and_comes_round_again(device):
    with Rig(device, budget=PAGE_BYTES) as rig:
        for _ in range(2):
            rig.flip_state(2)
            assert checks_until_damage(rig) <= 12
            rig.flip(1)
            assert checks_until_damage(rig) <= 12


def test_a_budget_of_nothing_leaves_it_to_audit(rig):
    rig.flip(1)
    assert checks_until_damage(rig) is None
    damage(rig.ledger.audit)


def test_the_environment_sets_the_mode_and_the_budget(monkeypatch):
    monkeypatch.setenv("KVPOOL_STRICT", "1")
    monkeypatch.setenv("KVPOOL_STRICT_BUDGET", "0")
    ledger = kvpool.Ledger()
    kv = kvpool.KVPool(ledger, kvpool.KVSpec(1, 1, 4), pages=1, page_size=1)
    kv.keys(0)[1] = 0
    ledger.check()
    damage(ledger.audit)
    monkeypatch.setenv("KVPOOL_STRICT_BUDGET", "8 MB")
    with pytest.raises(ValueError, match="must be a number of bytes, got '8 MB'"):
        kvpool.Ledger()


def test_widespread_damage_is_one_error(device):
    with Rig(device, pages=5000) as rig:  # more pages than one launch probes
        rig.kv.keys(0).zero_()
        assert headline(damage(rig.ledger.audit)).endswith("(and damage in 4999 more places)")
        rig.ledger.audit()
        assert rig.ledger.violations == 1


def test_sites_are_whole_stacks(rig):
    def admit():
        return rig.prefill(rig.a, 4)

    rig.flip(admit().pages[0])
    error = damage(rig.ledger.audit)
    acquired = error.sites[0]
    functions = [site.function for site in (acquired, *acquired.callers)]
    assert functions[:3] == ["prefill", "admit", "test_sites_are_whole_stacks"]
    assert f"called from {acquired.callers[0]}" in str(error)


def test_damage_in_a_pool_that_is_gone_is_still_reported(device):
    ledger = kvpool.Ledger(strict=True)
    kv = kvpool.KVPool(ledger, kvpool.KVSpec(1, 1, 4), pages=1, page_size=1, device=device)
    kv.keys(0)[1] = 0
    del kv
    damage(ledger.audit)


def at_exit(strict, ending=""):
    program = f"""import kvpool
ledger = kvpool.Ledger()
rows = kvpool.SlotPool(ledger, slots=8, name="rows")
leases = [rows.alloc(ledger.owner(n)) for n in range(7)]
{ending}"""
    env = os.environ | {"KVPOOL_STRICT": strict}
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert done.returncode == 0
    return done.stderr.splitlines()


def test_exit_lists_the_oldest_holders_and_counts_the_rest():
    first, *listed, last = at_exit("1")
    assert first == "kvpool: at exit, 7 holders had not let go, oldest first:"
    assert len(listed) == 5
    assert listed[0].startswith('  owner 0 has held 1 slot of "rows"')
    assert "<string>:4" in listed[0]
    assert last.startswith("  and 2 more")


def test_exit_is_silent_when_nothing_is_held_or_outside_strict_mode():
    assert at_exit("1", "for lease in leases: lease.release()") == []
    assert at_exit("0") == []
