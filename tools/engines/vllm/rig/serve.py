"""`vllm serve` on a CPU. Run as a module, this is the `vllm` command with the rig's worker."""

import json
import os
import subprocess
import sys
import time

import requests
from prometheus_client.parser import text_string_to_metric_families

from tools.engines.vllm.rig import engine, models


class Served:
    def __init__(self, model, folder, port, environment=(), **options):
        """`folder` gets its log and kvpool's files. `options` are flags."""
        folder.mkdir(exist_ok=True)
        self.folder, self.url = folder, f"http://127.0.0.1:{port}"
        self.http = requests.Session()
        self.http.trust_env = False  # no proxy
        command = [sys.executable, "-m", __name__, "serve", models.path(model)]
        # Without a timeout, vLLM kills its engine core at once.
        options |= {"host": "127.0.0.1", "port": port, "shutdown_timeout": 240}
        for name, value in (engine.ON_A_CPU | engine.SMALL | options).items():
            command.append(f"--{'no-' * (value is False)}{name.replace('_', '-')}")
            if not isinstance(value, bool):
                command.append(value if isinstance(value, str) else json.dumps(value))
        settings = {"KVPOOL_WATCH_DIR": str(folder), "VLLM_LOGGING_LEVEL": "WARNING"}
        with open(folder / "log", "w") as log:
            self.process = subprocess.Popen(
                command,
                env=os.environ | settings | dict(environment),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            os.killpg(self.process.pid, 9)
            self.process.wait()

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def wait_until(self, condition, seconds=60):
        deadline = time.monotonic() + seconds
        while not condition():
            assert self.process.poll() is None, self.log
            assert time.monotonic() < deadline, self.log
            time.sleep(0.1)

    def wait_until_up(self):
        def is_up():
            try:
                return self.http.get(f"{self.url}/health", timeout=60).ok
            except requests.ConnectionError:
                return False

        self.wait_until(is_up, 600)

    def post(self, path, **body):
        stream = body.get("stream", False)
        reply = self.http.post(f"{self.url}/{path}", json=body, stream=stream, timeout=300)
        assert reply.ok, f"{reply.text}\n{self.log}"
        return reply

    def complete(self, prompt, count, **fields):
        return self.post("v1/completions", prompt=prompt, max_tokens=count, temperature=0, **fields)

    def metric(self, name, **labels):
        """The sum of its series with those labels, or None if there is none."""
        text = self.http.get(f"{self.url}/metrics", timeout=60).text
        values = [
            sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        return sum(values) if values else None

    def stop(self):
        """As a supervisor would. Gives the snapshot that its scheduler leaves as it shuts down."""
        self.process.terminate()
        assert self.process.wait(300) == 0, self.log
        assert "force killing" not in self.log
        (snapshot,) = self.folder.glob("kvpool-*.json")
        return json.loads(snapshot.read_text())


if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()
