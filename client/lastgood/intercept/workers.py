"""Gives a loader's workers a listener, and has them send each batch in an envelope."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from lastgood.batches.refetch import loading
from lastgood.batches.sources import Envelope, indices_in
from lastgood.intercept.boundary import boundary
from lastgood.intercept.events import Listener, WorkerFetching
from lastgood.intercept.patch import Patch
from lastgood.tensors import torch_private

_PLAIN_LOOP = torch_private.worker_module._worker_loop
EMPTY_ENVELOPE = "_lastgood_envelope"  # on the error that a worker sends in place of a batch
_depth = 0
_unfilled: Envelope | None = None


def _in_envelopes(original: Callable[..., Any], has_indices: bool = True) -> Callable[..., Any]:
    def fetch(self: Any, indices: Any) -> Any:
        global _depth, _unfilled
        if _depth:  # a loader inside the dataset
            return original(self, indices)
        envelope = _unfilled = Envelope(indices_in(indices, self.auto_collation) if has_indices else None)
        boundary.emit(WorkerFetching(envelope, is_done=False))
        _depth += 1
        try:
            envelope.batch = original(self, indices)
        finally:
            _depth -= 1
        _unfilled = None
        boundary.emit(WorkerFetching(envelope, is_done=True))
        return envelope

    return fetch


def _with_envelope(original: Callable[..., None]) -> Callable[..., None]:
    def wrap_error(self: object, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        setattr(self, EMPTY_ENVELOPE, _unfilled)

    return wrap_error


def _worker_loop(loop: Callable[..., None] | None, listener: Listener, *args: Any, **kwargs: Any) -> None:
    """`loop` is None for torch's own, which cannot be pickled while it is replaced."""
    loading.is_active = True
    boundary.listen(listener)
    for patch in _IN_WORKERS:
        patch.apply()
    (loop or _PLAIN_LOOP)(*args, **kwargs)


_FETCH = "torch.utils.data._utils.fetch:"
_IN_WORKERS = (
    Patch(f"{_FETCH}_MapDatasetFetcher.fetch", _in_envelopes, "in a worker, notes a batch's indices and random state"),
    Patch(
        f"{_FETCH}_IterableDatasetFetcher.fetch",
        functools.partial(_in_envelopes, has_indices=False),
        "in a worker, notes a batch's random state",
    ),
    Patch("torch._utils:ExceptionWrapper.__init__", _with_envelope, "in a worker, notes the indices behind an error"),
)
_SETS_UP = "while a pass opens, sets up its workers"
STATEFUL = "torchdata.stateful_dataloader.stateful_dataloader"
_LOOPS = {  # by the module that makes a loader's iterator
    "torch.utils.data.dataloader": Patch("torch.utils.data._utils.worker:_worker_loop", lambda _: None, _SETS_UP),
    STATEFUL: Patch(f"{STATEFUL}:_worker_loop", lambda loop: loop, _SETS_UP, is_optional=True),
}
PATCHES = (*_LOOPS.values(), *_IN_WORKERS)


@contextlib.contextmanager
def listened_to_by(listener: Listener | None, loader: Any) -> Iterator[None]:
    """For the workers that start meanwhile.

    A loop that somebody else has replaced is left alone. So is an iterator of the script's own, which may hand out the
    envelopes.
    """
    patch = _LOOPS.get(torch_private.iterator_module(loader))
    owner, name = patch.find() if patch else (None, "")
    loop = getattr(owner, name, None)
    is_plain = loop is _PLAIN_LOOP or getattr(loop, "__module__", None) == "torchdata.stateful_dataloader.worker"
    if listener is None or patch is None or not is_plain:
        yield
        return
    setattr(owner, name, functools.partial(_worker_loop, patch.wrap(loop), listener))
    try:
        yield
    finally:
        setattr(owner, name, loop)
