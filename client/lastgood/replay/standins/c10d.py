"""The private parts of torch.distributed that a process group written in Python needs."""

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future  # type: ignore[attr-defined]
from torch.cuda import nccl
from torch.distributed import distributed_c10d

from lastgood.replay.standins.rebinding import rebind

BACKEND = "lastgood"

if TYPE_CHECKING:
    _ProcessGroup = Any  # its overloaded signatures cannot be written in Python
else:
    _ProcessGroup = dist.ProcessGroup


class PythonGroup(_ProcessGroup):
    """Answers for itself what torch would ask of a group's native backend."""

    group_name = ""
    group_desc = ""
    supports_splitting = False
    supports_coalescing = False
    options: Any = None  # hides the read-only property that torch 2.4 has

    def __init__(self, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self.options = SimpleNamespace(_timeout=dist.default_pg_timeout, config=SimpleNamespace())
        _groups.append(self)

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cuda" if torch.cuda.is_initialized() else "cpu")]

    def _set_default_timeout(self, timeout: Any) -> None:
        self.options._timeout = timeout

    def getBackendName(self) -> str:
        return BACKEND

    def _set_group_name(self, name: str) -> None:
        self.group_name = name

    def _set_group_desc(self, description: str) -> None:
        self.group_desc = description

    def _get_backend(self, device: torch.device) -> "PythonGroup":
        return self

    def _get_sequence_number_for_group(self) -> int:
        return 0

    def _start_coalescing(self, device: torch.device) -> None:
        pass

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        return finished([])


# C++ holders, such as DDP's reducer, do not keep a group's Python half alive.
_groups: list[PythonGroup] = []


def finished(result: list[torch.Tensor]) -> dist.Work:
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    future.set_result(result)
    return _create_work_from_future(future)


def make_every_group_with(make: Callable[[int, int], PythonGroup]) -> None:
    """Uses `make(rank, size)` whichever backend is asked for."""
    dist.Backend.register_backend(BACKEND, lambda store, rank, size, timeout: make(rank, size), devices=["cpu", "cuda"])
    original = distributed_c10d._new_process_group_helper
    signature = inspect.signature(original)

    @functools.wraps(original)
    def new_group(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        asked = call.arguments["backend"]
        call.arguments.update(backend=dist.Backend(BACKEND), device_id=None)
        group, store = original(*call.args, **call.kwargs)
        if isinstance(group, PythonGroup):
            report_backend(group, asked)
        return group, store

    rebind(original, new_group, "torch.distributed")
    # With no peers there is nobody to meet in the store.
    distributed_c10d._store_based_barrier = lambda *args, **kwargs: None
    if not dist.is_nccl_available():  # torch 2.4 logs the version for any group that calls itself "nccl"
        nccl.version = lambda: (0, 0, 0)


def report_backend(group: Any, backend: str) -> None:
    """Makes `get_backend(group)` say `backend`."""
    groups = distributed_c10d._world.pg_map
    groups[group] = (dist.Backend(backend), groups[group][1])
