"""The tables and the chart."""

from pathlib import Path

from bench.compare.cases import COPIER, TITLES, describe
from bench.compare.runner import BYTES, Result
from bench.compare.targets import Verdict
from bench.compare.work import Case

NAMES = {
    "tenfold": "ten times as large",
    "control": "its control",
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


def ratio_text(ratio: float) -> str:
    return f"{ratio:.{0 if ratio >= 20 else 1 if ratio >= 3 else 2 if ratio >= 0.1 else 3}f}"


def case_table(case: Case, results: dict[str, Result]) -> str:
    lines = [", ".join([TITLES[case.work], *describe(case)])]
    for name, result in results.items():
        figure = duration(result.median)
        if case.work in BYTES:
            figure = f"{result.median / case.pages:.1f}"
        tail = f"p99.9 {duration(result.p999)}" if result.p999 else ""
        if case.work in COPIER:
            tail = f"{case.copied_bytes / result.median:.1f} GB/s"
        lines.append(
            f"  {NAMES.get(name, name):20}{figure:>10} ±{result.spread / 2:<5.0%}{tail:16}"
            f"{result.ratio:9.2f}x  {result.note}".rstrip()
        )
    return "\n".join(lines)


def verdict_table(verdicts: list[Verdict]) -> str:
    lines = ["| Work | kvpool | Against | Its time | Ratio | Target |", "|---|--:|---|--:|--:|---|"]
    for v in verdicts:
        target = "" if v.target is None else f"at {'most' if v.at_most else 'least'} {v.target:g}x"
        lines.append(
            f"| {v.work} | {duration(v.ours)} | {v.against} | {duration(v.theirs)} | "
            f"{ratio_text(v.ratio)}x {'the time' if v.at_most else 'as fast'} | "
            f"{target}{'' if v.met else ': **missed**'} |"
        )
    return "\n".join(lines)


def draw(verdicts: list[Verdict], path: Path) -> None:
    from matplotlib.figure import Figure

    colours = {"vLLM": "#d98e1e", "SGLang": "#5b6fc4"}
    shown = [v for v in verdicts if v.against in colours and "alloc and" not in v.work] or [
        v for v in verdicts if not v.at_most
    ]
    figure = Figure(figsize=(8.5, 1.1 + 0.32 * len(shown)), layout="constrained")
    axes = figure.subplots()
    for row, v in enumerate(shown):
        axes.barh(row, v.ratio, color=colours.get(v.against, "#888"), label=v.against)
        label = f"{ratio_text(v.ratio)}x   {duration(v.ours)} against {duration(v.theirs)}"
        axes.annotate(label, (max(v.ratio, 1), row), (5, -3), textcoords="offset points", size=9)
    top = 60 * max((v.ratio for v in shown), default=1)
    axes.set(xscale="log", xlim=(1, top), xlabel="how many times as fast kvpool is")
    axes.set_yticks(range(len(shown)), [v.work for v in shown])
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    handles, labels = axes.get_legend_handles_labels()
    legend = dict(zip(labels, handles, strict=True))
    axes.legend(legend.values(), legend.keys(), title="against", loc="lower right", frameon=False)
    figure.savefig(path, dpi=120)
