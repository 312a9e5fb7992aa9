"""Views of raw memory. `Tensor.numpy()` refuses bfloat16, and forbids the script to resize the tensor afterwards."""

import ctypes

_READ, _WRITE = 0x100, 0x200
_from_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def view(address: int, size: int, *, writable: bool = False) -> memoryview:
    """The caller keeps the memory's owner alive for as long as it uses the view."""
    return _from_memory(address, size, _WRITE if writable else _READ) if size else memoryview(b"")
