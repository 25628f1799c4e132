"""Snapshots as one HTML file, with no script and nothing to fetch."""

import os
from collections.abc import Mapping

import jinja2
from markupsafe import Markup

from kvpool._report import charts, wording
from kvpool._report.schema import STATES, Snapshot
from kvpool._util.text import quoted, safe


def render(snapshots: Mapping[str, Snapshot]) -> str:
    """One part for each snapshot, under its title."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(os.path.dirname(__file__)),
        autoescape=True,
        finalize=_printable,
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
    )
    templates.filters["quoted"] = quoted
    templates.globals.update(words=wording, charts=charts, STATES=STATES)
    return templates.get_template("page.html").render(snapshots=snapshots)


def _printable(value: object) -> str:
    if isinstance(value, Markup):  # a macro's, whose own values have been through here
        return value
    return "\n".join(map(safe, str(value).split("\n")))
