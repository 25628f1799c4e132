"""The page, as headless Chromium lays it out."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    *(["--no-sandbox"] if os.geteuid() == 0 else []),
]
# The page forbids scripts, so the probe looks in from a frame around it.
PROBE = """<iframe src="report.html" width="%d" height="800"></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document, all = (query) => [...page.querySelectorAll(query)];
  document.querySelector("pre").textContent = JSON.stringify({
    text: page.body.innerText,
    tags: all("*").map((node) => node.localName),
    attributes: all("*").flatMap((node) => node.getAttributeNames()),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    charts: all(".chart .held").map((node) => node.getBoundingClientRect().height),
    colours: [...all(".map")[0].children].map((node) => frames[0].getComputedStyle(node).fill),
  });
};</script>"""

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")


def look(page, width):
    probe = page.with_name("probe.html")
    probe.write_text(PROBE % width)
    options = ["--allow-file-access-from-files", f"--user-data-dir={page.parent / 'profile'}"]
    command = [CHROMIUM, *FLAGS, *options, "--dump-dom", probe.as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    return json.loads(html.unescape(re.search("<pre>(.*?)</pre>", done.stdout, re.S)[1]))


def test_the_page_shows_pools_holders_and_each_violations_history(incident, report):
    seen = look(report(incident().ledger.snapshot())[1], 1200)
    assert len(seen["charts"]) == 3
    assert seen["charts"][1] / seen["charts"][0] == pytest.approx((4 / 8) / (13 / 64), rel=0.02)
    assert len(set(seen["colours"])) == 4
    for words in ('"forgotten" orphaned', '"send" on "req-17"', "DoubleReleaseError"):
        assert words in seen["text"]
    assert re.search(r'"req-17"\s+pinned\s+"send"\s+incident.py:\d+ in stage', seen["text"])
    assert seen["overflow"] == 0


def test_users_text_stays_text_even_on_a_phone(incident, report):
    text = "</pre></td><img src=x onerror=alert(1)><script>alert('&')</script>" + "w" * 100
    snapshot = incident(name=text, label=text, reason=text).ledger.snapshot()
    snapshot["pools"][0].update(name=text, unit='" onload="' + text)
    snapshot["sites"][0][0] = '" onmouseover="' + text
    seen = look(report(snapshot)[1], 390)
    assert text in seen["text"]
    assert not {"img", "script", "link"} & set(seen["tags"])
    assert not {"src", "href", "onerror", "onload", "onmouseover"} & set(seen["attributes"])
    assert seen["overflow"] == 0
