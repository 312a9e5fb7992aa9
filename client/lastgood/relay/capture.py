"""Seals one rank's evidence as a bundle, from a dead rank's spool or a frozen copy."""

import shutil
import struct
import subprocess
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from lastgood.bundle import private_start, saved_state, tensors
from lastgood.bundle.manifest import Bundle
from lastgood.bundle.writer import BundleWriter
from lastgood.errors import LastgoodError
from lastgood.records.batches import BatchHeader, OptimizersHeader, StageInputs, WeightsHeader
from lastgood.records.captures import FaultReport
from lastgood.records.codec import fields_of
from lastgood.records.recording import (
    BatchOrigin,
    Checkout,
    Launch,
    RecordedBatch,
    RecordedSource,
    RecordedStep,
    RecordedWeights,
    Recording,
    Snapshot,
)
from lastgood.records.spool import (
    FetchNote,
    FetchRecord,
    FrozenReason,
    FrozenSpike,
    Identity,
    KeptBatches,
    SavedShards,
    SavedState,
    WeightsLayout,
)
from lastgood.records.start import Start
from lastgood.records.steps import StepHistory
from lastgood.redaction.names import allowed_variables
from lastgood.redaction.redactor import Redactor
from lastgood.relay.batch_sealing import DAMAGE, add_batch, add_rng
from lastgood.relay.shard_sealing import add_shards
from lastgood.settings import Settings
from lastgood.spool import batch_files, layout
from lastgood.spool.reader import SpoolReader
from lastgood.system import documents

RECENT_STEPS = 256
_MAX_STEPS = 100
_ALL_SNAPSHOTS_BELOW = 8 << 20
_TWO_SNAPSHOTS_BELOW = 256 << 20
_ROOM_FOR_THE_REST = 4 << 20
_NONE_KEPT = KeptBatches(by_source={})


def _git(cwd: str) -> Checkout | None:
    def ask(*words: str) -> str:
        command = ["git", "--no-optional-locks", "-C", cwd, *words]
        return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=2, check=True).stdout

    try:
        return Checkout(commit=ask("rev-parse", "HEAD").strip(), dirty=bool(ask("status", "--porcelain", "-uno")))
    except (OSError, subprocess.SubprocessError):
        return None


class Sealer:
    def __init__(self, identity: Identity, variables: dict[str, str], settings: Settings) -> None:
        self.redactor = Redactor(identity.command, variables, enabled=not settings.keep_secrets)
        self._identity, self._variables, self._settings = identity, variables, settings

    def fill(
        self, writer: BundleWriter, spool: SpoolReader, report: FaultReport, earlier: Bundle | None, stale: bool
    ) -> Recording:
        """Writes a capture. `earlier` is that of the non-finite step that this fault follows from."""
        recording = Recording(
            **fields_of(self._identity, Launch), git=_git(self._identity.cwd), contents=self._settings.batch_contents
        )
        history = StepHistory(steps=spool.recent_statistics(RECENT_STEPS))
        fields = " ".join(field.name for step in history.steps[-1:] for field in step.fields)
        recording.command = self.redactor.command(recording.command, keeps=lambda value: f'["{value}"]' in fields)
        recording.environment = self.redactor.document(allowed_variables(self._variables))
        reason = documents.load(FrozenReason, spool.folder / layout.FROZEN_REASON)
        if report.kind == "non_finite" and report.what:
            recording.non_finite, recording.non_finite_step = report.what, report.step
        if start := documents.load(Start, spool.folder / layout.START):
            start.command = self.redactor.command(self._identity.command, keeps=lambda _: True)
            private_start.add(writer, start, self._settings.state_dir)
        recording.steps = [] if stale else self._add_steps(writer, spool, report, is_drop=bool(reason and reason.drop))
        if frozen := documents.load(FrozenSpike, spool.folder / layout.FROZEN_SPIKE):
            self._add_onset(writer, spool, frozen, recording)
        kept = list((documents.load(KeptBatches, spool.folder / layout.LOADERS) or _NONE_KEPT).by_source.values())
        for number, record in enumerate(kept):
            recording.kept.append(
                add_batch(writer, spool.folder, record, f"batches/kept-{number}/batch-0", self.redactor)
            )
        _keep_to_one_task(recording, report.step)
        recording.sources = _sources(spool, kept, recording.task)
        live = spool.folder.parent if reason or frozen else spool.folder
        if stage := documents.load(StageInputs, live / layout.STAGE_INPUTS):
            recording.stage_inputs = stage.tensors
        writer.add_document(f"statistics/rank-{report.rank}.json", history)
        try:
            recording.weights = _add_weights(writer, spool.folder, recording.steps, frozen.weights if frozen else None)
        except (OSError, *DAMAGE) as error:  # the batches matter more
            recording.weights = RecordedWeights(absent=f"they could not be copied ({str(error)[:200]})")
        if reason and reason.state:
            _add_state(writer, reason.state, recording.weights)
        if earlier and earlier.recording:
            _prepend(writer, earlier, earlier.recording, recording)
        else:
            self._add_shards(writer, spool.folder, reason, recording)
        return recording

    def _add_onset(self, writer: BundleWriter, spool: SpoolReader, frozen: FrozenSpike, recording: Recording) -> None:
        """Puts a spike's pinned steps before the recent ones. Their random states may have left the ring."""
        recent, earlier = recording.steps, []
        for pinned in (each for each in frozen.steps if not recent or each.step < recent[0].step):
            step = RecordedStep(step=pinned.step, epoch=pinned.epoch, loss=pinned.loss, training=True, good=True)
            step.optimizer_step, step.model = pinned.optimizer_step, recent[0].model if recent else None
            step.batches = self._add_batches(writer, spool, pinned.step, pinned.fetches)
            earlier.append(step)
        recording.steps, recording.spike = [*earlier, *recent], frozen.spike

    def _add_shards(self, writer: BundleWriter, spool: Path, reason: FrozenReason | None, recording: Recording) -> None:
        saved = reason.state.shards if reason and reason.state else documents.load(SavedShards, spool / layout.SHARDS)
        if saved and any(step.step == saved.step for step in recording.steps):
            try:
                recording.weights.shards = add_shards(writer, saved, self._identity)
            except (OSError, LastgoodError) as error:  # the batches matter more
                recording.weights.absent = f"their shards could not be copied ({str(error)[:200]})"

    def _add_steps(
        self, writer: BundleWriter, spool: SpoolReader, report: FaultReport, is_drop: bool
    ) -> list[RecordedStep]:
        """Adds the recorded steps. A replay has no gate, so it gets no step after a dropped one."""
        present, skips = batch_files.names_in(spool.folder), self._settings.on_fault == "skip"
        newest, steps, last_used = report.step if is_drop else spool.steps.newest(), [], 0
        for number in range(newest, max(0, newest - _MAX_STEPS), -1):
            begun, figures = spool.steps.record(number), spool.statistics(number)
            if not begun or not figures or (skips and figures.is_faulty and number < report.step):
                break
            fetches = list(filter(None, map(spool.fetches.record, begun.fetches)))
            has_files = newest - number < 4 or all(fetch.file in present for fetch in fetches)
            if len(fetches) < len(begun.fetches) or not has_files:
                break
            last_used = max([last_used, *begun.fetches])
            step = RecordedStep(
                step=number,
                epoch=begun.epoch,
                optimizer_step=begun.optimizer_step,
                model=begun.model,
                training=begun.training,
                rates=spool.rates.record(begun.rates) or [],
                loss=figures.loss,
                loss_scale=figures.loss_scale,
                good=figures.confirmed and not figures.is_faulty,
                at_fetch=begun.at_fetch,
                seconds=figures.step_seconds,
                rng=add_rng(writer, f"step-{number}", spool.rng.record(begun.rng)),
                batches=self._add_batches(writer, spool, number, fetches),
            )
            steps.append(step)
        steps.reverse()
        if report.kind in ("ending", "stall") and (waiting := _next_up(spool, last_used, present)):
            batches = self._add_batches(writer, spool, newest + 1, waiting.values())
            epoch, rates = waiting[max(waiting)].epoch, steps[-1].rates if steps else []
            steps.append(RecordedStep(step=newest + 1, epoch=epoch, begun=False, rates=rates, batches=batches))
            steps[-1].optimizer_step = waiting[max(waiting)].optimizer_step
        return steps

    def _add_batches(
        self, writer: BundleWriter, spool: SpoolReader, step: int, fetches: Iterable[FetchRecord]
    ) -> list[RecordedBatch]:
        batches = []
        for position, record in enumerate(fetches):
            batch = add_batch(writer, spool.folder, record, f"batches/step-{step}/batch-{position}", self.redactor)
            batch.rng = add_rng(writer, f"step-{step}-batch-{position}-fetched", spool.rng.record(record.rng))
            batches.append(batch)
        return batches


def add_hung_fetch(writer: BundleWriter, recording: Recording, note: FetchNote, report: FaultReport) -> None:
    """Adds the batch that never came, of which there are only the indices."""
    record, steps = replace(note.record, position=note.position), recording.steps
    if not steps or steps[-1].begun:
        steps.append(RecordedStep(step=report.step, epoch=report.epoch, begun=False))
    path = f"batches/step-{report.step}/batch-{len(steps[-1].batches)}"
    writer.add_document(f"{path}.json", BatchHeader(tensors=[], indices=note.indices))
    writer.add(f"{path}.safetensors", tensors.stream([]))
    hung = RecordedBatch(**fields_of(record, BatchOrigin), path=path, unbuilt=True, listing=record.listing)
    steps[-1].batches = [*(batch for batch in steps[-1].batches if batch.source != record.source), hung]
    recording.sources[record.source], recording.hangs = _source_of(record), True
    _keep_to_one_task(recording, report.step)


def _keep_to_one_task(recording: Recording, step: int) -> None:
    """Leaves out what a pool's worker did for other tasks than the one that this step is from."""
    steps = [each for each in recording.steps if each.batches and each.batches[0].task]
    if own := next((each for each in steps if each.step >= step), steps[-1] if steps else None):
        task = recording.task = own.batches[0].task
        recording.steps = [each for each in recording.steps if all(batch.task == task for batch in each.batches)]
        recording.kept = [batch for batch in recording.kept if batch.task == task]


def _add_weights(
    writer: BundleWriter, spool: Path, steps: list[RecordedStep], held: list[int] | None
) -> RecordedWeights:
    """`held` are the only copies that a running rank leaves as they are, if it does not leave all."""
    described = documents.load(WeightsLayout, spool / layout.WEIGHTS_LAYOUT) or WeightsLayout()
    if not described.tensors or not steps:
        return RecordedWeights(absent=described.absent)
    suspect, snapshots = next((step for step in steps if not step.good), steps[-1]), list[Snapshot]()
    with open(spool / layout.WEIGHTS, "rb") as file:
        words = struct.unpack(f"<{len(described.starts)}d", file.read(8 * len(described.starts)))
        slots = {word: start for word, start in zip(words, described.starts, strict=True) if word}
        size = sum(entry.size for entry in described.tensors)
        chosen = _choose_snapshots(sorted(slots), size, steps[0].step, suspect.step)
        for word in chosen if held is None else sorted(slots.keys() & held):
            if shutil.disk_usage(writer.folder).free < size + _ROOM_FOR_THE_REST:
                return RecordedWeights(snapshots=snapshots, absent="the state folder has no room for them")
            path, stored = f"weights/step-{int(word)}", []
            for entry in described.tensors:
                chunks = tensors.file_range(file, slots[word] + entry.offset, entry.size)
                stored.append(tensors.StoredTensor(entry.name, entry.dtype, entry.shape, entry.size, chunks))
            writer.add(f"{path}.safetensors", tensors.stream(stored))
            writer.add_document(f"{path}.json", WeightsHeader(tensors=described.tensors))
            snapshots.append(Snapshot(step=int(word), path=path, at_fault=word != int(word)))
    return RecordedWeights(snapshots=snapshots, note=described.note)


def _add_state(writer: BundleWriter, saved: SavedState, weights: RecordedWeights) -> None:
    folder = None if saved.shards else saved.folder
    lacking = "optimizer state" if folder else "state to resume from"
    weights.state_lacks = saved.problem and f"the {lacking}: {saved.problem}"
    if folder is None:
        return
    try:
        written = Bundle.open(Path(folder))
        header, listed = written.load(WeightsHeader, f"{saved_state.WEIGHTS}.json"), f"{saved_state.OPTIMIZERS}.json"
        optimizers = written.load(OptimizersHeader, listed) if listed in written.files else None
        for name in written.files:
            writer.take(written, name)
    except (OSError, LastgoodError) as error:  # the batches matter more
        weights.state_lacks = f"the state to resume from: {str(error)[:200]}"
        return
    writer.add(
        saved_state.NOTE, [saved_state.resume_note(saved.step, header, optimizers, saved.has_clean_buffers).encode()]
    )
    weights.state = Snapshot(step=saved.step, path=saved_state.WEIGHTS, at_fault=not saved.has_clean_buffers)
    if all(snapshot.step != saved.step for snapshot in weights.snapshots):
        weights.snapshots = sorted([*weights.snapshots, weights.state], key=lambda snapshot: snapshot.step)
        weights.note = None


def _choose_snapshots(words: list[float], size: int, first: int, suspect: int) -> list[float]:
    if size < _ALL_SNAPSHOTS_BELOW:
        start = max((word for word in words if int(word) <= first), default=0)
        return [word for word in words if word >= start]
    return [word for word in words if int(word) <= suspect][-2 if size < _TWO_SNAPSHOTS_BELOW else -1 :]


def _next_up(spool: SpoolReader, last_used: int, present: set[str]) -> dict[int, FetchRecord]:
    """The batch that the script had fetched for its next step: code before the forward pass can fail too."""
    newest = spool.fetches.newest()
    chosen: dict[str, tuple[int, FetchRecord]] = {}
    for at in range(max(last_used, newest - 128) + 1, newest + 1):
        record = spool.fetches.record(at)
        if record and record.file in present and (record.source not in chosen or not record.in_order):
            chosen[record.source] = at, record
    return dict(chosen.values())


def _source_of(fetch: FetchRecord) -> RecordedSource:
    return RecordedSource(
        kind=fetch.kind, ordinal=fetch.ordinal, passes=fetch.pass_, earlier_batches=fetch.earlier_batches
    )


def _sources(spool: SpoolReader, kept: list[FetchRecord], task: str | None) -> dict[str, RecordedSource]:
    newest = spool.fetches.newest()
    recent = filter(None, map(spool.fetches.record, range(max(1, newest - layout.STEP_SLOTS + 1), newest + 1)))
    return {fetch.source: _source_of(fetch) for fetch in (*kept, *recent) if fetch.task == task}


def _prepend(writer: BundleWriter, earlier: Bundle, before: Recording, recording: Recording) -> None:
    """Adds an earlier capture. Its steps, weights and last good batches replace what the ring has held since."""
    last = max((step.step for step in before.steps), default=0)
    for name in earlier.files:
        if not name.startswith("statistics/"):
            writer.take(earlier, name)
    later = [snapshot for snapshot in recording.weights.snapshots if snapshot.step > last]
    recording.steps = [*before.steps, *(step for step in recording.steps if step.step > last)]
    recording.weights = replace(before.weights, snapshots=[*before.weights.snapshots, *later])
    recording.sources = before.sources | recording.sources
    recording.kept, recording.non_finite = before.kept, before.non_finite
    recording.non_finite_step = before.non_finite_step
