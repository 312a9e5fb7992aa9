"""The dot product of torch's own BLAS, called on raw memory. Through torch, each call costs several times as much."""

import contextlib
import ctypes
import os
from collections.abc import Iterable

import torch

_MAX_COUNT = (1 << 31) - 1


class Squares:
    """For one thread at a time."""

    def __init__(self) -> None:
        library = ctypes.CDLL(os.path.join(torch.__path__[0], "lib", "libtorch_cpu.so"), os.RTLD_NOLOAD)
        self._dot = library.sdot_
        self._dot.restype = ctypes.c_float
        # Where the low half comes first, a BLAS with 32-bit integers reads these too.
        self._count, self._start, stride = ctypes.c_int64(), ctypes.c_void_p(), ctypes.byref(ctypes.c_int64(1))
        self._arguments = ctypes.byref(self._count), self._start, stride, self._start, stride

    def sum(self, tensors: Iterable[torch.Tensor]) -> tuple[float, list[torch.Tensor]]:
        """Of plain float32 tensors on the CPU. Also returns those that it left out, as not one run of memory."""
        total, others, dot, arguments, count, start = 0.0, [], self._dot, self._arguments, self._count, self._start
        for tensor in tensors:
            if tensor.is_contiguous() and (size := tensor.numel()) <= _MAX_COUNT and (address := tensor.data_ptr()):
                count.value, start.value = size, address
                total += dot(*arguments)
            else:
                others.append(tensor)
        return total, others


def find_squares() -> Squares | None:
    """None where this build of torch has no such function, or calls it in another way."""
    with contextlib.suppress(OSError, AttributeError):
        probe = torch.frombuffer((ctypes.c_float * 3)(3, 4, 5), dtype=torch.float32, count=2)
        if (squares := Squares()).sum([probe])[0] == 25:
            return squares
    return None
