"""Reads and restores the global random generators of Python, NumPy and torch, without pickle."""

import ctypes
import math
import random
import struct
import sys
from typing import Any

import torch

from lastgood.spool import sections

_PYTHON = struct.Struct("<625Id")
_NUMPY_TAIL = struct.Struct("<iid")
_MT19937_BYTES = 624 * 4 + 4


class RngReader:
    """Converting a Mersenne Twister costs tens of microseconds, so an unchanged one is not converted again."""

    def __init__(self) -> None:
        self._python: tuple[Any, bytes] = (None, b"")
        self._numpy: tuple[bytes | None, bytes] = (None, b"")

    def _python_state(self) -> bytes:
        state = random.getstate()
        if state != self._python[0]:
            self._python = state, _PYTHON.pack(*state[1], math.nan if state[2] is None else state[2])
        return self._python[1]

    def _numpy_state(self) -> bytes:
        module = sys.modules.get("numpy.random")
        generator = getattr(module, "get_bit_generator", lambda: None)()
        if module is None or type(generator).__name__ != "MT19937":
            return b""
        raw = ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES)  # type: ignore[union-attr]
        if raw != self._numpy[0]:
            _, key, position, has_spare, spare = module.get_state()
            # A spare Gaussian is used up without a change to the raw state.
            self._numpy = None if has_spare else raw, key.tobytes() + _NUMPY_TAIL.pack(position, has_spare, spare)
        return self._numpy[1]

    def read(self, device_state: bytes = b"") -> bytes:
        state = torch.get_rng_state()
        return sections.pack(
            {
                "python": self._python_state(),
                "numpy": self._numpy_state(),
                "torch": ctypes.string_at(state.data_ptr(), state.nbytes),
                "cuda": device_state,
            }
        )


def restore(states: dict[str, bytes]) -> None:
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
