"""How much memory the script's tensors take. No peak counter is reset: the script may read them."""

from collections.abc import Iterable
from typing import Any

import torch

from lastgood.records.memory import ModelBytes
from lastgood.tensors.torch_private import local_part


def gpu_use(index: int) -> tuple[int, int]:
    """The bytes that torch has allocated on a GPU, and the most that it ever had."""
    counts = torch.cuda.memory_stats_as_nested_dict(index).get("allocated_bytes", {}).get("all", {})
    return counts.get("current", 0), counts.get("peak", 0)


def gpu_limit(index: int) -> int:
    """What torch may take of a GPU, if nothing else uses it. An old torch does not tell the script's own cap."""
    share = getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)(index)
    return int(share * torch.cuda.get_device_properties(index).total_memory)


def model_bytes(weights: list[torch.Tensor], optimizers: Iterable[torch.optim.Optimizer], on_gpu: bool) -> ModelBytes:
    def size(values: Iterable[Any]) -> int:
        parts = (local_part(value) for value in values if isinstance(value, torch.Tensor))
        return sum(part.nbytes for part in parts if part is not None and part.is_cuda == on_gpu)

    states = (state for optimizer in optimizers for state in optimizer.state.values() if isinstance(state, dict))
    return ModelBytes(
        weights=size(weights),
        gradients=size(weight.grad for weight in weights if weight.is_leaf),
        optimizer=size(value for state in states for value in state.values()),
    )
