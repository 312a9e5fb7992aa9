"""Puts an incident's bundle together from a rank's capture and what the daemon knows."""

import copy
import logging
from dataclasses import dataclass, field, replace
from pathlib import Path

from lastgood import quarantine_file
from lastgood.bundle.manifest import FAILING, LAST_GOOD, Bundle
from lastgood.bundle.writer import BundleWriter
from lastgood.records.codec import to_json
from lastgood.records.gpus import Telemetry
from lastgood.records.incidents import Incident
from lastgood.records.kinds import Origin
from lastgood.records.recording import Recording
from lastgood.records.steps import StepHistory, StepStatistics
from lastgood_daemon.report.trend import trend

log = logging.getLogger(__name__)


@dataclass
class BundleParts:
    capture: Bundle | None = None
    attachments: Bundle | None = None
    statistics: dict[int, list[bytes]] = field(default_factory=dict)  # each rank's serialised steps
    telemetry: Telemetry | None = None
    output: str | None = None


def _new_folders(recording: Recording, failing_step: int | None) -> dict[str, str]:
    """Names the failing batch, and the last good one before it, from the same loader where there is one."""
    steps = [step for step in recording.steps if any(batch.path for batch in step.batches)]
    if not steps:
        return {}
    failing = next((step for step in steps if step.step == failing_step), steps[-1])
    source, path = next((batch.source, batch.path) for batch in failing.batches if batch.path)
    earlier = [*recording.kept, *(batch for step in steps if step.step < failing.step for batch in step.batches)]
    good = [b.path for b in earlier if b.path and b.source == source] or [b.path for b in earlier if b.path]
    return {path.rpartition("/")[0]: FAILING, **({good[-1].rpartition("/")[0]: LAST_GOOD} if good else {})}


def _add_capture(writer: BundleWriter, capture: Bundle, failing_step: int | None) -> object:
    """Returns the recording as JSON, which keeps what the rank of a later release put there for its replay."""
    folders = _new_folders(capture.recording or Recording(), failing_step)

    def moved(path: str) -> str:
        folder, _, name = path.rpartition("/")
        return f"{folders[folder]}/{name}" if folder in folders else path

    for name in capture.files:
        writer.take(capture, name, moved(name))
    recording = copy.deepcopy(capture.manifest["recording"])
    for batches in (recording.get("kept", []), *(step.get("batches", []) for step in recording.get("steps", []))):
        for batch in batches:
            if batch.get("path"):
                batch["path"] = moved(batch["path"])
    return recording


def _steps(serialised: list[bytes]) -> list[StepStatistics]:
    from lastgood.relay.messages import step_statistics  # only now: reading a store needs no protobuf
    from lastgood_protos import v1

    return [step_statistics(v1.StepStatistics.FromString(step)) for step in serialised]


def assemble(target: Path, incident: Incident, parts: BundleParts) -> Bundle:
    with BundleWriter(target.parent) as writer:
        recording = _add_capture(writer, parts.capture, incident.step) if parts.capture else {}
        if attachments := parts.attachments:
            for name in attachments.files:
                if name.startswith("repro/"):
                    writer.take(attachments, name, name.removeprefix("repro/"))
        for rank, steps in ((rank, _steps(serialised)) for rank, serialised in parts.statistics.items()):
            writer.add_document(f"statistics/rank-{rank}.json", StepHistory(steps=steps))
            if incident.origin == Origin.MODEL and rank == incident.rank and not incident.spike_trials:
                incident = replace(incident, trend=trend(incident.own_history(steps), incident.step or 0))
        if parts.telemetry:
            writer.add_document("gpu.json", parts.telemetry)
        if parts.output:
            writer.add("output.log", [parts.output.encode(errors="replace")])
        if incident.dataset and (lines := quarantine_file.blamed(incident, incident.id)):
            writer.add("quarantine.txt", [quarantine_file.entry(incident.dataset, lines).encode()])
        if incident.is_answered:
            _add_page(writer, incident, recording)
        return writer.commit(target, incident, recording)


def _add_page(writer: BundleWriter, incident: Incident, recording: object) -> None:
    try:
        from lastgood_daemon.report.page import render_page

        manifest = {"incident": to_json(incident), "recording": recording, "files": writer.files}
        page = render_page(Bundle(writer.folder, manifest))
    except Exception:  # the evidence matters more than its picture
        log.exception("cannot draw the report of incident %s", incident.id)
    else:
        writer.add("report.html", [page.encode(errors="replace")])
