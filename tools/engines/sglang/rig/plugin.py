"""The tests' own SGLang plugin."""

import importlib
import os


def register():
    try:
        importlib.import_module(f"{__package__}.cpu_glue").install()
        importlib.import_module(f"{__package__}.faults")
        if name := os.environ.get("RIG_DROP"):  # as a later SGLang might
            delattr(importlib.import_module("sglang.srt.mem_cache.allocation"), name)
    except Exception as error:
        raise SystemExit(f"the test rig does not load: {error!r}") from error
