"""Samples that a run leaves out: it counts and reports them, and lists them in a quarantine file."""

import functools
import os
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from lastgood import quarantine_file, state
from lastgood.batches import marks, naming, quarantine
from lastgood.batches.script_namers import ScriptNamers
from lastgood.batches.sources import Pass
from lastgood.errors import BadBatchError, LastgoodError
from lastgood.guards.rebuild import still_bad
from lastgood.hook.protection.training import Training
from lastgood.hook.rank import identity
from lastgood.records.kinds import Family
from lastgood.records.spool import Notice
from lastgood.redaction.redactor import Redactor
from lastgood.settings import Settings
from lastgood.system.warnings import write_line

MAX_NAMED, _NAMES_SHOWN = 64, 3
_SECOND_TRY_SECONDS = 60.0


class Skip(NamedTuple):
    pass_: Pass
    loader: Any
    samples: list[int]  # none in a stream
    cause: str
    family: Family
    beside: list[int] | None = None  # for an error in the loader: the good samples of its batch, if any
    is_transient: bool = False  # by its kind, as a broken connection is


class _PendingRetry(NamedTuple):
    """A skip whose samples have failed to load once. The file server may only have been away."""

    skip: Skip
    due: float


class Skips:
    def __init__(
        self, settings: Settings, namers: ScriptNamers, training: Training, tell: Callable[[Notice], object]
    ) -> None:
        self._tell = tell
        self.training = training
        self.count = 0
        self.different: set[tuple[str, int]] = set()
        self._settings = settings
        self._namer = naming.Namer(namers, settings.batch_contents)
        self._doubtful: list[_PendingRetry] = []

    def has(self, source: str, sample: int) -> bool:
        return (source, sample) in self.different

    @functools.cached_property
    def hide(self) -> Callable[[str], str]:
        return Redactor(sys.argv, os.environ, enabled=not self._settings.keep_secrets).text

    def add(self, skip: Skip, notice: Notice) -> None:
        """Counts a skip. Raises BadBatchError once the skips are over the budget."""
        self.count = notice.skipped_so_far = self.count + notice.skipped
        known, source = len(self.different), skip.pass_.source.key
        self.different |= {(source, key) for key in skip.samples or range(-self.count, notice.skipped - self.count)}
        self._tell(notice)
        if len(self.different) > known:  # each epoch meets the same samples again
            write_line(f"skipped in {notice.message}{self._name_and_list(skip) if skip.samples else ''}")
        if len(self.different) > self._settings.skip_budget:
            budget = f"{len(self.different)} different samples, over the budget of {self._settings.skip_budget:g}"
            raise BadBatchError(
                f"lastgood stopped the run after skipping {budget}. The last: {notice.message}", skip.family
            )

    def _name_and_list(self, skip: Skip) -> str:
        dataset = skip.loader.dataset
        names = {index: self._name(dataset, index) for index in skip.samples[:_NAMES_SHOWN]}
        shown = "".join(f"; {index} is {name}" for index, name in names.items() if name)
        if skip.beside is None:
            return f"{shown}; {self._list(dataset, skip.samples, skip.cause)}"
        if not skip.is_transient:
            self._doubtful.append(_PendingRetry(skip, time.monotonic() + _SECOND_TRY_SECONDS))
        return shown

    def try_again(self, *, is_final: bool = False) -> None:
        """Lists the samples that still do not load, a minute after their error or once their pass is over."""
        waiting, self._doubtful = self._doubtful, []
        for doubtful in waiting:
            skip, loader = doubtful.skip, doubtful.skip.loader
            if not (is_final or skip.pass_.is_over or time.monotonic() > doubtful.due):
                self._doubtful.append(doubtful)
            elif bad := still_bad(loader, skip.samples, skip.beside or []):
                listed = self._list(loader.dataset, bad, skip.cause)
                write_line(f"samples {bad[:MAX_NAMED]} failed again at a later try; {listed}")

    def _name(self, dataset: Any, index: int) -> str:
        return self.hide(self._namer.name(dataset, index) or "")

    def _list(self, dataset: Any, samples: list[int], cause: str) -> str:
        path = self._settings.quarantine or state.quarantine(
            self._settings.state_dir, identity.describe("", self._settings.job).job
        )
        names = {index: self._name(dataset, index) for index in samples[:MAX_NAMED]}
        cause = self.hide(cause)
        notes = {index: ": ".join(filter(None, (names.get(index), cause))) for index in samples}
        lines = [
            quarantine_file.ListedSample(index, note, marks.mark_of(dataset, index)) for index, note in notes.items()
        ]
        try:
            quarantine_file.add(path, quarantine.identify(dataset), lines)
        except (OSError, LastgoodError) as error:
            return f"cannot add to {path}: {error}"
        return f"listed in {path}"
