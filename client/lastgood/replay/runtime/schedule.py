"""Decides what each of the script's fetches gets, so that the recorded steps come in their turn. Plain data only."""

from dataclasses import dataclass, field

from lastgood.records.kinds import Method, SourceKind
from lastgood.records.recording import RecordedBatch, RecordedSource, RecordedStep


@dataclass
class DueBatch:
    step: RecordedStep
    batch: RecordedBatch


@dataclass
class Schedule:
    steps: list[RecordedStep]
    sources: dict[str, RecordedSource]
    method: Method
    _queue: list[DueBatch] = field(init=False)
    _newest_fed: int = 0
    _overshot: bool = False
    _given_back: list[RecordedBatch] = field(default_factory=list)
    _aliases: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._queue = [DueBatch(step, batch) for step in self.steps for batch in step.batches]

    def recorded_key(self, key: str, kind: SourceKind, ordinal: int) -> str | None:
        """The recorded source that a loader stands for. If a fix changed its size, its type and place identify it."""
        if key not in self._aliases:
            like = (
                other
                for other, source in self.sources.items()
                if (source.kind, source.ordinal) == (kind, ordinal)
                and other.partition("[")[0] == key.partition("[")[0]
                and other not in self._aliases.values()
            )
            if found := key if key in self.sources else next(like, None):
                self._aliases[key] = found
        return self._aliases.get(key)

    def open_pass(self, source: str | None, number: int) -> None:
        if source is not None and number > self.sources[source].passes:
            self._overshot = True

    @property
    def runs_full_passes(self) -> bool:
        """Whether passes run to their end, since only steps can bring the script further."""
        return self._overshot or self.method == Method.BY_STEPS

    def is_early(self, due: DueBatch, fetched: int) -> bool:
        """Whether the job had fetched more batches than that in the pass, before this one."""
        return self.method == Method.BY_STEPS and fetched < due.batch.position

    def stream_length(self, source: str | None, pass_number: int, so_far: int) -> int | None:
        """The length of an earlier pass over a loader that has none, so that the job's total comes out."""
        known = self.sources.get(source or "")
        if self.method != Method.BY_STEPS or known is None or pass_number >= known.passes:
            return None
        return max(1, (known.earlier_batches - so_far) // (known.passes - pass_number))

    def peek(self, source: str | None, pass_number: int) -> DueBatch | None:
        """The source's next recorded batch, if its time has come."""
        due = next((due for due in self._queue if due.batch.source == source), None)
        if due is not None and self.method == Method.BY_STEPS:
            return due if pass_number >= due.batch.pass_ else None
        if due is None or self.method != Method.BY_PASSES or self._overshot:
            return due
        earlier = [step.step for step in self.steps if step.step < due.step.step]
        follows = self._newest_fed >= max(earlier, default=due.step.step)
        if due.batch.kind != SourceKind.LOADER:
            waits_for = [other for other in self._queue if other.step.step in earlier]
            return due if follows or all(other.batch.kind != SourceKind.LOADER for other in waits_for) else None
        return due if follows or pass_number >= due.batch.pass_ else None

    def give_back(self, due: DueBatch) -> None:
        """Puts a batch in line again, once, that the script has only looked at."""
        if not any(due.batch is other for other in self._given_back):
            self._given_back.append(due.batch)
            self._queue.insert(0, due)

    def take(self, due: DueBatch) -> None:
        self._queue = [other for other in self._queue if other is not due]
        self._newest_fed = max(self._newest_fed, due.step.step)
