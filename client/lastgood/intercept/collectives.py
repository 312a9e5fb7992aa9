"""The tap: kernels that stand before c10d's, and show what a rank is about to send. They change nothing.

A communication hook would be no substitute: it changes the last bits of DDP's result, and FSDP and pipelines have none.
"""

import functools
from enum import Enum, auto
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.compiler import is_compiling

from lastgood.intercept.boundary import boundary
from lastgood.intercept.threads import may_be_watched
from lastgood.tensors import torch_private
from lastgood.tensors.cuda_state import is_capturing
from lastgood.tensors.torch_private import never_compile


class Exchange(Enum):
    REDUCE = auto()
    REDUCE_SCATTER = auto()
    GATHER = auto()
    ALL_TO_ALL = auto()
    SEND = auto()
    RECEIVE = auto()


class Tap(Protocol):
    def exchanging(self, kind: Exchange, tensors: list[Tensor]) -> None:
        """What is about to be sent, or for RECEIVE, about to be filled."""

    def broke(self, error: Exception) -> None: ...


_OPS = {
    Exchange.REDUCE: ("allreduce_", "allreduce_coalesced_", "reduce_"),
    Exchange.REDUCE_SCATTER: ("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
    Exchange.GATHER: ("allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_"),
    Exchange.ALL_TO_ALL: ("alltoall_", "alltoall_base_"),
    Exchange.SEND: ("send",),
    Exchange.RECEIVE: ("recv_", "recv_any_source_"),
}
_OUTPUT_FIRST = (Exchange.REDUCE_SCATTER, Exchange.GATHER, Exchange.ALL_TO_ALL)

_tap: Tap | None = None


def set_tap(tap: Tap | None) -> None:
    global _tap
    if tap:
        _install()
    _tap = tap


@functools.cache
def _install() -> torch.library.Library:
    """Installs the kernels, for good: another thread may be inside one at any time."""
    library = torch.library.Library("c10d", "IMPL")
    for kind, names in _OPS.items():
        for name in filter(functools.partial(hasattr, torch.ops.c10d), names):
            op = getattr(torch.ops.c10d, name).default
            library.impl(op, functools.partial(_call, op, kind), "BackendSelect", with_keyset=True)
    return library


def _tensors(argument: Any) -> list[Tensor]:
    return [argument] if isinstance(argument, Tensor) else [each for item in argument for each in _tensors(item)]


@never_compile
def _is_observable() -> bool:
    if is_compiling() or torch_private.is_symbolic() or is_capturing():
        return False
    return may_be_watched() or torch_private.is_in_backward()


def _show(tap: Tap, kind: Exchange, args: tuple[Any, ...]) -> None:
    try:
        tap.exchanging(kind, _tensors(args[kind in _OUTPUT_FIRST]))
    except Exception as error:
        tap.broke(error)


@never_compile
def _call(op: Any, kind: Exchange, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (tap := _tap) and _is_observable():
        boundary.run(_show, tap, kind, args)
    return torch_private.call_backend(op, keys, *args, **kwargs)
