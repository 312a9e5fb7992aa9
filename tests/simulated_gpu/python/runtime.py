"""The stand-in runtime's state, for the other modules and for tests. `native/queue.c` says what each part means."""

import contextlib
import ctypes
import sys
import threading
import traceback

import torch

library = ctypes.CDLL("libcuda.so.1")
launched, waits, capturing, lag, is_held, asserted = (
    ctypes.c_long.in_dll(library, f"sim_{name}")
    for name in ("launched", "waits", "capturing", "lag", "is_held", "asserted")
)
_NOT_SUPPORTED = 801
_PLAIN_DISPATCH = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
_nodes = []
_callbacks = []  # C keeps no reference


class _Thread(ctypes.Structure):
    _fields_ = [(name, ctypes.c_long) for name in ("depth", "launches", "error")]


class _Local(threading.local):
    def __init__(self):
        self.thread = library.sim_thread().contents


library.sim_thread.restype = ctypes.POINTER(_Thread)
local = _Local()


def set_callback(name, signature, function):
    _callbacks.append(callback := signature(function))
    ctypes.c_void_p.in_dll(library, name).value = ctypes.cast(callback, ctypes.c_void_p).value


@contextlib.contextmanager
def on_host():
    """For computing with CPU tensors, whatever modes the script has entered."""
    with torch._C._ForceDispatchKeyGuard(*_PLAIN_DISPATCH), torch._C.DisableTorchFunction(), torch.no_grad():
        yield


def host_view(tensor):
    """A CPU tensor on the same memory. It keeps nothing alive, just as a kernel's arguments do not."""
    if not tensor.is_cuda:
        return tensor
    storage = tensor.untyped_storage()
    host = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    view = torch.empty(0, dtype=tensor.dtype).set_(host, tensor.storage_offset(), tensor.shape, tensor.stride())
    view = view.conj() if tensor.is_conj() else view
    return view._neg_view() if tensor.is_neg() else view


def run_or_record(work):
    """While a graph is captured, the work is left for each of its replays."""
    if capturing.value:
        _nodes.append(work)
        library.sim_record_node(ctypes.c_long(len(_nodes) - 1))
    elif not asserted.value:
        work()


def _compute_node(number):
    try:
        with on_host():
            _nodes[number]()
    except Exception:
        traceback.print_exc(file=sys.stderr)
        local.thread.error = _NOT_SUPPORTED


def fail_assert(site, condition):
    """Queues a kernel that asserts. `site` is its file, line and name."""
    line = f"/pytorch/aten/src/ATen/native/cuda/{site}: block: [0,0,0], thread: [0,0,0] Assertion `{condition}` failed."
    library.sim_assert(f"{line}\n".encode())


def run_until(tick):
    """Lets the device get to the point at which `launched` had this value."""
    library.sim_run_until(ctypes.c_long(tick))


set_callback("sim_compute_node", ctypes.CFUNCTYPE(None, ctypes.c_long), _compute_node)
