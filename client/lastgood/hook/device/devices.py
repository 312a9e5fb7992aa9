"""The one interface through which the hook touches a device. Only `read` waits for it."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from lastgood.records import recording
from lastgood.tensors.cuda_state import waiting_allowed
from lastgood.tensors.torch_private import foreach_copy

_NUMBERS = 64  # as many as fit in the smallest block of CUDA memory


class RankDevice(Protocol):
    """A rank's device.

    Work is queued behind the step's own kernels, so a commit word that has landed vouches for all before it.
    """

    bytes_per_second: float  # for the part of a copy's cost that the host cannot time

    def describe(self) -> recording.Device: ...

    def holds(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor's values lag behind the host, and may be read through `copy` only."""

    def share(self, pages: torch.Tensor) -> bool:
        """Prepares mapped host pages as a target of `copy`. Once per file, never per step."""

    def unshare(self, pages: torch.Tensor) -> None: ...

    def staging(self, size: int) -> torch.Tensor:
        """Makes zeroed private bytes that `copy` accepts, for when `share` is refused."""

    def scratch(self, count: int) -> torch.Tensor:
        """Makes float64 cells on the device itself."""

    def copy(self, targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None: ...

    def commit(self, words: torch.Tensor, position: int, value: float) -> None:
        """Sets one float64 cell, after everything that is queued so far."""

    def rng_state(self) -> bytes: ...

    def is_idle(self) -> bool:
        """Whether all that is queued has run, so that `read` would not wait."""

    def read(self, values: torch.Tensor) -> list[float]:
        """Waits for all that is queued."""


class CpuDevice:
    bytes_per_second = 30e9

    def describe(self) -> recording.Device:
        return recording.Device()

    def holds(self, tensor: torch.Tensor) -> bool:
        return False

    def share(self, pages: torch.Tensor) -> bool:
        return True

    def unshare(self, pages: torch.Tensor) -> None:
        pass

    def staging(self, size: int) -> torch.Tensor:
        return torch.zeros(size, dtype=torch.uint8)

    def scratch(self, count: int) -> torch.Tensor:
        return torch.zeros(count, dtype=torch.float64, device="cpu")

    def copy(self, targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
        foreach_copy(targets, sources)

    def commit(self, words: torch.Tensor, position: int, value: float) -> None:
        words.numpy()[position] = value

    def rng_state(self) -> bytes:
        return b""

    def is_idle(self) -> bool:
        return True

    def read(self, values: torch.Tensor) -> list[float]:
        return values.tolist()


class CudaDevice:
    """A GPU. All work goes on the caller's current stream, the only one that sees the step's weights."""

    bytes_per_second = 10e9

    def __init__(self, device: torch.device, cuda: Any = torch.cuda) -> None:
        self._device = device
        self._cuda = cuda
        # For each file, a first number and those that follow it, so that a step's commit word needs no kernel.
        self._numbers: dict[int, tuple[float, torch.Tensor]] = {}

    def describe(self) -> recording.Device:
        every = [self._cuda.get_device_properties(index) for index in range(self._cuda.device_count())]  # no contexts
        uuids = [
            f"{'MIG' if 'MIG' in each.name else 'GPU'}-{each.uuid}" if hasattr(each, "uuid") else None for each in every
        ]
        return recording.Device(
            type="cuda",
            index=self._device.index,
            count=len(every),
            name=every[self._device.index].name,
            uuid=uuids.pop(self._device.index),
            others=list(filter(None, uuids)) or None,
        )

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.device == self._device

    def share(self, pages: torch.Tensor) -> bool:
        with self._cuda.device(self._device):  # or the call would open a context on GPU 0
            if int(self._cuda.cudart().cudaHostRegister(pages.data_ptr(), pages.nbytes, 0)) == 0:
                return True
        self._consume_error()
        return False

    def unshare(self, pages: torch.Tensor) -> None:
        self._numbers.pop(pages.data_ptr(), None)
        with self._cuda.device(self._device):
            if int(self._cuda.cudart().cudaHostUnregister(pages.data_ptr())) != 0:
                self._consume_error()

    def _consume_error(self) -> None:
        """A refused call stays in CUDA's last-error slot, where the script's next kernel launch would trip on it."""
        try:
            torch.ones(1, device=self._device)
        except RuntimeError:
            torch.ones(1, device=self._device)  # raises again only if the device has really failed

    def staging(self, size: int) -> torch.Tensor:
        with self._cuda.device(self._device):
            return torch.zeros(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def scratch(self, count: int) -> torch.Tensor:
        return torch.zeros(count, dtype=torch.float64, device=self._device)

    def copy(self, targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
        foreach_copy(targets, sources, non_blocking=True)

    def commit(self, words: torch.Tensor, position: int, value: float) -> None:
        first, numbers = self._numbers.get(file := words.data_ptr(), (math.inf, words))
        if not 0 <= (offset := value - first) < _NUMBERS or offset % 1:
            numbers, offset = torch.arange(value, value + _NUMBERS, dtype=torch.float64, device=self._device), 0
            self._numbers[file] = value, numbers
        words[position].copy_(numbers[int(offset)], non_blocking=True)

    def rng_state(self) -> bytes:
        return self._cuda.get_rng_state(self._device).numpy().tobytes()  # a seed and an offset, kept on the host

    def is_idle(self) -> bool:
        return self._cuda.current_stream(self._device).query()

    def read(self, values: torch.Tensor) -> list[float]:
        with waiting_allowed():
            return values.tolist()


def describe_current_gpu() -> recording.Device | None:
    """None if the script has not started CUDA."""
    if not torch.cuda.is_initialized():
        return None
    return CudaDevice(torch.device("cuda", torch.cuda.current_device())).describe()


def device_for(tensor: torch.Tensor) -> RankDevice | None:
    return CudaDevice(tensor.device) if tensor.is_cuda else None


def unreadable_type(weights: list[torch.Tensor]) -> str | None:
    """The kind of accelerator that holds these weights, if it is not CUDA. A tensor on `meta` has no values at all."""
    return next((each.device.type for each in weights if not (each.is_cpu or each.is_cuda or each.is_meta)), None)
