"""Faults injected into the real engine while another request keeps it busy."""

import re

import pytest


def first_report(run, wave):
    (fault,), reports = run.of("fault", {wave}), run.of("report", {wave})
    assert reports, run.log
    last_step = run.of("forward", {wave})[-1]["step"]
    assert reports[0]["step"] < last_step, "the engine was idle"
    return reports[0]["text"], reports[0]["step"] - fault["step"]


def test_a_double_free_is_named_at_the_call_with_both_lines(engine):
    text, steps = first_report(engine("smol"), "double_free")
    assert steps == 0
    assert re.match(r'kvpool.DoubleReleaseError: page \d+ of "kv" was released twice by', text)
    assert "double_free/victim" in text
    assert len(set(re.findall(r"faults.py:(\d+) in double_free", text))) == 2


def test_a_stale_free_after_reuse_names_both_requests(engine):
    run = engine("smol")
    text, _ = first_report(run, "stale_free")
    assert 'by "stale_free/victim", but "stale_free/keeper" holds it' in text
    assert "in clean_up_late" in text
    assert run.of("report", {"stale_free"})[0]["step"] == run.of("stale")[0]["step"]


def test_a_double_free_hidden_by_an_equal_leak_shows_as_both(engine):
    run = engine("smol")
    text, steps = first_report(run, "hidden_double_free")
    assert steps == 0
    assert 'released twice by "hidden_double_free/victim"' in text
    leaks = [r["text"] for r in run.of("report", {"hidden_double_free"}) if "Orphan" in r["text"]]
    assert '1 page of "kv"' in leaks[0]
    assert "victim" in leaks[0]


@pytest.mark.parametrize(
    ("name", "fault", "pools"),
    [
        ("smol", "leak", {"kv", "rows"}),
        ("hybrid-decode", "leak_state", {"mamba"}),
        ("hybrid-decode", "leak_backup", {"backups"}),
    ],
)
def test_a_leak_is_named_once_and_within_two_steps(engine, name, fault, pools):
    run = engine(name)
    text, steps = first_report(run, fault)
    assert steps <= 2
    assert text.startswith("kvpool.OrphanError")
    assert f"{fault}/victim" in text
    assert set(re.findall(r'of "(\w+)"', text)) == pools
    assert len(run.of("report", {fault})) == 1


@pytest.mark.parametrize("name", ["smol", "hybrid-decode"])
def test_in_log_mode_the_engine_goes_on(engine, name):
    assert engine(name).status == 0


def test_by_default_a_double_free_raises_before_the_page_is_back_in_the_pool(engine):
    run = engine("smol-decode")
    assert run.status != 0
    assert re.search(r'DoubleReleaseError: .* released twice by "double_free/victim"', run.log)
    assert not run.of("freed twice")
    assert run.of("forward")[-1]["step"] == run.of("fault")[0]["step"]


def test_by_default_a_leak_stops_the_engine(engine):
    run = engine("hybrid")
    assert run.status != 0
    assert re.search(r"OrphanError: .*leak_state/victim", run.log)
    assert run.of("forward")[-1]["step"] - run.of("fault")[0]["step"] <= 2
