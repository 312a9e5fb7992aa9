"""Finds the samples for which a dataset or a collate function raises. No step has to run for that."""

import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

from lastgood.batches import marks, naming, quarantine, refetch, stream_errors
from lastgood.batches.copying import copy_of
from lastgood.batches.loaders import Loader
from lastgood.records.batches import as_list
from lastgood.records.codec import fields_of
from lastgood.records.conclusions import DatasetLevel, Diagnosis, Sample, SampleName
from lastgood.records.kinds import Claim, Origin
from lastgood.records.recording import RecordedBatch
from lastgood.replay import claims
from lastgood.replay.diagnosis import bad_files, draws, search
from lastgood.replay.diagnosis.guard import Guard
from lastgood.replay.runtime.player import Player
from lastgood.steps.errors import describe_error, signature
from lastgood.system.text import plural

_OTHER_BATCHES, _OWN_DONORS, _MAX_WEIGHED = 4, 4, 32


def _error_of(work: Callable[..., Any], *arguments: Any) -> Exception | None:
    try:
        work(*arguments)
    except Exception as error:  # the user's dataset decides what is raised
        return error
    return None


class LoaderInquiry:
    def __init__(self, found: Diagnosis, player: Player, guard: Guard, entry: RecordedBatch, loader: Loader) -> None:
        self._found, self._player, self._guard, self._entry = found, player, guard, entry
        self._loader, self._dataset = loader, loader.dataset
        self._states = player.recorded.rng(entry.built_rng)
        indices = player.batches.indices_of(entry, loader)
        self._is_batched = loader.is_batched if indices is None else isinstance(indices, list)
        self._indices = as_list(indices)
        self._signature, self._size = "", len(self._indices)
        self._namer = naming.Namer(player.tracker.namers, player.recording.contents)

    def run(self) -> None:
        found = self._found
        found.source = self._entry.source
        if not self._fails_as_recorded():
            return claims.withhold(found, Claim.BATCH, "the loader built the batch when it was asked again")
        if not self._indices:
            return self._in_stream()
        if (good := self._good_samples()) is None:
            return claims.withhold(found, Claim.BATCH, "no other batch could be built either")
        claims.support(found, Claim.BATCH, "the loader builds other batches")
        claims.blame(found, Origin.DATA, "the loader fails on this batch, and builds others")
        found.batch_size, found.refetch_fails = len(self._indices), True
        loaded, unloadable = self._load_each()
        bad = unloadable or self._uncollatable(loaded, good)
        if bad:
            claims.support(found, Claim.SAMPLE, "each of them fails among good samples, which pass without it")
            self._weigh(bad, good, only_loads=bool(unloadable))
        elif not found.short_batch:
            claims.withhold(found, Claim.SAMPLE, "each sample loads, and none stands out in the collate function")

    def _fails_as_recorded(self) -> bool:
        """Whether the loader fails as in the job. It runs under the guard, which sees an op reject a value."""
        self._guard.checks_loaders, self._guard.follows_non_finite = bool(self._indices), False
        error = _error_of(self._player.batches.build, self._entry, self._loader)
        self._guard.checks_loaders = False
        if error is None:
            return False
        described, failure = describe_error(error), self._found.failure
        self._signature = signature(described)
        if failure and not (described.place and described.place.short == failure.short):
            self._found.failure = None  # the dataset has caught that one
        return True

    def _in_stream(self) -> None:
        found, before = self._found, self._entry.position
        reading = stream_errors.read_batch(self._loader, before) if isinstance(self._dataset, Iterable) else None
        if reading and (reading.error is None or signature(describe_error(reading.error)) == self._signature):
            self._size = len(reading.samples)
            found.samples = [self._unreadable(reading)] if reading.error else self._odd_in_stream(reading)
        has_good = reading and (reading.others or reading.samples or any(each.through for each in found.samples))
        if not (before or (found.samples and has_good)):
            return
        gives = f"gives {plural(before, 'batch')}, and fails again on the next" if before else "gives other samples"
        claims.support(found, Claim.BATCH, "the stream's other samples load")
        claims.blame(found, Origin.DATA, f"the stream {gives}")
        if found.samples:
            claims.support(found, Claim.SAMPLE, "the stream fails at it again, and not at those before it")
            claims.support(found, Claim.NAME, "the stream was reading it as it failed")
        elif not found.short_batch:
            claims.withhold(found, Claim.SAMPLE, "a stream has no indices", "`lastgood replay --pdb` stops there")

    def _unreadable(self, reading: stream_errors.Reading) -> Sample:
        assert reading.error
        sample = Sample(row=len(reading.samples))
        if record := stream_errors.record_behind(reading.error):
            (dataset, index), other = record, draws.far_from(record[1], len(record[0]))[:1]
            if (
                self._fails(refetch.sample_under, *record, 0)
                and self._fails(refetch.samples_of, dataset, other, None) is False
            ):
                sample.through = [DatasetLevel(dataset=type(dataset).__name__, index=index)]
                sample.name = self._namer.name(dataset, index)
        if not (sample.name or sample.through):
            whose = f"worker {self._entry.position % self._loader.workers}'s" if self._loader.workers else "the"
            opened = f", which had last opened {reading.last_file}" if reading.last_file else ""
            sample.name = f"number {reading.count + 1} of {whose} stream{opened}"
        return sample

    def _odd_in_stream(self, reading: stream_errors.Reading) -> list[Sample]:
        error = _error_of(self._collate, reading.samples)
        if error and self._signature.startswith(f"{type(error).__name__} "):
            self._signature = signature(describe_error(error))  # a worker collates into shared memory, at other lines
        bad = self._uncollatable(reading.samples, dict(enumerate(reading.others))) if reading.others else []
        return [Sample(row=row, name=naming.carried_name(reading.samples[row], self._namer.may_quote)) for row in bad]

    def _collate(self, samples: list[Any]) -> Any:
        with refetch.as_in_loader(self._states):
            return self._loader.collate_fn(refetch.copies(samples) if self._is_batched else copy_of(samples[0]))

    def _fails(self, work: Callable[..., Any], *arguments: Any) -> bool | None:
        """Whether the work raises the job's error. None if it raises another."""
        error = _error_of(work, *arguments)
        return False if error is None else signature(describe_error(error)) == self._signature or None

    def _other_batches(self) -> Iterator[list[int]]:
        if good := self._player.batches.good(self._entry.source):
            indices = self._player.batches.indices_of(good, self._loader)
            yield as_list(indices)
        size, length = len(self._indices), len(self._dataset)
        for first in range(0, length, -(-length // _OTHER_BATCHES)):
            others = (index for index in range(first, length) if index not in self._indices)
            if len(batch := list(itertools.islice(others, size))) == size:
                yield batch

    def _good_samples(self) -> dict[int, Any] | None:
        """The samples of a batch that can be built, by index."""
        for indices in filter(None, self._other_batches()):
            try:
                self._collate(samples := refetch.samples_of(self._dataset, indices, self._states))
            except Exception:  # the user's dataset decides what is raised
                continue
            return dict(zip(indices, samples, strict=True))
        return None

    def _load_each(self) -> tuple[list[Any], list[int]]:
        """The samples that load, and the rows of those that do not."""
        loaded, unloadable = [], []
        with refetch.as_in_loader(self._states):
            for row, index in enumerate(self._indices):
                try:
                    loaded += refetch.samples_here(self._dataset, [index])
                except Exception:  # the user's dataset decides what is raised
                    unloadable.append(row)
        return loaded, unloadable

    def _mixed(self, own: dict[int, Any], donors: Sequence[Any]) -> Any:
        return self._collate([own.get(row, donors[row % len(donors)]) for row in range(self._size)])

    def _uncollatable(self, samples: list[Any], good: dict[int, Any]) -> list[int]:
        size, donors = len(samples), list(good.values())
        if size < len(good) and self._fails(self._mixed, {}, donors):
            claims.blame_size(self._found, size, len(good), self._loader)
            return []
        # A sampler may group samples by shape. Then all differ from a good batch's, and only their majority tells.
        for others, most in ((donors, size // 2), *(([own], (size - 1) // 2) for own in samples[:_OWN_DONORS])):
            bad = self._search(samples, others)
            if bad and (len(bad) <= most or all(self._fails(self._mixed, {}, [samples[row]]) for row in bad)):
                return bad
        return []

    def _search(self, samples: list[Any], donors: list[Any]) -> list[int]:
        def test(kept: Sequence[int]) -> Generator[None, None, bool | None]:
            yield from ()  # it needs no step
            return self._fails(self._mixed, {row: samples[row] for row in kept}, donors)

        bad = search.BadRows()
        if self._fails(self._mixed, {}, donors) is False and self._fails(self._collate, samples):
            search.at_once(search.find_bad_rows(len(samples), test, bad))
        return sorted(bad.rows) if bad.complete else []

    def _weigh(self, bad_rows: list[int], good: dict[int, Any], only_loads: bool) -> None:
        """Names each sample, unless any other would have failed under its random draw."""
        found, dataset, indices = self._found, self._dataset, self._indices

        def spoils_batch(fetch: Callable[[], Any]) -> bool:
            return bool(_error_of(lambda: self._mixed({0: fetch()}, list(good.values()))))

        def raises(fetch: Callable[[], Any]) -> bool:
            return bool(_error_of(fetch)) if only_loads else spoils_batch(fetch)

        def check(fetch: Callable[[], Any]) -> Generator[None, None, bool]:
            yield from ()  # it needs no step
            return spoils_batch(fetch)

        def in_place_of(row: int, other: int) -> Any:
            return refetch.samples_of(dataset, [*indices[:row], other], self._states)[-1]

        for row in bad_rows[:_MAX_WEIGHED]:
            index, others = indices[row], draws.far_from(indices[row], len(dataset))
            again = all(raises(functools.partial(refetch.sample_under, dataset, index, seed)) for seed in draws.REDRAWS)
            if again or not all(raises(functools.partial(in_place_of, row, other)) for other in others):
                sample = Sample(
                    **fields_of(self._namer.describe(dataset, index), SampleName), row=row, fails_again=again
                )
                if again:
                    sample.bad_file = search.at_once(bad_files.find(check, dataset, index, next(iter(good))))
                sample.mark = marks.mark_of(dataset, index)
                found.samples.append(sample)
        if not found.samples:
            return claims.withhold(found, Claim.SAMPLE, "other samples fail too under the same random draw")
        if self._entry.listing or all(sample.fails_again for sample in found.samples):
            claims.support(found, Claim.NAME, "the replay's dataset fails at that index")
        found.dataset = quarantine.identify(dataset)
