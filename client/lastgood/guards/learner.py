"""Learns which batch fields reach a checked op unchanged, by following them through a loader's first steps.

It uses a function mode, which sees calls but leaves kernels alone. Compiled code and attention's fast path
behave differently under any mode, so the mode is taken off the stack around them.
"""

import itertools
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from lastgood.guards.checked_calls import READERS, Checked
from lastgood.guards.handlers import is_caught
from lastgood.guards.limits import Limit, Subscript
from lastgood.intercept.boundary import boundary
from lastgood.records.places import Place
from lastgood.system import frames
from lastgood.tensors import torch_private

_MOVES = {
    "to",
    "cuda",
    "cpu",
    "pin_memory",
    "contiguous",
    "clone",
    "detach",
    "long",
    "int",
    "float",
    "double",
    "type",
    "type_as",
    "as_tensor",
}
_RESHAPES = {
    "view",
    "view_as",
    "reshape",
    "flatten",
    "squeeze",
    "unsqueeze",
    "permute",
    "transpose",
    "t",
    "expand",
    "expand_as",
}
_READS = {"__bool__", "item", "tolist", "__int__", "__float__", "__index__", "__contains__", "numpy", "__array__"}
_WIDE = (torch.int64, torch.float64)


class Lineage(NamedTuple):
    tensor: Any  # a weak reference
    version: int
    owner: Any  # what the listener knows the batch by
    field: str
    subscripts: tuple[Subscript, ...] | None  # None once the values are no longer the field's own
    reshaped: bool = False


def _subscript(key: Any) -> Subscript | None:
    """A subscript, if it means the same for every batch: a column, or a shift such as `1:` or `:-1`."""
    parts: list[Any] = []
    for position, part in enumerate(key if isinstance(key, tuple) else (key,)):
        if part is Ellipsis or (type(part) is int and position > 0):
            parts.append("..." if part is Ellipsis else part)
        elif (
            isinstance(part, slice)
            and part.step is None
            and all(end is None or type(end) is int for end in (part.start, part.stop))
        ):
            if (
                (position == 0 and part != slice(None))
                or not (0 <= (part.start or 0) <= 2 and -2 <= (part.stop or -1) < 0)
                or part.stop == 0
            ):
                return None
            parts.append((part.start, part.stop))
        else:
            return None
    return tuple(parts)


def _keeps_values(before: torch.Tensor, after: torch.Tensor) -> bool:
    if before.is_floating_point():
        return after.is_floating_point() and after.element_size() >= before.element_size()
    return after.dtype in (before.dtype, *_WIDE, torch.int32, torch.float32)  # they hold every id that is in range


def _is_read_by_script() -> bool:
    callers = (frame for frame in frames.callers() if not frame.file.endswith(("/overrides.py", "/_tensor.py")))
    return any(frames.is_users(frame.file) for frame in itertools.islice(callers, 1))


class Learner(TorchFunctionMode):
    """The mode that follows a batch's fields.

    `found(owner, limit, operand)` hears of each limit just before its op runs, and may give another operand.
    """

    def __init__(self, found: Callable[[Any, Limit, torch.Tensor], torch.Tensor | None]) -> None:
        super().__init__()
        self.inspected: set[tuple[Any, str]] = set()  # the script looks at these values, and may act on them
        self._threads: set[int] = set()  # each has its own stack of modes
        self._found = found
        self._lineages: dict[int, Lineage] = {}

    def follow(self, owner: Any, leaves: Mapping[str, Any]) -> None:
        self._forget_freed_tensors()
        for path, leaf in list(leaves.items())[:64]:
            if isinstance(leaf, torch.Tensor):
                self._tag(leaf, Lineage(None, 0, owner, path, ()))

    def _forget_freed_tensors(self) -> None:
        """Lets go of their batches. A job that makes a new loader for each step never lets the mode stop."""
        owners = set()
        for key, lineage in self._lineages.copy().items():
            if lineage.tensor() is None:
                self._lineages.pop(key, None)
            else:
                owners.add(lineage.owner)
        self.inspected -= {each for each in self.inspected.copy() if each[0] not in owners}

    @property
    @torch_private.never_compile
    def is_on(self) -> bool:
        return threading.get_ident() in self._threads

    def turn(self, on: bool) -> None:
        """Turns the mode on or off. It never goes above another, where the script's `with` could pop it by mistake."""
        if on and not self.is_on and torch_private.push_only_function_mode(self):
            self._threads.add(threading.get_ident())
        elif self.is_on and not on and torch_private.remove_function_mode(self):
            self._threads.remove(threading.get_ident())

    def stop(self) -> None:
        self.turn(False)
        self._lineages.clear()
        self.inspected.clear()

    def _tag(self, tensor: torch.Tensor, lineage: Lineage) -> None:
        self._lineages[id(tensor)] = lineage._replace(tensor=weakref.ref(tensor), version=torch_private.version(tensor))

    def _lineage_of(self, value: Any) -> Lineage | None:
        lineage = self._lineages.get(id(value))
        if lineage is None or lineage.tensor() is not value:
            return None
        return lineage if lineage.version == torch_private.version(value) else lineage._replace(subscripts=None)

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._lineages.keys().isdisjoint(map(id, (*args, *kwargs.values()))):
            return func(*args, **kwargs)
        if func in READERS and (swaps := boundary.run(self._before, func, args, kwargs)):
            args = tuple(swaps.get(id(arg), arg) for arg in args)
            kwargs = {name: swaps.get(id(arg), arg) for name, arg in kwargs.items()}
        result = func(*args, **kwargs)
        boundary.run(self._after, getattr(func, "__name__", ""), args, result)
        return result

    def _before(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[int, torch.Tensor]:
        swaps: dict[int, torch.Tensor] = {}
        try:
            checks: list[Checked] = READERS[func](*args, **kwargs)
        except (TypeError, AttributeError, IndexError):  # a wrong call, which torch is about to refuse
            return swaps
        for check in checks:
            lineage = self._lineage_of(check.operand)
            if lineage is None or lineage.subscripts is None or (lineage.owner, lineage.field) in self.inspected:
                continue
            place = frames.here() or Place()
            if place.file and place.line and is_caught(place.file, place.line):
                continue
            why = func.__name__.strip("_") + (f" at {place.short}" if place.short else "")
            limit = Limit(lineage.field, check.low, check.high, check.ignore, lineage.subscripts, check.family, why)
            if (other := self._found(lineage.owner, limit, check.operand)) is not None:
                swaps[id(check.operand)] = other
        return swaps

    def _after(self, name: str, args: tuple[Any, ...], result: Any) -> None:
        first = self._lineage_of(args[0]) if args else None
        lineage = first or next(filter(None, map(self._lineage_of, args)), None)
        if lineage is None:
            return
        if name in _READS and _is_read_by_script():
            self.inspected.add((lineage.owner, lineage.field))
        if first and (
            name == "__setitem__" or name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
        ):
            self._forget_field(first)  # inference tensors count no versions
        elif name == "__get__" and first and isinstance(result, torch.Tensor):
            self._forget_field(first)  # `.data` changes the values without a trace
        elif isinstance(result, torch.Tensor) and result is not args[0]:
            derived = self._derived(name, args, first, result) if first else None
            if derived or (not result.is_floating_point() and not result.requires_grad):
                self._tag(result, derived or lineage._replace(subscripts=None))

    def _forget_field(self, changed: Lineage) -> None:
        if changed.subscripts is not None:
            self.inspected.add((changed.owner, changed.field))

    @staticmethod
    def _derived(name: str, args: tuple[Any, ...], source: Lineage, result: torch.Tensor) -> Lineage | None:
        if source.subscripts is None or not _keeps_values(args[0], result):
            return None
        if name in _MOVES:
            return source
        if name in _RESHAPES and result.dtype == args[0].dtype:
            return source._replace(reshaped=True)
        if name == "__getitem__" and not source.reshaped and (subscript := _subscript(args[1])) is not None:
            return source._replace(subscripts=(*source.subscripts, subscript))
        return None
