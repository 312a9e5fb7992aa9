"""The hook's own CUDA device, on a simulated GPU that runs only as far as the test lets it."""

import contextlib
import importlib

import torch

from lastgood.hook.device.devices import CudaDevice

ERROR = "CUDA error: device-side assert triggered"


class HeldDevice(CudaDevice):
    def __init__(self, shares=True):
        super().__init__(torch.device("cuda", 0))
        self.runtime, self._shares = importlib.import_module("simulated_gpu.runtime"), shares
        torch.ones(1, device="cuda").item()
        self._usual_lag, self.runtime.lag.value, self.runtime.is_held.value = self.runtime.lag.value, 1 << 40, 1
        self.waits = 0  # through `read`
        self._excused, self._step_ends, self._fault = self.runtime.waits.value, [], 1 << 62

    def close(self):
        self.runtime.library.sim_reset()
        self.runtime.lag.value, self.runtime.is_held.value = self._usual_lag, 0

    @property
    def other_waits(self):
        return self.runtime.waits.value - self._excused

    @contextlib.contextmanager
    def excusing_waits(self):
        before = self.other_waits
        try:
            yield
        finally:
            self._excused = self.runtime.waits.value - before

    def peek(self, tensor):
        """What it will hold once the device has got there."""
        return self.runtime.host_view(tensor.detach()).clone()

    def next_step(self, lag):
        """The host has queued a whole step; the device finishes all but the last `lag`, or stops before its fault."""
        self._step_ends.append(self.runtime.launched.value)
        if len(self._step_ends) > lag:
            self.runtime.run_until(min(self._step_ends[-1 - lag], self._fault))

    def finish(self):
        """From now on, every call fails if a fault was queued."""
        self.runtime.run_until(self.runtime.launched.value)

    def fault_here(self):
        self._fault = self.runtime.launched.value
        self.runtime.fail_assert("Test.cu:1: kernel", "false")

    def share(self, pages):
        return self._shares and super().share(pages)

    def read(self, values):
        self.waits += 1
        with self.excusing_waits():
            return super().read(values)
