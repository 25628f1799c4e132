"""The tables and the chart."""

from pathlib import Path

from bench.compare.cases import TITLES, describe
from bench.compare.runner import Result
from bench.compare.targets import Verdict
from bench.compare.work import Case

NAMES = {
    "tenfold": "ten times as large",
    "core": "C++ core alone",
    "floor": "bare free list",
    "numba": "Numba free list",
    "copy": "torch copy_",
    "memcpy": "threaded memcpy",
    "cupy": "CuPy",
    "vllm": "vLLM",
    "sglang": "SGLang",
    "sglang_python": "SGLang, Python tree",
    "sglang_radix": "SGLang, older tree",
}


def duration(nanoseconds: float) -> str:
    for unit, size in (("s", 1e9), ("ms", 1e6), ("us", 1e3)):
        if nanoseconds >= size:
            return f"{nanoseconds / size:.3g} {unit}"
    return f"{nanoseconds:.0f} ns"


def case_table(case: Case, results: dict[str, Result]) -> str:
    lines = [", ".join([TITLES[case.work], *describe(case)])]
    for name, result in results.items():
        figure = duration(result.median)
        if case.work == "bookkeeping":
            figure = f"{result.median / case.pages:.1f}"
        tail = f"p99.9 {duration(result.p999)}" if result.p999 else ""
        lines.append(
            f"  {NAMES.get(name, name):20}{figure:>10} ±{result.spread / 2:<5.0%}{tail:16}"
            f"{result.median / results['kvpool'].median:9.2f}x  {result.note}".rstrip()
        )
    return "\n".join(lines)


def verdict_table(verdicts: list[Verdict]) -> str:
    lines = ["| Work | kvpool | Against | Its time | Ratio | Target |", "|---|--:|---|--:|--:|---|"]
    for v in verdicts:
        target = "" if v.target is None else f"at {'most' if v.at_most else 'least'} {v.target:g}x"
        ratio = f"{v.ratio:.0f}" if v.ratio >= 20 else f"{v.ratio:.2f}"
        lines.append(
            f"| {v.work} | {duration(v.ours)} | {v.against} | {duration(v.theirs)} | "
            f"{ratio}x {'the time' if v.at_most else 'as fast'} | "
            f"{target}{'' if v.met else ': **missed**'} |"
        )
    return "\n".join(lines)


def draw(verdicts: list[Verdict], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter

    colours = {"kvpool": "#1b7f5c", "vLLM": "#d98e1e", "SGLang": "#5b6fc4"}
    groups: dict[str, dict[str, float]] = {}
    for v in verdicts:
        if v.against in colours or v.against == "a bare free list":
            groups.setdefault(v.work, {"kvpool": v.ours})
        if v.against in colours:
            groups[v.work][v.against] = v.theirs
    figure = Figure(figsize=(8.5, 1.2 + 0.42 * len(groups)), layout="constrained")
    axes = figure.subplots()
    for row, times in enumerate(groups.values()):
        axes.plot([min(times.values()), max(times.values())], [row, row], color="#ccc", zorder=1)
        for name, time in times.items():
            axes.scatter(time, row, color=colours[name], s=46, zorder=2, label=name)
        ratios = [
            f"{t / times['kvpool']:.{t < 20 * times['kvpool']:d}f}x" for t in sorted(times.values())
        ]
        slowest = max(times.values()), row
        axes.annotate(", ".join(ratios[1:]), slowest, (8, -3), textcoords="offset points")
        fastest = times["kvpool"], row
        axes.annotate(
            duration(fastest[0]), fastest, (-8, -3), textcoords="offset points", ha="right"
        )
    axes.set(xscale="log", xlabel="time (lower is better), and the engines' time as a multiple")
    axes.set_yticks(range(len(groups)), list(groups))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: duration(value)))
    axes.margins(x=0.16, y=0.07)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    handles, labels = axes.get_legend_handles_labels()
    legend = dict(zip(labels, handles, strict=True))
    axes.legend(legend.values(), legend.keys(), loc="upper right", frameon=False)
    figure.savefig(path, dpi=130)
