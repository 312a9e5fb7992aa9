"""Reads and restores the global random generators of Python, NumPy and torch, without pickle."""

import math
import random
import struct
import sys
from typing import Any

import torch

from lastgood.hook import memory, torch_private
from lastgood.spool import sections

_PYTHON = struct.Struct("<625Id")
_NO_SPARE = struct.pack("<d", math.nan)
_NUMPY_TAIL = struct.Struct("<iid")
_MT19937_BYTES = 624 * 4 + 4


def _raw_python_state() -> memoryview | None:
    """The global generator's own bytes, if they lie where CPython has always kept them."""
    generator, state = random.random.__self__, random.getstate()[1]  # type: ignore[attr-defined]
    if sys.implementation.name != "cpython" or generator.__sizeof__() < object.__basicsize__ + _MT19937_BYTES:
        return None
    raw = memory.view(id(generator) + object.__basicsize__, _MT19937_BYTES)
    return raw if raw.tobytes() == struct.pack("=i624I", state[-1], *state[:-1]) else None


class RngReader:
    """Converting a Mersenne Twister costs tens of microseconds, and seeing that its bytes are unchanged costs none."""

    def __init__(self) -> None:
        self._python_generator: Any = random.random.__self__  # type: ignore[attr-defined]
        self._raw_python, self._raw_torch = _raw_python_state(), torch_private.raw_generator_state()
        self._numpy: tuple[bytes | None, bytes] = (None, b"")
        self._packed = b""
        self._follow_numpy(None)

    def _follow_numpy(self, generator: Any) -> None:
        self._numpy_generator, self._raw_numpy = generator, memoryview(b"")
        if type(generator).__name__ == "MT19937":
            self._raw_numpy = memory.view(generator.ctypes.state_address, _MT19937_BYTES)
        self._raw = [raw for raw in (self._raw_python, self._raw_torch, self._raw_numpy) if raw]
        self._seen: object = None

    def _python_state(self) -> bytes:
        spare = self._python_generator.gauss_next
        tail = _NO_SPARE if spare is None else struct.pack("<d", spare)
        if self._raw_python is None:
            return struct.pack("<625I", *random.getstate()[1]) + tail
        return b"".join((self._raw_python[4:], self._raw_python[:4], tail))

    def _numpy_state(self) -> bytes:
        if (raw := self._raw_numpy.tobytes()) != self._numpy[0]:
            self._numpy = raw, b""
            if raw:
                _, key, position, has_spare, spare = sys.modules["numpy.random"].get_state()
                # A spare Gaussian is used up without a change to the raw state.
                self._numpy = None if has_spare else raw, key.tobytes() + _NUMPY_TAIL.pack(position, has_spare, spare)
        return self._numpy[1]

    def read(self, device_state: bytes = b"") -> bytes:
        find = getattr(sys.modules.get("numpy.random"), "get_bit_generator", None)
        if (generator := find and find()) is not self._numpy_generator:
            self._follow_numpy(generator)
        if (seen := (b"".join(self._raw), self._python_generator.gauss_next)) != self._seen:
            state = torch.default_generator.get_state()
            states = {"python": self._python_state(), "numpy": self._numpy_state()}
            self._packed = sections.pack({**states, "torch": memory.view(state.data_ptr(), state.nbytes)})
            self._seen = seen if self._raw_python and self._raw_torch and self._numpy[0] is not None else None
        return self._packed + sections.pack({"cuda": device_state}) if device_state else self._packed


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
