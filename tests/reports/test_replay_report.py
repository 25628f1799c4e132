import json
import re

from kvpool._cli import main


def replay(tmp_path, capsys, *options):
    page = tmp_path / "report.html"
    status = main(["replay", "--device", "meta", "--json", "--report", str(page), *options])
    return status, json.loads(capsys.readouterr().out), page.read_text()


def test_a_clean_run_is_shown_at_its_fullest_within_its_whole_history(tmp_path, capsys):
    status, summary, page = replay(tmp_path, capsys, "--limit", "40")
    assert status == 0
    assert "<h1>The replay at its fullest</h1>" in page
    assert int(re.search(r"held <b>(\d+)</b>", page)[1]) > 0
    last = re.findall(r"<span>step ([\d,]+)</span>", page)[1]
    assert int(last.replace(",", "")) >= summary["steps"]
    assert 'class="moment"' in page


def test_a_failed_run_is_shown_before_it_is_cleaned_up(tmp_path, capsys):
    status, _, page = replay(tmp_path, capsys, "--bug", "forgotten-abort", "--strict")
    assert status == 1
    assert "<h1>The replay where it failed</h1>" in page
    assert "<h3>OrphanError" in page
    assert "(1 orphaned)" in page
    assert "What led up to it" in page


def test_each_process_has_its_part(tmp_path, capsys):
    status, _, page = replay(tmp_path, capsys, "--disaggregate", "--limit", "10")
    assert status == 0
    assert re.findall("<h1>(.*?) at its fullest</h1>", page) == ["Prefill", "Decode"]


def test_a_page_that_has_no_place_is_refused_before_the_run(tmp_path, capsys):
    assert main(["replay", "--report", str(tmp_path / "no" / "report.html")]) == 2
    out, err = capsys.readouterr()
    assert "there is no folder" in err
    assert not out
