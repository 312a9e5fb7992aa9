"""Captures that relays sealed while no daemon answered. They are listed as incidents, and delivered later."""

import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from lastgood import documents, locks, state
from lastgood.bundle.manifest import ID_PATTERN, MANIFEST, Bundle
from lastgood.documents import Json
from lastgood.errors import LastgoodError
from lastgood.replay import verdict
from lastgood_daemon.incidents import assessment, document

_SAME_FAULT_STEPS = 16
_ABANDONED_SECONDS = 3600
_JUST_SEALED_SECONDS = 1


@dataclass
class Orphan:
    incident: Json | None  # None if its captures make no incident
    capture: Bundle
    group: list[Bundle]

    @property
    def is_held(self) -> bool:
        """A relay that is still there will report it by itself."""
        return any(
            locks.is_held(capture.folder / state.CAPTURE_LOCK)
            or not (capture.folder / state.CAPTURE_LOCK).exists()
            and time.time() - capture.folder.stat().st_mtime < _JUST_SEALED_SECONDS
            for capture in self.group
        )

    def remove(self) -> None:
        for capture in self.group:
            (capture.folder / MANIFEST).unlink(missing_ok=True)
            shutil.rmtree(capture.folder, ignore_errors=True)


def _captures(state_dir: Path) -> Iterator[Bundle]:
    folder = state.captures(state_dir)
    for path in sorted(folder.iterdir()) if folder.is_dir() else ():
        try:
            if ID_PATTERN.fullmatch(path.name):
                yield Bundle.open(path)
            elif time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(path, ignore_errors=True)
        except (LastgoodError, OSError):
            continue


def _groups(captures: list[Bundle]) -> list[list[Bundle]]:
    groups: list[list[Bundle]] = []
    for capture in sorted(captures, key=lambda capture: capture.incident["report"]["kind"] == "ending"):
        report = capture.incident["report"]

        def belongs(other: Json, report: Json = report) -> bool:
            if other["attempt"] != report["attempt"]:
                return False
            if report["kind"] == "ending":
                return other["kind"] == "ending" or other["id"] == report["continues"]
            return abs(other["step"] - report["step"]) <= _SAME_FAULT_STEPS

        group = next((group for group in groups if any(belongs(other.incident["report"]) for other in group)), None)
        if group is None:
            groups.append(group := [])
        group.append(capture)
    return groups


def find_orphans(state_dir: Path) -> list[Orphan]:
    orphans = []
    for group in _groups(list(_captures(state_dir))):
        reports = [capture.incident["report"] for capture in group]
        end = documents.read_if_there(group[0].folder / state.CAPTURE_END)
        found = assessment.assess(
            [report for report in reports if report["kind"] == "non_finite"],
            [report for report in reports if report["kind"] == "ending"],
            assessment.JobEnd(**end),
        )
        if found is None:
            orphans.append(Orphan(None, group[0], group))
            continue
        chosen = group[reports.index((found.suspects or [found.lead])[0])]
        claims = (documents.read_if_there(capture.folder / state.CAPTURE_CLAIM).get("incident") for capture in group)
        incident = document.opening(next(filter(None, claims), min(report["id"] for report in reports)), found, [])
        incident |= {"verdict": verdict.NOT_REPLAYED, "replay": {"reason": "no daemon answered"}, "final": True}
        orphans.append(Orphan(document.finished(incident, chosen.recording), chosen, group))
    return orphans


def deliver(state_dir: Path, send: Callable[[Json, Bundle], None]) -> None:
    """`send` must not return before the incident is stored, and must take the same one twice."""
    for orphan in find_orphans(state_dir):
        if not orphan.is_held:
            if orphan.incident:
                send(orphan.incident, orphan.capture)
            orphan.remove()
