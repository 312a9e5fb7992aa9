"""Finds the loss of a step that never reached backward, among the variables of the script's own frames."""

import inspect
import sys
from types import FrameType
from typing import Any

import torch

from lastgood import places
from lastgood.hook.torch_private import local_part

_MAX_SUSPECTS = 8
_MAX_FRAMES = 4  # progress bars and generators lie between a loop and its loader
_NAME = "loss"


def _is_scalar(value: Any) -> bool:
    return (
        type(value) is torch.Tensor and local_part(value) is not None and not value.dim() and value.is_floating_point()
    )


def _may_be_bad_loss(name: str, value: Any) -> bool:
    if not _is_scalar(value):
        return False
    is_loss = value.grad_fn is not None or name == _NAME
    return is_loss and not (value.is_cpu and value.isfinite())  # a device's values cannot be read without waiting


def suspect_losses(frames: list[FrameType]) -> list[torch.Tensor]:
    """`frames` run from the innermost out."""
    users = (frame for frame in frames if places.is_users(frame.f_code.co_filename))
    found = [value for frame in users for name, value in list(frame.f_locals.items()) if _may_be_bad_loss(name, value)]
    return [value.detach() for value in found[:_MAX_SUSPECTS]]


def _read_loss(frame: FrameType) -> Any:
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return frame.f_locals.get(_NAME)
    if _NAME not in code.co_varnames or sys.gettrace() or sys.getprofile():
        return None
    variables = frame.f_locals
    value = variables.get(_NAME)
    if sys.version_info < (3, 13):  # it is a copy, which would keep this step's tensors alive
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            variables.pop(name, None)
    return value


def loop_loss(fetcher: FrameType) -> torch.Tensor | None:
    """The variable `loss` of the loop that is fetching its next batch."""
    frame: FrameType | None = fetcher
    for _ in range(_MAX_FRAMES):
        if frame is None:
            break
        if places.is_users(frame.f_code.co_filename) and _is_scalar(loss := _read_loss(frame)):
            return loss
        frame = frame.f_back
    return None
