"""`kvpool doctor`."""

import argparse
import platform

from kvpool._cli.arguments import Commands


def add_parser(commands: Commands) -> argparse.ArgumentParser:
    return commands.add_parser(
        "doctor",
        help="print the build, and check every kernel on each device",
        description="Prints how kvpool was built, and checks every kernel on each device it finds "
        "against plain torch on the CPU.",
        epilog="Exit status: 0 if every kernel is right, else 1. A missing GPU is no failure.",
    )


def run(args: argparse.Namespace) -> int:
    import torch

    from kvpool import __version__, _internal
    from kvpool._tensors import devices

    cuda, problem = devices.cuda_module(), devices.cuda_problem()
    built = "not built"
    if cuda is not None:
        major, minor = divmod(cuda.RUNTIME_VERSION // 10, 100)
        built = f"CUDA {major}.{minor} for {cuda.ARCHITECTURES}"
    print(f"kvpool       {__version__}, built with {_internal.COMPILER}")
    print(f"Python       {platform.python_version()} on {platform.system()} {platform.machine()}")
    print(f"torch        {torch.__version__}")
    print(f"CUDA module  {built}")
    right = _check("cpu", f"{torch.get_num_threads()} threads")
    if problem:
        print(f"\ncuda: not checked: {problem}")
    else:
        for index in range(torch.cuda.device_count()):
            right &= _check(f"cuda:{index}", torch.cuda.get_device_name(index))
    return 0 if right else 1


def _check(device: str, description: str) -> bool:
    from kvpool._cli import self_test

    print(f"\n{device} ({description})")
    verdicts = []
    for name in self_test.CHECKS:
        try:
            verdicts.append("ok" if self_test.passes(name, device) else "WRONG RESULT")
        except (RuntimeError, MemoryError) as error:
            verdicts.append(f"FAILED: {error}")
        print(f"  {name:26}{verdicts[-1]}")
    return set(verdicts) == {"ok"}
