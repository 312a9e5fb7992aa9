"""What a rule finds, and the report that is made of it."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch

from lastgood.records.codec import fields_of
from lastgood.records.conclusions import BadOperand

_MAX_VALUES = 8


@dataclass(eq=False)
class Offence:
    """A rule's answer. `safe` replaces the whole argument, which may be a list that holds `tensor`."""

    tensor: torch.Tensor
    mask: torch.Tensor | None
    safe: Any
    allowed: str
    low: float | None = None
    high: float | None = None
    ignore: int | None = None
    size: int | None = None
    found: int | None = None  # The offending sum, where no single element is at fault.
    cuda: bool = True
    cpu: bool = True
    note: str | None = None

    def distinct_values(self) -> tuple[list[int | float], bool]:
        """Returns a few of the offending values, and whether there are more: the lowest, the highest, and NaN last."""
        if self.mask is None:
            return [] if self.found is None else [self.found], False
        offending = self.tensor.detach()[self.mask].cpu()
        offending = offending.double() if offending.is_floating_point() else offending.long()
        nan = offending.isnan()
        tail = [math.nan] if nan.any() else []
        distinct, room = offending[~nan].unique(), _MAX_VALUES - len(tail)
        if is_cut := len(distinct) > room:
            distinct = torch.cat([distinct[: room // 2], distinct[room // 2 - room :]])
        return distinct.tolist() + tail, is_cut


@dataclass(eq=False, kw_only=True)
class Violation(BadOperand):
    """A bad operand, with the tensors that only this process has.

    `mask` marks the elements that offend. Where only their sum is wrong, `mask` is None, `values` holds the sum,
    and `count` is 1. `fails_on_cuda` and `fails_on_cpu` say which kernels object; neither does in most backward ops.
    `note` explains a difference between the two. `safe_args` and `safe_kwargs` mend every
    offending operand of the call, not just this one.
    """

    op: str
    tensor: torch.Tensor = field(repr=False)
    mask: torch.Tensor | None = field(repr=False)
    safe_args: tuple[Any, ...] = field(repr=False)
    safe_kwargs: dict[str, Any] = field(repr=False)

    def bad_operand(self) -> BadOperand:
        """The record alone, which holds no tensor."""
        return BadOperand(**fields_of(self, BadOperand))
