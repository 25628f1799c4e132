"""A snapshot as `kvpool report` prints it."""

from kvpool._report import wording as words
from kvpool._report.schema import STATES, Snapshot
from kvpool._util.text import quoted, safe


def render(snapshot: Snapshot) -> str:
    lines = [f"Snapshot of {words.heading(snapshot)}", "", *_pools(snapshot), ""]
    groups = words.by_site(snapshot)
    lines.append("Holders by call site" if groups else "Nothing is held.")
    for group in groups:
        lines.append(f"  {group.site}")
        lines.append(f"    {group.who}: {words.holdings(group.amounts)}")
        lines.append(f"    oldest {group.oldest}")
    tally = words.tally(snapshot)
    lines += ["", f"Violations: {tally}" if tally else "No violations."]
    for violation in snapshot["violations"]:
        story = f"{violation['kind']}: {violation['message']}"
        lines += ["", *(f"  {line}" for line in story.split("\n"))]
    return "\n".join(map(safe, lines))


def _pools(snapshot: Snapshot) -> list[str]:
    rows = [["pool", "capacity", *STATES]]
    for pool in snapshot["pools"]:
        use, unit = pool["use"], pool["unit"]
        figures = (words.figure(count, unit) for count in use)
        rows.append([quoted(pool["name"]), words.amount(sum(use), unit), *figures])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
        for name, *rest in rows
    ]
