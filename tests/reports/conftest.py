import json

import pytest
from reports.incident import stage

from kvpool._cli import main


@pytest.fixture
def incident():
    staged = []

    def start(**options):
        staged.append(stage(**options))
        return staged[-1]

    yield start
    for server in staged:
        server.end()


@pytest.fixture
def report(tmp_path, capsys):
    """Runs `kvpool report` on a snapshot, and returns what it printed and its page's path."""

    def run(snapshot):
        source, page = tmp_path / "snapshot.json", tmp_path / "report.html"
        source.write_text(json.dumps(snapshot))
        assert main(["report", str(source), "-o", str(page)]) == 0
        return capsys.readouterr().out, page

    return run
