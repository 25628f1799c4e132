import tomllib
from pathlib import Path

import pytest

pytest_plugins = ["pytester"]
ROOT = Path(__file__).resolve().parents[2]
HEADER = """import kvpool, pytest

@pytest.fixture
def rows(kvpool_ledger):
    return kvpool.SlotPool(kvpool_ledger, slots=2, name="rows")
"""


@pytest.fixture
def run(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run(tests, header=HEADER):
        pytester.makepyfile(test_engine=header + tests)
        return pytester.runpytest_subprocess("-p", "pytest_kvpool")

    return run


def test_only_the_test_that_leaks_fails_and_the_line_is_named(run):
    result = run("""
def test_leaks(kvpool_ledger, rows):
    rows.alloc(kvpool_ledger.owner("req"))

@pytest.fixture
def req(kvpool_ledger):
    with kvpool_ledger.owner("req") as req:
        yield req

def test_leaves_it_to_its_fixture(kvpool_ledger, rows, req):
    assert kvpool_ledger.strict
    rows.alloc(req)

def test_expects_a_violation(rows, req):
    row = rows.alloc(req)
    row.release()
    with pytest.raises(kvpool.DoubleReleaseError):
        row.release()
""")
    result.assert_outcomes(passed=3, errors=1)
    result.stdout.fnmatch_lines(
        ["*teardown of test_leaks*", '  acquired  test_engine.py:8 in test_leaks, 1 slot of "rows"']
    )
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    assert "at exit" not in result.stderr.str()


def test_a_test_that_stopped_half_way_is_not_also_blamed_for_leaking(run):
    result = run("""
@pytest.mark.parametrize("stop", [pytest.fail, pytest.skip])
def test_stops(kvpool_ledger, rows, stop):
    rows.alloc(kvpool_ledger.owner("req"))
    stop("half-way")
""")
    result.assert_outcomes(failed=1, skipped=1)


def test_a_write_after_release_fails_the_test_though_its_pool_was_a_local(run):
    result = run("""
def test_writes_late(kvpool_ledger):
    kv = kvpool.KVPool(kvpool_ledger, kvpool.KVSpec(1, 1, 4), pages=2, page_size=1)
    with kvpool_ledger.owner("req") as req:
        pages = kv.alloc(req, 1).pages
    kv.keys(0)[pages] = 1
""")
    result.assert_outcomes(passed=1, errors=1)
    result.stdout.fnmatch_lines(["CorruptionError: write after release*"])


def test_a_run_that_does_not_use_it_imports_neither_kvpool_nor_torch(run):
    test = """
def test_modules():
    assert "pytest_kvpool" in sys.modules
    assert not {"kvpool", "torch", "numpy"} & set(sys.modules)
"""
    run(test, header="import sys").assert_outcomes(passed=1)


def test_the_entry_point_loads_it_with_or_without_the_option(pytester):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ((name, module),) = project["entry-points"]["pytest11"].items()
    installed = pytester.mkdir("plugin-1.dist-info")
    (installed / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (installed / "entry_points.txt").write_text(f"[pytest11]\n{name} = {module}\n")
    pytester.makepyfile("def test_strict(kvpool_ledger): assert kvpool_ledger.strict")
    for options in ([], ["-p", module]):
        pytester.runpytest_subprocess(*options).assert_outcomes(passed=1)
