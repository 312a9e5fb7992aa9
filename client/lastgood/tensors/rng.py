"""Reads and restores the global random generators of Python, NumPy and torch, without pickle."""

import math
import random
import struct
import sys
from collections.abc import Callable

import torch

States = dict[str, bytes]  # by generator; empty for one that is not in use
_IDLE_READINGS, _AFTER_PASS = 48, 6  # those of 16 steps, and of 2
_PYTHON = struct.Struct("<625Id")
_NUMPY_TAIL = struct.Struct("<iid")


def _numpy_state() -> bytes:
    """NumPy's state. It is empty if the generator is not loaded, or has been given another algorithm."""
    module = sys.modules.get("numpy.random")
    state = module.get_state(legacy=False) if module and hasattr(module, "get_state") else None
    if not state or state["bit_generator"] != "MT19937":
        return b""
    return state["state"]["key"].tobytes() + _NUMPY_TAIL.pack(state["state"]["pos"], state["has_gauss"], state["gauss"])


def _python_state() -> bytes:
    _, words, spare = random.getstate()
    return _PYTHON.pack(*words, math.nan if spare is None else spare)


def read() -> States:
    """The states of the host's generators."""
    return StateReader().read()


class _SlowGenerator:
    def __init__(self, read: Callable[[], bytes]) -> None:
        self.state, self.due = b"", 0
        self._read, self._unchanged, self._may_idle = read, 0, True

    def refresh(self, now: int) -> None:
        state, was_idle = self._read(), self._unchanged >= _IDLE_READINGS
        self._may_idle &= not (was_idle and state != self.state)
        self._unchanged = self._unchanged + 1 if state == self.state and self._may_idle else 0
        self.state, self.due = state, now + _IDLE_READINGS if self._unchanged >= _IDLE_READINGS else 0

    def wake(self, readings: int) -> None:
        self._unchanged, self.due = min(self._unchanged, _IDLE_READINGS - readings), 0


class StateReader:
    """Reads the states step after step. Python's and NumPy's take long, so an idle one is read only now and then.

    Equal states at both ends of a span show that nothing was drawn in it. If they differ, the readings between them
    were right up to the first draw, and that generator is never again taken for idle.
    """

    def __init__(self) -> None:
        self._slow = self._python, self._numpy = _SlowGenerator(_python_state), _SlowGenerator(_numpy_state)
        self._readings = 0

    def wake(self, *, is_new_loader: bool) -> None:
        """Reads all of them until they are idle again. Call it before a pass, where scripts often seed or shuffle."""
        for generator in self._slow:
            generator.wake(_IDLE_READINGS if is_new_loader else _AFTER_PASS)

    def read(self, device_state: bytes = b"") -> States:
        self._readings += 1
        for generator in self._slow:
            if self._readings >= generator.due:
                generator.refresh(self._readings)
        own = torch.default_generator.get_state().numpy().tobytes()
        return {"torch": own, "python": self._python.state, "numpy": self._numpy.state, "cuda": device_state}


def restore(states: States) -> None:
    if data := states.get("python"):
        *words, spare = _PYTHON.unpack(data)
        random.setstate((3, tuple(words), None if math.isnan(spare) else spare))
    if data := states.get("numpy"):
        import numpy

        key = numpy.frombuffer(data[: -_NUMPY_TAIL.size], dtype=numpy.uint32)
        position, has_spare, spare = _NUMPY_TAIL.unpack(data[-_NUMPY_TAIL.size :])
        numpy.random.set_state(("MT19937", key, position, has_spare, spare))
    if data := states.get("torch"):
        torch.set_rng_state(torch.frombuffer(bytearray(data), dtype=torch.uint8))
    if (data := states.get("cuda")) and torch.version.cuda and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(torch.frombuffer(bytearray(data), dtype=torch.uint8))


def seed(number: int) -> None:
    """Seeds the host's generators."""
    import numpy

    for seed_one in (torch.default_generator.manual_seed, random.seed, numpy.random.seed):
        seed_one(number)
