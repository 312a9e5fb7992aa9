"""Jobs, ranks, incidents and the store as Prometheus metrics. A scrape reads memory only."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, field

from prometheus_client import core
from prometheus_client.registry import Collector

from lastgood.archive import urls
from lastgood.records.kinds import FAULT_FAMILIES, Pool, Verdict
from lastgood.system.text import printable
from lastgood.version import VERSION
from lastgood_daemon.incidents.coordinator import Coordinator
from lastgood_daemon.incidents.ranks import ASSERT_KINDS, Rank, slow_ranks
from lastgood_daemon.metrics.table import COUNTER, GAUGE, Metric, export
from lastgood_daemon.store.store import Store


@dataclass
class _Series:
    """A restarted rank keeps its labels, and adds to its counters."""

    ranks: list[Rank] = field(default_factory=list)
    is_slow: bool = False
    is_drifting: bool = False


def _newest(read: Callable[[Rank], float | None]) -> Callable[[_Series], float | None]:
    return lambda series: read(series.ranks[-1])


def _total(count: Callable[[Rank], float]) -> Callable[[_Series], float]:
    return lambda series: sum(map(count, series.ranks))


def _by_pool(figure: str) -> Callable[[_Series], dict[str, float]]:
    def read(series: _Series) -> dict[str, float]:
        pools = (pool for pool in series.ranks[-1].state.pools if pool.name in tuple(Pool))
        return {pool.name: getattr(pool, figure) for pool in pools if figure != "seconds_left" or pool.HasField(figure)}

    return read


class JobCollector(Collector):
    def __init__(self, coordinator: Coordinator, store: Store, advertised: str, archive: str | None = None) -> None:
        self._archive = urls.without_credentials(archive or "")
        self.store, self.advertised, self.told = store, advertised, coordinator.announcements
        self._coordinator = coordinator
        self._scraped_incidents = 0

    @property
    def has_unscraped_incident(self) -> bool:
        with self.told.lock:
            return self.told.incident_counts.total() > self._scraped_incidents

    def collect(self) -> list[core.Metric]:
        with self._coordinator.lock, self.told.lock:
            slow = {rank for attempt in self._coordinator.attempts.values() for rank in slow_ranks(attempt.ranks)}
            drifting = {rank for one in self._coordinator.attempts.values() if one.drift.warning for rank in one.ranks}
            by_labels: dict[tuple[str, str], _Series] = {}
            for rank in self._coordinator.ranks.values():
                series = by_labels.setdefault((rank.job, str(rank.identity.rank)), _Series())
                series.ranks.append(rank)
                series.is_slow, series.is_drifting = rank in slow, rank in drifting
            self._scraped_incidents = self.told.incident_counts.total()
            return [*export(_OF_RANK, ("job_name", "rank"), by_labels), *export(_OF_NODE, (), {(): self})]

    def archives(self) -> dict[tuple[str, str], float]:
        """The jobs' archives. They are quoted, since an alert puts each into a command."""
        found = {job: self._archive or alert.archive for job, alert in self.told.alerts.items()}
        return {(job, shlex.quote(printable(url))): 1 for job, url in found.items() if url}

    def newest_by_job(self, read: Callable[[Rank], float | None]) -> dict[tuple[str, str], float | None]:
        times: dict[str, float] = {}
        for rank in self._coordinator.ranks.values():
            times[rank.job] = max(times.get(rank.job, 0), read(rank) or 0)
        return {(job, self.advertised): time or None for job, time in times.items()}


# fmt: off
_OF_RANK: tuple[Metric[_Series], ...] = (
    Metric(GAUGE, "step", "The rank's newest finished step.", _newest(lambda rank: rank.latest.step)),
    Metric(GAUGE, "epoch", "The epoch of that step.", _newest(lambda rank: rank.latest.epoch)),
    Metric(GAUGE, "loss", "The loss of the newest training step.", _newest(lambda rank: rank.latest.loss)),
    Metric(GAUGE, "gradient_norm", "The 2-norm of its gradients, before clipping and without loss scaling.",
           _newest(lambda rank: rank.latest.gradient_norm)),
    Metric(GAUGE, "learning_rate", "The learning rate of its first parameter group.",
           _newest(lambda rank: rank.latest.learning_rate)),
    Metric(GAUGE, "step_duration_seconds", "The host's time for the newest step.",
           _newest(lambda rank: rank.latest.step_seconds)),
    Metric(GAUGE, "data_wait_seconds", "The time spent waiting for its batch.",
           _newest(lambda rank: rank.latest.data_wait_seconds)),
    Metric(GAUGE, "last_seen_timestamp_seconds", "When the newest step began.",
           _newest(lambda rank: rank.last_progress)),
    Metric(GAUGE, "rank_running", "1 while the rank runs and reports.",
           _newest(lambda rank: rank.is_alive and rank.streams > 0)),
    Metric(GAUGE, "rank_slow", "1 while the rank keeps its local peers waiting.", lambda series: series.is_slow),
    Metric(GAUGE, "rank_drifting", "1 once the DDP replicas on the rank's node have had different gradients.",
           lambda series: series.is_drifting),
    Metric(GAUGE, "memory_used_bytes", "The memory in use as the newest step began.", _by_pool("used"), ("pool",)),
    Metric(GAUGE, "memory_limit_bytes", "The most that it can be.", _by_pool("limit"), ("pool",)),
    Metric(GAUGE, "memory_left_seconds", "The time until it runs out, while its use rises steadily.",
           _by_pool("seconds_left"), ("pool",)),
    Metric(COUNTER, "steps", "Steps begun.", _total(lambda rank: max(rank.state.steps_begun, rank.latest.step or 0))),
    Metric(COUNTER, "non_finite_steps", "Steps with a non-finite loss or gradient.",
           _total(lambda rank: rank.non_finite_steps)),
    Metric(COUNTER, "non_finite_inputs", "Steps whose batch held NaN or inf.",
           _total(lambda rank: rank.non_finite_inputs)),
    Metric(COUNTER, "hook_seconds", "Time that lastgood took from the training thread.",
           _total(lambda rank: rank.hook_seconds)),
    Metric(COUNTER, "dropped_steps", "Steps whose statistics never reached the daemon.",
           _total(lambda rank: rank.state.dropped_steps)),
    Metric(COUNTER, "skipped_samples", "Samples replaced under --on-fault skip.",
           _total(lambda rank: rank.state.skipped_samples)),
    Metric(COUNTER, "dropped_updates", "Optimizer steps left out under --on-fault skip.",
           _total(lambda rank: rank.count_drops("update"))),
    Metric(COUNTER, "guarded_evaluations", "Evaluation steps that went on after a fault, so their metrics are off.",
           _total(lambda rank: rank.count_drops("evaluation"))),
    Metric(COUNTER, "asserts", "Failed checks and limits.",
           lambda series: {kind: sum(rank.assert_counts[kind] for rank in series.ranks) for kind in ASSERT_KINDS},
           ("kind",)),
    Metric(GAUGE, "rank_gpu_info", "The GPU that a rank uses.",
           lambda series: {uuid[:64]: 1} if (uuid := series.ranks[-1].identity.gpu_uuid) else None, ("UUID",)),
)
_OF_NODE: tuple[Metric[JobCollector], ...] = (
    # Timestamps, because a counter that is first scraped at 1 shows no increase.
    Metric(GAUGE, "incident_timestamp_seconds", "The job's newest incident here.",
           lambda node: {(job, a.family, a.role, node.advertised): a.time for job, a in node.told.alerts.items()},
           ("job_name", "family", "role", "daemon")),
    Metric(GAUGE, "incident_archive_info", "The archive that it is copied to.", JobCollector.archives,
           ("job_name", "archive")),
    Metric(GAUGE, "diagnosis_timestamp_seconds", "The job's newest diagnosis here.",
           lambda node: {(job, each.text): each.time for job, each in node.told.findings.items()},
           ("job_name", "finding")),
    Metric(GAUGE, "loss_spike_ratio", "The peak over the usual loss, while the job's loss has not come back.",
           lambda node: {(job, node.advertised): each.factor for job, each in node.told.spikes.items()},
           ("job_name", "daemon")),
    Metric(GAUGE, "last_assert_timestamp_seconds", "The job's newest assert here.",
           lambda node: node.newest_by_job(lambda rank: rank.latest.assert_time), ("job_name", "daemon")),
    Metric(GAUGE, "last_skip_timestamp_seconds", "The job's newest skip here.",
           lambda node: node.newest_by_job(lambda rank: rank.latest.skip_time), ("job_name", "daemon")),
    Metric(GAUGE, "last_drop_timestamp_seconds", "The job's newest dropped update or guarded evaluation here.",
           lambda node: node.newest_by_job(lambda rank: rank.latest.drop_time), ("job_name", "daemon")),
    Metric(COUNTER, "incidents", "Incidents, by their family when first seen.",
           lambda node: {family: node.told.incident_counts[family] for family in FAULT_FAMILIES}, ("family",)),
    Metric(COUNTER, "replays", "Finished incidents, by verdict.",
           lambda node: {v: node.told.replay_counts[v] for v in Verdict if v != Verdict.PENDING}, ("verdict",)),
    Metric(GAUGE, "store_bytes", "The size of the stored bundles.", lambda node: node.store.bytes),
    Metric(GAUGE, "store_limit_bytes", "The store's size limit.", lambda node: node.store.limit),
    Metric(GAUGE, "store_incidents", "Incidents in the store.", lambda node: node.store.count),
    Metric(COUNTER, "store_errors", "Failed attempts to store an incident.", lambda node: node.store.errors),
    Metric(GAUGE, "build_info", "The daemon's version.", lambda _: {VERSION: 1}, ("version",)),
)
# fmt: on
