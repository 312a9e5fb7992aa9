"""Weighs what the script's variables keep alive, and finds the one that grows."""

import contextlib
import itertools
import sys
import types
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch

from lastgood.system import frames
from lastgood.system.frames import ReplayFrame
from lastgood.tensors import torch_private

_NODE_BYTES = 512  # about what a node of an autograd graph takes on the host
_MAX_OBJECTS, _MAX_DEPTH, _MAX_ITEMS = 200_000, 12, 512
_MAIN_SHARE = 0.3  # of a container's growth, for one of its items to be the holder
_CONTAINERS = (list, tuple, deque, set, frozenset)
_CODE = (types.ModuleType, types.FunctionType, types.MethodType, types.FrameType)

Root = ReplayFrame | types.ModuleType


def _items(value: Any) -> tuple[Mapping[Any, Any], float]:
    """What an object holds, by key. Of a long container only the last items, with the share that those are."""
    if isinstance(value, ReplayFrame):
        return value.variables, 1.0
    if isinstance(value, (dict, *_CONTAINERS)):
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        last = dict(itertools.islice(pairs, max(0, len(value) - _MAX_ITEMS), None))
        return last, len(last) / len(value) if last else 1.0
    with contextlib.suppress(AttributeError):
        return object.__getattribute__(value, "__dict__"), 1.0
    return {}, 1.0


@dataclass(eq=False)
class Holding:
    """An object, and the weight of all that was first reached through it."""

    size: float = 0.0
    nodes: float = 0.0
    share: float = 1.0
    parts: dict[Any, "Holding"] = field(default_factory=dict)


class Scales:
    """Counts each object once. With `on_gpu`, only bytes there count."""

    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._seen: dict[int, object] = {}  # kept, or the id of a node's wrapper would be reused
        self._storages: set[int] = set()

    def _is_new(self, value: object) -> bool:
        return id(value) not in self._seen and self._seen.setdefault(id(value), value) is value

    def _bytes_of(self, value: Any) -> int:
        if isinstance(value, torch.Tensor):
            if (part := torch_private.local_part(value)) is None or (self._on_gpu and not part.is_cuda):
                return 0
            start, size = part.untyped_storage().data_ptr(), part.untyped_storage().nbytes()
        elif self._on_gpu:
            return 0
        elif isinstance(value, numpy.ndarray):
            start, size = value.ctypes.data, value.nbytes
        else:
            return sys.getsizeof(value, 0) if type(value).__module__ == "builtins" else 0
        is_new = start not in self._storages
        self._storages.add(start)
        return size * is_new

    def _add_graph(self, tensor: torch.Tensor, holding: Holding) -> None:
        waiting = [tensor.grad_fn]
        while waiting:
            if (node := waiting.pop()) is not None and self._is_new(node):
                holding.nodes += 1
                holding.size += sum(map(self._bytes_of, torch_private.saved_tensors(node)))
                waiting += [following for following, _ in node.next_functions]

    def weigh(self, roots: list[Root]) -> Holding:
        """Goes breadth first, so that each object belongs to its shortest name."""
        order = [whole := Holding()]
        waiting: deque[tuple[Any, Holding, int]] = deque([(dict(zip(roots, roots, strict=True)), whole, 0)])
        while waiting and len(order) < _MAX_OBJECTS:
            value, holding, depth = waiting.popleft()
            items, holding.share = _items(value)
            for key, item in list(items.items()):
                is_foreign = depth and _is_foreign(item)
                if not is_foreign and self._is_new(item):
                    order.append(part := holding.parts.setdefault(key, Holding(self._bytes_of(item))))
                    if isinstance(item, torch.Tensor):
                        self._add_graph(item, part)
                    elif depth < _MAX_DEPTH:
                        waiting.append((item, part, depth + 1))
        for holding in reversed(order):
            holding.size += sum(part.size for part in holding.parts.values()) / holding.share
            holding.nodes += sum(part.nodes for part in holding.parts.values()) / holding.share
        return whole


def _is_foreign(value: object) -> bool:
    """Whether it is code, or lastgood's own. The user's classes count, for their attributes."""
    if issubclass(kind := type(value), type):
        return not frames.is_users_module(sys.modules.get(value.__module__))
    return issubclass(kind, _CODE) or str(kind.__module__).partition(".")[0] == "lastgood"


@dataclass
class Holder:
    """The way from a frame or a module to what grows, and by how much from one weighing to the next."""

    path: list[Any]
    size: float
    nodes: float

    def _along(self) -> Iterator[tuple[Any, Any, Any]]:
        value = self.path[0]
        for key in self.path[1:]:
            owner, value = value, _items(value)[0].get(key)
            yield owner, key, value

    @property
    def name(self) -> str:
        steps = (
            f"[{key!r}]" if isinstance(owner, (dict, *_CONTAINERS)) else f".{key}" for owner, key, _ in self._along()
        )
        return "".join(steps).removeprefix(".")[:200]

    def state(self) -> object:
        """Changes whenever the holder takes on something more."""
        *_, (_, _, value) = self._along()
        if isinstance(value, torch.Tensor):
            return id(value), value.shape, value.grad_fn and torch_private.node_number(value)
        return id(value), len(value) if isinstance(value, (dict, *_CONTAINERS)) else None


def find_holder(weighings: list[Holding], on_gpu: bool) -> Holder | None:
    """Follows the part that grows most between all the weighings, for as long as one part stands out."""

    def least_growth(same: list[Holding]) -> float:
        weights = [each.size + _NODE_BYTES * each.nodes * (not on_gpu) for each in same]
        return min(after - before for before, after in itertools.pairwise(weights))

    path: list[Any] = []
    while True:
        lasting = [key for key in weighings[-1].parts if key in weighings[-2].parts]
        parts = {key: [each.parts.get(key) or Holding() for each in weighings] for key in lasting}
        key = max(parts, key=lambda key: least_growth(parts[key]), default=None)
        needed = _MAIN_SHARE * least_growth(weighings) if len(path) > 1 else 0
        if not parts or least_growth(parts[key]) <= max(0, needed):
            break
        path, weighings = [*path, key], parts[key]
    before, last = weighings[-2:]
    return Holder(path, last.size - before.size, last.nodes - before.nodes) if len(path) > 1 else None
