"""Whether an error would meet a handler before it ends the training loop. Such an error is the script's.

Any handler in the user's code counts, whatever it says. Libraries have many that only pass an error on, or wait
for the end of a loader; one of theirs counts unless it is certain to do just that.
"""

import ast
import builtins
import contextlib
import functools
import inspect
import linecache
from collections.abc import Collection, Iterator
from typing import Any

from lastgood.intercept import sources
from lastgood.system import frames

OP_ERRORS = (IndexError, RuntimeError)  # what an op raises on the host
Line = tuple[str, int]  # a file, and a line in it

_LOOPS = (ast.For, ast.While)
_TRIES = (ast.Try, getattr(ast, "TryStar", ast.Try))


@functools.lru_cache(maxsize=64)
def _blocks(file: str) -> list[Any] | None:
    """The `try`, `with` and loop blocks of a file, the innermost first. None without the source."""
    try:
        tree = ast.parse(sources.kept.get(file) or "".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return None
    found = [node for node in ast.walk(tree) if isinstance(node, (*_TRIES, ast.With, *_LOOPS))]
    return found[::-1] if tree.body else None


def _holds(block: Any, line: int) -> bool:
    """A loop's own line counts as inside it: that is where it fetches."""
    return (block if isinstance(block, _LOOPS) else block.body[0]).lineno <= line <= block.body[-1].end_lineno


def _around(file: str, line: int) -> list[Any]:
    return [block for block in _blocks(file) or () if _holds(block, line)]


def _named(expression: ast.expr, names: dict[str, Any]) -> Any:
    """What a global's dotted name stands for, without running any code. None if that cannot be told."""
    if isinstance(expression, ast.Name):
        return names.get(expression.id, getattr(builtins, expression.id, None))
    if isinstance(expression, ast.Attribute):
        return inspect.getattr_static(_named(expression.value, names), expression.attr, None)
    return None


def _may_swallow(manager: ast.expr, names: dict[str, Any]) -> bool:
    """Whether a context manager may swallow an error: `suppress`, or one of the user's own."""
    made_by = _named(manager.func if isinstance(manager, ast.Call) else manager, names)
    code = inspect.getattr_static(made_by, "__wrapped__", None) or inspect.getattr_static(made_by, "__exit__", None)
    return made_by is contextlib.suppress or (inspect.isfunction(code) and frames.is_users(code.__code__.co_filename))


def _may_leave(node: ast.AST, ways: tuple[type[ast.stmt], ...]) -> bool:
    inner = (ast.Return,) if isinstance(node, _LOOPS) else ways
    return isinstance(node, ways) or any(_may_leave(child, inner) for child in ast.iter_child_nodes(node))


def _passes_on(handler: ast.ExceptHandler, errors: tuple[type[BaseException], ...], names: dict[str, Any]) -> bool:
    listed = handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type or ast.Name("Exception")]
    kinds = [_named(each, names) for each in listed]
    if all(isinstance(kind, type) and not any(issubclass(error, kind) for error in errors) for kind in kinds):
        return True
    return isinstance(handler.body[-1], ast.Raise) and not _may_leave(handler, (ast.Return, ast.Continue, ast.Break))


def _handles(block: Any, frame: frames.Frame, errors: tuple[type[BaseException], ...]) -> bool:
    names = frame.live.f_globals
    if isinstance(block, ast.With):
        return any(_may_swallow(item.context_expr, names) for item in block.items)
    handlers = getattr(block, "handlers", [])
    return any(frames.is_users(frame.file) or not _passes_on(handler, errors, names) for handler in handlers)


def _enclosing_blocks(fetched_at: Collection[Line]) -> Iterator[tuple[frames.Frame, Any]]:
    """The blocks around the running code, from the innermost out, up to the training loop. None for unknown code."""
    found: list[tuple[frames.Frame, Any]] = []
    first_loop = None  # outside the model, whose own loops train nothing
    for frame in frames.callers():
        if frame.module == "torch.nn.modules.module":
            first_loop = None
        if _blocks(frame.file) is None and frames.is_users(frame.file):
            found.append((frame, None))
        for block in _around(frame.file, frame.line):
            if not isinstance(block, _LOOPS):
                found.append((frame, block))
            elif any(file == frame.file and _holds(block, line) for file, line in fetched_at):
                return iter(found)
            elif first_loop is None:
                first_loop = len(found)
    return iter(found[:first_loop])


def would_be_caught(*errors: type[BaseException], fetched_at: Collection[Line] = ()) -> bool:
    """Whether the script would catch an error.

    For an error that is raised now. The training loop is the innermost that holds a line of `fetched_at`. Where none
    does, it is the innermost loop outside the model. A `try` around it does not count: the loop would end.
    """
    return any(
        bool(getattr(frame.live.f_code, "co_exceptiontable", True)) if block is None else _handles(block, frame, errors)
        for frame, block in _enclosing_blocks(fetched_at)
    )


def is_caught(file: str, line: int) -> bool:
    """Whether a line of the user's has a handler right around it, inside any loop."""
    for block in _around(file, line):
        if isinstance(block, _LOOPS):
            return False
        if getattr(block, "handlers", None) or any(
            "suppress" in ast.dump(item) for item in getattr(block, "items", ())
        ):
            return True
    return False
