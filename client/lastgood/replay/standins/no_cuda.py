"""Stands in for the parts of torch.cuda that scripts call without asking whether there is a GPU.

`is_available()` stays False, so that scripts and libraries that do ask take their own CPU path.
"""

import collections
import contextlib
import functools
import linecache
import os
import re
import time
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from lastgood.replay.standins.placement import map_device
from lastgood.system import frames
from lastgood.system.imports import when_imported

_MEMORY_BYTES = 80 << 30
_PROPERTIES = SimpleNamespace(name="CPU", major=8, minor=0, total_memory=_MEMORY_BYTES, multi_processor_count=1)
_DO_NOTHING = (
    "set_device",
    "set_stream",
    "synchronize",
    "init",
    "ipc_collect",
    "_sleep",
    "set_rng_state",
    "set_rng_state_all",
    "reset_peak_memory_stats",
    "reset_max_memory_allocated",
    "reset_accumulated_memory_stats",
    "set_per_process_memory_fraction",
)
_ANSWERS = {
    **dict.fromkeys(_DO_NOTHING),
    "current_device": 0,
    "get_device_name": _PROPERTIES.name,
    "get_device_capability": (_PROPERTIES.major, _PROPERTIES.minor),
    "get_device_properties": _PROPERTIES,
    "is_bf16_supported": True,
    "mem_get_info": (_MEMORY_BYTES, _MEMORY_BYTES),
    "memory_stats": collections.defaultdict(int),
    "memory_summary": "",
    "utilization": 0,
    "get_rng_state": torch.zeros(16, dtype=torch.uint8),
    "device": contextlib.nullcontext(),
    "stream": contextlib.nullcontext(),
}
_TENSOR_TYPES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")

# An assertion, or a test whose next line gives up.
_DEMAND = re.compile(r"\s*(assert\b|if not\b.*:\s*(print\(.*\s*)?(raise\b|(sys\.)?exit\())")


class _Stream:
    """A stream or an event. On the CPU all work is done by the time it has been asked for."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.record()

    def record(self, stream: Any = None) -> None:
        self._recorded = time.perf_counter()

    def record_event(self, event: Any = None) -> Any:
        return event or _Stream()

    def elapsed_time(self, end: "_Stream") -> float:
        return (end._recorded - self._recorded) * 1000

    def query(self) -> bool:
        return True

    def wait(self, *args: Any) -> None:
        pass

    wait_stream = wait_event = synchronize = __enter__ = __exit__ = wait


def stand_in_for_cuda() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    for name, answer in _ANSWERS.items():
        _answer(torch.cuda, name, functools.partial(_constant, answer))
    for name in ("Stream", "Event", "current_stream", "default_stream"):
        _answer(torch.cuda, name, _Stream)
    for name in ("set_device_index", "set_device_idx", "synchronize"):
        _answer(getattr(torch, "accelerator", None), name, functools.partial(_constant, None))
    for name in _TENSOR_TYPES:
        setattr(torch.cuda, f"{name}Tensor", getattr(torch, f"{name}Tensor"))
    for name in ("range_push", "range_pop", "mark"):
        setattr(torch.cuda.nvtx, name, functools.partial(_constant, 0))
    torch.Tensor.record_stream = lambda self, stream: None  # type: ignore[method-assign,assignment]
    set_type = torch.set_default_tensor_type
    torch.set_default_tensor_type = lambda t: set_type(t.replace(".cuda.", ".") if isinstance(t, str) else t)
    torch.cuda.is_available = _is_demanded
    _map_mixed_precision()
    _map_sync_batch_norm()
    when_imported("torch.distributed.device_mesh", _map_device_mesh)


def _constant(answer: Any, *args: Any, **kwargs: Any) -> Any:
    return answer


def _answer(module: Any, name: str, stand_in: Callable[..., Any]) -> None:
    original = getattr(module, name, None)
    if isinstance(original, type):
        # torch subclasses these and checks for them as it is imported, so they must stay the same classes.
        original.__new__ = staticmethod(lambda cls, *args, **kwargs: stand_in(*args, **kwargs))  # type: ignore[method-assign,assignment]
    elif original is not None:
        setattr(module, name, functools.wraps(original)(lambda *args, **kwargs: stand_in(*args, **kwargs)))


def _is_demanded() -> bool:
    """Whether the caller is a line of the script that would refuse to go on without CUDA."""
    if torch.compiler.is_compiling() or frames.called_from("torch"):
        return False
    caller = frames.caller()
    if "site-packages" in caller.file or "dist-packages" in caller.file:
        return False
    lines = "".join(linecache.getline(caller.file, caller.line + offset) for offset in range(3))
    return bool(_DEMAND.match(lines)) and not lines.lstrip().startswith("assert not")


def _map_mixed_precision() -> None:
    """Maps autocast and GradScaler to the CPU. They would switch off, and an fp16 overflow would not recur."""
    init_autocast, init_scaler = torch.autocast.__init__, torch.amp.GradScaler.__init__

    @functools.wraps(init_autocast)
    def autocast(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if device_type.startswith("cuda"):
            device_type, dtype = "cpu", dtype or torch.float16
        init_autocast(self, device_type, dtype, *args, **kwargs)

    @functools.wraps(init_scaler)
    def scaler(self: Any, device: str = "cuda", *args: Any, **kwargs: Any) -> None:
        init_scaler(self, map_device(device, "cpu"), *args, **kwargs)

    torch.autocast.__init__ = autocast  # type: ignore[method-assign]
    torch.amp.GradScaler.__init__ = scaler  # type: ignore[method-assign]


def _map_sync_batch_norm() -> None:
    """Replaces SyncBatchNorm, which has no CPU kernels. Among copies of one rank its statistics are the local ones."""
    torch.nn.SyncBatchNorm.forward = torch.nn.BatchNorm1d.forward  # type: ignore[method-assign]
    torch.nn.parallel.DistributedDataParallel._passing_sync_batchnorm_handle = lambda self, module: None  # type: ignore[method-assign]


def _map_device_mesh(module: ModuleType) -> None:
    original = module.DeviceMesh.__init__

    @functools.wraps(original)
    def __init__(self: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        original(self, map_device(device_type, "cpu"), *args, **kwargs)

    module.DeviceMesh.__init__ = __init__
