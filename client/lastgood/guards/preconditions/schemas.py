"""Reads aten's schemas. They are private to torch, so no other module here touches them."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch._ops import OpOverload

__all__ = [
    "OpOverload",
    "argument_names",
    "bind",
    "forget_kernels",
    "has_own_kernel",
    "overloads",
    "runs_on",
    "takes_tensors",
]


def overloads(name: str) -> Iterator[OpOverload]:
    """Yields the overloads of "op" or "op.overload" that this version of torch has."""
    packet_name, _, wanted = name.partition(".")
    packet = getattr(torch.ops.aten, packet_name, None)
    if packet is not None:
        yield from (getattr(packet, overload) for overload in packet.overloads() if wanted in ("", overload))


def argument_names(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def takes_tensors(op: OpOverload, name: str) -> bool:
    return any(argument.name == name and "Tensor" in str(argument.type) for argument in op._schema.arguments)


def bind(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns every argument by name. The dispatcher leaves out those that have their default value."""
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def has_own_kernel(op: OpOverload) -> bool:
    """Whether an op has a kernel: not if it exists in TorchScript only, or only calls other ops."""
    is_dispatched = torch._C._dispatch_has_kernel(op.name())
    return is_dispatched and not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")


def runs_on(op: OpOverload, backend: str) -> bool:
    return torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), backend)


def forget_kernels(ops: Iterable[OpOverload]) -> None:
    """Clears the cache in which tracing remembers the kernel of each dispatch key."""
    for op in ops:
        op._dispatch_cache.clear()
