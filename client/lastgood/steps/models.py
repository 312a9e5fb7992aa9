"""The modules and optimizers that a script has used, held weakly so that the script can still free them."""

import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from lastgood.records.memory import ModelBytes
from lastgood.tensors import torch_private
from lastgood.tensors.memory import model_bytes


class Weight(NamedTuple):
    """A parameter or buffer. A replay finds it by either name: a compiled step shows us its optimizer only."""

    name: str
    alias: str | None
    is_buffer: bool
    table: dict[Any, Any]
    key: Any

    @property
    def tensor(self) -> torch.Tensor:
        return self.table[self.key]


@dataclass(slots=True)
class Root:
    module: "weakref.ref[torch.nn.Module]"
    name: str | None  # None for a module without parameters
    history: Any = None
    placed_at: int = -1  # the generation at which that was looked for


def rate_of(group: dict[str, Any]) -> float | None:
    rate = group.get("lr")
    return float(rate) if isinstance(rate, (int, float)) or getattr(rate, "is_cpu", False) else None  # type: ignore[arg-type]


class Models:
    def __init__(self) -> None:
        self.generation = 0  # changes when a model or an optimizer comes or goes
        self.revision = 0  # changes when `weights` does
        self.has_float16 = False  # among them
        self._roots: dict[int, Root] = {}
        self._optimizers: dict[int, weakref.ref[torch.optim.Optimizer]] = {}
        self._references: tuple[weakref.ref[torch.optim.Optimizer], ...] = ()  # the same, safe from the collector
        self._current: tuple[weakref.ref[torch.optim.Optimizer], ...] = ()  # without those that are set aside
        self._aside: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._counts: Counter[str] = Counter()
        self._weights: list[Weight] | None = None
        self._may_be_others = False  # a model here may be training in another thread, whose gradients are not safe

    def see(self, module: torch.nn.Module) -> Root:
        """Notes a module that the script called itself."""
        root = self._roots.get(id(module))
        if root is None:
            key, inner = id(module), torch_private.unwrap(module)
            if inner is not module:
                name = self.see(inner).name
            elif next(torch.nn.Module.parameters(module), None) is None:
                name = None
            else:
                kind = type(module).__name__
                name = f"{kind}#{self._counts[kind]}"
                self._counts[kind] += 1
                self._changed()
            root = self._roots[key] = Root(weakref.ref(module, lambda _: self._drop(key)), name)
        return root

    def _drop(self, key: int) -> None:
        if (root := self._roots.pop(key, None)) and root.name:
            self._changed()

    def add_optimizer(self, optimizer: torch.optim.Optimizer, known_as: int | None = None) -> None:
        number = self._counts["optimizer"] if known_as is None else known_as
        self._counts["optimizer"] += 1

        def drop(_reference: object) -> None:
            self._optimizers.pop(number, None)
            self._changed()

        self._optimizers[number] = weakref.ref(optimizer, drop)
        self._changed()

    def forget_optimizers(self) -> None:
        self._optimizers.clear()
        self._may_be_others = True
        self._changed()

    def see_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Notes one that steps, which may have been made before lastgood was attached."""
        if weakref.ref(optimizer) not in self._references:
            self.add_optimizer(optimizer)

    def _changed(self) -> None:
        self.generation += 1
        self._references = tuple(self._optimizers.values())
        self._select()
        self.refresh()

    def refresh(self) -> None:
        """Looks again for layers that were added or replaced."""
        self._weights = None

    def optimizers(self) -> dict[int, torch.optim.Optimizer]:
        return {number: alive for number, reference in list(self._optimizers.items()) if (alive := reference())}

    def set_aside(self, optimizers: list[torch.optim.Optimizer]) -> None:
        """Leaves these out of `trained`. They are an earlier model's, whose last gradients may still be there."""
        self._aside = weakref.WeakSet(optimizers)
        self._select()

    def _select(self) -> None:
        self._current = tuple(reference for reference in self._references if reference() not in self._aside)

    def groups(self, *, only_current: bool = False) -> list[dict[str, Any]]:
        groups = []
        for reference in self._current if only_current else self._references:
            if (optimizer := reference()) is not None:
                groups += optimizer.param_groups
        return groups

    def rates(self) -> list[float | None]:
        """The learning rates. One on the device is None, since reading it would wait."""
        return list(map(rate_of, self.groups()))

    def named_roots(self) -> list[Root]:
        return [root for root in list(self._roots.values()) if root.name]

    def roots(self) -> dict[str, torch.nn.Module]:
        alive = ((root.name, root.module()) for root in list(self._roots.values()))
        return {name: torch_private.unwrap(module) for name, module in alive if name and module is not None}

    def called(self) -> list[torch.nn.Module]:
        """The modules that the script has called, still in their DDP or compile wrappers."""
        return [module for root in self.named_roots() if (module := root.module()) is not None]

    def trained(self) -> list[torch.Tensor]:
        optimized = []
        for group in self.groups(only_current=True):
            optimized += group["params"]
        if optimized or self._may_be_others:
            return optimized
        return [weight.tensor for weight in self.weights() if not weight.is_buffer]

    def weights(self) -> list[Weight]:
        if self._weights is None:
            self._weights = self._collect()
            self.has_float16 = any(each.tensor.dtype is torch.float16 for each in self._weights)
            self.revision += 1
        return self._weights

    def size(self, *, on_gpu: bool) -> ModelBytes:
        return model_bytes([weight.tensor for weight in self.weights()], self.optimizers().values(), on_gpu)

    def _collect(self) -> list[Weight]:
        optimized = {}
        for number, optimizer in self.optimizers().items():
            for place, group in enumerate(optimizer.param_groups):
                for position, parameter in enumerate(group["params"]):
                    alias = f"optimizer#{number}.{place}.{position}"
                    optimized[id(parameter)] = Weight(alias, alias, False, {0: parameter}, 0)
        found: dict[int, Weight] = {}
        for root_name, root in self.roots().items():
            for path, module in root.named_modules(prefix=root_name):
                for table, key, is_buffer in torch_private.state_slots(module):
                    if (tensor := table[key]) is not None and id(tensor) not in found:
                        alias_of = optimized.pop(id(tensor), None)
                        name = f"{path}.{key}".replace("._orig_mod", "")
                        found[id(tensor)] = Weight(name, alias_of and alias_of.alias, is_buffer, table, key)
        return [*found.values(), *optimized.values()]

    def path_of(self, module: torch.nn.Module) -> str:
        for name, root in self.roots().items():
            for path, child in root.named_modules(prefix=name.partition("#")[0]):
                if child is module:
                    return path.replace("._orig_mod", "")
        return type(module).__name__
