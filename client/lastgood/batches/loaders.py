"""What lastgood knows of a loader. Only a library's adapter in `intercept/loaders/` reads the loader itself."""

import copy
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from lastgood.batches import refetch
from lastgood.batches.datasets import length_of
from lastgood.batches.patience import patience
from lastgood.tensors import rng, torch_private


class Loader:
    """What lastgood knows of a data loader.

    This default knows only a loader's type. Its batches are recorded and replayed, and a report names their rows. An
    adapter sets what its library can tell. It must not keep the loader alive, since that may own worker processes.
    """

    dataset: Any = None
    has_indices = False  # so `fetch` can build a batch again
    draws_in_rank = False  # torch's iterator draws each batch's indices just before it fetches them itself
    is_batched = True  # a batch is collated from a list of samples
    batch_size: int | None = None  # as the script has set it
    usual_size: int | None = None  # the same, or that of its batch sampler
    drop_last = True
    keeps_order = False  # a batch's rows are its samples: a script's own collate function may sort or drop them
    may_group = False  # its sampler may keep samples of different shapes apart
    epoch: int | None = None  # by its own count
    endless_epoch: int | None = None  # the batches in an epoch, if one pass goes on for ever
    workers = ahead = 0  # `ahead` counts the batches that they hold ready
    keeps_workers = False  # from one pass to the next
    worker_init_fn: Callable[[int], None] | None = None

    def __init__(self, loader: Any) -> None:
        self.key = type(loader).__name__  # the same in a replay. Bundles store it
        self.original: Callable[[], Any] = weakref.ref(loader)
        self.collate_fn: Callable[[Any], Any] = list
        self.start: Callable[[], Iterator[Any]] = lambda: iter(())  # in a replay, starts the loader's real iterator

    @property
    def length(self) -> int | None:
        """The number of batches. Only a replay may ask: torch then warns about a stream that gives more."""
        return length_of(self.original())

    def collate(self, samples: list[Any]) -> Any:
        with patience.limit():
            return self.collate_fn(samples if self.is_batched else samples[0])

    def indices_at(self, position: int) -> Any:
        """The indices of the running pass's batch, for a loader whose iterator is not torch's."""

    def fetch(self, indices: Any, states: rng.States | None = None) -> Any:
        """Builds the batch of these indices, under the generators' `states`, and unseen by any observer."""
        with refetch.as_in_loader(states):
            return torch_private.fetch_batch(self.dataset, self.is_batched, self.collate_fn, indices)

    def weakly(self) -> Callable[[], "Loader | None"]:
        """Finds it again while the loader or its iterator lives: a `for` over a new loader frees that at once."""
        own, original, adapt = weakref.ref(self), self.original, type(self)
        return lambda: own() or (None if (loader := original()) is None else adapt(loader))

    def while_dataset_lives(self) -> Callable[[], "Loader | None"]:
        """Finds it again until the script lets its dataset go. A plain list has to be held."""
        if getattr(self.collate_fn, "__self__", None) is self.dataset:
            return lambda: None
        try:
            dataset, rest = weakref.ref(self.dataset), copy.copy(self)
        except TypeError:
            return lambda: self
        rest.dataset = None

        def whole() -> Loader | None:
            (joined := copy.copy(rest)).dataset = dataset()
            return None if joined.dataset is None else joined

        return whole
