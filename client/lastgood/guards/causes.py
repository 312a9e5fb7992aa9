"""Why a step is bad, as a number that a device can hold and that ranks can take the maximum of. 0 is a good step."""

from dataclasses import replace

import torch
from torch import Tensor

from lastgood.faults.op import Op
from lastgood.faults.table import OPS
from lastgood.records.drops import Drop
from lastgood.records.kinds import Family, NonFinite

Code = Tensor | float  # a tensor while it is on the device

# A later one explains the earlier ones: a bad loss makes bad gradients.
GRADIENT, LOSS, ERROR, MEMORY, DISTRIBUTION, _FIRST_OP = range(1, 7)
IN_COMPILED_CODE = next(op for op in OPS if op.name == "torch.compile")


def of_op(op: Op) -> int:
    return _FIRST_OP + OPS.index(op)


def gravest(first: Code, second: Code) -> Code:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return torch.maximum(first, second.to(first.device))
    on_device, number = (first, second) if isinstance(first, Tensor) else (second, first)
    if isinstance(on_device, Tensor):
        return on_device.clamp(min=float(number)) if number else on_device
    return max(on_device, float(number))


def of_non_finite(what: NonFinite | None) -> int:
    return LOSS if what == NonFinite.LOSS else GRADIENT


def describe(code: int, healed: int = 0) -> Drop:
    return replace(_drop(code), healed=healed)


def _drop(code: int) -> Drop:
    if code == ERROR:
        return Drop(family=Family.HOST_ERROR, cause="the model raised an exception")
    if code == MEMORY:
        return Drop(family=Family.OUT_OF_MEMORY, cause="the forward pass did not fit in memory")
    if code == DISTRIBUTION:
        return Drop(family=Family.SAMPLING_PROBABILITY, cause="a distribution was given a value that it rejects")
    if code < _FIRST_OP:
        return Drop(family=Family.NON_FINITE, cause=f"the {'loss' if code == LOSS else 'gradient'} was not finite")
    if (op := OPS[code - _FIRST_OP]) is IN_COMPILED_CODE:
        return Drop(family=Family.UNKNOWN_ASSERT, cause="an index in compiled code was out of range")
    return Drop(family=op.family, cause=f"{op.name} was given a value that it rejects")
