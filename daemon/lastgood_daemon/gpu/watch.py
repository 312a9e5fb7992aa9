"""The node's GPUs, as the rest of the daemon sees them."""

import threading
import time
from dataclasses import dataclass

from lastgood.faults.xids import classify
from lastgood.records.gpus import GpuHistory, GpuStatus, GpuSummary, Telemetry, Xid
from lastgood.system.text import plural
from lastgood_daemon.gpu import nvml
from lastgood_daemon.gpu.device import HISTORY_SECONDS, NvmlDevice
from lastgood_daemon.gpu.health import assess, weigh
from lastgood_daemon.gpu.poller import Poller
from lastgood_daemon.gpu.state import GpuFaults, GpuState

STOP_SECONDS = 1.0
RETRY_INTERVALS = 15


@dataclass(frozen=True)
class NvmlStatus:
    driver: str | None = None  # set while NVML is up
    problem: str | None = None
    installed: bool = True  # False on a node without an NVIDIA driver, where NVML being down is no fault


class GpuWatch:
    """Samples every GPU in the background. Thread-safe; no method calls NVML or waits for it without a limit.

    `since` is always a Unix time. A watch is started once. GPUs are listed when NVML comes up, and Xids from
    before then are not seen.
    """

    def __init__(self, interval: float = 2.0) -> None:
        if not interval > 0:
            raise ValueError(f"the GPU sampling interval must be positive, not {interval}")
        self._interval = interval
        # Only the supervising thread writes these two, and it replaces them whole.
        self._status = NvmlStatus(problem="the watch has not been started")
        self._devices: tuple[NvmlDevice, ...] = ()
        self._tried = threading.Event()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._supervise, name="lastgood-nvml", daemon=True)

    def start(self) -> None:
        self._status = NvmlStatus(problem="NVML has not answered yet")
        self._thread.start()

    def stop(self) -> None:
        """Returns within a second. A thread that is stuck in the driver is left behind."""
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join(STOP_SECONDS)

    def wait_started(self, timeout: float) -> bool:
        """Whether start-up has an outcome: every GPU was read once, or NVML is known to be unavailable."""
        deadline = time.monotonic() + timeout
        return self._tried.wait(timeout) and all(poller.wait(1, deadline) for poller in self._pollers())

    def refresh(self, timeout: float) -> None:
        """Reads every GPU and its queued Xids now, and waits at most `timeout` seconds for that."""
        deadline = time.monotonic() + timeout
        for poller, run in [(poller, poller.request()) for poller in self._pollers()]:
            poller.wait(run, deadline)

    def status(self) -> NvmlStatus:
        return self._status

    def states(self) -> list[GpuState]:
        return [device.state() for device in self._devices]

    def describe(self) -> str:
        status, count = self._status, len(self._devices)
        if status.driver is None:
            return f"GPUs are not watched: {status.problem}"
        return f"{plural(count, 'GPU')} watched, driver {status.driver}"

    def latest(self) -> list[GpuStatus]:
        return [GpuStatus(**vars(_summary(gpu)), **vars(gpu.readings)) for gpu in self.states()]

    def history(self, since: float) -> Telemetry:
        """The telemetry from `since` on. Samples go back ten minutes at most."""
        oldest = max(since, time.time() - HISTORY_SECONDS)
        gpus, xids = [], []
        for device in self._devices:
            gpu, (samples, events) = device.state(), device.past()
            gpus.append(GpuHistory(**vars(_summary(gpu)), samples=[s for s in samples if s.time >= oldest]))
            for event in events:
                if event.time >= since:
                    kind, meaning = classify(event.code)
                    xids.append(Xid(**vars(event), uuid=gpu.uuid, index=gpu.index, kind=kind, meaning=meaning))
        xids.sort(key=lambda xid: xid.time)
        return Telemetry(status=self.describe(), driver=self._status.driver, gpus=gpus, xids=xids)

    def faults(self, uuid: str | None, since: float) -> GpuFaults:
        """What speaks against one GPU, or against any of the node's if `uuid` is None. `refresh` first."""
        return weigh(self.states(), uuid, since)

    def _pollers(self) -> list[Poller]:
        return [poller for device in self._devices for poller in device.pollers]

    def _supervise(self) -> None:
        # At boot the daemon may be up before the driver is.
        while not self._connect():
            self._tried.set()
            if self._stopping.wait(RETRY_INTERVALS * self._interval):
                return
        for poller in self._pollers():
            poller.start()
        self._tried.set()
        self._stopping.wait()
        self._status = NvmlStatus(problem="the watch was stopped")
        for poller in self._pollers():
            poller.stop()
        for device in self._devices:
            device.close()
        nvml.shut_down()

    def _connect(self) -> bool:
        try:
            driver, count = nvml.initialise()
        except Exception as error:
            missing = nvml.is_missing_library(error)
            problem = "NVML library not found" if missing else f"NVML did not start: {error}"
            self._status = NvmlStatus(problem=problem, installed=not missing)
            return False
        self._devices = tuple(NvmlDevice(index, driver, self._interval) for index in range(count))
        self._status = NvmlStatus(driver=driver)
        return True


def _summary(gpu: GpuState) -> GpuSummary:
    health, reasons = assess(gpu, time.time())
    return GpuSummary(
        uuid=gpu.uuid,
        index=gpu.index,
        name=gpu.name,
        mig_uuids=gpu.mig_uuids,
        health=health,
        reasons=reasons,
        age_seconds=round(gpu.age, 3),
        queries={**gpu.queries},
    )
