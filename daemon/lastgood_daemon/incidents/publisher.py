"""Adds what the GPUs say to a case, and writes it out. It may wait, so it runs without the coordinator's lock."""

import logging
from dataclasses import replace

from lastgood.records.captures import EndingReport
from lastgood.records.incidents import Hardware, Incident
from lastgood.records.kinds import Family, Role
from lastgood.system import documents
from lastgood_daemon.gpu.watch import GpuWatch
from lastgood_daemon.incidents.announcements import Announcements
from lastgood_daemon.incidents.case import Case, Publication
from lastgood_daemon.store import assembly
from lastgood_daemon.store.store import Store

# On either side of the fault. A case can wait hours for its job to end, and what the GPU does then is no evidence.
_EVIDENCE_SECONDS = 120
_TELEMETRY_SECONDS = 600

log = logging.getLogger(__name__)


class Publisher:
    def __init__(self, store: Store, gpus: GpuWatch, announcements: Announcements) -> None:
        self._store, self._gpus, self._announcements = store, gpus, announcements

    def weigh_hardware(self, case: Case, job_gpus: list[str], now: float) -> tuple[Hardware, set[str]]:
        """What speaks against the failing rank's GPU, and which of the job's GPUs are in doubt."""
        found = case.assessment
        if not found or not (uuid := found.lead.gpu_uuid) or not _is_recent(case, now):
            return case.hardware, case.doubted_gpus
        if case.publication.telemetry is None:
            self._gpus.refresh(timeout=1.0)
        since = found.lead.time - _EVIDENCE_SECONDS
        by_gpu = {gpu: self._gpus.faults(gpu, since) for gpu in (uuid, *job_gpus) if gpu}
        doubted = {gpu for gpu, faults in by_gpu.items() if faults.failed or faults.suspect}
        if found.family == Family.HARDWARE:
            doubted.add(uuid)
        own = by_gpu[uuid]
        if found.role != Role.CULPRIT or found.family == Family.STALL:
            own = next((faults for faults in by_gpu.values() if faults.failed), own)
        return Hardware(failed=own.failed, reasons=own.reasons), doubted

    def is_finished_already(self, case: Case) -> bool:
        """Whether an earlier daemon stored the final incident, and died before it told the relays."""
        return not case.publication.version and bool((stored := self._store.summary_of(case.id)) and stored.final)

    def publish(self, case: Case, incident: Incident, parts: assembly.BundleParts, now: float) -> Publication:
        """Stores this version of the incident, unless the result names a problem."""
        assert case.assessment
        lead, state = case.assessment.lead, case.publication
        folder = parts.capture.folder if parts.capture else None
        version = documents.encode(incident), folder  # as text, where NaN equals NaN
        if version == state.version:
            return replace(state, problem="", is_announced=state.is_announced or self._announce(case, incident))
        if now < state.retry_at:
            return state
        telemetry = self._gpus.history(lead.time - _TELEMETRY_SECONDS) if _is_recent(case, now) else state.telemetry
        state = replace(state, telemetry=telemetry, is_announced=self._announce(case, incident) or state.is_announced)
        output = (lead.output if isinstance(lead, EndingReport) else None) or case.end.output or None
        try:
            self._store.publish(case.owner, incident, replace(parts, telemetry=telemetry, output=output))
        except OSError as error:
            log.error("cannot store incident %s: %s", case.id, error)
            return replace(state, retry_at=now + 2, problem=f"the daemon cannot store the incident: {error.strerror}")
        return replace(state, version=version, problem="")

    def _announce(self, case: Case, incident: Incident) -> bool:
        state = case.publication
        is_unconfirmed = case.may_be_ordinary_bug and not (state.retry_at or incident.is_answered)
        if incident.spike:
            is_unconfirmed |= incident.spike.outcome == "ended" and not incident.is_answered  # it may be another loss
            self._announcements.note_spike(incident, incident.spike)
        if incident.is_answered:
            self._announcements.note_finding(incident)
        if is_due := not (incident.is_survived or case.awaits_log or is_unconfirmed):
            self._announcements.announce(incident, is_new=not state.is_announced, archive=case.archive)
        return is_due


def _is_recent(case: Case, now: float) -> bool:
    return case.publication.telemetry is None or now - case.opened <= _EVIDENCE_SECONDS
