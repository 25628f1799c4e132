"""SGLang imports two GPU packages even on a CPU. This lets any name in them be imported.

Calling one raises, so that nothing can pass for having run. Loaded at start-up, by a .pth file.
"""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn


class Absent(type):
    """A class, so that it can be a base or an annotation too."""

    def __getattr__(cls, name: str) -> "Absent":
        return member(cls.__name__, name)

    def __call__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"{cls.__name__} is not installed; it can only be imported")


def member(parent: str, name: str) -> Absent:
    if name.startswith("__"):
        raise AttributeError(name)
    return Absent(f"{parent}.{name}", (), {})


class Importer(MetaPathFinder, Loader):
    def find_spec(self, name: str, *search: Any) -> ModuleSpec | None:
        if name.partition(".")[0] not in ("sgl_kernel", "torchvision"):
            return None
        return ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        path, names = module.__name__, vars(module)
        names["__getattr__"] = lambda name: member(path, name)
        if path == "torchvision":
            names["__version__"] = "0.29.1"
        elif path == "torchvision.transforms.v2.functional._geometry":
            names["_do_native_uint8_resize_on_cpu"] = lambda *_: False  # called on import
        elif path == "sgl_kernel":
            import torch

            # The hybrid back end looks these up on import.
            for op in ("fused_gdn_gating_cpu", "fused_sigmoid_gating_delta_rule_update_cpu"):
                setattr(torch.ops.sgl_kernel, op, member(path, op))


sys.meta_path.append(Importer())
