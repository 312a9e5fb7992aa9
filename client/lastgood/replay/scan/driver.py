"""Starts scan processes until every loader is done. It needs no torch."""

import time
from collections import Counter
from dataclasses import replace

from lastgood.bundle.manifest import Bundle
from lastgood.records.codec import fields_of, to_json
from lastgood.records.incidents import Incident
from lastgood.records.kinds import Family, Method, Phase
from lastgood.records.replays import ScanPlan, ScanResult
from lastgood.records.scans import ScannedLoader, ScanReport
from lastgood.replay.driver import must_coast
from lastgood.replay.launch import Launcher

_DAY = 86_400.0


def for_incident(plan: ScanPlan, bundle: Bundle, incident: Incident) -> ScanPlan:
    """Narrows a plan to the samples that fail as the incident's did."""
    assert bundle.recording and incident.step is not None
    failure, first, steps = incident.failure, incident.first_non_finite, [step.step for step in bundle.recording.steps]
    method = Method.BY_STEPS if incident.replay and incident.replay.method == Method.BY_STEPS else plan.method
    return replace(
        plan,
        bundle=str(bundle.folder.absolute()),
        steps=[step for step in steps if step <= incident.step][-1:] or steps[-1:],
        method=method,
        coasts=must_coast(bundle.recording, method),
        family=failure.operand.family if failure and failure.operand else None,
        place=failure.short if failure else None,
        contents=plan.contents and bundle.recording.contents,
        error_type=incident.error.type if incident.error and failure and not failure.operand else None,
        source=incident.source,
        long_sample=incident.long_sample if incident.long_sample and incident.long_sample.fits else None,
        limits_room=incident.memory is not None,
        period=incident.period or 1,
        bad_field=next((sample.field for sample in incident.samples), None),
        refetch_fails=incident.refetch_fails,
        nan_in_batch=first is not None and first.phase in (Phase.BATCH, Phase.DATASET),
        by_non_finite=first is not None or incident.family == Family.NON_FINITE,
    )


def refusal(reason: str) -> ScanReport:
    return _report(ScanResult(), reason)


def scan(launcher: Launcher, plan: ScanPlan) -> ScanReport:
    """A script that ends before its dataset does is started again, and the scan goes on where it was."""
    limit = launcher.settings.replay_time_limit or _DAY
    plan, result = replace(plan, limits=list(launcher.settings.limits)), ScanResult()
    deadline = time.monotonic() + limit
    while True:
        plan = replace(plan, resume=ScanResult(loaders=result.loaders))
        result = launcher.run(plan, plan.resume, max(0.1, deadline - time.monotonic()))
        if result.ended_by != "exit" or result.problem:
            break
        if not result.started and not plan.sees_checkpoints and launcher.hidden_files():
            plan = replace(plan, sees_checkpoints=True)
        elif result.done and result.unseen and not plan.full_passes:
            plan = replace(plan, full_passes=True)  # validation may come every so many steps, not after each pass
        elif not result.loaders and plan.bundle and plan.method != Method.DIRECT and result.started:
            plan = replace(plan, method=Method.DIRECT)
        elif result.done or to_json(result.loaders) == to_json(plan.resume.loaders):  # as JSON, NaN equals itself
            break
    if result.done:
        return _report(result, None)
    report = _report(result, launcher.why_not(result, limit, "the scan was done"))
    return replace(report, lacked_network=launcher.lacked_network(result))


def _doubt(positions: list[int]) -> str:
    listed = ", ".join(map(str, positions[:8])) + (" and more" if len(positions) > 8 else "")
    return f"the samples at {listed} failed through their random draw, and are not shown to be bad themselves"


def _report(result: ScanResult, stopped: str | None) -> ScanReport:
    loaders = result.loaders.values()
    samples = [sample for loader in loaders for sample in loader.samples]
    gaps = [stopped, *(loader.incomplete for loader in loaders)]
    doubts = [_doubt(loader.doubted) for loader in loaders if loader.doubted]
    return ScanReport(
        samples=sorted(samples, key=lambda sample: (sample.loader, sample.position)),
        counts=dict(sum((Counter(loader.counts) for loader in loaders), Counter())),
        loaders=[ScannedLoader(**fields_of(loader, ScannedLoader)) for loader in loaders],
        complete=not any(gaps) and bool(samples or not doubts),
        unknown=[*filter(None, gaps), *doubts, *(f"the script never used the loader {key}" for key in result.unseen)],
    )
