import ctypes.util
import json
import os
import subprocess
import sys
import time

import pynvml
import pytest

from lastgood.records.codec import to_json
from lastgood.records.gpus import GpuReadings
from lastgood_daemon.gpu.device import MAX_XIDS
from lastgood_daemon.gpu.state import GpuFaults
from lastgood_daemon.gpu.watch import GpuWatch
from tests.support.monitoring import eventually

HAS_NVML = ctypes.util.find_library("nvidia-ml") is not None
DESCRIBE = """
from lastgood_daemon.gpu.watch import GpuWatch
watch = GpuWatch()
watch.start()
watch.wait_started({timeout})
print(watch.describe())
watch.stop()
"""


def describe_in_subprocess(env, timeout=30):
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **env}
    command = [sys.executable, "-c", DESCRIBE.format(timeout=timeout)]
    return subprocess.run(command, env=env, capture_output=True, text=True, check=True, timeout=60).stdout.strip()


def healths(watch):
    return [gpu["health"] for gpu in to_json(watch.latest())]


def test_reads_every_value_of_each_gpu(fake, start):
    numeric = [name for name in vars(GpuReadings()) if name not in ("throttle_reasons", "recovery_action", "processes")]
    values = {name: number for number, name in enumerate(numeric, 1)}
    values |= {"power": 123.456, "remap_pending": True, "remap_failed": False, "nvlinks_active": 3}
    fake.set(1, throttle_bits=0x01 | 0x04 | 0x40, **values)
    watch = start()

    first, second = json.loads(json.dumps(to_json(watch.latest()), allow_nan=False))
    assert watch.describe() == "2 GPUs watched, driver 580.1"
    assert (first["uuid"], first["index"], first["name"]) == (fake.uuids[0], 0, "NVIDIA H100 80GB HBM3")
    assert (first["health"], first["memory_used"]) == ("ok", 60 << 30)
    assert {name: second[name] for name in values} == values
    assert second["throttle_reasons"] == ["power_cap", "hardware_thermal"]
    assert second["health"] == "warning"


def test_falls_back_to_the_calls_of_older_drivers(fake, start):
    fake.fail("nvmlDeviceGetFieldValues", pynvml.NVML_ERROR_NOT_SUPPORTED)
    fake.fail("nvmlDeviceGetCurrentClocksEventReasons", pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
    fake.set(0, nvlink_crc_errors=7, throttle_bits=4)
    gpu = to_json(start().latest())[0]
    assert (gpu["nvlink_crc_errors"], gpu["throttle_reasons"], gpu["health"]) == (7, ["power_cap"], "ok")


@pytest.mark.parametrize(
    ("code", "failed", "suspect", "health"),
    [
        (79, True, False, "failed"),
        (48, True, False, "failed"),
        (144, False, True, "warning"),
        (12345, False, True, "warning"),
        (31, False, False, "ok"),
        (43, False, False, "ok"),
    ],
)
def test_an_xid_counts_against_its_own_gpu_by_its_kind(fake, start, code, failed, suspect, health):
    watch = start()
    fake.xid(1, code)
    watch.refresh(30)
    evidence = watch.faults(fake.uuids[1], 0)
    assert (evidence.failed, evidence.suspect) == (failed, suspect)
    assert watch.faults(None, 0) == evidence
    assert watch.faults(fake.uuids[0], 0) == GpuFaults()
    assert watch.faults(fake.uuids[1], time.time()) == GpuFaults()
    assert healths(watch) == ["ok", health]


def test_a_storm_of_application_xids_is_bounded_and_hides_no_hardware_xid(fake, start):
    watch = start()
    for code in [48] + [13] * (MAX_XIDS + 20):
        fake.xid(0, code)
    watch.refresh(30)
    watch.refresh(30)
    assert [xid["code"] for xid in to_json(watch.history(0))["xids"]] == [13] * MAX_XIDS
    assert watch.faults(fake.uuids[0], 0).reasons == ["GPU 0: Xid 48 (double-bit ECC error)"]


def test_only_a_new_uncorrectable_ecc_error_is_evidence_even_across_a_failed_query(fake, start):
    fake.set(0, ecc_uncorrected=2)
    watch = start()
    assert (healths(watch), watch.faults(None, 0)) == (["warning", "ok"], GpuFaults())

    fake.fail("nvmlDeviceGetTotalEccErrors", pynvml.NVML_ERROR_UNKNOWN)
    watch.refresh(30)
    fake.release()
    fake.set(0, ecc_uncorrected=3)
    fake.set(1, ecc_corrected=50)
    watch.refresh(30)
    assert watch.faults(None, 0) == GpuFaults(True, False, ["GPU 0: new uncorrectable ECC error"])
    assert healths(watch) == ["failed", "ok"]


def test_a_lost_gpu_keeps_its_identity_and_has_no_values(fake, start):
    watch = start()
    fake.lose(0)
    watch.refresh(30)
    gpu = to_json(watch.latest())[0]
    assert (gpu["uuid"], gpu["health"], gpu["temperature"]) == (fake.uuids[0], "failed", None)
    assert watch.faults(fake.uuids[0], time.time() + 5) == GpuFaults(True, False, ["GPU 0: lost from the bus"])


def test_a_gpu_lost_before_the_start_is_listed(fake, start):
    fake.lose(0)
    assert [(gpu["uuid"], gpu["health"]) for gpu in to_json(start().latest())] == [
        (None, "failed"),
        (fake.uuids[1], "ok"),
    ]


def test_uuids_match_without_a_prefix_and_through_mig(fake, start):
    fake.set(1, mig_uuid="MIG-5e5e5e5e-0000-4000-8000-000000000001")
    watch = start()
    fake.xid(1, 95)
    watch.refresh(30)
    for uuid in (fake.uuids[1][4:], "MIG-5e5e5e5e-0000-4000-8000-000000000001", "5E5E5E5E-0000-4000-8000-000000000001"):
        assert watch.faults(uuid, 0).failed
    assert watch.faults("GPU-of-another-node", 0) == GpuFaults()


def test_no_data_differs_from_an_error(fake, start):
    fake.fail("nvmlDeviceGetPowerUsage", pynvml.NVML_ERROR_NOT_SUPPORTED, gpu=0)
    fake.fail("nvmlDeviceGetPowerUsage", pynvml.NVML_ERROR_UNKNOWN, gpu=1)
    seen = [
        (gpu["power"], gpu["temperature"], gpu["queries"]["power"], gpu["health"]) for gpu in to_json(start().latest())
    ]
    assert seen == [(None, 61, "unsupported", "ok"), (None, 61, "error", "unknown")]


def test_a_gpu_that_cannot_report_faults_is_not_called_healthy(fake, start):
    fake.fail("nvmlDeviceGetTotalEccErrors", pynvml.NVML_ERROR_NOT_SUPPORTED)
    fake.set(1, event_types=0)
    assert healths(start()) == ["ok", "unknown"]


def test_a_hanging_gpu_starves_neither_the_others_nor_its_own_xids(fake, start):
    watch = start(interval=0.05)
    fake.hang("nvmlDeviceGetTemperature", gpu=0)
    eventually(lambda: to_json(watch.latest())[0]["queries"]["temperature"] == "hung")
    fake.set(1, temperature=70)
    watch.refresh(0.05)
    eventually(
        lambda: (
            [(gpu["health"], gpu["temperature"]) for gpu in to_json(watch.latest())] == [("unknown", None), ("ok", 70)]
        )
    )
    hint = "GPU 0: the driver does not answer the temperature query"
    assert watch.faults(fake.uuids[0], 0) == GpuFaults(False, True, [hint])

    fake.xid(0, 119)
    eventually(lambda: watch.faults(fake.uuids[0], 0).failed)
    watch.stop()
    assert watch.describe() == "GPUs are not watched: the watch was stopped"


def test_a_hanging_init_blocks_no_method_and_is_picked_up_when_it_ends(fake, start):
    fake.hang("nvmlInit")
    watch = start(wait=False)
    assert not watch.wait_started(0.05)
    watch.refresh(30)
    assert watch.describe() == "GPUs are not watched: NVML has not answered yet"
    assert (to_json(watch.latest()), to_json(watch.history(0))["gpus"], watch.faults(None, 0)) == ([], [], GpuFaults())
    fake.release()
    assert watch.wait_started(30)
    assert healths(watch) == ["ok", "ok"]


def test_a_driver_that_loads_late_is_picked_up(fake, start):
    fake.fail("nvmlInit", pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    watch = start(interval=0.02)
    assert watch.describe() == "GPUs are not watched: NVML did not start: Driver Not Loaded"
    fake.release()
    eventually(lambda: healths(watch) == ["ok", "ok"])


def test_history_is_strict_json_and_starts_at_since(fake, start):
    watch = start()
    fake.xid(0, 13)
    watch.refresh(30)
    since = time.time()
    fake.xid(1, 74)
    for temperature in (70, 80):
        fake.set(1, temperature=temperature)
        watch.refresh(30)

    history = to_json(watch.history(since))
    assert json.loads(json.dumps(history, allow_nan=False))["xids"] == history["xids"]
    assert [sample["temperature"] for sample in history["gpus"][1]["samples"]] == [70, 80]
    assert [(xid["uuid"], xid["code"], xid["kind"]) for xid in history["xids"]] == [(fake.uuids[1], 74, "hardware")]


def test_history_drops_samples_after_ten_minutes(start, monkeypatch):
    watch = start()
    later = time.time() + 601
    monkeypatch.setattr(time, "time", lambda: later)
    watch.refresh(30)
    assert [sample["time"] for sample in to_json(watch.history(0))["gpus"][0]["samples"]] == [later]


def test_a_subprocess_loads_the_double_and_exits_despite_a_stuck_call(fake):
    assert describe_in_subprocess(fake.env) == "2 GPUs watched, driver 580.1"
    fake.hang("nvmlInit")
    assert describe_in_subprocess(fake.env, timeout=0.1) == "GPUs are not watched: NVML has not answered yet"


@pytest.mark.skipif(HAS_NVML, reason="this machine has an NVIDIA driver")
def test_says_so_when_there_is_no_library():
    assert describe_in_subprocess({}) == "GPUs are not watched: NVML library not found"


def test_rejects_an_interval_that_would_spin():
    with pytest.raises(ValueError, match="must be positive"):
        GpuWatch(0)


@pytest.mark.gpu
def test_real_nvml_agrees_with_torch():
    torch = pytest.importorskip("torch")
    uuid = str(torch.cuda.get_device_properties(0).uuid)
    watch = GpuWatch()
    watch.start()
    try:
        assert watch.wait_started(120), watch.describe()
        held = torch.ones(1 << 28, dtype=torch.uint8, device="cuda")
        watch.refresh(60)
        (gpu,) = [
            gpu
            for gpu in to_json(watch.latest())
            if any(own.endswith(uuid) for own in [gpu["uuid"], *gpu["mig_uuids"]])
        ]
        assert set(gpu["queries"].values()) <= {"ok", "unsupported"}, gpu
        assert 0 < gpu["temperature"] < 120
        assert gpu["mig_uuids"] or held.numel() <= gpu["memory_used"] <= gpu["memory_total"]
        assert not watch.faults(uuid, 0).failed
        json.dumps(to_json(watch.history(0)), allow_nan=False)
    finally:
        watch.stop()
