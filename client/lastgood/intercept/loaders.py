"""Wrappers for DataLoader: each pass, each fetch, and the indices behind it."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import get_worker_info

from lastgood.batches.refetch import loading
from lastgood.batches.sources import Envelope, Pass, indices_in
from lastgood.intercept import workers, wrappers
from lastgood.intercept.boundary import boundary
from lastgood.intercept.events import Fetched, FetchFailed, IndicesDrawn, PassOpening, PassStarted
from lastgood.intercept.fetching import Feed, fetch
from lastgood.intercept.threads import this_thread
from lastgood.system import frames
from lastgood.tensors import torch_private
from lastgood.tensors.torch_private import never_compile

Function = Callable[..., Any]
_PASS, _INDICES, _ENVELOPE = "_lastgood_pass", "_lastgood_indices", "_lastgood_envelope"


@never_compile
def _is_listened_to() -> bool:
    return boundary.listener is not None and not (loading.is_active or this_thread.trains_unwatched)


def iterate(original: Function) -> Function:
    @functools.wraps(original)
    @never_compile
    def start(loader: Any) -> Any:
        is_ours = _is_listened_to() and get_worker_info() is None
        if not is_ours or (opened := boundary.emit(PassOpening(loader, wrappers.is_held()))) is None:
            return original(loader)
        wrappers.pass_opened(opened.pass_)
        if opened.supply:
            return Feed(loader, opened.pass_, opened.supply(lambda: original(loader)))
        this_thread.opening = opened.pass_  # workers get their first indices right away
        try:
            with workers.listened_to_by(opened.in_workers, loader):
                iterator = original(loader)
        finally:
            this_thread.opening = None
        if isinstance(iterator, torch_private.LoaderIterator):
            setattr(iterator, _PASS, opened.pass_)
            boundary.emit(PassStarted(opened.pass_, iterator))
        return iterator

    return start


def make_iterator(original: Function) -> Function:
    """A subclass may skip DataLoader's `__iter__` and ask for the iterator itself, as YOLO's does."""
    watched = iterate(original)

    @functools.wraps(original)
    @never_compile
    def make(loader: Any) -> Any:
        is_direct = not frames.called_from("torch") and torch_private.has_usual_iterator(loader)
        return watched(loader) if is_direct else original(loader)

    return make


@never_compile
def _fetch_and_tell(pass_: Pass, advance: Function, iterator: Any) -> Any:
    notes = getattr(iterator, "__dict__", {})
    try:
        batch = fetch(pass_, advance, iterator)
    except StopIteration:
        raise
    except Exception as error:
        if other := boundary.emit(FetchFailed(pass_, error, notes.pop(_INDICES, None), notes.pop(_ENVELOPE, None))):
            return other.value
        raise
    replaced = boundary.emit(Fetched(pass_, batch, notes.pop(_INDICES, None), notes.pop(_ENVELOPE, None)))
    return batch if replaced is None else replaced.value


def advance(original: Function) -> Function:
    @functools.wraps(original)
    @never_compile
    def next_batch(iterator: Any) -> Any:
        if (pass_ := getattr(iterator, _PASS, None)) is None or pass_.is_forgotten or not _is_listened_to():
            return original(iterator)
        return _fetch_and_tell(pass_, original, iterator)

    return next_batch


def next_indices(original: Function) -> Function:
    @functools.wraps(original)
    def draw(iterator: Any) -> Any:
        indices = original(iterator)
        if (pass_ := this_thread.opening or getattr(iterator, _PASS, None)) is not None:
            if (
                pass_.edits_indices
                and not pass_.is_forgotten
                and (replaced := boundary.emit(IndicesDrawn(pass_, indices)))
            ):
                indices = replaced.value
            if not isinstance(iterator, torch_private.WorkerIterator):
                setattr(iterator, _INDICES, indices_in(indices, torch_private.is_batched(iterator)))
        return indices

    return draw


def receive(original: Function) -> Function:
    @functools.wraps(original)
    def open_envelope(iterator: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(data, torch_private.ExceptionWrapper):  # which `original` raises
            setattr(iterator, _ENVELOPE, getattr(data, workers.EMPTY_ENVELOPE, None))
        data = original(iterator, data, *args, **kwargs)
        if type(data) is not Envelope:
            return data
        batch, data.batch = data.batch, None
        setattr(iterator, _ENVELOPE, data)
        return batch

    return open_envelope


def yields_batches(original: Function) -> Function:
    """For the `__iter__` of a loader whose batches are not what a DataLoader fetched, such as slices of a broadcast."""

    @functools.wraps(original)
    def start(loader: Any) -> Iterator[Any]:
        batches = original(loader)
        if not _is_listened_to() or (opened := boundary.emit(PassOpening(loader, held=False))) is None:
            return batches
        if opened.supply:
            return Feed(loader, opened.pass_, opened.supply(lambda: batches))
        return _told(opened.pass_, batches)

    return start


def _told(pass_: Pass, batches: Iterator[Any]) -> Iterator[Any]:
    while True:
        try:
            batch = _fetch_and_tell(pass_, next, batches)
        except StopIteration:
            return
        yield batch
