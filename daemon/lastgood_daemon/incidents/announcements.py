"""What Prometheus is told of incidents. It does not wait for the disk, which may be full."""

import logging
import threading
import time
from collections import Counter
from typing import NamedTuple

from lastgood.records.incidents import Incident
from lastgood.records.kinds import FAULT_FAMILIES, Family, Role, Verdict
from lastgood.records.spikes import Spike
from lastgood_daemon.report import brief

ALERT_SECONDS = 3600.0
_MAX_ALERTS = 256
_LATE_SECONDS = 300

log = logging.getLogger(__name__)


class Alert(NamedTuple):
    incident_id: str
    family: Family
    role: Role
    time: float  # Unix time
    raised: float  # on the monotonic clock
    archive: str  # the job's own, if it has one


class Height(NamedTuple):
    incident_id: str
    factor: float  # of a spike's peak over the usual loss


class FindingText(NamedTuple):
    text: str
    time: float  # Unix time
    raised: float  # on the monotonic clock


def _fault_time(incident: Incident) -> float:
    """When the fault struck, so that the first node's leads. One that is heard of late must still count as recent."""
    now = time.time()
    return incident.time if incident.time and 0 <= now - incident.time <= _LATE_SECONDS else now


class Announcements:
    """The incidents that the metrics tell of. Hold `lock` to read."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.incident_counts: Counter[Family] = Counter()
        self.replay_counts: Counter[Verdict] = Counter()
        self.alerts: dict[str, Alert] = {}  # each job's newest incident
        self.findings: dict[str, FindingText] = {}  # of each job's newest diagnosis
        self.spikes: dict[str, Height] = {}  # of each job whose loss is up

    def announce(self, incident: Incident, is_new: bool, archive: str = "") -> None:
        """Announces an incident. The rules go by the newest, so when its role changes its time moves a little."""
        job, role = str(incident.job), incident.role
        family = incident.family if incident.family in FAULT_FAMILIES else Family.CRASH
        if is_new:
            log.info("incident %s: %s in job %s", incident.id, family, job)
        with self.lock:
            if not is_new:
                if (alert := self.alerts.get(job)) and alert.incident_id == incident.id:
                    moved = alert.time + 0.001 * ((family, role) != (alert.family, alert.role))
                    self.alerts[job] = alert._replace(family=family, role=role, time=moved)
                    if incident.recovered:
                        del self.alerts[job]
                return
            self.incident_counts[family] += 1
            if (family, role) == (Family.STALL, Role.VICTIM):
                return  # only the node that they wait for can tell a stall from a long checkpoint
            self.alerts.pop(job, None)
            self.alerts[job] = Alert(incident.id, family, role, _fault_time(incident), time.monotonic(), archive)
            if len(self.alerts) > _MAX_ALERTS:
                del self.alerts[next(iter(self.alerts))]

    def note_finding(self, incident: Incident) -> None:
        with self.lock:
            known = self.findings.get(job := str(incident.job))
            if (text := brief.finding(incident)) and (known is None or known.text != text):
                self.findings.pop(job, None)
                self.findings[job] = FindingText(text, time.time(), time.monotonic())
            if len(self.findings) > _MAX_ALERTS:
                del self.findings[next(iter(self.findings))]

    def note_spike(self, incident: Incident, spike: Spike) -> None:
        if not (spike.is_up and incident.family == Family.LOSS_SPIKE) or incident.final:
            return self.forget_spike(incident.id)
        with self.lock:
            self.spikes[str(incident.job)] = Height(incident.id, spike.peak / (spike.usual or spike.limit or 1))

    def forget_spike(self, incident_id: str) -> None:
        with self.lock:
            self.spikes = {job: each for job, each in self.spikes.items() if each.incident_id != incident_id}

    def count_verdict(self, verdict: Verdict) -> None:
        with self.lock:
            self.replay_counts[verdict] += 1

    def expire(self, now: float) -> None:
        with self.lock:
            self.alerts = {job: alert for job, alert in self.alerts.items() if now - alert.raised < ALERT_SECONDS}
            self.findings = {job: each for job, each in self.findings.items() if now - each.raised < ALERT_SECONDS}
