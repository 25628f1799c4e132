"""Speed targets are ratios within one run. They are printed, never asserted."""

import pytest
import torch

_results = {}


@pytest.fixture(params=["cpu", *(["cuda:0"] if torch.cuda.is_available() else [])])
def device(request):
    return request.param


@pytest.fixture
def measure(benchmark):
    """Times `work`. Each result is compared with the first of its group."""

    def run(group, name, work, *, calls=1, bytes=None, device="cpu"):
        def finished():
            work()
            if device != "cpu":
                torch.cuda.synchronize()

        benchmark.group = group
        benchmark(finished)
        if benchmark.stats:
            _results.setdefault(group, {})[name] = benchmark.stats.stats.median / calls, bytes

    return run


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("medians, and ratios to the first line of each group")
    for group, results in _results.items():
        terminalreporter.line(group)
        first, _ = next(iter(results.values()))
        for name, (seconds, size) in results.items():
            rate = f"{size / seconds / 1e9:8.1f} GB/s" if size else ""
            terminalreporter.line(
                f"  {name:34}{seconds * 1e6:12.3f} us{seconds / first:7.2f}x{rate}"
            )
