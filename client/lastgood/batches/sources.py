"""Where batches come from: a source is a loader, a pass is one iteration over it, a fetch is one batch of a pass."""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch

from lastgood.batches.loaders import Loader
from lastgood.records.batches import Indices
from lastgood.records.kinds import SourceKind
from lastgood.system.frames import Call
from lastgood.tensors import torch_private
from lastgood.tensors.rng import States

Start = Callable[[], Iterator[Any]]  # starts a loader's real iterator
_MAX_INDICES = 1 << 16


@dataclass(eq=False)
class Source:
    key: str
    kind: SourceKind
    ordinal: int
    task: str | None = None  # of a process pool
    passes: int = 0
    trains: bool = False  # one of its batches has reached backward
    is_forgotten: bool = False  # it is an earlier notebook cell's
    batches: int = 0
    ended_steps: int = 0
    trained_passes: int = 0  # that have ended
    latest_loader: Callable[[], Any] = lambda: None  # both are weak references
    latest_pass: "Callable[[], Pass | None]" = lambda: None

    @property
    def is_open(self) -> bool:
        pass_ = self.latest_pass()
        return pass_ is not None and not pass_.is_over


@dataclass(eq=False)
class Pass:
    source: Source
    number: int
    told_epoch: int | None = None  # by its sampler
    held: bool = False  # a wrapper that we know fetches ahead, and tells us when it hands a batch over
    earlier_batches: int = 0  # of its source
    endless_epoch: int | None = None  # the pass spans many epochs, of this many batches
    length: int | None = None  # in batches
    has_indices: bool = True
    loader: Callable[[], Loader | None] = lambda: None
    iterator: "weakref.ref[Any] | None" = None
    epoch: int | None = None  # if it trains
    fetched: int = 0
    bound: int = 0
    ended: bool = False
    has_trained: bool = False
    in_order: bool = False  # the script takes its batches oldest first, not newest
    in_bursts: bool = False
    by_identity: bool = False  # the fetched tensors themselves reach the model
    revisits: bool = False  # a step has called its first module again, as an inner loop over one batch does
    at_fetch: bool = False  # no forward pass is visible, so a step begins with its fetch
    is_regrouped: bool = False  # the script takes its batches apart, and makes others of their rows
    callers: list[Call] = field(default_factory=list)
    ahead: list["Fetch"] = field(default_factory=list)
    # Observers set these as the pass opens.
    payload: Any = None
    edits_indices: bool = False
    on_draw: Callable[[Any], None] | None = None  # hears each batch's indices, where no worker fetches it
    in_workers: Any = None  # the observer of its workers, which is pickled for those that are spawned
    supply: Callable[[Start], Iterator[tuple[Any, Any]]] | None = None  # batches and payloads, in place of the loader's
    _last_loss: "weakref.ref[torch.Tensor] | None" = None

    def new_loss(self, loss: torch.Tensor | None) -> torch.Tensor | None:
        """The loss, detached. None if the last look found the same tensor, which is then left over from other code."""
        if loss is None or (self._last_loss and self._last_loss() is loss):
            return None
        self._last_loss = weakref.ref(loss)
        return loss.detach()

    @property
    def is_over(self) -> bool:
        return self.ended or (self.iterator is not None and self.iterator() is None)


@dataclass(eq=False, slots=True)
class Fetch:
    """One batch, from its loader to the end of its step."""

    pass_: Pass
    batch: Any  # until the script has it. An observer may put another here
    indices: Indices = None
    payload: Any = None  # what the recorder or the replay knows it by
    built_with: States | None = None  # the generators' states, if a worker has noted them
    fresh: bool = True  # handed over since the last step began
    tensors: Sequence["weakref.ref[torch.Tensor]"] = ()  # weak, because a freed tensor's address is soon another's
    thread: int = field(default_factory=threading.get_ident)
    # Before its pass's first step on a GPU: who asked for it, and how many allocations the GPU had seen by then.
    asked: tuple[Call, int] | None = None

    def is_among(self, tensor_ids: set[int]) -> bool:
        return any(id(reference()) in tensor_ids for reference in self.tensors)

    @property
    def is_alive(self) -> bool:
        return any(reference() is not None for reference in self.tensors)


@dataclass
class Envelope:
    """What a loader knows of a batch. A worker sends the batch in it, and the rank opens it before the script looks."""

    indices: Any
    batch: Any = None
    rng: States | None = None  # that built the batch
    payload: Any = None

    def pin_memory(self) -> "Envelope":
        self.batch = torch_private.pin_memory(self.batch)
        return self


def indices_in(drawn: Any, is_batched: bool) -> Any:
    """The indices in what a sampler drew. Without a batch sampler a tuple is a key, such as a span, and has none."""
    return None if isinstance(drawn, tuple) and not is_batched else drawn


def plain_indices(indices: Any) -> Indices:
    """A sampler's output as Python's integers. None for any other keys."""
    if isinstance(indices, list) and len(indices) <= _MAX_INDICES and set(map(type, indices)) <= {int}:
        return list(indices)  # also those too large for NumPy
    if indices is None or (isinstance(indices, torch.Tensor) and not indices.is_cpu):
        return None
    try:
        array = numpy.asarray(indices.tolist() if isinstance(indices, torch.Tensor) else indices)
    except (ValueError, TypeError):
        return None
    return array.tolist() if array.dtype.kind in "iu" and array.ndim <= 1 and array.size <= _MAX_INDICES else None
