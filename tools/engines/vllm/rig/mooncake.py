"""Mooncake's real master on loopback, and a client that lends the store its memory."""

import contextlib
import importlib.util
import json
import os
import socket
import subprocess
import time
from pathlib import Path
from unittest import mock

from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake_store import scheduler

HOST, PORT = "127.0.0.1", 8400


def transfer_config(role="kv_both", **extra):
    return KVTransferConfig(
        "MooncakeStoreConnector",
        kv_role=role,
        kv_connector_extra_config=extra,
        kv_load_failure_policy="recompute",
    )


@contextlib.contextmanager
def store(folder):
    """Gives the client. What engines put in the store outlives them, since they lend it nothing."""
    from mooncake.store import MooncakeDistributedStore

    settings = {
        "metadata_server": "P2PHANDSHAKE",
        "master_server_address": f"{HOST}:{PORT}",
        "protocol": "tcp",
        "mode": "standalone-store",
        "global_segment_size": 0,
        "local_buffer_size": 1 << 24,
    }
    (folder / "mooncake.json").write_text(json.dumps(settings))
    environment = {
        "MOONCAKE_CONFIG_PATH": str(folder / "mooncake.json"),
        "MOONCAKE_REQUESTER_LOCAL_HOSTNAME": HOST,
        "MC_STORE_CLIENT_METRIC": "0",
        "MC_TE_METRIC": "0",
    }
    with mock.patch.dict(os.environ, environment), closing_lookups(), _master(folder):
        client = MooncakeDistributedStore()
        failed = client.setup(HOST, "P2PHANDSHAKE", 1 << 28, 1 << 24, "tcp", "", f"{HOST}:{PORT}")
        assert not failed, f"Mooncake's client gave error {failed}"
        try:
            yield client
        finally:
            client.close()


@contextlib.contextmanager
def closing_lookups():
    """vLLM leaves each scheduler's socket open, and the collector would wait for it for ever."""
    make = scheduler.LookupKeyClient
    with contextlib.ExitStack() as stack:

        def client(config):
            return stack.enter_context(contextlib.closing(make(config)))

        with mock.patch.object(scheduler, "LookupKeyClient", client):
            yield


@contextlib.contextmanager
def _master(folder):
    program = Path(importlib.util.find_spec("mooncake").origin).with_name("mooncake_master")
    flags = f"""
        --rpc_address={HOST} --rpc_port={PORT} --rpc_thread_num=1
        --enable_metric_reporting=false --metrics_host={HOST} --metrics_port={PORT + 1}
    """
    with (folder / "master.log").open("w") as log:
        master = subprocess.Popen([program, *flags.split()], stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 30
        while not _is_listening():
            assert master.poll() is None, (folder / "master.log").read_text()
            assert time.monotonic() < deadline, "Mooncake's master has not started"
            time.sleep(0.05)
        yield
    finally:
        master.kill()
        master.wait()


def _is_listening():
    with socket.socket() as probe:
        return probe.connect_ex((HOST, PORT)) == 0
