"""A checker must never be silently blind."""

import subprocess
import sys

from tools.engines.sglang.rig import runs, scenarios

# As much of SGLang as the plugin needs before a scheduler exists.
STAND_IN = """
import importlib.metadata, os, sys, types
for name in ("sglang", "sglang.srt", "sglang.srt.managers", "sglang.srt.managers.scheduler"):
    module = sys.modules[name] = types.ModuleType(name)
"""


def register(before):
    code = f"{STAND_IN}{before}\nimport sglang_kvpool\nsglang_kvpool.register()"
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def start(folder, model, drop="", **options):
    options |= scenarios.HYBRID | {"model_path": model}
    with runs.running(folder, options, scenarios.clean_waves(), "log", drop=drop) as wait:
        run = wait()
    assert run.status != 0
    assert not run.events
    return run.log


def test_a_configuration_that_cannot_be_followed_stops_start_up(tmp_path, hybrid_model):
    log = start(tmp_path, hybrid_model, enable_streaming_session=True)
    assert "kvpool cannot watch this SGLang: it does not follow --enable-streaming-session" in log


def test_a_hook_point_that_has_gone_stops_start_up(tmp_path, hybrid_model):
    log = start(tmp_path, hybrid_model, drop="alloc_for_spec_decode")
    assert "allocation:alloc_for_spec_decode cannot be hooked" in log


def test_a_plugin_that_cannot_load_exits_rather_than_be_skipped():
    result = register("os.environ['KVPOOL_WATCH'] = '1'")
    assert result.returncode == 1
    assert "Scheduler.__init__ cannot be hooked" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_misspelt_setting_stops_start_up():
    result = register("os.environ['KVPOOL_WATCH'] = 'lgo'")
    assert result.returncode == 1
    assert "KVPOOL_WATCH must be 1, log or 0, got 'lgo'" in result.stderr


def test_an_untested_version_warns():
    result = register(
        "os.environ['KVPOOL_WATCH'] = '1'\n"
        "module.Scheduler = type('Scheduler', (), {'__init__': lambda self: None})\n"
        "importlib.metadata.version = lambda name: '1.1.0'"
    )
    assert result.returncode == 0
    assert "tested with sglang 1.0.1, and this is 1.1.0" in result.stderr
