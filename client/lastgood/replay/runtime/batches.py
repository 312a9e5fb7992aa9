"""Gets a recorded batch for a replay: from the bundle, or from the script's loader with the job's indices."""

import math
import time
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch

from lastgood.batches import datasets, refetch, rows, stream_errors
from lastgood.batches.loaders import Loader
from lastgood.batches.patience import patience
from lastgood.batches.structure import take_apart
from lastgood.errors import LastgoodError
from lastgood.records.batches import Indices
from lastgood.records.recording import RecordedBatch
from lastgood.redaction.redactor import FILLER
from lastgood.replay.runtime.recorded import Recorded, UnusableBatchError

_STREAM_SECONDS = 20
_HANG_FACTOR, _UNKNOWN_FETCH_SECONDS = 20, 0.25
_OTHER_DATASET = (
    "the dataset's length or order is not the job's, so the recorded indices stand for other samples; "
    "`lastgood scan` checks the dataset as it is now"
)


class Batches:
    def __init__(self, recorded: Recorded, give_up: Callable[[str], NoReturn], doubts_good_batch: bool) -> None:
        """`give_up` ends the replay with a reason. An exception would reach the script, which might catch it."""
        self._recorded, self._give_up, self._doubts_good_batch = recorded, give_up, doubts_good_batch

    def good(self, key: str | None, before: float = math.inf) -> RecordedBatch | None:
        """The oldest batch of a source that the job finished well; a newer one may only have looked so."""
        best = self.all_good(key, before)
        return best[: 1 + self._doubts_good_batch][-1] if best else None

    def all_good(self, key: str | None, before: float) -> list[RecordedBatch]:
        """The best first. One with a sample of a bad step may have passed by luck, and a short one may fit no step."""
        recording = self._recorded.recording

        def usable(batches: Iterable[RecordedBatch]) -> list[RecordedBatch]:
            return [batch for batch in batches if batch.source == key and batch.path and not batch.unbuilt]

        good = (batch for step in recording.steps if step.step < before and step.good for batch in step.batches)
        bad = usable(batch for step in recording.steps if not step.good for batch in step.batches)
        doubted = {index for batch in bad for index in self._listed(batch)}

        def flaws(batch: RecordedBatch) -> tuple[int, bool]:
            indices = self._listed(batch)
            return -len(indices), not doubted.isdisjoint(indices)

        return sorted(usable([*recording.kept, *good]), key=flaws)

    def _listed(self, batch: RecordedBatch) -> list[int]:
        indices = self._recorded.header(batch).indices
        return indices if isinstance(indices, list) else [] if indices is None else [indices]

    def indices_of(self, batch: RecordedBatch, loader: Loader) -> Indices:
        """A batch's indices, if they still stand for the job's samples."""
        try:
            indices = self._recorded.header(batch).indices
        except (UnusableBatchError, LastgoodError) as error:
            self._give_up(str(error))
        if indices is not None and batch.listing not in (None, datasets.listing(loader.dataset)):
            self._give_up(_OTHER_DATASET)
        return indices

    def limit_patience(self, key: str, loader: Loader) -> None:
        """Sets how long a fetch may take before it counts as hung, by the time that a good batch takes here."""
        if self._recorded.recording.hangs and patience.seconds is None:
            good, started, usual = self.good(key), time.monotonic(), _UNKNOWN_FETCH_SECONDS
            if good and (indices := self.indices_of(good, loader)) is not None:
                loader.fetch(indices)
                usual = time.monotonic() - started
            patience.seconds = math.ceil(_HANG_FACTOR * usual)

    def build(self, batch: RecordedBatch, loader: Loader) -> Any:
        """Builds a batch that the job's loader could not. What the loader raises now goes to the caller."""
        if (indices := self.indices_of(batch, loader)) is not None:
            return loader.fetch(indices, self._recorded.rng(batch.built_rng))
        if self._recorded.recording.hangs:
            return self._build_hung(batch, loader)
        deadline, batches = time.monotonic() + _STREAM_SECONDS, loader.start()
        try:
            for _ in range(batch.position):
                next(batches)
                if time.monotonic() > deadline:
                    self._give_up(f"the stream did not get to its batch {batch.position + 1} in {_STREAM_SECONDS} s")
        except Exception as error:  # also its end
            self._give_up(f"the stream stops with {type(error).__name__} before its batch {batch.position + 1}")
        for built in batches:
            return built
        self._give_up(f"the stream ends before its batch {batch.position + 1}")

    def _build_hung(self, batch: RecordedBatch, loader: Loader) -> Any:
        """Reads the stream in this process, since a worker that hangs cannot be interrupted."""
        reading = stream_errors.read_batch(loader, batch.position) if not loader.has_indices else None
        size = loader.batch_size or 1
        # One that gives nothing, or stops sooner than in the job, may only lack whatever fed it there.
        if reading is None or reading.count < max(1, batch.position // (loader.workers or 1) * size):
            self._give_up(f"the loader did not get to its batch {batch.position + 1}")
        if reading.error and len(reading.samples) < size:
            raise reading.error
        with refetch.as_in_loader():
            return loader.collate_fn(reading.samples if loader.is_batched else reading.samples[0])

    def _unmasked(self, batch: RecordedBatch, loader: Loader | None, recorded: Any) -> Any:
        """The recorded tensors, with the dataset's own text where it differs only in what was hidden as a secret."""
        header = self._recorded.header(batch)
        if not header.masked or loader is None or header.indices is None:
            return recorded
        try:
            fetched = loader.fetch(header.indices, self._recorded.rng(batch.built_rng))
        except Exception:  # the user's dataset decides what is raised
            return recorded
        hidden, real = repr(header.structure), repr(take_apart(fetched).tree)
        if len(hidden) != len(real) or any(ours not in (FILLER, its) for ours, its in zip(hidden, real, strict=True)):
            return recorded
        with torch.inference_mode(False):
            leaves = self._recorded.leaves(batch)
        return rows.rebuild(fetched, lambda path, _: leaves.get(path, rows.KEEP))

    def load(self, batch: RecordedBatch, loader: Loader | None, fetch_again: bool = False, live: Any = None) -> Any:
        """Loads a recorded batch. Without a loader, what the bundle lacks comes from the script's `live` batch."""

        def from_loader() -> Any:
            if loader is not None and (indices := self.indices_of(batch, loader)) is not None:
                return loader.fetch(indices, self._recorded.rng(batch.built_rng))
            if fetch_again or (loader is None and live is None):
                raise UnusableBatchError("the batch has no sampler indices, so it cannot be fetched again")
            return next(loader.start()) if loader else live

        try:
            if fetch_again:
                return from_loader()
            return self._unmasked(batch, loader, self._recorded.batch(batch, from_loader))
        except (UnusableBatchError, LastgoodError) as error:  # the script must not take either for its own
            self._give_up(str(error))
        except Exception as error:  # nor what its dataset makes of the job's indices
            self._give_up(f"fetching the recorded samples again raised {type(error).__name__}: {error}"[:400])
