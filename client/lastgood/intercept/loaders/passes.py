"""Wrappers that tell the tracker of a loader's passes and fetches, whichever library it is from."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import get_worker_info

from lastgood.batches import refetch
from lastgood.batches.loaders import Loader
from lastgood.batches.refetch import loading
from lastgood.batches.sources import Envelope, Fetch, Pass
from lastgood.intercept.boundary import boundary
from lastgood.intercept.loaders import regrouping
from lastgood.intercept.threads import this_thread
from lastgood.tensors.torch_private import never_compile

Iterate = Callable[[Any], Iterator[Any]]  # a loader's `__iter__`
ENVELOPE = "_lastgood_envelope"  # on an iterator, during a fetch


class _Wrapped(threading.local):
    passes: list[Pass] | None = None  # those that have opened inside a wrapper that fetches ahead


_wrapped = _Wrapped()


@never_compile
def is_watched() -> bool:
    return bool(boundary.tracker.observers) and not (loading.is_active or this_thread.trains_unwatched)


def open_pass(adapter: type[Loader], original: Any, may_be_held: bool = True) -> tuple[Pass, Loader]:
    """Call it through the boundary."""
    pass_ = boundary.tracker.open_pass(loader := adapter(original), may_be_held and _wrapped.passes == [])
    if may_be_held and _wrapped.passes is not None:
        _wrapped.passes.append(pass_)
    return pass_, loader


@never_compile
def _advance(pass_: Pass, advance: Callable[[Any], Any], iterator: Any) -> Any:
    boundary.run(boundary.tracker.fetch_starting, pass_)
    if pass_.is_regrouped:
        regrouping.install()
    try:
        return refetch.load(advance, iterator)
    except StopIteration:
        boundary.run(boundary.tracker.pass_ended, pass_)
        raise


@never_compile
def _told_by(loader: Loader | None, pass_: Pass) -> Envelope:
    return Envelope(loader and boundary.run(loader.indices_at, pass_.fetched))


@never_compile
def next_batch(pass_: Pass, advance: Callable[[Any], Any], iterator: Any, loader: Loader | None = None) -> Any:
    """Returns `advance(iterator)`, or the batch that an observer puts in its place.

    The indices are in an envelope on the iterator, or else `loader` tells them.
    """
    notes = getattr(iterator, "__dict__", {})
    try:
        batch = _advance(pass_, advance, iterator)
    except StopIteration:
        raise
    except Exception as error:
        known = notes.pop(ENVELOPE, None) or _told_by(loader, pass_)
        if (other := boundary.run(boundary.tracker.fetched, pass_, None, known, error)) is None:
            raise
        return other
    other = boundary.run(boundary.tracker.fetched, pass_, batch, notes.pop(ENVELOPE, None) or _told_by(loader, pass_))
    return batch if other is None else other


class Feed:
    """Stands in for a loader's iterator, where an observer supplies the batches. It starts no workers."""

    def __init__(self, loader: Any, pass_: Pass, supplied: Iterator[tuple[Any, Any]]) -> None:
        self._loader, self._pass, self._supplied = loader, pass_, supplied
        pass_.iterator = weakref.ref(self)

    def __iter__(self) -> "Feed":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    @never_compile
    def __next__(self) -> Any:
        batch, payload = _advance(self._pass, next, self._supplied)
        boundary.run(_add_supplied, self._pass, batch, payload)
        return batch


def _add_supplied(pass_: Pass, batch: Any, payload: Any) -> None:
    boundary.tracker.add_fetch(Fetch(pass_, batch, payload=payload))


def yields_batches(original: Iterate, adapter: type[Loader] = Loader) -> Iterate:
    """Wraps the `__iter__` of a loader that makes its own batches."""

    def batches(pass_: Pass, adapted: Loader, iterator: Iterator[Any]) -> Iterator[Any]:
        while True:
            try:
                batch = next_batch(pass_, next, iterator, adapted)
            except StopIteration:
                return
            yield batch

    @functools.wraps(original)
    def iterate(loader: Any) -> Iterator[Any]:
        is_ours = is_watched() and not this_thread.opening and get_worker_info() is None
        if not is_ours or (opened := boundary.run(open_pass, adapter, loader, False)) is None:
            return original(loader)
        if (pass_ := opened[0]).supply:
            return Feed(loader, pass_, pass_.supply(lambda: original(loader)))
        pass_.iterator = weakref.ref(iterator := batches(pass_, opened[1], original(loader)))
        return iterator

    return iterate


def fetches_ahead(original: Iterate) -> Iterate:
    """Wraps the `__iter__` of a loader that passes another's batches on, and stays one fetch ahead of the script."""

    @functools.wraps(original)
    def iterate(loader: Any) -> Iterator[Any]:
        passes: list[Pass] = []
        outer, _wrapped.passes = _wrapped.passes, passes
        try:
            for batch in original(loader):
                if _wrapped.passes is passes:
                    _wrapped.passes = outer
                if passes:
                    boundary.run(boundary.tracker.handed_over, passes[0], batch)
                yield batch
        finally:
            if _wrapped.passes is passes:
                _wrapped.passes = outer

    return iterate
