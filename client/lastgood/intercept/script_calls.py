"""What the calls of `lastgood.api` do in a process that is watched."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from lastgood.intercept.boundary import boundary
from lastgood.intercept.model import is_observable
from lastgood.steps.observer import Observer
from lastgood.tensors.torch_private import never_compile


@never_compile
def step(batch: Any, indices: Any) -> Any:
    return None if is_compiling() or not is_observable() else boundary.run(boundary.tracker.mark_step, batch, indices)


@never_compile
def track(name: str, tensor: Tensor) -> None:
    if not is_compiling() and is_observable():
        boundary.tell(Observer.tracked, name, tensor)


@never_compile
def check(condition: Tensor | bool, message: str) -> None:
    if not is_compiling() and is_observable():
        boundary.run(boundary.tracker.check, condition, message)


@never_compile
def name_samples(dataset: object, namer: Callable[[int], str]) -> None:
    if not is_compiling():
        boundary.run(boundary.tracker.namers.add, dataset, namer)


@never_compile
def set_epoch(epoch: int) -> None:
    if not is_compiling():
        boundary.run(boundary.tracker.set_epoch, epoch)


@never_compile
def limit(field: str | int, low: float | None, high: float | None, ignore: float | None) -> None:
    if not is_compiling():
        boundary.run(boundary.tracker.declare_limit, field, low, high, ignore)
