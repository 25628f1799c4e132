"""Starts engines, each in a process group of its own, and reads what they recorded."""

import contextlib
import itertools
import json
import multiprocessing
import os
import signal
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tools.engines.sglang.rig import serve

# SGLang and Triton read these on import, which all the engines share.
ENVIRONMENT = {
    "SGLANG_TEST_RETRACT": "1",
    "SGLANG_TEST_RETRACT_INTERVAL": "5",
    "SGLANG_MAMBA_CONV_DTYPE": "float32",
    "TRITON_INTERPRET": "1",
    "MC_FORCE_TCP": "1",
    "MC_TCP_BIND_ADDRESS": "127.0.0.1",
    "MC_TE_METRIC": "0",
    "MOONCAKE_PROTOCOL": "tcp",
}
ENGINE = {
    "device": "cpu",
    "host": "127.0.0.1",
    "dtype": "float32",
    "attention_backend": "torch_native",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "skip_tokenizer_init": True,
    "context_length": 256,
    "max_running_requests": 4,
    "random_seed": 0,
    "log_level": "warning",
}
PRELOAD = ["sglang.srt.entrypoints.http_server", "sglang.srt.models.registry"]
ports = itertools.count(29611)


@dataclass
class Run:
    status: int
    log: str
    events: list
    folder: Path

    def of(self, kind, waves=None):
        return [e for e in self.events if e["kind"] == kind and (not waves or e["wave"] in waves)]


def require_loopback_only():
    if [name for _, name in socket.if_nameindex() if is_up(name)] != ["lo"]:
        raise RuntimeError("SGLang probes for an outside address: use tools/engines/python sglang")


def is_up(interface):
    shown = subprocess.run(["ip", "-o", "link", "show", interface, "up"], capture_output=True)
    return bool(shown.stdout)


def start(target, *args):
    require_loopback_only()
    os.environ.update(ENVIRONMENT)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOAD)
    process = context.Process(target=target, args=args)
    process.start()
    return process


def call(function, *args):
    """In a process of its own, which has SGLang and transformers imported already."""
    process = start(function, *args)
    process.join(timeout=600)
    process.kill()
    assert process.exitcode == 0, f"{function.__name__} failed"


@contextlib.contextmanager
def running(folder, engine, waves, watch, spawn=False, drop=""):
    """Gives a function that waits for the `Run`, so that several engines can run at once."""
    info = folder / "rig-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: rig\nVersion: 0\n")
    (info / "entry_points.txt").write_text(
        f"[sglang.srt.plugins]\nrig = {__package__}.plugin:register\n"
    )
    events, log = folder / "events.jsonl", folder / "log.txt"
    events.touch()
    env = {
        "KVPOOL_WATCH": watch,
        "KVPOOL_WATCH_DIR": str(folder / "watch"),
        "RIG_DROP": drop,
        "RIG_EVENTS": str(events),
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/rendezvous",
    }
    job = {"engine": ENGINE | {"nccl_port": next(ports)} | engine, "waves": waves, "env": env}
    job |= {"folder": str(folder), "log": str(log), "spawn": spawn}
    process = start(serve.main, job)

    def wait():
        process.join(timeout=600)
        recorded = [json.loads(line) for line in events.read_text().splitlines()]
        return Run(process.exitcode, log.read_text(), recorded, folder)

    try:
        yield wait
    finally:
        process.kill()  # it may not have made its group yet
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
