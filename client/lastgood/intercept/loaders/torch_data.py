"""torch's DataLoader: its adapter, and wrappers that see each pass, each fetch and the indices behind it."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset, default_collate, get_worker_info

from lastgood.batches.datasets import length_of
from lastgood.batches.loaders import Loader
from lastgood.batches.sources import Envelope, Pass, indices_in
from lastgood.intercept.boundary import boundary
from lastgood.intercept.loaders import passes, workers
from lastgood.intercept.loaders.passes import ENVELOPE
from lastgood.intercept.patch import Patch
from lastgood.intercept.threads import this_thread
from lastgood.steps.observer import Observer
from lastgood.system import frames
from lastgood.tensors import torch_private
from lastgood.tensors.torch_private import never_compile

Function = Callable[..., Any]
_FEED = "_lastgood_feed"  # on an iterator that was never started, in a replay
_PASS, _ADAPTER = "_lastgood_pass", "_lastgood_loader"  # on an iterator, which keeps them alive


class TorchLoader(Loader):
    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self.dataset, self.collate_fn, self.drop_last = loader.dataset, loader.collate_fn, loader.drop_last
        self.has_indices = not isinstance(self.dataset, IterableDataset)
        self.keeps_order = self.collate_fn is default_collate
        batches, inner = loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)
        self.is_batched, self.batch_size = batches is not None, loader.batch_size
        self.usual_size = (self.batch_size or getattr(batches, "batch_size", None)) if self.is_batched else 1
        # Accelerate wraps the script's batch sampler in one of its own.
        self.may_group = self.is_batched and type(getattr(batches, "batch_sampler", batches)) is not BatchSampler
        size, sampler = length_of(self.dataset) if self.has_indices else None, batches if inner is None else inner
        self.key = f"{type(self.dataset).__name__}[{size or ''}]/{self.batch_size}/{type(sampler).__name__}"
        epochs = (getattr(each, "epoch", None) for each in (loader.sampler, batches, inner))
        self.epoch = next((int(epoch) for epoch in epochs if isinstance(epoch, int)), None)
        if self.has_indices and self.is_batched and not hasattr(batches, "__len__"):
            self.endless_epoch = length_of(loader)  # a subclass counts the batches itself
        self.workers, self.ahead = loader.num_workers, loader.num_workers * (loader.prefetch_factor or 1)
        self.draws_in_rank = self.has_indices and not self.workers
        self.keeps_workers, self.worker_init_fn = loader.persistent_workers, loader.worker_init_fn


@never_compile
def _open(pass_: Pass, make: Function, loader: Any, loop: workers.Loop) -> Any:
    this_thread.opening = pass_  # workers get their first indices right away
    try:
        with workers.observed_by(pass_.in_workers, loader, loop):
            return make(loader)
    finally:
        this_thread.opening = None


def iterate(original: Function, loop: workers.Loop = workers.TORCH_LOOP) -> Function:
    @functools.wraps(original)
    @never_compile
    def start(loader: Any) -> Any:
        is_ours = passes.is_watched() and get_worker_info() is None
        if not is_ours or (opened := boundary.run(passes.open_pass, TorchLoader, loader)) is None:
            return original(loader)
        if (pass_ := opened[0]).supply:
            return passes.Feed(loader, pass_, pass_.supply(lambda: _open(pass_, original, loader, loop)))
        if isinstance(iterator := _open(pass_, original, loader, loop), torch_private.LoaderIterator):
            setattr(iterator, _PASS, pass_)
            setattr(iterator, _ADAPTER, opened[1])
            pass_.iterator = weakref.ref(iterator)
        return iterator

    return start


def _make_iterator(original: Function) -> Function:
    """Wraps `_get_iterator`, which a subclass such as YOLO's calls without DataLoader's `__iter__`."""
    watched = iterate(original)

    @functools.wraps(original)
    @never_compile
    def make(loader: Any) -> Any:
        is_direct = not frames.called_from("torch") and torch_private.has_usual_iterator(loader)
        return watched(loader) if is_direct else original(loader)

    return make


def _create_iterator(original: Function) -> Function:
    """Wraps the `__init__` of torch's iterators, which a loader class of the script's own may make by itself."""

    @functools.wraps(original)
    @never_compile
    def create(iterator: Any, loader: Any) -> None:
        is_direct = not (this_thread.opening or frames.called_from("torch")) and isinstance(loader, DataLoader)
        if not is_direct or type(iterator).__module__ != DataLoader.__module__:
            return original(iterator, loader)

        def make(loader: Any) -> Any:
            original(made := object.__new__(type(iterator)) if _FEED in vars(iterator) else iterator, loader)
            return made

        if (opened := iterate(make)(loader)) is not iterator:
            torch_private.leave_idle(iterator, loader)
            setattr(iterator, _FEED, opened)

    return create


def _advance(original: Function) -> Function:
    @functools.wraps(original)
    @never_compile
    def next_batch(iterator: Any) -> Any:
        if (pass_ := getattr(iterator, _PASS, None)) is None or pass_.source.is_forgotten or not passes.is_watched():
            return next(feed) if (feed := vars(iterator).get(_FEED)) is not None else original(iterator)
        return passes.next_batch(pass_, original, iterator)

    return next_batch


def _next_indices(original: Function) -> Function:
    @functools.wraps(original)
    def draw(iterator: Any) -> Any:
        indices = original(iterator)
        if (pass_ := this_thread.opening or getattr(iterator, _PASS, None)) is not None:
            if pass_.edits_indices and not pass_.source.is_forgotten:
                indices = indices if (other := boundary.tell(Observer.indices_drawn, pass_, indices)) is None else other
            if not isinstance(iterator, torch_private.WorkerIterator):
                setattr(iterator, ENVELOPE, known := Envelope(indices_in(indices, torch_private.is_batched(iterator))))
                if pass_.on_draw:
                    boundary.run(pass_.on_draw, known.indices)
        return indices

    return draw


def receive(original: Function) -> Function:
    @functools.wraps(original)
    def open_envelope(iterator: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(data, torch_private.ExceptionWrapper):  # which `original` raises
            setattr(iterator, ENVELOPE, getattr(data, ENVELOPE, None))
        data = original(iterator, data, *args, **kwargs)
        if type(data) is not Envelope:
            return data
        batch, data.batch = data.batch, None
        setattr(iterator, ENVELOPE, data)
        return batch

    return open_envelope


_MODULE = "torch.utils.data.dataloader:"
PATCHES = (
    Patch(f"{_MODULE}DataLoader.__iter__", iterate, "opens a pass over a loader"),
    Patch(f"{_MODULE}DataLoader._get_iterator", _make_iterator, "does so for a subclass's own `__iter__`"),
    Patch(f"{_MODULE}_SingleProcessDataLoaderIter.__init__", _create_iterator, "does so for a class that is no loader"),
    Patch(f"{_MODULE}_MultiProcessingDataLoaderIter.__init__", _create_iterator, "does the same with workers"),
    Patch(f"{_MODULE}_BaseDataLoaderIter.__next__", _advance, "sees each batch"),
    Patch(f"{_MODULE}_BaseDataLoaderIter._next_index", _next_indices, "sees its indices, and applies a quarantine"),
    Patch(f"{_MODULE}_MultiProcessingDataLoaderIter._process_data", receive, "takes a worker's notes off it"),
)
