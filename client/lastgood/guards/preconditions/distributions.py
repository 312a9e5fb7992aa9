"""The checks that torch.distributions makes of its parameters."""

from typing import Any

import torch
from torch.distributions import constraints

from lastgood.guards.preconditions.violation import Offence, Violation
from lastgood.records.kinds import Family
from lastgood.tensors.contents import dtype_name

_IN_WORDS = (
    (constraints.real, "any number but NaN"),
    (constraints.real_vector, "any number but NaN"),
    (constraints.positive, "above 0"),
    (constraints.nonnegative, "0 or more"),
    (constraints.unit_interval, "[0, 1]"),
    (constraints.simplex, "0 or more, with a sum of 1"),
)


def _offending(value: torch.Tensor, constraint: Any) -> torch.Tensor:
    """The mask of bad elements. A constraint on whole rows names none, so the likeliest are taken."""
    invalid = ~constraint.check(value)
    in_bad_rows = invalid.reshape(*invalid.shape, *[1] * (value.dim() - invalid.dim())).expand_as(value)
    likeliest = (in_bad_rows & mask for mask in (value.isnan(), value < 0)) if invalid.dim() < value.dim() else ()
    return next((mask for mask in likeliest if mask.any()), in_bad_rows)


def check_distribution(distribution: Any) -> Violation | None:
    for name, constraint in distribution.arg_constraints.items():
        value = vars(distribution).get(name)
        if isinstance(value, torch.Tensor) and not constraints.is_dependent(constraint):
            mask = _offending(value.detach(), constraint)
            allowed = next((words for known, words in _IN_WORDS if known is constraint), repr(constraint))
            if mask.any():
                values, is_cut = Offence(value, mask, None, allowed).distinct_values()
                return Violation(
                    family=Family.SAMPLING_PROBABILITY,
                    op=type(distribution).__name__,
                    argument=name,
                    shape=list(value.shape),
                    dtype=dtype_name(value.dtype),
                    values=values,
                    has_other_values=is_cut,
                    count=int(mask.sum()),
                    total=value.numel(),
                    allowed=allowed,
                    tensor=value,
                    mask=mask,
                    safe_args=(),
                    safe_kwargs={},
                )
    return None
