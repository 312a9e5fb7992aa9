"""The daemon's live state: it hears the relays, moves each case along, and publishes it to the store."""

import logging
import shutil
import threading
import time
from collections import Counter
from typing import Any

from lastgood.asserts import families
from lastgood.bundle.manifest import Bundle, new_id
from lastgood.documents import Json
from lastgood.errors import LastgoodError
from lastgood_daemon.gpu.watch import GpuWatch
from lastgood_daemon.incidents import assessment
from lastgood_daemon.incidents.assessment import JobEnd
from lastgood_daemon.incidents.attempt import GONE_AFTER_SECONDS, Attempt
from lastgood_daemon.incidents.case import Case, Hardware
from lastgood_daemon.incidents.ranks import Rank, job_label
from lastgood_daemon.store import assembly
from lastgood_daemon.store.store import Store
from lastgood_protos import v1

MAX_RANKS = 1024
FORGET_AFTER_SECONDS = 300.0
ALERT_SECONDS = 3600.0
_MAX_WAITING_CASES = 3  # per job: a crash loop must not pile up relays
_MAX_ALERTS = 256
_EVIDENCE_SECONDS = 120
_TELEMETRY_SECONDS = 600

log = logging.getLogger("lastgood")


class Coordinator:
    def __init__(self, store: Store, gpus: GpuWatch) -> None:
        self.lock = threading.Condition()
        self.ranks: dict[tuple[str, str], Rank] = {}
        self.attempts: dict[tuple[str, str], Attempt] = {}
        self.incident_counts: Counter[str] = Counter()
        self.replay_counts: Counter[str] = Counter()
        self.alerts: dict[str, Json] = {}  # each job's newest incident
        self._store, self._gpus = store, gpus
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
            if report.faults or report.HasField("replay"):
                self._wake.set()
            return rank, self._orders(attempt, rank)

    def _attempt_for(self, rank: Rank, identity: Any) -> Attempt:
        if identity.attempt != rank.identity.attempt:  # the process group was formed after the first fetch
            self.attempts[rank.owner, rank.identity.attempt].ranks.remove(rank)
        key = rank.owner, identity.attempt
        attempt = self.attempts.get(key)
        if attempt is None or (rank not in attempt.ranks and self._is_closed(attempt, identity)):
            if attempt:
                self.attempts[rank.owner, f"{identity.attempt}/{id(attempt)}"] = attempt
            attempt = self.attempts[key] = Attempt(rank.owner, identity.run, self._choose_id)
        if rank not in attempt.ranks:
            attempt.ranks.append(rank)
        return attempt

    @staticmethod
    def _is_closed(attempt: Attempt, identity: Any) -> bool:
        """A later job can reuse a rendezvous port."""
        return any(other.identity.rank == identity.rank and other.ending for other in attempt.ranks)

    def _choose_id(self, owner: str, suggested: list[str]) -> str:
        taken = {case.id for attempt in self.attempts.values() for case in attempt.cases}
        free = (name for name in suggested if name not in taken and self._store.owner_of(name) in (None, owner))
        return next(free, None) or new_id(time.time())

    def _orders(self, attempt: Attempt, rank: Rank) -> Any:
        orders = v1.Orders()
        for fault_id, report in rank.reports.items():
            case = attempt.case_of(report)
            if case is None:
                if report["kind"] == "ending" and self._is_harmless(attempt, report):
                    orders.release.append(fault_id)
            elif case.done:
                orders.release.append(fault_id)
            elif case.published:
                orders.incident_ids[fault_id] = case.id
                if case.lacks_capture and case.wanted_capture == fault_id:
                    orders.upload.append(fault_id)
                if case.running and case.running[0].report["id"] == fault_id:
                    orders.replay.CopyFrom(case.running[2])
        return orders

    @staticmethod
    def _is_harmless(attempt: Attempt, ending: Json) -> bool:
        """Endings stay until they are all known to make no incident, as a restarted daemon needs to hear them again."""
        plain = ending["ending"]["how"] == "exited" and not ending["continues"]
        return plain or attempt.is_settled

    def stream_changed(self, rank: Rank, change: int) -> None:
        with self.lock:
            rank.streams += change
            rank.seen = time.monotonic()

    def receive(self, owner: str, incident_id: str, bundle: Bundle | None, purpose: str, problem: str = "") -> None:
        """An upload for an open case, or with `problem`, word that it cannot be stored."""
        with self.lock:
            case = next((case for case in self._cases(owner) if case.id == incident_id and not case.done), None)
            if case is None:
                raise LastgoodError(f"no open incident {incident_id[:40]} takes an upload")
            if bundle is None:
                case.upload_problem = problem if purpose == "CAPTURE" else case.upload_problem
            elif purpose == "CAPTURE":
                case.uploads.append(bundle)
                case.capture = bundle
            else:
                case.uploads.append(bundle)
                case.attachments[bundle.incident["id"]] = bundle
        self._wake.set()

    def is_open(self, owner: str, incident_id: str) -> bool:
        with self.lock:
            return any(case.id == incident_id and not case.done for case in self._cases(owner))

    def _cases(self, owner: str, run: str | None = None) -> list[Case]:
        attempts = [a for a in self.attempts.values() if a.owner == owner and run in (None, a.run)]
        return [case for attempt in attempts for case in attempt.cases]

    def are_heard_out(self, owner: str, sessions: list[str], waited: float) -> bool:
        """Every one of these ranks has reported its ending, or never will."""
        with self.lock:
            ranks = [self.ranks.get((owner, session)) for session in sessions]
            sealing = [rank for rank in ranks if rank and rank.streams and not rank.ending]
            return not sealing and (waited > GONE_AFTER_SECONDS or all(rank and rank.ending for rank in ranks))

    def end_job(self, owner: str, run: str, end: JobEnd, job: str, host: str) -> None:
        now = time.monotonic()
        with self.lock:
            attempts = [attempt for attempt in self.attempts.values() if (attempt.owner, attempt.run) == (owner, run)]
            for attempt in attempts:
                attempt.end = end
                attempt.update(now)
            lead = {"job": job_label(job), "host": host[:100], "time": time.time(), "restart": 0}
            if not self._cases(owner, run) and (found := assessment.assess_log(lead, end)):
                attempt = self.attempts[owner, f"log/{run}"] = Attempt(owner, run, self._choose_id, end=end)
                attempt.cases.append(Case(new_id(time.time()), owner, now, assessment=found, end=end, closing=""))
        self._wake.set()

    def job_progress(self, owner: str, run: str) -> Any:
        with self.lock:
            cases = self._cases(owner, run)
            waiting = [case for case in cases if not case.done]
            ids = [case.id for case in cases if case.published and not case.discarded]
            return v1.JobProgress(message=waiting[0].progress if waiting else "", done=not waiting, incident_ids=ids)

    def cancel(self, owner: str, run: str) -> None:
        with self.lock:
            for case in self._cases(owner, run):
                if case.closing is None:
                    case.stop_replay("it was cancelled")
                    case.closing = "the replay was cancelled"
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
                    attempt.cases.clear()
        with self.lock:
            self._forget(now, FORGET_AFTER_SECONDS)
            self.lock.notify_all()

    def _tick_attempt(self, attempt: Attempt, now: float) -> None:
        with self.lock:
            attempt.update(now)
            cases = [case for case in attempt.cases if not case.done and (case.assessment or case.discarded)]
        for case in cases:
            hardware = self._hardware(attempt, case)
            with self.lock:
                case.hardware = hardware
                self._advance(attempt, case, now)
                incident = None if case.discarded else case.incident([rank.identity.rank for rank in attempt.ranks])
                capture, statistics = case.capture, dict(case.statistics)
            if incident is None:
                self._store.remove(case.id)
            elif (incident, capture and capture.folder) != case.published and not self._publish(
                case, incident, capture, statistics, now
            ):
                continue
            if incident is None or incident["final"]:
                self._finish(case, incident)

    def _advance(self, attempt: Attempt, case: Case, now: float) -> None:
        live = (rank for rank in self.ranks.values() if rank.state.alive and not attempt.is_gone(rank, now))
        attempt.advance(case, now, {rank.identity.gpu_uuid for rank in live} - {""})
        waiting = [
            other for other in self._cases(case.owner, attempt.run) if other.closing is None and other.takes_endings
        ]
        if attempt.run and not attempt.is_over(now) and case in waiting[:-_MAX_WAITING_CASES]:
            case.closing = "the job was restarted too often to keep this one waiting"
        if case.lacks_capture and (
            (holder := attempt.rank_of(case.wanted_capture or "")) is None or attempt.is_gone(holder, now)
        ):
            case.upload_problem = "the rank's relay went away before it sent them"

    def _hardware(self, attempt: Attempt, case: Case) -> Hardware:
        if not case.assessment or not (uuid := case.assessment.lead.get("gpu_uuid")):
            return case.hardware
        if not case.published:
            self._gpus.refresh(timeout=1.0)
        since = case.assessment.lead["time"] - _EVIDENCE_SECONDS
        found = {
            rank.identity.gpu_uuid: self._gpus.evidence(rank.identity.gpu_uuid, since)
            for rank in attempt.ranks
            if rank.identity.gpu_uuid
        }
        own = found.get(uuid) or self._gpus.evidence(uuid, since)
        doubted = {gpu for gpu, evidence in found.items() if evidence.failed or evidence.suspect}
        if case.assessment.family == families.HARDWARE:
            doubted.add(uuid)
        if case.assessment.role != assessment.CULPRIT or case.assessment.family == families.STALL:
            own = next((evidence for evidence in found.values() if evidence.failed), own)
        return Hardware(own.failed, list(own.reasons), doubted)

    def _publish(
        self, case: Case, incident: Json, capture: Bundle | None, statistics: dict[int, list[bytes]], now: float
    ) -> bool:
        assert case.assessment
        if now < case.retry_at:
            return False
        if not case.published and (stored := self._store.summary_of(case.id)) and stored.get("final"):
            case.published = case.done = True  # an earlier daemon finished it, and died before it said so
            return False
        parts = assembly.Parts(
            capture,
            case.attachments.get(capture.incident["id"]) if capture else None,
            statistics,
            self._gpus.history(incident["time"] - _TELEMETRY_SECONDS),
            case.end.output or case.assessment.lead.get("output", ""),
        )
        self.announce(case, incident)
        try:
            self._store.publish(case.owner, incident, parts)
        except OSError as error:
            log.error("cannot store incident %s: %s", case.id, error)
            case.retry_at, case.progress = now + 2, f"the daemon cannot store the incident: {error.strerror}"
            return False
        case.published = incident, capture and capture.folder
        return True

    def announce(self, case: Case | None, incident: Json) -> None:
        """Alerts do not wait for the disk, which may be full."""
        with self.lock:
            if case and case.counted:
                return
            if case:
                case.counted = True
            log.info("incident %s: %s in job %s", incident["id"], incident["family"], incident["job"])
            family = incident["family"] if incident["family"] in families.ALL_FAMILIES else families.CRASH
            self.incident_counts[family] += 1
            self.alerts.pop(incident["job"], None)
            self.alerts[incident["job"]] = {"family": family, "role": incident["role"], "time": time.time()}
            if len(self.alerts) > _MAX_ALERTS:
                del self.alerts[next(iter(self.alerts))]

    def _finish(self, case: Case, incident: Json | None) -> None:
        for upload in case.uploads:
            shutil.rmtree(upload.folder, ignore_errors=True)
        with self.lock:
            case.done, case.statistics, case.capture, case.uploads, case.attachments = True, {}, None, [], {}
            if incident:
                self.replay_counts[incident["verdict"]] += 1

    def _forget(self, now: float, after: float) -> None:
        for key, attempt in list(self.attempts.items()):
            last = max([rank.seen for rank in attempt.ranks] + [case.opened for case in attempt.cases], default=0)
            idle = not any(rank.streams for rank in attempt.ranks) and all(case.done for case in attempt.cases)
            if idle and now - last > after:
                del self.attempts[key]
                for rank in attempt.ranks:
                    self.ranks.pop((rank.owner, rank.identity.session), None)
        self.alerts = {job: alert for job, alert in self.alerts.items() if time.time() - alert["time"] < ALERT_SECONDS}
