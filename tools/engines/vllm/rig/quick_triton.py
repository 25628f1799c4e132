"""Runs the model runner's own Triton kernels as plain numpy.

They keep the block tables, copy states and sample, so a test should run them and not a likeness.
Triton's interpreter can, but takes nine tenths of a test's time. It is left with any kernel that
uses more of the language than `Language` has."""

import ast
import ctypes
import functools
import inspect
import itertools
import textwrap
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction

_NUMBERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_NUMBERS += ["float16", "float32", "float64", "bool"]
_TYPES = {getattr(torch, name): np.dtype(name) for name in _NUMBERS}
# Kernels make pointers out of integers, so each type has a view of all the address space.
_ORIGIN = 8  # numpy refuses a buffer at zero
_BYTES = (ctypes.c_char * (1 << 56)).from_address(_ORIGIN)
_MEMORY = {kind: np.frombuffer(_BYTES, kind) for kind in _TYPES.values()}
_launch = SimpleNamespace(grid=(), program=())


class Pointer:
    __slots__ = "element_ty", "index"
    __array_ufunc__ = None  # so that `offsets + pointer` comes to `__radd__`

    def __init__(self, element_ty, index=None):
        self.element_ty, self.index = element_ty, index

    def __add__(self, offsets):
        return Pointer(self.element_ty, self.index + offsets)

    def __sub__(self, offsets):
        return Pointer(self.element_ty, self.index - offsets)

    def __getitem__(self, axes):
        return Pointer(self.element_ty, self.index[axes])

    __radd__ = __add__
    dtype = property(lambda self: self)


def _reduction(reduce, find=None):
    def reduction(x, axis=None, return_indices=False):
        return (reduce(x, axis), np.int32(find(x, axis))) if return_indices else reduce(x, axis)

    return reduction


def _spread(to, x):
    return x if np.shape(x) == to else np.broadcast_to(x, to)


class Language:
    """What those kernels use of `triton.language`."""

    int8, int16, int32, int64, uint8, uint16, uint32, uint64 = list(_TYPES.values())[:8]
    float16, float32, float64, int1 = list(_TYPES.values())[8:]
    pointer_type, range, static_range = Pointer, range, range
    exp, log, div_rn, maximum, minimum = np.exp, np.log, np.divide, np.fmax, np.fmin
    max, min = _reduction(np.fmax.reduce, np.argmax), _reduction(np.fmin.reduce, np.argmin)
    sum, argmax, zeros_like = _reduction(np.sum), np.argmax, np.zeros_like

    def program_id(axis):
        return _launch.program[axis]

    def num_programs(axis):
        return np.int32(_launch.grid[axis])

    def arange(start, end):
        return np.arange(start, end, dtype=np.int32)

    def full(shape, value, dtype):
        return np.full(shape, value, dtype)[()]

    def zeros(shape, dtype):
        return np.zeros(shape, dtype)[()]

    def where(condition, x, y):
        return np.where(condition, x, y)[()]

    def cdiv(x, y):
        return (x + y - 1) // y

    def multiple_of(x, _):
        return x

    def static_assert(condition):
        assert condition

    def interleave(x, y):
        return np.stack([x, y], -1).reshape(*x.shape[:-1], -1)

    def mul(x, y, sanitize_overflow=True):
        return x * y

    def rand(seed, offset):
        """Uniform, and fixed by its arguments, but not Triton's numbers."""
        draw = np.vectorize(lambda *key: np.random.default_rng(np.uint64(key)).random())
        return np.float32(draw(seed, offset))

    def cast(x, dtype):
        if isinstance(x, Pointer):
            x = x.index * x.element_ty.itemsize + _ORIGIN
        if isinstance(dtype, Pointer):
            return Pointer(dtype.element_ty, (np.int64(x) - _ORIGIN) // dtype.element_ty.itemsize)
        return np.asarray(x).astype(dtype)[()]

    def load(pointer, mask=None, other=0):
        kind, index = pointer.element_ty, pointer.index
        if mask is None:
            return _MEMORY[kind][index]
        shape = np.broadcast(index, mask).shape
        values, mask = np.full(shape, other, kind), _spread(shape, np.bool(mask))
        values[mask] = _MEMORY[kind][_spread(shape, index)[mask]]
        return values[()]

    def store(pointer, value, mask=None):
        index, value = pointer.index, np.asarray(value)
        if mask is not None:
            shape = np.broadcast(index, mask).shape
            mask = _spread(shape, np.bool(mask))
            index, value = _spread(shape, index)[mask], _spread(shape, value)[mask]
        _MEMORY[pointer.element_ty][index] = value


_OPERATORS = {
    "_to": Language.cast,
    "_FloorDiv": lambda x, y: (x - np.fmod(x, y)) // y,
    "_Mod": np.fmod,
    "_Invert": np.invert,
}


class _AsPython(ast.NodeTransformer):
    """Where the languages differ: in Triton `//` rounds to zero, and `+=` makes a new block."""

    def _call(self, name, *args, keywords=()):
        return ast.Call(ast.Name(f"_{name}", ast.Load()), list(args), list(keywords))

    def visit_FunctionDef(self, node):
        node.decorator_list, node.returns = [], None
        for argument in node.args.args:
            argument.annotation = None
        return self.generic_visit(node)

    def visit_AnnAssign(self, node):
        return self.visit(ast.Assign([node.target], node.value))

    def visit_AugAssign(self, node):
        value = ast.BinOp(ast.Name(node.target.id, ast.Load()), node.op, node.value)
        return self.visit(ast.Assign([node.target], value))

    def visit_BinOp(self, node):
        self.generic_visit(node)
        differs = isinstance(node.op, ast.FloorDiv | ast.Mod)
        return self._call(type(node.op).__name__, node.left, node.right) if differs else node

    def visit_UnaryOp(self, node):
        self.generic_visit(node)
        return self._call("Invert", node.operand) if isinstance(node.op, ast.Invert) else node

    def visit_Call(self, node):
        self.generic_visit(node)
        if isinstance(node.func, ast.Attribute) and node.func.attr == "to":
            return self._call("to", node.func.value, *node.args, keywords=node.keywords)
        return node


@functools.cache
def _translated(function):
    """The kernel as a Python function, or None if it or a callee needs more than `Language`."""
    if not function.__module__.startswith("vllm.v1.worker."):
        return None
    tree = _AsPython().visit(ast.parse(textwrap.dedent(inspect.getsource(function))))
    names = _OPERATORS | {"tl": Language, "tldevice": SimpleNamespace(log1p=np.log1p)}
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ast.Name("tl" | "tldevice" | "triton" as module), word):
                if not hasattr(names.get(module), word):
                    return None
            case ast.Name(name) if name in function.__globals__ and name not in names:
                value = function.__globals__[name]
                if isinstance(value, InterpretedFunction) and not (value := _translated(value.fn)):
                    return None
                names[name] = value.value if isinstance(value, tl.constexpr) else value
    ast.increment_lineno(ast.fix_missing_locations(tree), function.__code__.co_firstlineno - 1)
    exec(compile(tree, function.__code__.co_filename, "exec"), names)
    return names[function.__name__]


def _argument(value):
    if isinstance(value, torch.Tensor):
        return Language.cast(value.data_ptr(), Pointer(_TYPES[value.dtype]))
    return value.value if isinstance(value, tl.constexpr) else value


def _run(kernel, *args, grid, warmup, _slowly=InterpretedFunction.run, **kwargs):
    given = dict(zip(kernel.arg_names, args, strict=False))
    given |= {name: value for name, value in kwargs.items() if name in kernel.arg_names}
    known = all(each.dtype in _TYPES for each in given.values() if isinstance(each, torch.Tensor))
    if warmup or not known or not (program := _translated(kernel.fn)):
        return _slowly(kernel, *args, grid=grid, warmup=warmup, **kwargs)
    _launch.grid = grid = (*(grid(given) if callable(grid) else grid), 1, 1)[:3]
    given = {name: _argument(value) for name, value in given.items()}
    with np.errstate(all="ignore"):
        for _launch.program in itertools.product(*(Language.arange(0, n) for n in grid)):
            program(**given)


def install():
    InterpretedFunction.run = _run
