"""What a script can tell lastgood. Only `load_state` works when lastgood is off, or waits for the device."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import os

    import torch

Batch = TypeVar("Batch")


def _calls() -> Any:
    """The module that carries these calls out, once the patches are installed. This one imports nothing heavy."""
    return sys.modules.get("lastgood.intercept.script_calls")


def watch(**settings: Any) -> None:
    """Watch this process without `lastgood run`. Call it before the first step; later calls only add settings."""
    from lastgood.attach import attach_by_request

    attach_by_request(settings)


def step(batch: Batch, *, indices: list[int] | None = None) -> Batch:
    """Begin a step on `batch` in a custom loop. Train on what it returns: a replay puts the recorded batch there."""
    replaced = calls.step(batch, indices) if (calls := _calls()) else None
    return batch if replaced is None else replaced


def name_samples(dataset: object, namer: Callable[[int], str]) -> None:
    """Have reports call sample `index` of `dataset` by `namer(index)`, which runs in replays and scans only."""
    if calls := _calls():
        calls.name_samples(dataset, namer)


def load_state(bundle: "str | os.PathLike[str]", *parts: "torch.nn.Module | torch.optim.Optimizer") -> int:
    """Load a bundle's state from before its bad step into these models and optimizers. Returns that step's number."""
    from pathlib import Path

    from lastgood.replay.resume import load_state

    return load_state(Path(bundle), parts)


def set_epoch(epoch: int) -> None:
    """Say which epoch the following steps belong to."""
    if calls := _calls():
        calls.set_epoch(epoch)


def track(name: str, tensor: "torch.Tensor") -> None:
    """Add a tensor's min, max and non-finite count to this step's statistics."""
    if calls := _calls():
        calls.track(name, tensor)


def check(condition: "torch.Tensor | bool", message: str) -> None:
    """Assert that every element of `condition` is true. A failure is reported a few steps later, and kills nothing."""
    if calls := _calls():
        calls.check(condition, message)


def limit(field: str | int, low: float | None = None, high: float | None = None, ignore: float | None = None) -> None:
    """Declare inclusive bounds for a batch field: a key such as "labels", a position, or a path like 'batch[1].x'."""
    if calls := _calls():
        calls.limit(field, low, high, ignore)
