"""GPU metrics. A value that was not read has no sample; it is never exported as 0."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from lastgood_daemon.gpu.health import assess
from lastgood_daemon.gpu.records import HEALTH_STATES, THROTTLE_REASONS, GpuState
from lastgood_daemon.gpu.watch import GpuWatch


class _Reading(NamedTuple):
    name: str
    help: str
    fields: str | dict[str, str]  # one field, or one for each value of the label `kind`
    divisor: int = 1


_READINGS = (
    _Reading("utilization_ratio", "Share of the time that a kernel ran.", "utilization", 100),
    _Reading("memory_utilization_ratio", "Share of the time that memory was accessed.", "memory_utilization", 100),
    _Reading("memory_used_bytes", "Memory in use.", "memory_used"),
    _Reading("memory_total_bytes", "Memory installed.", "memory_total"),
    _Reading("temperature_celsius", "Core temperature.", "temperature"),
    _Reading("power_watts", "Power draw.", "power"),
    _Reading("power_limit_watts", "Power limit in force.", "power_limit"),
    _Reading(
        "ecc_errors_total",
        "ECC errors since the driver loaded.",
        {"corrected": "ecc_corrected", "uncorrected": "ecc_uncorrected"},
    ),
    _Reading(
        "remapped_rows_total",
        "Memory rows remapped, by the kind of error that caused it.",
        {"corrected": "remapped_rows_corrected", "uncorrected": "remapped_rows_uncorrected"},
    ),
    _Reading("remap_pending", "1 if a row remap waits for a reset.", "remap_pending"),
    _Reading("remap_failed", "1 if a row could not be remapped.", "remap_failed"),
    _Reading("nvlinks_active", "NVLinks that are up.", "nvlinks_active"),
    _Reading(
        "nvlink_errors_total",
        "Errors over all active NVLinks.",
        {kind: f"nvlink_{kind}_errors" for kind in ("replay", "recovery", "crc")},
    ),
    _Reading("pcie_replays_total", "PCIe packets sent again.", "pcie_replays"),
)


class GpuCollector(Collector):
    """Exports the watch's last data, so a scrape never waits for the driver."""

    def __init__(self, watch: GpuWatch) -> None:
        self._watch = watch

    def collect(self) -> Iterator[Metric]:
        status, gpus = self._watch.status(), self._watch.states()
        yield GaugeMetricFamily("lastgood_nvml_up", "1 if NVML has started.", int(status.driver is not None))
        yield GaugeMetricFamily("lastgood_nvml_installed", "0 if there is no NVML library.", int(status.installed))
        yield from _health(gpus, status.driver or "")
        yield from _readings(gpus)
        yield from _xids(gpus)


def _family(name: str, help: str, *labels: str) -> CounterMetricFamily | GaugeMetricFamily:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    return kind(f"lastgood_gpu_{name}", help, labels=["gpu", "UUID", *labels])


def _labels(gpu: GpuState, *more: str) -> list[str]:
    return [str(gpu.index), gpu.uuid or "", *more]


def _health(gpus: list[GpuState], driver: str) -> Iterator[Metric]:
    info = _family("info", "The GPU's model and driver.", "modelName", "driver")
    health = _family("health", "1 for the state that the GPU is in.", "state")
    age = _family("sample_age_seconds", "Time since the last whole sample.")
    success = _family("query_success", "0 if a query fails or hangs; absent if it is unsupported.", "query")
    for gpu in gpus:
        info.add_metric(_labels(gpu, gpu.name or "", driver), 1)
        age.add_metric(_labels(gpu), gpu.age)
        current, _reasons = assess(gpu, time.time())
        for state in HEALTH_STATES:
            health.add_metric(_labels(gpu, state), int(state == current))
        for query, status in gpu.queries.items():
            if status != "unsupported":
                # The queries behind a stuck one are not running either. Xids have their own thread.
                current_enough = query == "xid" or not gpu.stale
                success.add_metric(_labels(gpu, query), int(status == "ok" and current_enough))
    yield from (info, health, age, success)


def _readings(gpus: list[GpuState]) -> Iterator[Metric]:
    for name, help, fields, divisor in _READINGS:
        by_labels: dict[tuple[str, ...], str]
        if isinstance(fields, str):
            family, by_labels = _family(name, help), {(): fields}
        else:
            family, by_labels = _family(name, help, "kind"), {(kind,): field for kind, field in fields.items()}
        for gpu in gpus:
            for labels, field in by_labels.items():
                if field in gpu.values:
                    family.add_metric(_labels(gpu, *labels), gpu.values[field] / divisor)
        yield family

    throttled = _family("throttled", "1 while the clocks are held down for this reason.", "reason")
    for gpu in gpus:
        if "throttle_reasons" in gpu.values:
            for reason in THROTTLE_REASONS:
                throttled.add_metric(_labels(gpu, reason), int(reason in gpu.values["throttle_reasons"]))
    yield throttled


def _xids(gpus: list[GpuState]) -> Iterator[Metric]:
    counts = _family("xid_errors_total", "Xid events since the watch began.", "kind")
    codes = _family("last_xid", "The code of the newest Xid.", "kind")
    # increase() misses an Xid that comes before the first scrape; a timestamp does not.
    times = _family("last_xid_timestamp_seconds", "When the newest Xid was seen.", "kind")
    for gpu in gpus:
        if gpu.queries.get("xid") == "ok" or gpu.last_xids:
            for kind, count in gpu.xid_counts.items():
                counts.add_metric(_labels(gpu, kind), count)
        for kind, event in gpu.last_xids.items():
            codes.add_metric(_labels(gpu, kind), event.code)
            times.add_metric(_labels(gpu, kind), event.time)
    yield from (counts, codes, times)
