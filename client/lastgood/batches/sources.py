"""Where batches come from: a source is a loader, a pass is one iteration over it, a fetch is one batch of a pass."""

import copy
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import IterableDataset, default_collate

from lastgood.batches.structure import tensors_in
from lastgood.records.kinds import SourceKind
from lastgood.system.frames import Call
from lastgood.tensors import torch_private
from lastgood.tensors.rng import States

Payload = TypeVar("Payload")  # what a listener knows a batch by
_IDENTIFYING_TENSORS = 8


@dataclass(eq=False)
class Source:
    key: str
    kind: SourceKind
    ordinal: int
    passes: int = 0
    trains: bool = False  # one of its batches has reached backward
    is_forgotten: bool = False  # it is an earlier notebook cell's
    batches: int = 0
    ended_steps: int = 0
    trained_passes: int = 0  # that have ended
    latest: "tuple[weakref.ref[Any], weakref.ref[Pass]] | None" = None  # its newest pass, after that one's loader

    def belongs_to(self, loader: Any) -> bool:
        return self.latest is not None and self.latest[0]() is loader

    @property
    def is_open(self) -> bool:
        pass_ = self.latest[1]() if self.latest else None
        return pass_ is not None and not pass_.is_over


@dataclass(eq=False)
class Pass:
    source: Source
    number: int
    epoch: int
    held: bool = False  # a wrapper that we know fetches ahead, and tells us when it hands a batch over
    earlier_batches: int = 0  # of its source
    endless_epoch: int | None = None  # the pass spans many epochs, of this many batches
    fetched: int = 0
    bound: int = 0
    ended: bool = False
    in_order: bool = False  # the script takes its batches oldest first, not newest
    in_bursts: bool = False
    by_identity: bool = False  # the fetched tensors themselves reach the model
    revisits: bool = False  # a step has called its first module again, as an inner loop over one batch does
    at_fetch: bool = False  # no forward pass is visible, so a step begins with its fetch
    callers: list[Call] = field(default_factory=list)
    ahead: list["Fetch[Any]"] = field(default_factory=list)
    edits_indices: bool = False
    iterator: "weakref.ref[Any] | None" = None
    loader: Callable[[], Any] = lambda: None  # a weak reference
    _last_loss: "weakref.ref[torch.Tensor] | None" = None

    @property
    def is_forgotten(self) -> bool:
        return self.source.is_forgotten

    def outlive_loader(self, iterator: Any) -> None:
        """In `for batch in DataLoader(...)`, the loader is freed before its first batch."""
        reference = self.loader
        iterator._lastgood_parts = parts = torch_private.LoaderParts(reference())
        fallback = weakref.ref(parts)
        self.loader = lambda: fallback() if (loader := reference()) is None else loader

    def new_loss(self, loss: torch.Tensor | None) -> torch.Tensor | None:
        """None for the tensor that was there at the last look: it is left over from other code."""
        if loss is None or (self._last_loss and self._last_loss() is loss):
            return None
        self._last_loss = weakref.ref(loss)
        return loss.detach()

    @property
    def is_over(self) -> bool:
        return self.ended or (self.iterator is not None and self.iterator() is None)


@dataclass(eq=False, slots=True)
class Fetch(Generic[Payload]):
    pass_: Pass
    payload: Payload
    fresh: bool = True  # handed over since the last step began
    tensors: Sequence["weakref.ref[torch.Tensor]"] = ()
    thread: int = field(default_factory=threading.get_ident)

    def remember(self, batch: Any) -> None:
        """Weak references, because the address of a freed tensor is soon another's."""
        tensors = islice(tensors_in(batch), _IDENTIFYING_TENSORS)
        self.tensors = list(map(weakref.ref, map(torch_private.view_base, tensors)))

    def is_among(self, tensor_ids: set[int]) -> bool:
        return any(id(reference()) in tensor_ids for reference in self.tensors)

    @property
    def is_alive(self) -> bool:
        return any(reference() is not None for reference in self.tensors)


@dataclass
class Envelope:
    """Travels from a loader worker to the rank, which opens it before the script sees anything."""

    indices: Any
    batch: Any = None
    rng: States | None = None  # that built the batch
    written: object = None  # the worker's listener's note, for the rank's

    def pin_memory(self) -> "Envelope":
        self.batch = torch_private.pin_memory(self.batch)
        return self


def indices_in(drawn: Any, is_batched: bool) -> Any:
    """Without a batch sampler, a tuple is one key of the dataset's own, such as a span or an index with a size."""
    return None if isinstance(drawn, tuple) and not is_batched else drawn


def length_of(thing: Any) -> int | None:
    try:
        return len(thing)
    except Exception:  # datasets without a length raise what they like
        return None


def keeps_order(loader: Any) -> bool:
    """Whether a batch's rows are known to be its samples. A script's own code may sort or drop them."""
    return loader is None or loader.collate_fn is default_collate


def while_dataset_lives(loader: Any) -> Callable[[], Any]:
    """Gives the loader's parts, and None once the script has let its dataset go. A plain list has to be held."""
    parts = torch_private.LoaderParts(loader)
    if getattr(parts.collate_fn, "__self__", None) is parts.dataset:
        return lambda: None
    try:
        reference, parts.dataset = weakref.ref(parts.dataset), None
    except TypeError:
        return lambda: parts

    def whole() -> Any:
        (joined := copy.copy(parts)).dataset = reference()
        return None if joined.dataset is None else joined

    return whole


def endless_epoch(loader: Any) -> int | None:
    """The batches in an epoch, for a subclass that counts them itself because its sampler never ends."""
    is_endless = loader.batch_sampler is not None and not hasattr(loader.batch_sampler, "__len__")
    return length_of(loader) if is_endless and not isinstance(loader.dataset, IterableDataset) else None


def loader_key(loader: Any) -> str:
    """The same in a replay, even where the script builds a new loader for each epoch. Bundles store it."""
    dataset, batches = loader.dataset, loader.batch_sampler
    size = "" if isinstance(dataset, IterableDataset) else length_of(dataset) or ""
    sampler = getattr(batches, "sampler", None)
    return (
        f"{type(dataset).__name__}[{size}]/{loader.batch_size}/{type(batches if sampler is None else sampler).__name__}"
    )


def sampler_epoch(loader: Any) -> int | None:
    for sampler in (loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)):
        if isinstance(epoch := getattr(sampler, "epoch", None), int):
            return int(epoch)
    return None
