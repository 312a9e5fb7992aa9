"""What the daemon knows of each rank, from its relay's stream."""

import math
import statistics
import time
from collections import Counter, deque
from typing import Any

from lastgood.bundle.manifest import ID_PATTERN
from lastgood.errors import LastgoodError
from lastgood.records.captures import EndingReport, FaultReport
from lastgood.records.drops import Suspects
from lastgood.records.faults import StepValues, judge
from lastgood.records.spikes import Spike, Spikes
from lastgood.records.status import FailedAssert, LatestFigures
from lastgood.system import documents
from lastgood.system.text import job_label
from lastgood_protos import v1

RECENT_STEPS = 256
ASSERT_KINDS = ("check", "limit")
_MAX_FAULTS = 32
_MAX_FIELDS, _MAX_SUSPECTS = 64, 8
_MAX_STEP_BYTES = 8 << 10
_MAX_REPORT_BYTES = 1 << 20
_SLOW_WINDOW = 30
_TIMES = ("step_seconds", "data_wait_seconds")
_TRAINING_FIGURES = ("loss", "gradient_norm", "learning_rate")


def _parse_report(text: str) -> FaultReport:
    what = "a fault's report"
    if len(text) > _MAX_REPORT_BYTES:
        raise LastgoodError(f"{what} is over the limit of 1 MiB")
    report: FaultReport = documents.parse(FaultReport, text, what)  # type: ignore[arg-type]
    if not ID_PATTERN.fullmatch(report.id):
        raise LastgoodError(f"{what} has no valid id")
    report.job = job_label(report.job)
    return report


def _own_copy(message: Any) -> Any:
    """A part of a message keeps all of it in memory."""
    return type(message).FromString(message.SerializeToString())


def _serialised(step: Any) -> bytes:
    del step.fields[_MAX_FIELDS:]
    while len(data := step.SerializeToString()) > _MAX_STEP_BYTES and step.fields:
        del step.fields[len(step.fields) // 2 :]
    return data if len(data) <= _MAX_STEP_BYTES else b""


class Rank:
    def __init__(self, owner: str, identity: Any) -> None:
        self.owner, self.identity = owner, identity
        self.state: Any = v1.RankState(alive=True)
        self.streams = 0
        self.seen = time.monotonic()
        self.last_progress = time.time()
        self.steps: deque[bytes] = deque(maxlen=RECENT_STEPS)  # serialised: a message would pin its whole report
        self.latest = LatestFigures()
        self.non_finite_steps = self.non_finite_inputs = 0
        self.assert_counts: Counter[str] = Counter()
        self.drops: Counter[str] = Counter()  # by their keys
        self.suspects: dict[str, list[Suspects]] = {}  # as of the newest drop with that key
        self.hook_seconds = self.most_memory = 0.0
        self.own_seconds: deque[tuple[float, float]] = deque(maxlen=_SLOW_WINDOW)
        self.asserts: deque[FailedAssert] = deque(maxlen=20)
        self.reports: dict[str, FaultReport] = {}
        self.fault_steps: dict[str, list[bytes]] = {}
        self.earlier_claims: dict[str, str] = {}
        self.spikes: list[Spike] = []
        self.replay: Any = v1.ReplayResult()
        self._last_assert = 0

    @property
    def job(self) -> str:
        return job_label(self.identity.job)

    @property
    def ending(self) -> EndingReport | None:
        return next((report for report in self.reports.values() if isinstance(report, EndingReport)), None)

    @property
    def is_alive(self) -> bool:
        """Whether its process runs. A message's state may be a moment older than the ending that it carries."""
        return self.state.alive and self.ending is None

    def hear(self, report: Any) -> None:
        self.seen = time.monotonic()
        self.identity = _own_copy(report.identity)
        self.replay = _own_copy(report.replay)
        if report.HasField("state"):
            if report.state.ByteSize() > _MAX_REPORT_BYTES:
                raise LastgoodError("a rank's state is over the limit of 1 MiB")
            if report.state.spikes_json not in ("", self.state.spikes_json):
                self.spikes = documents.parse(Spikes, report.state.spikes_json, "a rank's spikes").spikes
            self.state = _own_copy(report.state)
            self.most_memory = max(self.most_memory, self.state.memory_bytes)
        for step in report.steps:
            self._add_step(step)
        for event in report.asserts:
            if event.number > self._last_assert and event.kind in ASSERT_KINDS:
                self._add_assert(event)
            elif event.number > self._last_assert and event.kind == "drop":
                self._add_drop(event)
            elif event.number > self._last_assert and event.kind == "suspects":
                self._add_suspects(event)
        for fault in report.faults:
            if fault.id not in self.reports and len(self.reports) < _MAX_FAULTS:
                parsed = _parse_report(fault.report_json)
                self.reports[parsed.id] = parsed
                self.fault_steps[parsed.id] = list(map(_serialised, fault.recent_steps[-RECENT_STEPS:]))
                if ID_PATTERN.fullmatch(fault.incident_id):
                    self.earlier_claims[parsed.id] = fault.incident_id

    def _add_step(self, step: Any) -> None:
        self.non_finite_inputs += any(field.non_finite for field in step.fields)
        self.steps.append(_serialised(step))
        self.last_progress = step.time
        self.hook_seconds += step.hook_seconds
        latest = self.latest
        latest.step, latest.epoch = step.step, step.epoch
        # Protobuf reads a figure that was not measured, such as the time of a step that failed, as zero.
        for name in filter(step.HasField, _TIMES + _TRAINING_FIGURES if step.training else _TIMES):
            setattr(latest, name, getattr(step, name))
        if step.training:
            own = step.data_wait_seconds + step.forward_seconds
            self.own_seconds.append((own, step.data_wait_seconds + step.step_seconds))
        scale = step.loss_scale if step.HasField("loss_scale") else None
        fault = judge(StepValues(loss=step.loss, gradient_norm=step.gradient_norm, loss_scale=scale))
        self.non_finite_steps += fault is not None

    def _add_drop(self, event: Any) -> None:
        self._last_assert, self.latest.drop_time = event.number, event.time
        if (key := event.field[:100]) in self.drops or len(self.drops) < _MAX_FIELDS:
            self.drops[key] += 1
            self.suspects[key] = []
        self.asserts.append(FailedAssert(event.kind, event.step, event.time, event.message[:500], "", [], []))

    def _add_suspects(self, event: Any) -> None:
        self._last_assert, known = event.number, self.suspects.get(event.field[:100])
        if known is not None and len(known) < _MAX_SUSPECTS and event.values and 0 < event.values[0] < math.inf:
            known.append(Suspects(indices=event.samples[:64], names=event.message[:500], count=int(event.values[0])))

    def count_drops(self, of: str) -> int:
        return sum(count for key, count in self.drops.items() if key.startswith(of))

    def _add_assert(self, event: Any) -> None:
        self._last_assert = event.number
        self.assert_counts[event.kind] += 1
        self.latest.assert_time = event.time
        if event.skipped:
            self.latest.skip_time = event.time
        message, field, values, samples = event.message[:500], event.field[:100], event.values[:8], event.samples[:64]
        self.asserts.append(FailedAssert(event.kind, event.step, event.time, message, field, values, samples))


def slow_ranks(ranks: list[Rank]) -> list[Rank]:
    """The ranks that lag before their backward pass. DDP makes every rank's whole step equally long."""
    timed = [rank for rank in ranks if len(rank.own_seconds) == _SLOW_WINDOW and rank.is_alive]
    if len(timed) < 2:
        return []
    medians = {rank: statistics.median(own for own, _ in rank.own_seconds) for rank in timed}
    usual = statistics.median_low(medians.values())
    step = statistics.median(whole for _, whole in timed[0].own_seconds)
    limit = max(1.5 * usual, usual + 0.1 * step, usual + 0.002)
    return [rank for rank in timed if sum(own > limit for own, _ in rank.own_seconds) >= 0.8 * _SLOW_WINDOW]
