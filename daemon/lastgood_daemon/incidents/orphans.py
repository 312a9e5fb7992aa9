"""Captures that relays sealed while no daemon answered. They are listed as incidents, and delivered later."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from lastgood import state
from lastgood.bundle.manifest import ID_PATTERN, MANIFEST, Bundle
from lastgood.errors import LastgoodError
from lastgood.records.captures import EndingReport, JobEnd, NonFiniteReport, SpikeReport
from lastgood.records.incidents import Incident
from lastgood.records.kinds import Family, Role
from lastgood.relay import leftovers
from lastgood.system import documents, locks
from lastgood_daemon.incidents import assessment, builder, joining

log = logging.getLogger(__name__)


@dataclass
class Orphan:
    incident: Incident | None  # None if its captures make no incident
    capture: Bundle
    group: list[Bundle]

    @property
    def is_held(self) -> bool:
        """A relay that is still there will report it by itself."""
        return any(locks.is_held(capture.folder / state.CAPTURE_LOCK) for capture in self.group)

    def is_free(self, but_of_run: str | None) -> bool:
        return not self.is_held and not (but_of_run and self.capture.report.run == but_of_run)


def _incident_id(state_dir: Path, group: list[Bundle]) -> str:
    """The id that a daemon gave it, even if it died before it could tell the relays."""
    claims = [documents.read_if_there(capture.folder / state.CAPTURE_CLAIM).get("incident") for capture in group]
    own = sorted(capture.id for capture in group)
    stored = [name for name in own if (state.incidents(state_dir) / name).exists()]
    return next(filter(ID_PATTERN.fullmatch, map(str, (*claims, *stored, *own))))


def _killed_whole(incident: Incident) -> Incident:
    incident = builder.without_replay(
        incident, "lastgood was killed with the job, and sealed what it had recorded later"
    )
    if incident.family == Family.KILLED and (incident.world_size or 1) > 1:  # all died at once
        return replace(incident, rank=None, role=Role.SUSPECT)
    return incident


def _orphan(state_dir: Path, group: list[Bundle]) -> Orphan:
    found = assessment.assess(
        [capture.report for capture in group if isinstance(capture.report, NonFiniteReport)],
        [capture.report for capture in group if isinstance(capture.report, EndingReport)],
        documents.load(JobEnd, group[0].folder / state.CAPTURE_END) or JobEnd(),
    )
    spikes = [capture.report for capture in group if isinstance(capture.report, SpikeReport)]
    found = assessment.assess_spike(min(spikes, key=assessment.first_to_rise)) if spikes else found
    if found is None or found.family == Family.HOST_ERROR:  # without a replay, it counts as an ordinary bug
        return Orphan(None, group[0], group)
    chosen = next(capture for capture in group if capture.report is (*found.suspects, found.lead)[0])
    incident = builder.without_replay(builder.opening(_incident_id(state_dir, group), found, []), "no daemon answered")
    if any((capture.folder / state.CAPTURE_LEFT).exists() for capture in group):
        incident = _killed_whole(replace(incident, local_ranks=sorted({capture.report.rank for capture in group})))
    return Orphan(replace(builder.finished(incident, chosen.recording), final=True), chosen, group)


def find_orphans(state_dir: Path) -> list[Orphan]:
    """The captures that no daemon has taken. A damaged one does not hide the others."""
    captures, orphans = {}, []
    for path in sorted(state.captures(state_dir).glob("*")):
        try:
            if ID_PATTERN.fullmatch(path.name):
                capture = Bundle.open(path)
                captures[capture.report.id] = capture
        except LastgoodError as error:
            log.debug("passing over a capture: %s", error)
    for group in joining.join_ranks(capture.report for capture in captures.values()):
        try:
            orphans.append(_orphan(state_dir, [captures[report.id] for report in group]))
        except (LastgoodError, OverflowError) as error:
            log.debug("passing over the captures of fault %s: %s", group[0].id, error)
    return orphans


def _deliver(orphan: Orphan, send: Callable[[Incident, Bundle], None]) -> None:
    """Delivers one capture under a lock, since the runs of a node may all start at once."""
    try:
        lock = locks.acquire(orphan.group[0].folder / state.CAPTURE_LOCK)
    except FileNotFoundError:
        return
    if lock is not None:
        with os.fdopen(lock):
            if orphan.incident and (orphan.capture.folder / MANIFEST).exists():
                send(orphan.incident, orphan.capture)
            for capture in reversed(orphan.group):
                leftovers.remove(capture.folder)


def deliver(state_dir: Path, send: Callable[[Incident, Bundle], None], but_of_run: str | None = None) -> None:
    """Delivers all captures. `send` must store an incident before it returns, and take the same one twice.

    One that is refused stays, and does not hold up the others; the first refusal is raised at the end.
    """
    refusals = []
    for orphan in find_orphans(state_dir):
        if orphan.is_free(but_of_run):
            try:
                _deliver(orphan, send)
            except LastgoodError as error:
                refusals.append(error)
    if refusals:
        raise refusals[0]
