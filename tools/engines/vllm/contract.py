"""Holds a release of vLLM against what kvpool needs of it, and lists what does not fit.

Usage: python -m tools.engines.vllm.contract [VERSION | FOLDER] [--record]
It reads the source and imports nothing, so any release will do: by default the newest. After a
port, `--record` notes that the logic which kvpool mirrors has been read as it now stands.
"""

import argparse
import ast
import functools
import hashlib
import json
import runpy
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

ADAPTER = Path(__file__).parents[3] / "src/kvpool/integrations/vllm"
CONTRACT = runpy.run_path(str(ADAPTER / "_contract.py"))
RECORD = Path(__file__).with_name("mirrored.json")

MANAGERS = "v1.core.single_type_kv_cache_manager"
# Whose behaviour the adapter or the checking worker repeats, or relies on.
MIRRORED = [
    "v1.core.kv_cache_manager.KVCacheManager",
    "v1.core.kv_cache_coordinator.HybridKVCacheCoordinator",
    *[f"{MANAGERS}.{cls}" for cls in ("SingleTypeKVCacheManager", *CONTRACT["GROUP_PARAMETERS"])],
    "v1.core.sched.scheduler.Scheduler",
    "v1.core.kv_cache_utils.generate_block_hash_extra_keys",
    "v1.core.kv_cache_utils.get_request_block_hasher",
    "v1.worker.gpu.model_states.mamba_hybrid.MambaHybridModelState",
    "v1.worker.mamba_utils.postprocess_mamba_fused_kernel",
    "v1.worker.mamba_utils.preprocess_mamba_align_fused_kernel",
]
# Who can reach a manager of kvpool's. The rest are features that start-up refuses.
CALLERS = ["v1/core/sched", "v1/engine", "distributed/kv_transfer/kv_connector/v1/nixl"]
# What they ask only of a manager that has hits inside a block.
NEVER_ASKED = {"truncate_computed_blocks", "mamba_shared_prefix_checkpoint"}

Function = ast.FunctionDef | ast.AsyncFunctionDef


@functools.cache
def parse(path: Path) -> ast.Module:
    return ast.parse(path.read_text(encoding="utf-8"))


def find(root: Path, dotted: str) -> ast.AST | None:
    """A module of vLLM's, or a name that one defines or imports."""
    path = root.joinpath(*dotted.split("."))
    for file in path.with_suffix(".py"), path / "__init__.py":
        if file.is_file():
            return parse(file)
    module, _, name = dotted.rpartition(".")
    parent = find(root, module) if module else None
    return (
        next((node for node in ast.walk(parent) if name in names_of(node)), None)
        if parent
        else None
    )


def names_of(node: ast.AST) -> list[str]:
    match node:
        case ast.ClassDef() | ast.FunctionDef() | ast.AsyncFunctionDef():
            return [node.name]
        case ast.Name(id=name, ctx=ast.Store()):
            return [name]
        case ast.alias():
            return [node.asname or node.name]
    return []


def members(cls: ast.AST) -> dict[str, ast.AST]:
    found: dict[str, ast.AST] = {
        node.attr: node
        for node in ast.walk(cls)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    }
    return found | fields(cls) | {n.name: n for n in cls.body if isinstance(n, Function)}


def fields(cls: ast.AST) -> dict[str, ast.AST]:
    declared = [node for node in cls.body if isinstance(node, ast.AnnAssign)]
    return {
        node.target.id: node
        for node in declared
        if not ast.unparse(node.annotation).startswith(("ClassVar", "InitVar"))
    }


def parameters(function: Function) -> list[str]:
    return [arg.arg for arg in function.args.args[1:] + function.args.kwonlyargs]


def moved(root: Path) -> Iterator[str]:
    for node in parse(ADAPTER / "_vllm.py").body:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("vllm"):
            for alias in node.names:
                if not find(root, dotted := f"{node.module}.{alias.name}".removeprefix("vllm.")):
                    yield f"{dotted} is gone"
    for dotted in CONTRACT["MEMBERS"]:
        if not isinstance(cls := find(root, dotted), ast.ClassDef):
            yield f"{dotted} is gone"
            continue
        theirs = members(cls)
        for name, expected in CONTRACT["members_of"](cls.name).items():
            if name not in theirs:
                yield f"{cls.name}.{name} is gone"
            elif expected and (given := parameters(theirs[name]))[: len(expected)] != expected:
                yield f"{cls.name}.{name} takes ({', '.join(given)}), not ({', '.join(expected)})"


def ours() -> dict[str, ast.AST]:
    """The members of kvpool's manager, and as `part.member` those of its parts."""
    found: dict[str, ast.AST] = {}
    for file in "readings.py", "manager.py":
        tree = parse(ADAPTER / "_serve" / file)
        found |= members(next(node for node in tree.body if isinstance(node, ast.ClassDef)))
        for node in ast.walk(tree):
            match node:
                case ast.Assign(
                    targets=[ast.Attribute(attr=part)],
                    value=ast.Call(func=ast.Name(id="SimpleNamespace"), keywords=given),
                ):
                    found |= {f"{part}.{keyword.arg}": keyword for keyword in given}
    pool = parse(ADAPTER / "_serve" / "block_pool.py").body[-1]
    assert isinstance(pool, ast.ClassDef)
    return found | {f"block_pool.{name}": node for name, node in members(pool).items()}


def asked_for(node: ast.AST) -> str | None:
    """What an expression reads of the manager, such as `coordinator.single_type_managers`."""
    if not isinstance(node, ast.Attribute):
        return None
    _, is_managers, member = ast.unparse(node).partition("kv_cache_manager.")
    depth = 1 + member.startswith(("coordinator.", "block_pool."))
    parts = member.split(".")
    return (
        member
        if is_managers and len(parts) == depth and all(map(str.isidentifier, parts))
        else None
    )


def lacking(root: Path) -> Iterator[str]:
    have = ours()
    for file in sorted(file for folder in CALLERS for file in (root / folder).rglob("*.py")):
        for node in ast.walk(parse(file)):
            where = f"{file.relative_to(root)}:{getattr(node, 'lineno', 0)}"
            if (member := asked_for(node)) and member not in have and member not in NEVER_ASKED:
                yield f"{member}, at {where}"
            if not isinstance(node, ast.Call):
                continue
            given, method = {keyword.arg for keyword in node.keywords}, asked_for(node.func)
            if ast.unparse(node.func) == "KVCacheManager":
                for name in sorted(
                    given - {"kv_cache_config", *CONTRACT["MANAGER_OPTIONS"].split()}
                ):
                    yield f"the option {name}, at {where}"
            elif isinstance(function := have.get(method or ""), Function):
                known = parameters(function)
                known += parameters(have["_admit"]) if method == "allocate_slots" else []
                for name in sorted(given - {*known}) + ["one more"] * (len(node.args) > len(known)):
                    yield f"{method} with {name}, at {where}"


def unknown(root: Path) -> Iterator[str]:
    for part, served in CONTRACT["SERVED_SETTINGS"].items():
        module = part.removesuffix("_config")
        cls = find(root, f"config.{module}.{module.title()}Config")
        for name in fields(cls) if cls else ():
            if name not in served.split() and f"{part}.{name}" not in CONTRACT["REFUSED_SETTINGS"]:
                yield f"the setting {part}.{name}"
    for manager, known in CONTRACT["GROUP_PARAMETERS"].items():
        cls = find(root, f"{MANAGERS}.{manager}")
        for params in [node for node in getattr(cls, "body", ()) if "Params" in names_of(node)]:
            for name in sorted(fields(params).keys() - known.split()):
                yield f"the parameter {name} of {manager}"


def digests(root: Path) -> dict[str, str]:
    """Of each function, without its comments and docstring."""
    found = {}
    for dotted in MIRRORED:
        node = find(root, dotted)
        functions = node.body if isinstance(node, ast.ClassDef) else [node]
        for function in [each for each in functions if isinstance(each, Function)]:
            code = "\n".join(map(ast.unparse, function.body[bool(ast.get_docstring(function)) :]))
            name = function.name if function is node else f"{node.name}.{function.name}"
            found[name] = hashlib.sha256(code.encode()).hexdigest()[:8]
    return found


def rewritten(root: Path) -> list[str]:
    then, now = json.loads(RECORD.read_text()), digests(root)
    return sorted(name for name in then | now if then.get(name) != now.get(name))


def report(root: Path) -> dict[str, list[str]]:
    """`root` is the folder of the `vllm` package."""
    sections = {
        "Moved": moved(root),
        "Asked of the manager, which kvpool's lacks": lacking(root),
        "Unknown to kvpool": unknown(root),
        "To be read again": rewritten(root),
    }
    return {title: lines for title, found in sections.items() if (lines := [*dict.fromkeys(found)])}


def download(version: str, folder: Path) -> Path:
    wanted = f"vllm=={version}" if version else "vllm"
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    if subprocess.run([*pip, "--dest", folder, wanted]).returncode:
        sys.exit(f"cannot download {wanted}")
    (wheel,) = folder.glob("*.whl")
    print(wheel.name)
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder, [name for name in archive.namelist() if name.endswith(".py")])
    return folder


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("release", nargs="?", default="")
    parser.add_argument("--record", action="store_true")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        local = Path(given.release, "vllm")
        root = (
            local
            if given.release and local.is_dir()
            else download(given.release, Path(folder)) / "vllm"
        )
        if given.record:
            RECORD.write_text(json.dumps(digests(root), indent=0) + "\n")
        found = report(root)
    for title, lines in found.items():
        print(f"{title}:", *lines, sep="\n  ")
    print(f"{sum(map(len, found.values()))} differences from vLLM {CONTRACT['VERSION']}")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main())
