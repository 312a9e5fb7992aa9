"""One rank's faults and their captures, from sealing until the daemon lets go of them."""

import contextlib
import logging
import os
import shutil
import time
from pathlib import Path

from lastgood import state
from lastgood.bundle.manifest import MEMORY_HISTORY, Bundle, new_id
from lastgood.bundle.writer import BundleWriter
from lastgood.errors import LastgoodError
from lastgood.faults.logs.scanner import LogScanner
from lastgood.records.batches import BatchHeader, as_list
from lastgood.records.captures import (
    Capture,
    Ending,
    EndingReport,
    FaultReport,
    NonFiniteReport,
    Reporter,
    SpikeReport,
    StallReport,
)
from lastgood.records.kinds import Exit, Family, Pool
from lastgood.records.recording import Recording
from lastgood.records.spool import FetchNote, FrozenReason, FrozenSpike, Identity, RelayState, RelayWarning, SavedShards
from lastgood.records.steps import StepStatistics
from lastgood.relay import leftovers, positions
from lastgood.relay.capture import RECENT_STEPS, Sealer, add_hung_fetch
from lastgood.relay.memory import MemoryWatch
from lastgood.relay.rank_process import RankProcess
from lastgood.relay.stall import StallWatch
from lastgood.settings import Settings
from lastgood.spool import layout
from lastgood.spool.reader import SpoolReader
from lastgood.system import documents, locks

_RUN_AHEAD = 100
_LATELY = 15  # finished steps in which a non-finite value may still be the cause
_MAX_STALLS, _MAX_SAMPLES = 2, 4096
_OUTPUT_BYTES = 64 << 10

log = logging.getLogger(__name__)


def needs_capture(ending: Ending) -> bool:
    is_known = bool(ending.error and (ending.error.family or ending.error.on_device))
    return is_known or bool(ending.out_of) or ending.how in (Exit.FATAL_SIGNAL, Exit.KILLED, Exit.OUT_OF_MEMORY)


def _first_step_in_doubt(ending: Ending, recent: list[StepStatistics]) -> int:
    """The first step whose NaN the error may follow from.

    No error follows from one that the script has skipped, and a plain exception from none before a step that trained.
    """
    if not recent or (ending.how != Exit.FATAL_SIGNAL and not ending.error):
        return 0
    is_over = bool(ending.error and ending.error.before_forward)
    faulty = [step for step in recent if step.is_faulty]
    are_skipped = all(step.training and step.gradient_norm is None for step in faulty[-_LATELY:])
    if faulty and are_skipped and (is_over or faulty[-1] is not recent[-1]):
        return faulty[-1].step + 1
    if not ending.error or ending.error.family != Family.HOST_ERROR:
        return 0
    well = [step.step for step in recent if step.confirmed and not step.is_faulty and step.gradient_norm is not None]
    return max(well, default=0)


def step_at_fault(ending: Ending, recent: list[StepStatistics]) -> StepStatistics:
    """The first step that the device did not finish. But after a fault on the host, it had only fallen behind."""
    finished = max((at + 1 for at, step in enumerate(recent) if step.confirmed), default=0)
    faulty = [step for step in recent[max(0, finished - _LATELY) :] if step.is_faulty]
    error = ending.error
    on_host = ending.how in (Exit.KILLED, Exit.OUT_OF_MEMORY) or (error and not error.on_device)
    step = next(iter(faulty or ([] if on_host else recent[finished:]) or recent[-1:]), StepStatistics(step=0))
    is_the_next = error and error.before_forward and not any(step.gradient_norm is not None for step in faulty)
    return StepStatistics(step=step.step + 1, epoch=step.epoch) if is_the_next else step


def _samples_in_doubt(capture: Path, recording: Recording, first: int) -> list[int] | None:
    """The indices of the batches from that step on. Under a device that lags, any of them may have failed."""
    paths = (batch.path for step in recording.steps if step.step >= first for batch in step.batches if batch.path)
    drawn = (header.indices for path in paths if (header := documents.load(BatchHeader, capture / f"{path}.json")))
    listed = [index for each in drawn for index in as_list(each)]
    return listed[:_MAX_SAMPLES] or None


class FaultLog:
    """A rank's faults. It is saved in the spool, so a new relay reports the same faults under the same ids."""

    def __init__(self, spool: Path, settings: Settings, variables: dict[str, str]) -> None:
        self._spool, self._settings, self._variables = spool, settings, variables
        self.memory = MemoryWatch(spool)
        self._state = saved = documents.load(RelayState, spool / layout.RELAY_STATE) or RelayState()
        self.reports, self.statistics, self.claims = saved.reports, saved.statistics, saved.claims
        self._released = saved.released
        self.saved_states: list[Path] = []  # the node's other ranks may link to them too, until the job is over
        self._locks: dict[str, int | None] = {}
        for fault_id in self.reports:
            if fault_id in self._released:
                leftovers.remove(self.folder(fault_id))
            else:
                self._hold(fault_id)

    def save(self) -> None:
        try:
            documents.write(self._spool / layout.RELAY_STATE, self._state)
        except OSError as error:
            log.warning("cannot save the relay's state: %s", error)

    def folder(self, fault_id: str) -> Path:
        return state.captures(self._settings.state_dir) / fault_id

    def _hold(self, fault_id: str) -> None:
        with contextlib.suppress(OSError):
            self._locks[fault_id] = locks.acquire(self.folder(fault_id) / state.CAPTURE_LOCK)

    def capture(self, fault_id: str | None) -> Bundle | None:
        try:
            return Bundle.open(self.folder(fault_id)) if fault_id in self.reports else None
        except LastgoodError:
            return None

    @property
    def has_ending(self) -> bool:
        return any(report.kind == "ending" for report in self.reports.values())

    @property
    def open_ids(self) -> list[str]:
        return [fault_id for fault_id in list(self.reports) if fault_id not in self._released]

    @property
    def ids_to_tell(self) -> list[str]:
        """A new daemon waits for the rank's ending before it closes a fault, even if the last one has released it."""
        reports = list(self.reports.items())
        return [fault_id for fault_id, report in reports if fault_id not in self._released or report.kind == "ending"]

    def sealer(self, identity: Identity) -> Sealer:
        return Sealer(identity, self._variables, self._settings)

    def _non_finite(self) -> list[NonFiniteReport]:
        return [report for report in self.reports.values() if report.kind == "non_finite"]

    def _reporter(self, identity: Identity, fault: str) -> Reporter:
        """Who reports a fault. Its id is saved first, so that a relay that is killed does not leave it twice."""
        if fault not in self._state.ids:
            self._state.ids[fault] = new_id(time.time())
            self.save()
        leaves_out = self._settings.quarantine or self._settings.on_fault == "skip"
        return Reporter(
            id=self._state.ids[fault],
            rank=identity.rank,
            world_size=identity.world_size,
            local_ranks=identity.local_ranks,
            job=identity.job,
            attempt=identity.attempt,
            run=identity.run,
            host=identity.host,
            restart=identity.restart,
            gpu_uuid=identity.device.uuid,
            replays=self._settings.replay,
            replays_beside_job=self._settings.replay and self._settings.replay_beside_job,
            other_gpus=identity.device.others,
            quarantine=None if leaves_out else str(state.quarantine(self._settings.state_dir, identity.job)),
            in_pool=identity.in_pool,
        )

    def seal_frozen(self, identity: Identity) -> None:
        for folder in sorted(self._spool.glob(f"{layout.FROZEN_PREFIX}*")):
            reason, reader = documents.load(FrozenReason, folder / layout.FROZEN_REASON), SpoolReader(folder)
            if reason and not any(report.episode == reason.episode for report in self._non_finite()):
                step = reader.statistics(reason.step) or StepStatistics(step=reason.step)
                report = NonFiniteReport(
                    **vars(self._reporter(identity, f"episode {reason.episode}")),
                    **{name: value for name, value in vars(reason).items() if name != "state"},
                    epoch=step.epoch,
                    bad_input=any(field.non_finite for field in step.fields),
                    captured=True,
                )
                report.error = report.error and self.sealer(identity).redactor.document(report.error)
                self._add(identity, report, reader)
            if frozen := documents.load(FrozenSpike, folder / layout.FROZEN_SPIKE):
                self._seal_spike(identity, reader, frozen)
            if reason and reason.state and reason.state.folder:
                self.saved_states.append(Path(reason.state.folder))
            shutil.rmtree(folder, ignore_errors=True)

    def _seal_spike(self, identity: Identity, reader: SpoolReader, frozen: FrozenSpike) -> None:
        reporter, onset = self._reporter(identity, f"spike {frozen.spike.onset}"), frozen.steps[-1]
        if reporter.id not in self.reports:
            report = SpikeReport(
                **vars(reporter),
                time=time.time(),
                step=onset.step,
                epoch=onset.epoch,
                spike=frozen.spike,
                captured=True,
            )
            self._add(identity, report, reader)

    def seal_stall(self, identity: Identity, reader: SpoolReader, note: FetchNote) -> None:
        """Keeps the first few fetches that hang. A slow file system may cause any number."""
        count = sum(report.kind == "stall" for report in self.reports.values())
        if count < _MAX_STALLS and (note.indices is not None or note.is_stream):
            last = reader.statistics(newest := reader.steps.newest()) or StepStatistics(step=0)
            reporter, epoch = self._reporter(identity, f"stall {count}"), last.epoch if note.position else None
            report = StallReport(**vars(reporter), time=time.time(), step=newest + 1, epoch=epoch, captured=True)
            self._add(identity, report, reader, note)

    def seal_ending(
        self, identity: Identity, process: RankProcess, reader: SpoolReader, stall: StallWatch | None = None
    ) -> None:
        ending, newest, hide = process.ending(), reader.steps.newest(), self.sealer(identity).redactor
        ending.out_of = Pool.PROCESS if self.memory.is_at_limit(ending) else ending.out_of
        recent, begun = reader.recent_statistics(_RUN_AHEAD), reader.steps.record(newest)
        settled = _first_step_in_doubt(ending, recent)
        at_gate, skips = bool(ending.error and ending.error.at_gate), self._settings.on_fault == "skip"
        if skips and not at_gate:
            settled = max([settled, *(step.step + 1 for step in recent[:-1] if step.is_faulty)])
        last = step_at_fault(
            ending, recent[-1:] if at_gate else [step for step in recent if step.step >= settled] or recent[-1:]
        )
        frozen = [
            report.id
            for report in self._non_finite()
            if (begun and report.episode == begun.episode) or report.step >= min(last.step, newest - 8)
            if report.step >= settled and not report.drop
        ]
        if at_gate and needs_capture(ending):
            frozen = [report.id for report in self._non_finite() if report.drop and report.drop.outcome != "evaluation"]
        report = EndingReport(
            **vars(self._reporter(identity, "ending")),
            time=ending.time or time.time(),
            step=last.step,
            epoch=last.epoch,
            ending=hide.document(ending),
            continues=frozen[-1] if frozen else None,
            steps_begun=newest,
            captured=needs_capture(ending) or (bool(frozen) and ending.how not in (Exit.EXITED, Exit.INTERRUPTED)),
        )
        if identity.world_size > 1:
            stack, looked = positions.stack_of(ending), stall if stall and stall.stack else None
            waits_in = positions.wait_shown_by(stack) or (looked.waits_in if looked else None)
            stack = stack if positions.frames_in(stack) or not looked else looked.stack
            report.position = hide.document(positions.position_of(identity.rank, reader, stack, waits_in))
        report.captured &= not (at_gate and frozen)  # its evidence is all there
        if needs_capture(ending) and not identity.run and (output := process.output_tail(_OUTPUT_BYTES)):
            scanner = LogScanner()
            scanner.feed(output)
            report.finding, report.output = hide.document(scanner.finding()), hide.text(output.decode(errors="replace"))
        if (self._spool / layout.STOPPED).exists():
            report.problem = "lastgood had stopped recording, as the job's output says"
        if report.captured and (shards := documents.load(SavedShards, self._spool / layout.SHARDS)):
            self.saved_states.append(Path(shards.folder))
        self._add(identity, report, reader)

    def _seal(self, sealer: Sealer, reader: SpoolReader, report: FaultReport, hung: FetchNote | None) -> FaultReport:
        target = self.folder(report.id)
        if target.exists():
            self._hold(report.id)
            return Bundle.open(target).report
        leftovers.prune(self._settings)
        with BundleWriter(target.parent) as writer:
            self._locks[report.id] = locks.acquire(writer.folder / state.CAPTURE_LOCK)
            earlier = self.capture(report.continues) if report.kind == "ending" else None
            memory = self.memory.shortage(report)
            is_stale = report.problem is not None and not (memory and memory[0].is_eaten_by_growth)  # by the same leak
            recording = sealer.fill(writer, reader, report, earlier, stale=is_stale)
            if memory:
                recording.memory = memory[0]
                writer.add_document(MEMORY_HISTORY, memory[1])
            if hung:
                add_hung_fetch(writer, recording, hung, report)
            report.samples = _samples_in_doubt(writer.folder, recording, report.step)
            writer.commit(target, Capture(id=report.id, report=report), recording)
        return report

    def _add(self, identity: Identity, report: FaultReport, reader: SpoolReader, hung: FetchNote | None = None) -> None:
        if report.captured:
            try:
                report = self._seal(self.sealer(identity), reader, report, hung)
            except Exception as error:  # the fault is still reported
                log.exception("cannot seal fault %s", report.id)
                why = getattr(error, "strerror", None) or repr(error)
                report.captured, report.problem = False, f"the evidence could not be sealed: {why}"
                with contextlib.suppress(OSError):
                    message = f"rank {report.rank} failed in step {report.step}, and {report.problem}"
                    documents.write(self._spool / layout.RELAY_WARNING, RelayWarning(message=message))
        self.statistics[report.id] = reader.recent_statistics(RECENT_STEPS)
        self.reports[report.id] = report
        self.save()

    def claim(self, incident_ids: dict[str, str]) -> None:
        news = {
            key: value for key, value in incident_ids.items() if key in self.reports and self.claims.get(key) != value
        }
        for fault_id, incident_id in news.items():
            self.claims[fault_id] = incident_id
            with contextlib.suppress(OSError):
                documents.write(self.folder(fault_id) / state.CAPTURE_CLAIM, {"incident": incident_id})
        if news:
            self.save()

    def release(self, fault_ids: list[str]) -> None:
        for fault_id in set(fault_ids) & set(self.open_ids):
            self._released.append(fault_id)
            self.statistics.pop(fault_id, None)
            self.save()
            leftovers.remove(self.folder(fault_id))
            if (lock := self._locks.pop(fault_id, None)) is not None:
                os.close(lock)
