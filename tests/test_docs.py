"""Runs each page's Python blocks in order, in one namespace."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import kvpool

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(
    r"^```python\n(.*?)^```\n(?:\s*```text\nkvpool\.(\w+Error): ([^\n]*))?", re.M | re.S
)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_do_what_the_page_says(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "example"}
    for block in BLOCK.finditer(text):
        source, error, headline = block.groups()
        # Padded, so that a traceback shows the page's own lines.
        code = compile("\n" * text.count("\n", 0, block.start(1)) + source, page, "exec")
        if error is None:
            exec(code, namespace)
            continue
        with pytest.raises(getattr(kvpool, error)) as caught:
            exec(code, namespace)
        assert str(caught.value).splitlines()[0] == headline


def test_the_example_with_two_processes_runs_to_its_end():
    command = [sys.executable, "examples/two_processes.py"]
    assert subprocess.run(command, cwd=ROOT, check=False, timeout=120).returncode == 0


def test_the_example_with_workers_hits_the_host_and_restores_a_request():
    command = [sys.executable, "examples/workers.py"]
    printed = subprocess.check_output(command, cwd=ROOT, text=True, timeout=120)
    for event in "16 tokens hit, 16 from the host", "retracted", "restored", "every byte was right":
        assert event in printed
