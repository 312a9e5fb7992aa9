"""The daemon's live state: it hears the relays, moves each case along, and publishes it to the store."""

import dataclasses
import logging
import shutil
import threading
import time
from typing import Any

from lastgood.bundle.manifest import Bundle, new_id
from lastgood.errors import LastgoodError
from lastgood.records.captures import JobEnd
from lastgood.records.kinds import Verdict
from lastgood.relay.messages import wire_text
from lastgood.system.text import job_label
from lastgood_daemon.gpu.watch import GpuWatch
from lastgood_daemon.incidents import assessment, early, restarts
from lastgood_daemon.incidents.announcements import Announcements
from lastgood_daemon.incidents.attempt import GONE_AFTER_SECONDS, Attempt
from lastgood_daemon.incidents.case import Case, Publication, Uploads
from lastgood_daemon.incidents.orders import orders_for
from lastgood_daemon.incidents.publisher import Publisher
from lastgood_daemon.incidents.ranks import Rank
from lastgood_daemon.incidents.stages import Stage
from lastgood_daemon.report import spikes, text
from lastgood_daemon.store.assembly import BundleParts
from lastgood_daemon.store.store import Store
from lastgood_protos import v1

MAX_RANKS = 1024
FORGET_AFTER_SECONDS = 300.0
_MAX_WAITING_CASES = 3  # per job: a crash loop must not pile up relays
_LOG_WIDTH = 120
_MAX_UPLOADS = 64  # per case

log = logging.getLogger(__name__)


def _fail_alike(one: Case, other: Case) -> bool:
    first, second = (case.assessment and case.assessment.error for case in (one, other))
    return bool(first and second and (first.type, first.place) == (second.type, second.place))


class Coordinator:
    """Holds the ranks and their incidents. All relays wait for `lock`, so nothing may touch a disk or GPU under it."""

    def __init__(self, store: Store, gpus: GpuWatch) -> None:
        self.lock = threading.Condition()
        self.ranks: dict[tuple[str, str], Rank] = {}
        self.attempts: dict[tuple[str, str], Attempt] = {}
        self.announcements = Announcements()
        self._store, self._publisher = store, Publisher(store, gpus, self.announcements)
        self._gpus = gpus
        self._attempt_of: dict[Rank, Attempt] = {}
        self._wake = threading.Event()
        self._stopping = False

    # What the service calls

    def hear(self, owner: str, report: Any) -> tuple[Rank, Any]:
        identity = report.identity
        if not identity.session or identity.ByteSize() > 2048:
            raise LastgoodError("a report needs a rank identity, of at most 2048 bytes")
        with self.lock:
            rank = self.ranks.get((owner, identity.session))
            if rank is None:
                if len(self.ranks) >= MAX_RANKS:
                    self._forget(time.monotonic(), after=0)
                if len(self.ranks) >= MAX_RANKS:
                    raise LastgoodError(f"the daemon is at its limit of {MAX_RANKS} ranks")
                rank = self.ranks[owner, identity.session] = Rank(owner, identity)
            attempt = self._attempt_for(rank, identity)
            rank.hear(report)
            for step in (step for step in report.steps if step.shared_update and step.HasField("gradient_norm")):
                if attempt.drift.hear(identity.rank, step.shared_update, step.gradient_norm):
                    log.warning("in job %s, %s", rank.job, attempt.drift.warning)
            if report.faults or report.HasField("replay"):
                self._wake.set()
            return rank, orders_for(attempt, rank)

    def _attempt_for(self, rank: Rank, identity: Any) -> Attempt:
        if known := self._attempt_of.get(rank):
            if identity.attempt == rank.identity.attempt or rank.reports:
                return known
            known.ranks.remove(rank)  # the process group was formed after the first fetch
        key = rank.owner, identity.attempt
        attempt = self.attempts.get(key)
        if attempt is None or self._is_closed(attempt, identity):
            if attempt:
                self.attempts[rank.owner, f"{identity.attempt}/{id(attempt)}"] = attempt
            attempt = self.attempts[key] = Attempt(rank.owner, identity.run)
        attempt.ranks.append(rank)
        self._attempt_of[rank] = attempt
        return attempt

    @staticmethod
    def _is_closed(attempt: Attempt, identity: Any) -> bool:
        """Whether this rank has already ended in the attempt. A later job can reuse a rendezvous port."""
        return any(other.identity.rank == identity.rank and other.ending for other in attempt.ranks)

    def stream_changed(self, rank: Rank, change: int) -> None:
        with self.lock:
            rank.streams += change
            rank.seen = time.monotonic()

    def receive(self, owner: str, incident_id: str, bundle: Bundle | None, purpose: str, problem: str = "") -> None:
        """An upload for an open case, or with `problem`, word that it cannot be stored."""
        with self.lock:
            case = self._open_case(owner, incident_id)
            if case is None:
                raise LastgoodError(f"no open incident {incident_id[:40]} takes an upload")
            uploads = case.uploads
            if bundle is None:
                uploads.problem = problem if purpose == "CAPTURE" else uploads.problem
            elif len(uploads.received) >= _MAX_UPLOADS:
                uploads.problem = "too many were sent"
                raise LastgoodError(f"incident {incident_id} is at its limit of {_MAX_UPLOADS} uploads")
            elif purpose == "CAPTURE":
                uploads.received.append(bundle)
                uploads.capture = bundle
            else:
                uploads.received.append(bundle)
                uploads.attachments[bundle.id] = bundle
        self._wake.set()

    def is_open(self, owner: str, incident_id: str) -> bool:
        with self.lock:
            return self._open_case(owner, incident_id) is not None

    def _open_case(self, owner: str, incident_id: str) -> Case | None:
        return next((case for case in self._cases(owner) if case.id == incident_id and not case.stage.is_done), None)

    def _attempts(self, owner: str, run: str | None) -> list[Attempt]:
        return [one for one in self.attempts.values() if one.owner == owner and (run is None or run in one.runs)]

    def _job_of(self, attempt: Attempt) -> list[Attempt]:
        """All attempts of that one's job."""
        if attempt.run or not attempt.ranks:
            return self._attempts(attempt.owner, attempt.run)
        alike = (each for each in self._attempts(attempt.owner, "") if each.ranks)
        return [each for each in alike if each.launch == attempt.launch]

    def _cases(self, owner: str, run: str | None = None) -> list[Case]:
        return [case for attempt in self._attempts(owner, run) for case in attempt.cases]

    def have_all_ended(self, owner: str, sessions: list[str], waited: float) -> bool:
        """Whether each of these ranks has reported its ending, or never will."""
        with self.lock:
            ranks = [self.ranks.get((owner, session)) for session in sessions]
            sealing = [rank for rank in ranks if rank and rank.streams and not rank.ending]
            return not sealing and (waited > GONE_AFTER_SECONDS or all(rank and rank.ending for rank in ranks))

    def end_job(self, owner: str, run: str, end: JobEnd, job: str, host: str) -> None:
        now = time.monotonic()
        with self.lock:
            attempts = self._attempts(owner, run)
            last = max((attempt.restart for attempt in attempts), default=0)
            for attempt in attempts:
                attempt.note_end(run, dataclasses.replace(end, restarted=attempt.restart < last), now)
                attempt.update(now)
                for case in attempt.cases:  # now, since the first attempt's may be closed at its next turn
                    restarts.join(case, attempt, attempts)
            lead = assessment.Circumstances(job=job_label(job), host=host[:100], time=time.time())
            is_unexplained = not self._cases(owner, run) and all(attempt.end for attempt in attempts)
            if is_unexplained and (found := assessment.assess_log(lead, end)):
                attempt = self.attempts[owner, f"log/{run}"] = Attempt(owner, run, end=end)
                attempt.cases.append(
                    Case(new_id(time.time()), owner, now, assessment=found, end=end, stage=Stage.CLOSED)
                )
        self._wake.set()

    def job_progress(self, owner: str, run: str) -> Any:
        with self.lock:
            attempts = self._attempts(owner, run)
            own = [case for attempt in attempts for case in attempt.cases if attempt.teller(case) == run]
            waiting = [case for case in self._cases(owner, run) if not case.stage.is_done]
            reported = [case for case in own if not (case.stage.is_dismissed or case.recovered)]
            return v1.JobProgress(
                message=next((case.progress for case in waiting if case in own), ""),
                headline=own[-1].headline if own and (own[-1] in waiting or own[-1].stage.is_dismissed) else "",
                done=not waiting and not any(attempt.is_undecided(run) for attempt in attempts),
                incident_ids=[case.id for case in reported if case.publication.version],
            )

    def cancel(self, owner: str, run: str) -> None:
        with self.lock:
            for case in self._cases(owner, run):
                case.replays.stop("it was cancelled")
                case.move(Stage.CLOSED, "the replay was cancelled" if case.stage.is_open else "")
        self._wake.set()

    # The coordinator's own thread

    def run(self) -> None:
        while not self._stopping:
            self._wake.wait(0.2)
            self._wake.clear()
            self.tick(time.monotonic())

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()

    def tick(self, now: float) -> None:
        with self.lock:
            attempts = list(self.attempts.values())
        for attempt in attempts:
            try:
                self._tick_attempt(attempt, now)
            except Exception:  # one client's nonsense must not stop the others' incidents
                log.exception("giving up on the incidents of one job")
                with self.lock:
                    self._store.errors += 1
                    for rank in attempt.ranks:
                        rank.reports.clear()
                    abandoned, attempt.cases = attempt.cases, []
                for case in abandoned:
                    self._finish(case)
        self.announcements.expire(now)
        with self.lock:
            self._forget(now, FORGET_AFTER_SECONDS)
            self.lock.notify_all()

    def _tick_attempt(self, attempt: Attempt, now: float) -> None:
        with self.lock:
            attempt.update(now)
            unnamed = [case for case in attempt.cases if case.suggested_ids]
            cases = [
                case
                for case in attempt.cases
                if not case.stage.is_done and (case.assessment or case.stage.is_dismissed)
            ]
            job_gpus = [rank.identity.gpu_uuid for rank in attempt.ranks]
        for case in unnamed:
            self._choose_id(case)
        for case in cases:
            self._tick_case(attempt, case, job_gpus, now)

    def _tick_case(self, attempt: Attempt, case: Case, job_gpus: list[str], now: float) -> None:
        weighed = self._publisher.weigh_hardware(case, job_gpus, now)
        gpu_use = early.GpuUse.of(self._gpus.states())
        with self.lock:
            case.hardware, case.doubted_gpus = weighed
            restarts.join(case, attempt, job := self._job_of(attempt))
            early.advance(case, attempt, job, gpu_use, now)
            self._advance(attempt, case, now)
            ranks, capture = [rank.identity.rank for rank in attempt.ranks], case.uploads.capture
            incident = None if case.stage.is_dismissed else case.incident(ranks)
            is_telling = case.is_certain and case.stage is Stage.REPLAYING and case.replays.running
            if incident and incident.verdict == Verdict.REPRODUCED and is_telling:
                case.headline = text.headline(incident)
            parts = BundleParts(
                capture, case.uploads.attachments.get(capture.id) if capture else None, dict(case.statistics)
            )
        if incident is None:
            self._store.remove(case.id)
            return self._finish(case)
        if self._publisher.is_finished_already(case):
            with self.lock:
                case.publication = Publication(version=("", None))
            return self._finish(case)
        before, publication = case.publication, self._publisher.publish(case, incident, parts, now)
        with self.lock:
            case.publication = publication
            if incident.is_answered and not (incident.final or case.early_report or publication.problem):
                case.early_report = wire_text(text.render(incident, [], _LOG_WIDTH).removeprefix("lastgood: "))
        if publication.version != before.version:
            self._remove_twins(attempt, case)
        if incident.final and not publication.problem:
            self.announcements.count_verdict(incident.verdict)
            self._finish(case)

    def _remove_twins(self, attempt: Attempt, case: Case) -> None:
        """A daemon that has died may have heard another rank first, and begun this incident under that fault's id."""
        with self.lock:
            reports = (report for rank in attempt.ranks for report in rank.reports.values())
            names = {r.id for r in reports if attempt.case_of(r) is case} - {other.id for other in attempt.cases}
        for record in filter(None, map(self._store.record, names)):
            twin, own = record.summary, self._store.summary_of(case.id)
            if own and record.owner == case.owner and not twin.final and (own.has_batches or not twin.has_batches):
                self._store.remove(twin.id)

    def _choose_id(self, case: Case) -> None:
        """Gives a case a free id. Nobody learns it before it is published, so the store is asked without the lock."""
        free = [name for name in case.suggested_ids if self._store.owner_of(name) in (None, case.owner)]
        with self.lock:
            taken = {other.id for a in self.attempts.values() for other in a.cases if other is not case}
            case.id, case.suggested_ids = next((name for name in free if name not in taken), case.id), []

    def _advance(self, attempt: Attempt, case: Case, now: float) -> None:
        live = (rank for rank in self.ranks.values() if rank.is_alive and not attempt.is_gone(rank, now))
        attempt.advance(case, now, {rank.identity.gpu_uuid for rank in live} - {""})
        waiting = [
            other for other in self._cases(case.owner, attempt.run) if other.stage.is_open and other.takes_endings
        ]
        earlier = waiting[: waiting.index(case)] if case in waiting else []
        if attempt.run and case.may_be_caught and any(_fail_alike(case, other) for other in earlier):
            case.move(Stage.DISMISSED)  # as each fold does that meets one bad sample
        if attempt.run and not attempt.is_over(now) and case in waiting[:-_MAX_WAITING_CASES]:
            case.move(
                Stage.DISMISSED if case.may_be_caught else Stage.CLOSED,
                "the job was restarted too often to keep this one waiting",
            )
        if case.stage is Stage.CLOSED and case.is_ordinary_bug:
            if case.assessment and (leader := case.replays.leader):
                case.headline = text.ordinary_bug(case.assessment.error, leader[1])
            case.move(Stage.DISMISSED)
        if case.is_another_loss and not case.replays.running and case.spike:
            case.headline = spikes.another_loss(case.spike)
            case.move(Stage.CLOSED)
            case.move(Stage.DISMISSED)
        if case.lacks_capture and (
            (holder := attempt.rank_of(case.wanted_capture or "")) is None or attempt.is_gone(holder, now)
        ):
            case.uploads.problem = "the rank's relay went away before it sent them"

    def _finish(self, case: Case) -> None:
        self.announcements.forget_spike(case.id)
        with self.lock:
            case.move(Stage.REMOVED if case.stage.is_dismissed else Stage.STORED)
            uploads, case.uploads, case.statistics = case.uploads.received, Uploads(), {}
            case.publication = dataclasses.replace(case.publication, telemetry=None)
        for upload in uploads:
            shutil.rmtree(upload.folder, ignore_errors=True)

    def _forget(self, now: float, after: float) -> None:
        for key, attempt in list(self.attempts.items()):
            last = max([rank.seen for rank in attempt.ranks] + [case.opened for case in attempt.cases], default=0)
            idle = not any(rank.streams for rank in attempt.ranks) and all(case.stage.is_done for case in attempt.cases)
            if idle and now - last > after:
                del self.attempts[key]
                for rank in attempt.ranks:
                    self.ranks.pop((rank.owner, rank.identity.session), None)
                    self._attempt_of.pop(rank, None)
