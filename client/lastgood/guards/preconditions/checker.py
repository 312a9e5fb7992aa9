"""Applies the table's preconditions to a call of an aten op."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from lastgood.faults.op import Op, Precondition
from lastgood.faults.table import OPS
from lastgood.guards.preconditions import indices, schemas, values
from lastgood.guards.preconditions.schemas import OpOverload
from lastgood.guards.preconditions.violation import Offence, Violation
from lastgood.tensors.contents import dtype_name


class OpCheck(NamedTuple):
    entry: Op
    precondition: Precondition
    rule: Callable[..., Offence | None]


def _checks_by_overload() -> dict[OpOverload, list[OpCheck]]:
    checks: dict[OpOverload, list[OpCheck]] = {}
    for entry in OPS:
        for precondition in entry.preconditions:
            rule = getattr(indices, precondition.rule, None) or getattr(values, precondition.rule)
            for op in (overload for name in precondition.aten for overload in schemas.overloads(name)):
                has_arguments = set(precondition.arguments) <= set(schemas.argument_names(op))
                if has_arguments and schemas.takes_tensors(op, precondition.arguments[0]):
                    checks.setdefault(op, []).append(OpCheck(entry, precondition, rule))
    return checks


CHECKS = _checks_by_overload()


def operands(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The call's tensors that have a precondition."""
    if op not in CHECKS:
        return []
    bound = schemas.bind(op, args, kwargs)
    given = [bound[candidate.precondition.arguments[0]] for candidate in CHECKS[op]]
    flat = (item for value in given for item in (value if isinstance(value, list | tuple) else [value]))
    return [item for item in flat if isinstance(item, torch.Tensor)]


def check(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Violation | None:
    """Returns the call's first violation, if any. Changes no argument and draws no random numbers."""
    checks = CHECKS.get(op)
    if checks is None:
        return None
    bound = schemas.bind(op, args, kwargs)
    offences: dict[str, tuple[OpCheck, Offence]] = {}
    for candidate in checks:
        names = candidate.precondition.arguments
        arguments = [bound[name] for name in names]
        if has_values(arguments[0]) and (offence := candidate.rule(*arguments)):
            offences[names[0]] = candidate, offence
    if not offences:
        return None
    safe = {name: offence.safe for name, (_, offence) in offences.items()}
    argument, ((entry, precondition, _), offence) = next(iter(offences.items()))
    values, is_cut = offence.distinct_values()
    return Violation(
        op=entry.name,
        family=entry.family,
        argument="input" if argument == "self" else argument,
        shape=list(offence.tensor.shape),
        dtype=dtype_name(offence.tensor.dtype),
        tensor=offence.tensor,
        mask=offence.mask,
        values=values,
        has_other_values=is_cut,
        count=1 if offence.mask is None else int(offence.mask.sum()),
        total=offence.tensor.numel(),
        low=offence.low,
        high=offence.high,
        ignore=offence.ignore,
        size=offence.size,
        allowed=offence.allowed,
        fails_on_cuda=any(made.precondition.cuda and found.cuda for made, found in offences.values()),
        fails_on_cpu=precondition.cpu and offence.cpu,
        safe_args=tuple(safe.get(name, value) for name, value in zip(schemas.argument_names(op), args, strict=False)),
        safe_kwargs={name: safe.get(name, value) for name, value in kwargs.items()},
        note=offence.note,
    )


def check_one_hot(tensor: torch.Tensor, num_classes: int = -1) -> Violation | None:
    """Checks a call of F.one_hot, which raises on the CPU before it reaches any op that `check` knows.

    The safe arguments are (tensor, num_classes).
    """
    return check(torch.ops.aten.one_hot.default, (tensor, int(num_classes)), {})


def has_values(operand: Any) -> bool:
    """Whether an operand can be read. Meta tensors cannot, and DTensors come again as their local tensors."""
    if isinstance(operand, list | tuple):
        return all(item is None or has_values(item) for item in operand)
    return (
        isinstance(operand, torch.Tensor)
        and type(operand).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and operand.layout == torch.strided
        and not (operand.is_meta or operand.is_nested or operand.is_complex())
    )
