"""Whether a GPU is well, and whether it is to blame for a fault: pure functions of plain data."""

from collections.abc import Iterable

from lastgood.faults.xids import CONTAINED_ERROR, classify
from lastgood.records.gpus import GpuReadings
from lastgood_daemon.gpu.state import GpuFaults, GpuState, Health, Symptom, Values, XidEvent

WARNING_SECONDS = 600.0
CONTAINED_SECONDS = 30.0  # from a contained error's Xid until the counters have shown it

# A rise in one of these is a symptom. Corrected ECC errors and link replays are routine, and only exported.
_RISES = {
    "ecc_uncorrected": (True, "new uncorrectable ECC error"),
    "remapped_rows_uncorrected": (True, "row remapped after an uncorrectable error"),
    "remap_failed": (True, "row remapping failed"),
    "nvlink_recovery_errors": (False, "an NVLink had to recover"),
}
_PROTECTIVE_THROTTLES = ("hardware_slowdown", "hardware_thermal", "power_brake")
_MEMORY_ERRORS = {_RISES[name][1] for name in ("ecc_uncorrected", "remapped_rows_uncorrected")}
# After these the GPU cannot work. After "drain and reset" it takes no new jobs, but those that run are unharmed.
_STOPPING_ACTIONS = ("GPU reset", "node reboot", "bus reset", "system reboot")
_FAILING_ACTIONS = (*_STOPPING_ACTIONS, "drain and reset")


def symptoms_between(before: Values, after: Values, time: float) -> list[Symptom]:
    """What changed for the worse. A first reading is only a baseline: its errors may be months old."""
    both = before.keys() & after.keys()
    found = [
        Symptom(time, certain, text)
        for name, (certain, text) in _RISES.items()
        if name in both and after[name] > before[name]
    ]
    if "nvlinks_active" in both and after["nvlinks_active"] < before["nvlinks_active"]:
        found.append(Symptom(time, False, "an NVLink went down"))
    if "recovery_action" in both and (action := after["recovery_action"]) not in ("none", before["recovery_action"]):
        found.append(Symptom(time, action in _STOPPING_ACTIONS, _asks_for(action)))
    return found


def allowing_for_containment(symptom: Symptom, xids: Iterable[XidEvent]) -> Symptom:
    """A memory error that the driver contained ends one process, and leaves the GPU fit for the next."""
    if symptom.text in _MEMORY_ERRORS and any(
        xid.code == CONTAINED_ERROR and symptom.time - xid.time <= CONTAINED_SECONDS for xid in xids
    ):
        return Symptom(symptom.time, False, f"{symptom.text}, which was contained")
    return symptom


def symptom_of(event: XidEvent) -> Symptom | None:
    kind, meaning = classify(event.code)
    if kind == "application":
        return None
    return Symptom(event.time, kind == "hardware", f"Xid {event.code} ({meaning})")


def same_uuid(a: str, b: str) -> bool:
    """Compares UUIDs from NVML, which have a prefix, and from torch, which have none."""
    a, b = (uuid.strip().lower().removeprefix("gpu-").removeprefix("mig-") for uuid in (a, b))
    return a == b


def weigh(gpus: Iterable[GpuState], uuid: str | None, since: float) -> GpuFaults:
    """The evidence against one GPU, or against any if `uuid` is None. A MIG instance answers for its GPU."""
    proofs: list[str] = []
    hints: list[str] = []
    for gpu in gpus:
        if uuid is not None and not any(own and same_uuid(own, uuid) for own in (gpu.uuid, *gpu.mig_uuids)):
            continue
        recent = [symptom for symptom in gpu.symptoms if symptom.time >= since]
        certain = [symptom.text for symptom in recent if symptom.certain]
        doubtful = [symptom.text for symptom in recent if not symptom.certain]
        if gpu.lost and gpu.lost not in certain:
            certain.append(gpu.lost)
        if gpu.readings.remap_failed and not certain:
            doubtful.append("row remapping failed earlier")
        doubtful += [text for text in _recovery(gpu) if text not in certain + doubtful]
        proofs += [f"GPU {gpu.index}: {text}" for text in certain]
        hints += [f"GPU {gpu.index}: {text}" for text in doubtful + _hangs(gpu)]
    return GpuFaults(failed=bool(proofs), suspect=bool(hints) and not proofs, reasons=proofs + hints)


def assess(gpu: GpuState, now: float) -> tuple[Health, list[str]]:
    """A GPU's health, with the reasons. It stays failed until the watch restarts, which a GPU reset requires."""
    failures = [symptom.text for symptom in gpu.symptoms if symptom.certain]
    if gpu.lost:
        failures.append(gpu.lost)
    if gpu.readings.remap_failed:
        failures.append("row remapping failed")
    if gpu.readings.recovery_action in _FAILING_ACTIONS:
        failures += _recovery(gpu)
    if failures:
        return "failed", list(dict.fromkeys(failures))

    warnings, blind_spots = _warnings(gpu, now), _unreadable(gpu)
    if warnings:
        return "warning", warnings + blind_spots
    return ("unknown", blind_spots) if blind_spots else ("ok", [])


def _warnings(gpu: GpuState, now: float) -> list[str]:
    warnings = [symptom.text for symptom in gpu.symptoms if now - symptom.time <= WARNING_SECONDS]
    warnings += [text for text in _recovery(gpu) if text not in warnings]
    if gpu.readings.ecc_uncorrected:
        warnings.append("uncorrectable ECC errors since the driver loaded")
    if gpu.readings.remap_pending:
        warnings.append("a row remap waits for a reset")
    throttles = gpu.readings.throttle_reasons or ()
    return warnings + [f"throttled: {reason}" for reason in _PROTECTIVE_THROTTLES if reason in throttles]


def _recovery(gpu: GpuState) -> list[str]:
    action = gpu.readings.recovery_action
    return [_asks_for(action)] if action and action != "none" else []


def _asks_for(action: str) -> str:
    return f"the driver asks for recovery: {action}"


def _unreadable(gpu: GpuState) -> list[str]:
    spots = _hangs(gpu) + [f"the {query} query fails" for query, status in gpu.queries.items() if status == "error"]
    if spots:
        return spots
    if gpu.stale or gpu.readings == GpuReadings():
        return ["no recent sample"]
    # Consumer cards have no ECC, which is fine while Xids can tell of a fault.
    if gpu.queries.get("ecc") != "ok" and gpu.queries.get("xid") != "ok":
        return ["neither ECC counts nor Xid events can be read"]
    return []


def _hangs(gpu: GpuState) -> list[str]:
    return [
        f"the driver does not answer the {query} query" for query, status in gpu.queries.items() if status == "hung"
    ]
