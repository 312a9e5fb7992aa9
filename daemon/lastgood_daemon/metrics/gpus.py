"""The GPUs as Prometheus metrics."""

import time
from collections.abc import Iterator

from prometheus_client import core
from prometheus_client.registry import Collector

from lastgood_daemon.gpu.health import assess
from lastgood_daemon.gpu.state import HEALTH_STATES, THROTTLE_REASONS, GpuState
from lastgood_daemon.gpu.watch import GpuWatch, NvmlStatus
from lastgood_daemon.metrics.table import COUNTER, GAUGE, Metric, export


class GpuCollector(Collector):
    """Exports the watch's last data, so a scrape never waits for the driver."""

    def __init__(self, watch: GpuWatch) -> None:
        self._watch = watch

    def collect(self) -> Iterator[core.Metric]:
        yield from export(_OF_NVML, (), {(): self._watch.status()})
        yield from export(_OF_GPU, ("gpu", "UUID"), {(str(g.index), g.uuid or ""): g for g in self._watch.states()})


def _ratio(percent: float | None) -> float | None:
    return None if percent is None else percent / 100


def _health(gpu: GpuState) -> dict[str, bool]:
    current, _reasons = assess(gpu, time.time())
    return {state: state == current for state in HEALTH_STATES}


def _successes(gpu: GpuState) -> dict[str, bool]:
    """Whether each query works. Those behind a stuck one do not, but Xids have their own thread."""
    supported = ((query, status) for query, status in gpu.queries.items() if status != "unsupported")
    return {query: status == "ok" and (query == "xid" or not gpu.stale) for query, status in supported}


def _throttles(gpu: GpuState) -> dict[str, bool] | None:
    reasons = gpu.readings.throttle_reasons
    return None if reasons is None else {reason: reason in reasons for reason in THROTTLE_REASONS}


# fmt: off
_OF_NVML: tuple[Metric[NvmlStatus], ...] = (
    Metric(GAUGE, "nvml_up", "1 if NVML has started.", lambda nvml: nvml.driver is not None),
    Metric(GAUGE, "nvml_installed", "0 if there is no NVML library.", lambda nvml: nvml.installed),
)
_OF_GPU: tuple[Metric[GpuState], ...] = (
    Metric(GAUGE, "gpu_info", "The GPU's model and driver.", lambda gpu: {(gpu.name or "", gpu.driver): 1},
           ("modelName", "driver")),
    Metric(GAUGE, "gpu_health", "1 for the state that the GPU is in.", _health, ("state",)),
    Metric(GAUGE, "gpu_sample_age_seconds", "Time since the last whole sample.", lambda gpu: gpu.age),
    Metric(GAUGE, "gpu_query_success", "0 if a query fails or hangs; absent if it is unsupported.", _successes,
           ("query",)),
    Metric(GAUGE, "gpu_utilization_ratio", "Share of the time that a kernel ran.",
           lambda gpu: _ratio(gpu.readings.utilization)),
    Metric(GAUGE, "gpu_memory_utilization_ratio", "Share of the time that memory was accessed.",
           lambda gpu: _ratio(gpu.readings.memory_utilization)),
    Metric(GAUGE, "gpu_memory_used_bytes", "Memory in use.", lambda gpu: gpu.readings.memory_used),
    Metric(GAUGE, "gpu_memory_total_bytes", "Memory installed.", lambda gpu: gpu.readings.memory_total),
    Metric(GAUGE, "gpu_temperature_celsius", "Core temperature.", lambda gpu: gpu.readings.temperature),
    Metric(GAUGE, "gpu_power_watts", "Power draw.", lambda gpu: gpu.readings.power),
    Metric(GAUGE, "gpu_power_limit_watts", "Power limit in force.", lambda gpu: gpu.readings.power_limit),
    Metric(COUNTER, "gpu_ecc_errors", "ECC errors since the driver loaded.",
           lambda gpu: {"corrected": gpu.readings.ecc_corrected, "uncorrected": gpu.readings.ecc_uncorrected},
           ("kind",)),
    Metric(COUNTER, "gpu_remapped_rows", "Memory rows remapped, by the kind of error that caused it.",
           lambda gpu: {"corrected": gpu.readings.remapped_rows_corrected,
                        "uncorrected": gpu.readings.remapped_rows_uncorrected}, ("kind",)),
    Metric(GAUGE, "gpu_remap_pending", "1 if a row remap waits for a reset.", lambda gpu: gpu.readings.remap_pending),
    Metric(GAUGE, "gpu_remap_failed", "1 if a row could not be remapped.", lambda gpu: gpu.readings.remap_failed),
    Metric(GAUGE, "gpu_recovery_action", "1 for what the driver asks for, such as a reset.",
           lambda gpu: {gpu.readings.recovery_action: 1} if gpu.readings.recovery_action else None, ("action",)),
    Metric(GAUGE, "gpu_nvlinks_active", "NVLinks that are up.", lambda gpu: gpu.readings.nvlinks_active),
    Metric(COUNTER, "gpu_nvlink_errors", "Errors over all active NVLinks.",
           lambda gpu: {"replay": gpu.readings.nvlink_replay_errors, "recovery": gpu.readings.nvlink_recovery_errors,
                        "crc": gpu.readings.nvlink_crc_errors}, ("kind",)),
    Metric(COUNTER, "gpu_pcie_replays", "PCIe packets sent again.", lambda gpu: gpu.readings.pcie_replays),
    Metric(GAUGE, "gpu_throttled", "1 while the clocks are held down for this reason.", _throttles, ("reason",)),
    Metric(COUNTER, "gpu_xid_errors", "Xid events since the watch began.",
           lambda gpu: gpu.xid_counts if gpu.queries.get("xid") == "ok" or gpu.last_xids else None, ("kind",)),
    Metric(GAUGE, "gpu_last_xid", "The code of the newest Xid.",
           lambda gpu: {kind: event.code for kind, event in gpu.last_xids.items()}, ("kind",)),
    # increase() misses an Xid that comes before the first scrape; a timestamp does not.
    Metric(GAUGE, "gpu_last_xid_timestamp_seconds", "When the newest Xid was seen.",
           lambda gpu: {kind: event.time for kind, event in gpu.last_xids.items()}, ("kind",)),
)
# fmt: on
