"""The private torch APIs that diagnosis uses. tests/hook/test_torch_private.py fails when torch changes one."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _push_mode

__all__ = ["TorchDispatchMode", "backward_node_number", "newest_node_number", "push_for_good", "storage_id"]

_C: Any = torch._C


def push_for_good(mode: TorchDispatchMode) -> None:
    _push_mode(mode)


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def newest_node_number() -> int:
    """Autograd has made an op's node by the time that a dispatch mode sees the op."""
    return _C._autograd._get_sequence_nr() - 1


def backward_node_number() -> tuple[int, str] | None:
    node = _C._current_autograd_node()
    return None if node is None else (node._sequence_nr(), node.name())


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    if not op._schema.is_mutable:
        return []
    given = (
        (argument, args[at] if at < len(args) else kwargs.get(argument.name))
        for at, argument in enumerate(op._schema.arguments)
    )
    return [value for argument, value in given if argument.alias_info and argument.alias_info.is_write]
