"""Gives a loader's workers an observer, and has them send each batch in an envelope."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from lastgood.batches.refetch import loading
from lastgood.batches.sources import Envelope, indices_in
from lastgood.intercept.boundary import boundary
from lastgood.intercept.loaders.passes import ENVELOPE
from lastgood.intercept.patch import Patch
from lastgood.steps.observer import Observer
from lastgood.tensors import torch_private

_PLAIN_LOOP = torch_private.worker_module._worker_loop
_depth = 0
_unfilled: Envelope | None = None


def _in_envelopes(original: Callable[..., Any], has_indices: bool = True) -> Callable[..., Any]:
    def fetch(self: Any, indices: Any) -> Any:
        global _depth, _unfilled
        if _depth:  # a loader inside the dataset
            return original(self, indices)
        envelope = _unfilled = Envelope(indices_in(indices, self.auto_collation) if has_indices else None)
        boundary.tell(Observer.worker_fetching, envelope)
        _depth += 1
        try:
            envelope.batch = original(self, indices)
        finally:
            _depth -= 1
        _unfilled = None
        boundary.tell(Observer.worker_fetched, envelope)
        return envelope

    return fetch


def _with_envelope(original: Callable[..., None]) -> Callable[..., None]:
    def wrap_error(self: object, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        setattr(self, ENVELOPE, _unfilled)

    return wrap_error


def _worker_loop(loop: Callable[..., None] | None, observer: Observer, *args: Any, **kwargs: Any) -> None:
    """Runs a worker under an observer. `loop` is None for torch's own, which cannot be pickled while replaced."""
    loading.is_active = True
    boundary.watch(observer)
    for patch in PATCHES:
        patch.apply()
    (loop or _PLAIN_LOOP)(*args, **kwargs)


_FETCH = "torch.utils.data._utils.fetch:"
PATCHES = (
    Patch(f"{_FETCH}_MapDatasetFetcher.fetch", _in_envelopes, "in a worker, notes a batch's indices and random state"),
    Patch(
        f"{_FETCH}_IterableDatasetFetcher.fetch",
        functools.partial(_in_envelopes, has_indices=False),
        "in a worker, notes a batch's random state",
    ),
    Patch("torch._utils:ExceptionWrapper.__init__", _with_envelope, "in a worker, notes the indices behind an error"),
)


class Loop(NamedTuple):
    """Where a library keeps the function that its workers run, by the names of three modules."""

    makes_iterator: str
    looks_it_up: str
    defines_it: str


TORCH_LOOP = Loop("torch.utils.data.dataloader", *[torch_private.worker_module.__name__] * 2)


@contextlib.contextmanager
def observed_by(observer: Observer | None, loader: Any, where: Loop) -> Iterator[None]:
    """Gives an observer to the workers that start meanwhile.

    A loop that somebody else has replaced is left alone. So is an iterator of the script's own, which may hand out the
    envelopes.
    """
    owner: Any = sys.modules[where.looks_it_up]
    loop = getattr(owner, "_worker_loop", None)
    is_plain = loop is _PLAIN_LOOP or (where is not TORCH_LOOP and getattr(loop, "__module__", "") == where.defines_it)
    if observer is None or not is_plain or torch_private.iterator_module(loader) != where.makes_iterator:
        yield
        return
    owner._worker_loop = functools.partial(_worker_loop, None if loop is _PLAIN_LOOP else loop, observer)
    try:
        yield
    finally:
        owner._worker_loop = loop
