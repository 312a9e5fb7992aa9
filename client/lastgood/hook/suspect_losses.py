"""Finds the loss of a step that the script abandoned, among the variables of its own frames."""

from types import FrameType

import torch

from lastgood import places
from lastgood.hook.torch_private import local_part

_MAX_SUSPECTS = 8


def _may_be_bad_loss(name: str, value: object) -> bool:
    if type(value) is not torch.Tensor or local_part(value) is None or value.dim() or not value.is_floating_point():
        return False
    is_loss = value.grad_fn is not None or name == "loss"
    return is_loss and not (value.is_cpu and value.isfinite())  # a device's values cannot be read without waiting


def suspect_losses(frames: list[FrameType]) -> list[torch.Tensor]:
    """`frames` run from the innermost out."""
    users = (frame for frame in frames if places.is_users(frame.f_code.co_filename))
    found = [value for frame in users for name, value in list(frame.f_locals.items()) if _may_be_bad_loss(name, value)]
    return [value.detach() for value in found[:_MAX_SUSPECTS]]
