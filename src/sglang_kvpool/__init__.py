"""The SGLang plugin. It lies outside `kvpool` so that, with watching off, it imports nothing."""

import os

__all__ = ["register"]


def register() -> None:
    if os.environ.get("KVPOOL_WATCH", "").strip() in ("", "0"):
        return
    try:
        from kvpool.integrations.sglang import _install

        _install()
    except Exception as error:
        # SGLang logs a plugin's Exception and goes on without the plugin.
        raise SystemExit(f"KVPOOL_WATCH is set, but: {error}") from error
