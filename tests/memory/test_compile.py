"""Under torch.compile, writes are operators and every other call breaks the graph."""

import functools
import subprocess
import sys

import pytest
import torch

import kvpool
from kvpool.memcheck import check_step

SPEC = kvpool.KVSpec(
    2, 2, 16, dtype=torch.float32, extra={"a": ((4,), torch.float16), "b": ((1,), torch.float32)}
)


@pytest.fixture(autouse=True)
def a_fresh_compiler():
    torch.compiler.reset()


def pool(device, layout="NHD", pages=4, ledger=None):
    ledger = ledger or kvpool.Ledger(strict=False)
    return kvpool.KVPool(ledger, SPEC, pages=pages, page_size=16, device=device, layout=layout)


def forward(kv, at, k):
    for layer in range(2):
        kv.write(layer, at, k * 2, k + layer)
        kv.write_extra("a", layer, at, k[:, 0, :4].half())
        kv.write_extra("b", layer, at, k[:, 0, :1] + 1)
    return kv.keys(1)[1].sum() + kv.extra("b", 1)[1].sum()


def contents(kv):
    return [part(layer) for part in (kv.keys, kv.values, kv.extra_pages) for layer in range(2)]


@pytest.mark.ignores_strict
@pytest.mark.parametrize(
    ("backend", "layout"), [("aot_eager", "NHD"), ("aot_eager", "HND"), ("inductor", "NHD")]
)
def test_a_whole_graph_writes_what_eager_code_does(device, backend, layout):
    ours, theirs = (pool(device, layout, pages=4096) for _ in range(2))
    at, k = torch.arange(16, 20, device=device), torch.randn(4, 2, 16, device=device)
    compiled = torch.compile(forward, backend=backend, fullgraph=True)
    torch.testing.assert_close(compiled(ours, at, k), forward(theirs, at, k))
    assert all(map(torch.equal, contents(ours), contents(theirs)))
    if backend == "inductor":
        with torch.profiler.profile(profile_memory=True) as profile:
            compiled(ours, at, k)
        used = [max(e.cpu_memory_usage, e.device_memory_usage) for e in profile.events()]
        assert 0 < max(used) < ours.extra("b", 0).nbytes, "it copied part of the pool"
        assert sum(e.name.startswith("kvpool::") for e in profile.events()) >= 6


PLAIN = kvpool.KVSpec(2, 2, 16, dtype=torch.float32)
# An engine's one allocation of `n` pages, as each layer's entry.
ENGINES = {
    "packed, as in vLLM": lambda raw, n: list(raw.view(2, n, 2, 16, 32)),
    "layers within a page": lambda raw, n: list(raw.view(n, 2, 2, 16, 32).movedim(1, 0)),
    "[n, 2]": lambda raw, n: list(raw.view(2, n, 2, 16, 2, 16)),
    "[2, n]": lambda raw, n: list(raw.view(2, 2, n, 16, 2, 16)),
}


def engines_pool(device, form, pages=512):
    """vLLM allocates bytes, and a pool's part need not start at the first."""
    raw = torch.zeros(4 * (64 + pages * 2048), dtype=torch.int8, device=device)
    entries = ENGINES[form](raw.view(torch.float32)[64:], pages)
    return kvpool.KVPool.over(kvpool.Ledger(strict=False), PLAIN, entries, page_size=16), entries


def write_and_read(kv, at, k):
    for layer in range(2):
        before = kv.values(layer)[1].sum()
        kv.write(layer, at, k * 2, k + before)
        k = k + kv.keys(layer)[1].mean()
    return k


def largest_allocation(call):
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    return max(max(e.cpu_memory_usage, e.device_memory_usage) for e in profile.events())


@pytest.mark.ignores_strict
@pytest.mark.parametrize("form", ENGINES)
def test_a_graph_writes_to_an_engines_tensors_in_place(device, form):
    compiled = torch.compile(write_and_read, fullgraph=True)
    at, k = torch.arange(16, 20, device=device), torch.randn(4, 2, 16, device=device)
    # The second size makes the graph's shapes dynamic.
    for pages in (512, 300) if form == "layers within a page" else (512,):
        with torch.inference_mode(form == "[n, 2]"):
            (ours, got), (theirs, wanted) = (engines_pool(device, form, pages) for _ in range(2))
            torch.testing.assert_close(compiled(ours, at, k), write_and_read(theirs, at, k))
            torch.testing.assert_close(got, wanted)
            assert 0 < largest_allocation(functools.partial(compiled, ours, at, k)) < 4096


@pytest.mark.ignores_strict
@pytest.mark.parametrize("form", ["packed, as in vLLM", "layers within a page"])
def test_the_engines_own_view_sees_a_write_in_the_same_graph(device, form):
    kv, entries = engines_pool(device, form)

    @torch.compile(fullgraph=True)
    def step(at, k):
        kv.write(1, at, k, 2 * k)
        return entries[1][1].sum()

    at, k = torch.tensor([16], device=device), torch.ones(1, 2, 16, device=device)
    assert step(at, k) == 96
    assert largest_allocation(lambda: step(at, k)) < 4096


@pytest.mark.ignores_strict
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_fp8_and_scales_in_an_engines_bytes_are_written_by_a_graph(device, backend):
    fp8 = torch.float8_e4m3fn
    spec = kvpool.KVSpec.mla(1, 16, dtype=fp8, extra={"scale": ((1,), torch.float32)})

    def run(wrap):
        raw = torch.zeros(512, 80, dtype=torch.uint8, device=device)
        latent, ledger = raw[:, :64].view(512, 4, 16), kvpool.Ledger(strict=False)
        kv = kvpool.KVPool.over(ledger, spec, [latent], page_size=4, extra=[raw[:, 64:]])

        def step(at, k):
            kv.write(0, at, k.to(fp8))
            kv.write_extra("scale", 0, at, k[:, :1])
            return kv.extra("scale", 0)[1].sum() + kv.latent(0)[1].float().sum()

        return wrap(step)(
            torch.tensor([5], device=device), torch.full((1, 16), 3.0, device=device)
        ), raw

    found = run(torch.compile(backend=backend, fullgraph=True))
    torch.testing.assert_close(found, run(lambda step: step))
    assert found[0] == 51


@pytest.mark.ignores_strict
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_write_refuses_what_an_eager_one_does(backend):
    kv, entries = engines_pool("cpu", "[2, n]", pages=4)
    write = torch.compile(lambda at, k: kv.write(0, at, k, k), backend=backend, fullgraph=True)
    k = torch.ones(1, 2, 16)
    for at, rows, words in [
        ([-1], k, "from 0 to 63, got -1"),
        ([64], k, "from 0 to 63, got 64"),
        ([16], k.half(), "pool's dtype"),
        ([16], k.view(1, 16, 2), "must have the shape"),
        ([16.0], k, "int64 or int32"),
    ]:
        with pytest.raises(ValueError, match=words):
            write(torch.tensor(at), rows)
    assert not any(entry.any() for entry in entries)
    if backend == "inductor":
        entries[0].share_memory_()
        with pytest.raises(RuntimeError, match="moved to other memory"):
            write(torch.tensor([16]), k)


def test_a_report_names_the_callers_line_and_not_the_compilers_wrapper(ledger, req):
    kv = pool("cpu", ledger=ledger)
    seq = kv.alloc(req, 1)
    seq.release()
    with pytest.raises(kvpool.UseAfterReleaseError) as caught:
        kv.read(0, seq)
    assert str(caught.value).count("test_compile.py") == 3


@pytest.mark.ignores_strict
def test_pools_work_and_are_guarded_without_torchs_private_names():
    program = """
import sys, torch
sys.modules["torch._dynamo"] = None
torch.UntypedStorage._cdata = property(lambda self: self.gone)
import kvpool
ledger = kvpool.Ledger(strict=False)
kv = kvpool.KVPool(ledger, kvpool.KVSpec(1, 1, 4, dtype=torch.float32), pages=2, page_size=4)
at, k = torch.tensor([4]), torch.ones(1, 1, 4)
kv.write(0, at, k, k)
print(int(kv.keys(0).sum()))
kv.keys(0).untyped_storage().resize_(1 << 20)
kv.write(0, at, k, k)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "4\n", done.stderr
    assert "moved to other memory" in done.stderr


@pytest.mark.parametrize(("layout", "axis"), [("NHD", 1), ("HND", 2)])
def test_the_operators_pass_opcheck(device, layout, axis):
    kv = pool(device, layout)
    at, k = torch.arange(16, 20, device=device), torch.randn(4, 2, 16, device=device)
    results = [
        torch.library.opcheck(
            torch.ops.kvpool.write.default, ([kv.keys(0), kv.values(0)], at, [k, -k], axis)
        ),
        torch.library.opcheck(
            torch.ops.kvpool.write_extra.default, ([kv.extra("b", 0)], at, [k[:, 0, :1]], 1)
        ),
    ]
    assert {outcome for result in results for outcome in result.values()} == {"SUCCESS"}


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_every_other_call_runs_outside_the_graph(device):
    def step(k):
        ledger = kvpool.Ledger()
        kv = pool(device, ledger=ledger)
        states = kvpool.StatePool(
            ledger, kvpool.StateSpec(1, {"s": ((2,), torch.float32)}), slots=2, device=device
        )
        tables = kvpool.PageTables(kv, max_seqs=2, max_len=32, max_new_tokens=8)
        with ledger.owner("req") as req:
            seq, state = ledger.alloc(req, (kv, 4), states)
            plan = tables.fill([seq], 4, starts=torch.zeros(1, device=device).long())
            check_step([seq], locations=plan.locations + 0)
            forward(kv, seq.locations(), k)
            kv.move(plan.locations[:2] + 0, plan.locations[2:] + 0)
            seq.commit()
            return (
                kv.read(1, seq)[1] * (seq.committed + len(seq.pages) + kv.available)
                + states.indices([state], pad_to=2).sum()
            )

    k = torch.randn(4, 2, 16, device=device)
    assert torch.equal(torch.compile(step, backend="aot_eager")(k), step(k))
