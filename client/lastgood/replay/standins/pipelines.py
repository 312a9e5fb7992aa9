"""Lets one stage of a torch.distributed.pipelining model start without its neighbours."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from lastgood.intercept.patch import Patch
from lastgood.records.batches import TensorEntry
from lastgood.replay.standins.traffic import traffic


def _answering(inputs: list[TensorEntry] | None, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def receive(stage: Any, source: int) -> Any:
        from torch.distributed.pipelining import _utils

        if source > stage.stage_index:  # the gradients have the outputs' shapes
            return _utils._StageBackwardMeta(_utils._derive_grad_metas(stage._stage_meta.outputs))
        if inputs and stage.num_stages == stage.group_size:
            return _utils._StageForwardMeta(_utils.extract_tensor_metas(tuple(map(_like, inputs))) or ())
        if traffic.watcher:
            traffic.watcher.give_up(f"pipeline stage {stage.stage_index} needs the outputs of the stage before it")
        return original(stage, source)

    return receive


def _like(entry: TensorEntry) -> torch.Tensor:
    dtype = getattr(torch, entry.dtype or "float32")
    return torch.empty(entry.shape or [], dtype=dtype, device="meta", requires_grad=entry.requires_grad)


def answer_neighbours(inputs: list[TensorEntry] | None) -> None:
    """Stands in for a pipeline's other stages. `inputs` are what the rank's first stage was sent in the job."""
    target = "torch.distributed.pipelining.stage:PipelineStage._recv_meta"
    Patch(
        target, functools.partial(_answering, inputs), "gives the shapes that a neighbour would", is_optional=True
    ).apply()
