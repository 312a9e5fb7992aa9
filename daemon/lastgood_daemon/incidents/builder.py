"""Builds an incident from an assessment, then a replay, the GPUs and a recording. No function changes its argument."""

from dataclasses import replace
from typing import Any

from lastgood.records.captures import EndingReport, ErrorReport, NonFiniteReport, SpikeReport
from lastgood.records.codec import fields_of
from lastgood.records.conclusions import Diagnosis, Failure, Findings, ReplayResult, ReplayRun
from lastgood.records.incidents import Hardware, Incident, ReplaySummary
from lastgood.records.kinds import Family, Method, Origin, Role, Verdict
from lastgood.records.places import Place
from lastgood.records.recording import BatchOrigin, Recording
from lastgood.replay.verdict import is_jobs_fault
from lastgood_daemon.incidents.assessment import Assessment, Circumstances
from lastgood_daemon.incidents.deaths import VAGUE
from lastgood_daemon.report.advice import advise


def _known(record: object, kind: type) -> dict[str, Any]:
    """The fields of a record that are not None, to lay over another record's values."""
    return {name: value for name, value in fields_of(record, kind).items() if value is not None}


def opening(incident_id: str, assessment: Assessment, local_ranks: list[int]) -> Incident:
    """What is known without a replay. The job's own traceback is kept apart, since it may point anywhere."""
    lead = assessment.lead
    return Incident(
        id=incident_id,
        **fields_of(lead, Circumstances),
        role=assessment.role,
        rank=assessment.rank,
        local_ranks=sorted(local_ranks),
        failed_ranks=assessment.failed,
        family=assessment.family,
        error=assessment.error,
        ending=replace(lead.ending, error=None, time=None) if isinstance(lead, EndingReport) else None,
        non_finite=lead.what if isinstance(lead, NonFiniteReport) else None,
        drop=lead.drop if isinstance(lead, NonFiniteReport) else None,
        spike=lead.spike if isinstance(lead, SpikeReport) else None,
        came_from=lead.came_from if isinstance(lead, NonFiniteReport) else None,
        positions=sorted(assessment.positions, key=lambda position: position.rank) or None,
        failure=_raised(assessment.error)
        if assessment.error and assessment.family == Family.UNUSED_PARAMETERS
        else None,
    )


def _raised(error: ErrorReport) -> Failure:
    return Failure(**fields_of(error.place or Place(), Place), message=f"{error.type}: {error.message}"[:500])


def without_replay(incident: Incident, reason: str | None) -> Incident:
    return replace(incident, verdict=Verdict.NOT_REPLAYED, replay=ReplaySummary(reason=reason))


def _failure(result: ReplayResult) -> Failure | None:
    """What the trials found, with the replay's own error for the rest."""
    found = result.diagnosis.failure if result.diagnosis else None
    if not (error := result.error):
        return found
    raised = _raised(error)
    return replace(raised, **{**_known(found, Failure), "file": found.file, "line": found.line}) if found else raised


def with_replay(incident: Incident, result: ReplayResult, rank: int | None) -> Incident:
    """Adds what the driver returned for that rank, with or without its diagnosis."""
    found = result.diagnosis or Diagnosis()
    replay = ReplaySummary(**fields_of(result, ReplayRun), rank=rank, trials=found.trials, repro=found.repro)
    replay.tolerated, replay.notes = found.tolerated, found.notes or result.notes
    incident = replace(incident, verdict=result.verdict, replay=replay)
    if result.step is None:
        return incident
    incident = replace(incident, **{**_known(found, Findings), "failure": _failure(result)})
    if is_jobs_fault(result):
        is_shared = result.family == Family.LOSS_SPIKE and found.origin != Origin.DATA  # by all ranks
        incident.rank, incident.role = rank, incident.role if is_shared else Role.CULPRIT
        incident.step = incident.step if result.method == Method.RERUN else result.step
    if incident.family in (*VAGUE, Family.HOST_ERROR) and result.verdict == Verdict.REPRODUCED:
        operand = found.failure.operand if found.failure else None
        incident.family = operand.family if operand else result.family or incident.family
    return incident


def with_hardware(incident: Incident, hardware: Hardware) -> Incident:
    if not hardware.reasons and not hardware.second_gpu:
        return incident
    incident = replace(incident, hardware=hardware)
    if hardware.failed or (hardware.second_gpu and hardware.second_gpu.fails_only_on_own_gpu):
        why = "; ".join(hardware.reasons) if hardware.failed else "the step fails on this GPU and passes on another"
        incident = replace(incident, origin=Origin.HARDWARE, origin_reason=why, samples=[], made_by=None)
        if incident.family in (Family.DEVICE_ERROR, Family.CRASH, Family.STALL, Family.KILLED):
            incident.family = Family.HARDWARE
    return incident


def finished(incident: Incident, recording: Recording | None) -> Incident:
    """Adds what follows from the rest: the victims, the state of the weights, what the bundle lacks, the advice."""
    has_victims = incident.rank is not None or incident.role == Role.VICTIM
    blamed = {incident.rank, *incident.failed_ranks}
    step = next((step for step in recording.steps if step.step == incident.step), None) if recording else None
    batches = sorted(step.batches if step else [], key=lambda one: (not one.unbuilt, one.source != incident.source))
    is_unbuilt = any(batch.unbuilt for batch in batches)  # so no weights had a part in it
    state_lacks = recording.weights.state_lacks if recording else None
    is_spike = incident.family == Family.LOSS_SPIKE
    has_victims &= not (incident.is_survived or incident.recovered or is_spike)
    memory = recording.memory if recording and incident.family == Family.OUT_OF_MEMORY else None
    incident = replace(incident, memory=memory)
    return replace(
        incident,
        victims=[rank for rank in incident.local_ranks if has_victims and rank not in blamed],
        epoch=step.epoch if step else incident.epoch,
        optimizer_step=step.optimizer_step if step else None,
        model=step.model if step else None,
        weights=recording.weights.fit(incident.step) if recording and not (is_unbuilt or memory or is_spike) else None,
        batch=BatchOrigin(**fields_of(batches[0], BatchOrigin)) if batches else None,
        has_state=bool(recording and recording.weights.state),
        lacks=[*(text for batch in batches for text in batch.lacks), *filter(None, [state_lacks])],
        advice=advise(incident),
    )
