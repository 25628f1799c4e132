"""What kvpool needs from vLLM is listed in one place, and a release can be held against it."""

import ast
import shutil
from pathlib import Path

import pytest
import vllm

from kvpool.integrations.vllm import _contract
from tools.engines.vllm import contract

INSTALLED = Path(vllm.__file__).parent
SCHEDULER = "v1/core/sched/scheduler.py"


def test_the_supported_release_fits():
    assert contract.report(INSTALLED) == {}


@pytest.fixture(scope="module")
def next_release(tmp_path_factory):
    root = tmp_path_factory.mktemp("release") / "vllm"
    parts = "config", "distributed", "engine", "lora", "v1"
    for part in parts:
        shutil.copytree(INSTALLED / part, root / part, ignore=shutil.ignore_patterns("*.pyc"))
    for name in "envs.py", "outputs.py":
        shutil.copy(INSTALLED / name, root)
    for file, old, new in [
        (SCHEDULER, "def _free_blocks(self, request", "def _free_blocks(self, reason, request"),
        (SCHEDULER, "self.deferred_frees", "self.late_frees"),
        (SCHEDULER, "manager.new_step_starts()", "manager.begin_step()"),
        (SCHEDULER, "reserved_blocks=reserved_blocks", "spare_blocks=reserved_blocks"),
        (SCHEDULER, "watermark=self", "low_water=self"),
        ("v1/core/kv_cache_coordinator.py", "def replay_boundaries", "def resume_points"),
        ("config/cache.py", "    use_replayssm: bool", "    brand_new: bool"),
        ("v1/core/single_type_kv_cache_manager.py", "same_step_hits: bool", "stride: int"),
        ("v1/core/single_type_kv_cache_manager.py", "return num_computed_tokens - 1", "return 0"),
    ]:
        text = (root / file).read_text()
        assert old in text
        (root / file).write_text(text.replace(old, new))
    return {title: "\n".join(lines) for title, lines in contract.report(root).items()}


@pytest.mark.parametrize(
    ("title", "line"),
    [
        ("Moved", "Scheduler._free_blocks takes (reason, request), not (request)"),
        ("Moved", "Scheduler.deferred_frees is gone"),
        ("Moved", "kv_cache_coordinator.replay_boundaries is gone"),
        ("Asked of the manager, which kvpool's lacks", f"begin_step, at {SCHEDULER}:"),
        ("Asked of the manager, which kvpool's lacks", "allocate_slots with spare_blocks"),
        ("Asked of the manager, which kvpool's lacks", "the option low_water"),
        ("Unknown to kvpool", "the setting cache_config.brand_new"),
        ("Unknown to kvpool", "the parameter stride of SlidingWindowManager"),
        ("To be read again", "MambaManager.get_num_skipped_tokens"),
    ],
)
def test_each_kind_of_change_is_listed(next_release, title, line):
    assert line in next_release[title]


def nodes():
    for file in contract.ADAPTER.rglob("*.py"):
        yield from ((file.name, node) for node in ast.walk(contract.parse(file)))


def test_one_module_imports_from_vllm():
    importers = {
        file
        for file, node in nodes()
        if isinstance(node, ast.Import | ast.ImportFrom)
        and ast.unparse(node).split()[1].partition(".")[0] == "vllm"
    }
    assert importers == {"_vllm.py"}


@pytest.mark.parametrize(
    ("variable", "cls", "our_own"),
    [
        ("request", "Request", {"kvpool_key", "kvpool_allocation"}),
        ("lora", "LoRARequest", set()),
        ("scheduler", "Scheduler", {"fail", "adapter_changed", "weights_changed"}),
    ],
)
def test_the_adapter_uses_nothing_that_is_not_listed(variable, cls, our_own):
    used = {
        node.attr
        for _, node in nodes()
        if isinstance(node, ast.Attribute)
        and ast.unparse(node.value).split(".")[-1].lstrip("_") == variable
    }
    assert used - our_own - _contract.members_of(cls).keys() == set()


def test_every_method_that_is_overridden_is_listed():
    from kvpool.integrations.vllm import PoolScheduler, Scheduler, _vllm

    ours = [
        cls for cls in {*PoolScheduler.__mro__, *Scheduler.__mro__} if "kvpool" in cls.__module__
    ]
    names = {name for cls in ours for name, member in vars(cls).items() if callable(member)}
    overridden = names & vars(_vllm.Scheduler).keys()
    assert len(overridden) > 10
    assert overridden <= _contract.members_of("Scheduler").keys()
