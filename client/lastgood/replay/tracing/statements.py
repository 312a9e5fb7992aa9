"""What a statement of the user's code reads and writes, worked out from its source without running any of it."""

import ast
import contextlib
import functools
import linecache
import operator
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from lastgood.replay.tracing.validity import leaves
from lastgood.system.frames import ReplayFrame
from lastgood.tensors.torch_private import DisableTorchDispatch, DisableTorchFunction

_CASTS = ("int", "float", "tensor", "as_tensor", "array", "asarray", "int64", "LongTensor")
_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
UNKNOWN: Any = object()


@dataclass(frozen=True)
class Statement:
    reads: tuple[ast.expr, ...]
    writes: tuple[ast.expr, ...] = ()


@functools.lru_cache(maxsize=64)
def statements_of(file: str) -> dict[tuple[int, bool], Statement]:
    """A file's statements, by line and by whether a lambda runs. Of a compound one, only the header counts."""
    found: dict[tuple[int, bool], Statement] = {}
    for node in ast.walk(
        ast.parse("".join(linecache.getlines(os.path.abspath(file) if os.path.exists(file) else file)))
    ):
        if isinstance(node, ast.Lambda):
            for line in range(node.lineno, (node.end_lineno or node.lineno) + 1):
                found[line, True] = Statement((*found.get((line, True), Statement(())).reads, node.body))
        elif isinstance(node, ast.stmt):
            parts = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
            writes = [part for part in parts if isinstance(getattr(part, "ctx", None), ast.Store)]
            reads = [part for part in parts if part not in writes]
            if isinstance(node, ast.AugAssign):
                reads = [ast.BinOp(node.target, node.op, node.value)]
            writes = [item for part in writes for item in getattr(part, "elts", [part])]
            lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)  # inner statements come later, and win
            found.update(dict.fromkeys(((line, False) for line in lines), Statement(tuple(reads), tuple(writes))))
    return found


def peek(node: ast.AST | None, frame: ReplayFrame) -> Any:
    """The value of an expression like `self.masks[index]`, if it can be had without running anybody's code."""
    match node:
        case None | ast.Constant():
            return node.value if node else None
        case ast.Name(name):
            return frame.value_of(name, UNKNOWN)
        case ast.Attribute(owner, name):
            with contextlib.suppress(AttributeError):
                return object.__getattribute__(peek(owner, frame), "__dict__").get(name, UNKNOWN)
        case ast.Subscript(owner, key):
            base, at = peek(owner, frame), peek_key(key, frame)
            if type(base) in (list, tuple, dict, numpy.ndarray, numpy.memmap, torch.Tensor) and at is not UNKNOWN:
                with contextlib.suppress(LookupError, TypeError), DisableTorchFunction(), DisableTorchDispatch():
                    return base[at]
    return UNKNOWN


def peek_key(node: ast.AST | None, frame: ReplayFrame) -> Any:
    if isinstance(node, ast.Tuple | ast.Slice):
        parts = node.elts if isinstance(node, ast.Tuple) else (node.lower, node.upper, node.step)
        keys = tuple(peek_key(part, frame) for part in parts)
        return UNKNOWN if UNKNOWN in keys else keys if isinstance(node, ast.Tuple) else slice(*keys)
    key = peek(node, frame)
    return key if key is None or key is ... or issubclass(type(key), int | str | numpy.integer) else UNKNOWN


def root_name(node: ast.AST) -> str | None:
    return root_name(node.value) if isinstance(node, ast.Attribute | ast.Subscript) else getattr(node, "id", None)


def operands_of(node: ast.AST, frame: ReplayFrame, is_key: bool = False) -> Iterator[tuple[str | None, Any]]:
    """What an expression reads, each with the variable it is reached through. A lone number in brackets is no data."""
    if isinstance(node, ast.Lambda | ast.Constant) or getattr(node, "attr", "") in ("shape", "size", "dtype"):
        return
    if (value := peek(node, frame)) is not UNKNOWN:
        yield from ((root_name(node), leaf) for leaf in leaves(value) if not (is_key and numpy.isscalar(leaf)))
    else:
        for part in ast.iter_child_nodes(node):
            yield from operands_of(part, frame, is_key or part is getattr(node, "slice", None))


def sums_in(node: ast.AST, frame: ReplayFrame) -> Iterator[tuple[Any, Any, Any]]:
    """The operator, the operand and the amount of each `label - 1` that goes straight into a statement's result."""
    match node:
        case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
            if isinstance(left, ast.Constant) and not isinstance(op, ast.Sub):
                left, right = right, left
            if type(amount := peek(right, frame)) is int:
                yield _ARITHMETIC[type(op)], peek(left, frame), amount
        case ast.Call(function, [first, *_]) if getattr(function, "attr", getattr(function, "id", "")) in _CASTS:
            yield from sums_in(first, frame)
        case ast.Call(ast.Attribute(owner)):
            yield from sums_in(owner, frame)
        case ast.Tuple(parts) | ast.List(parts) | ast.Dict(_, parts):
            for part in parts:
                yield from sums_in(part, frame)
