"""Every call into pynvml. Any of them may block for good, so the daemon calls them only from background threads."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pynvml

from lastgood_daemon.gpu.state import RECOVERY_ACTIONS, THROTTLE_REASONS, Values

Handle = Any

# An older pynvml lacks a function with AttributeError, and an older driver with FunctionNotFound.
_UNSUPPORTED = (
    AttributeError,
    pynvml.NVMLError_FunctionNotFound,
    pynvml.NVMLError_NoPermission,
    pynvml.NVMLError_NotSupported,
)
# Blackwell dropped fields 161 to 163, and counts recoveries in 215.
_NVLINK_FIELDS = {161: "replay", 162: "recovery", 163: "crc", 215: "recovery"}
_NVLINK_COUNTERS = {0: "replay", 1: "recovery", 2: "crc", 3: "crc"}
_RECOVERY_ACTION_FIELD = 230  # an older pynvml has no name for it, but passes the number on


def is_unsupported(error: Exception) -> bool:
    return isinstance(error, _UNSUPPORTED)


def is_missing_library(error: Exception) -> bool:
    return isinstance(error, pynvml.NVMLError_LibraryNotFound)


def loss_in(error: Exception) -> str | None:
    """Why the GPU is unusable, if that is what the error says."""
    if isinstance(error, pynvml.NVMLError_GpuIsLost):
        return "lost from the bus"
    return "needs a reset" if isinstance(error, pynvml.NVMLError_ResetRequired) else None


def initialise() -> tuple[str, int]:
    """The driver's version and the number of GPUs. On success, pair it with `shut_down`."""
    pynvml.nvmlInit()
    try:
        return _text(pynvml.nvmlSystemGetDriverVersion()), pynvml.nvmlDeviceGetCount()
    except Exception:
        shut_down()
        raise


def shut_down() -> None:
    with suppress(pynvml.NVMLError):
        pynvml.nvmlShutdown()


def handle_of(index: int) -> Handle:
    return pynvml.nvmlDeviceGetHandleByIndex(index)


def identity(gpu: Handle) -> Values:
    return {"uuid": _text(pynvml.nvmlDeviceGetUUID(gpu)), "name": _text(pynvml.nvmlDeviceGetName(gpu))}


def subscribe(gpu: Handle) -> Handle:
    """An event set for one GPU's Xids. A shared set would need a UUID from the GPU that has just failed."""
    if not pynvml.nvmlDeviceGetSupportedEventTypes(gpu) & pynvml.nvmlEventTypeXidCriticalError:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    events = pynvml.nvmlEventSetCreate()
    try:
        pynvml.nvmlDeviceRegisterEvents(gpu, pynvml.nvmlEventTypeXidCriticalError, events)
    except Exception:
        unsubscribe(events)
        raise
    return events


def unsubscribe(events: Handle) -> None:
    with suppress(pynvml.NVMLError):
        pynvml.nvmlEventSetFree(events)


def next_xid(events: Handle) -> int | None:
    """The oldest Xid that the driver has queued, if any."""
    try:
        return int(pynvml.nvmlEventSetWait(events, 10).eventData)
    except pynvml.NVMLError_Timeout:
        return None


def _text(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _either(new: Callable[[], Any], old: Callable[[], Any]) -> Any:
    try:
        return new()
    except _UNSUPPORTED:
        return old()


def _ecc(gpu: Handle) -> Values:
    return {
        name: pynvml.nvmlDeviceGetTotalEccErrors(gpu, kind, pynvml.NVML_VOLATILE_ECC)
        for kind, name in enumerate(("ecc_corrected", "ecc_uncorrected"))
    }


def _remapped_rows(gpu: Handle) -> Values:
    corrected, uncorrected, pending, failed = pynvml.nvmlDeviceGetRemappedRows(gpu)
    return {
        "remapped_rows_corrected": corrected,
        "remapped_rows_uncorrected": uncorrected,
        "remap_pending": bool(pending),
        "remap_failed": bool(failed),
    }


def _recovery_action(gpu: Handle) -> Values:
    try:
        (field,) = pynvml.nvmlDeviceGetFieldValues(gpu, [_RECOVERY_ACTION_FIELD])
        if field.nvmlReturn != pynvml.NVML_SUCCESS:
            raise pynvml.NVMLError(field.nvmlReturn)
    except pynvml.NVMLError_InvalidArgument:  # a driver that is older than the field
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED) from None
    action = _number_in(field)
    return {"recovery_action": RECOVERY_ACTIONS.get(action, f"action {action}")}


def _number_in(field: Any) -> int:
    return int(field.value.uiVal if field.valueType == pynvml.NVML_VALUE_TYPE_UNSIGNED_INT else field.value.ullVal)


def _utilization(gpu: Handle) -> Values:
    rates = pynvml.nvmlDeviceGetUtilizationRates(gpu)
    return {"utilization": rates.gpu, "memory_utilization": rates.memory}


def _memory(gpu: Handle) -> Values:
    memory = pynvml.nvmlDeviceGetMemoryInfo(gpu)
    return {"memory_used": memory.used, "memory_total": memory.total}


def _processes(gpu: Handle) -> Values:
    return {"processes": len(pynvml.nvmlDeviceGetComputeRunningProcesses(gpu))}


def _temperature(gpu: Handle) -> Values:
    celsius = _either(lambda: pynvml.nvmlDeviceGetTemperatureV(gpu, 0), lambda: pynvml.nvmlDeviceGetTemperature(gpu, 0))
    return {"temperature": celsius}


def _throttle(gpu: Handle) -> Values:
    bits = _either(
        lambda: pynvml.nvmlDeviceGetCurrentClocksEventReasons(gpu),
        lambda: pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu),
    )
    return {"throttle_reasons": tuple(name for name, bit in THROTTLE_REASONS.items() if bits & bit)}


def _nvlink(gpu: Handle) -> Values:
    states: dict[int, bool] = {}
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        with suppress(pynvml.NVMLError_NotSupported, pynvml.NVMLError_InvalidArgument):  # no such link
            states[link] = bool(pynvml.nvmlDeviceGetNvLinkState(gpu, link))
    if not states:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    active = [link for link, up in states.items() if up]
    values = {"nvlinks_active": len(active)}
    for kind, count in _nvlink_fields(gpu, active) or _nvlink_counters(gpu, active):
        values[f"nvlink_{kind}_errors"] = values.get(f"nvlink_{kind}_errors", 0) + count
    return values


def _nvlink_fields(gpu: Handle, links: list[int]) -> list[tuple[str, int]]:
    if links:
        with suppress(*_UNSUPPORTED, TypeError):  # an older pynvml takes no link with a field
            fields = pynvml.nvmlDeviceGetFieldValues(gpu, [(field, link) for link in links for field in _NVLINK_FIELDS])
            return [
                (_NVLINK_FIELDS[field.fieldId], _number_in(field))
                for field in fields
                if field.nvmlReturn == pynvml.NVML_SUCCESS
            ]
    return []


def _nvlink_counters(gpu: Handle, links: list[int]) -> list[tuple[str, int]]:
    counts = []
    for link in links:
        for counter, kind in _NVLINK_COUNTERS.items():
            with suppress(*_UNSUPPORTED):
                counts.append((kind, pynvml.nvmlDeviceGetNvLinkErrorCounter(gpu, link, counter)))
    return counts


def _mig(gpu: Handle) -> Values:
    uuids = []
    if pynvml.nvmlDeviceGetMigMode(gpu)[0]:
        for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(gpu)):
            with suppress(pynvml.NVMLError_NotFound):  # an empty slot
                uuids.append(_text(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, slot))))
    return {"mig_uuids": tuple(uuids)}


# Those that can prove a fault come first, so that they are read even if a later one hangs.
QUERIES: dict[str, Callable[[Handle], Values]] = {
    "ecc": _ecc,
    "remapped_rows": _remapped_rows,
    "recovery_action": _recovery_action,
    "mig": _mig,
    "utilization": _utilization,
    "memory": _memory,
    "processes": _processes,
    "temperature": _temperature,
    "power": lambda gpu: {"power": pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000},
    "power_limit": lambda gpu: {"power_limit": pynvml.nvmlDeviceGetEnforcedPowerLimit(gpu) / 1000},
    "throttle": _throttle,
    "nvlink": _nvlink,
    "pcie": lambda gpu: {"pcie_replays": pynvml.nvmlDeviceGetPcieReplayCounter(gpu)},
}
