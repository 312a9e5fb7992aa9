"""Reads from an op's operands why it made a NaN or an infinity. Advice is given only for a cause that they show."""

import itertools
from typing import Any

import torch

from lastgood.records.kinds import Cause
from lastgood.replay.diagnosis.non_finite import flatten, float_tensors
from lastgood.tensors.pieces import PIECE, any_is, is_finite

_DIVISOR_AT = {"div": 1, "true_divide": 1, "addcdiv": 2, "reciprocal": 0, "rsqrt": 0}  # among the arguments
_PRODUCTS = ("mul", "mse_loss_backward", "smooth_l1_loss_backward", "huber_loss_backward")
_NARROW = torch.float16


def _widened(value: Any, on_host: bool) -> Any:
    if isinstance(value, list | tuple):
        return [_widened(item, on_host) for item in value]
    if isinstance(value, torch.Tensor):
        value = value.cpu() if on_host else value
        return value.float() if value.dtype == _NARROW else value
    if on_host and isinstance(value, torch.device):
        return torch.device("cpu")
    return torch.float32 if value is _NARROW else value


def _overflows(op: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], output: torch.Tensor) -> bool:
    if name == "copy_":
        return all(map(is_finite, float_tensors(args[1:2])))
    if name.endswith("_") or "out" in kwargs or torch.Tag.nondeterministic_seeded in op.tags:
        return False  # running it again would not be the same, or would change something
    operands = [each for each in flatten([args, output, *kwargs.values()]) if isinstance(each, torch.Tensor)]
    on_host = sum(tensor.numel() for tensor in operands) > 8 * PIECE  # the GPU may have no room for them in float32
    try:
        wide = op(*_widened(args, on_host), **{key: _widened(value, on_host) for key, value in kwargs.items()})
    except RuntimeError:  # a kernel for narrow types only
        return False
    return all(map(is_finite, float_tensors([wide])))


def _empty_mean(target: torch.Tensor, weight: torch.Tensor | None, ignored: int) -> Cause | None:
    if not any_is(lambda labels: labels != ignored, target):
        return Cause.ALL_IGNORED
    if weight is None or any_is(lambda labels: weight[labels[labels != ignored]], target):
        return None
    return Cause.ZERO_WEIGHTS


def _lacks_frames(targets: torch.Tensor, frames: Any, lengths: Any) -> bool:
    """Whether CTC has too few frames. It needs one for each label, and one more between two equal ones."""
    frames, lengths = (torch.as_tensor(each).flatten().tolist() for each in (frames, lengths))
    rows = targets if targets.dim() == 2 else targets[: sum(lengths)].split(lengths)
    needed = (length + int((row[:length].diff() == 0).sum()) for row, length in zip(rows, lengths, strict=True))
    return any(need > have for need, have in zip(needed, frames, strict=True))


def multiplies_nan_by_zero(name: str, args: tuple[Any, ...]) -> bool:
    """Whether an op multiplies NaN by zero, as a late mask does, and the backward pass of `where` or indexing."""
    if name not in _PRODUCTS:
        return False
    factors = torch.broadcast_tensors(*(arg for arg in args if isinstance(arg, torch.Tensor)))
    return any(
        any_is(torch.isnan, values)
        and any_is(lambda factor: factor, mask)
        and not any_is(lambda value, factor: value.isnan() & (factor != 0), values, mask)
        for values, mask in itertools.permutations(factors, 2)
    )


def of(op: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], output: torch.Tensor) -> Cause | None:
    at = _DIVISOR_AT.get(name.removeprefix("_foreach_").rstrip("_"))
    if at is not None and at < len(args):
        divisors = args[at] if isinstance(args[at], list | tuple) else [args[at]]
        if any(any_is(torch.logical_not, torch.as_tensor(divisor)) for divisor in divisors):
            return Cause.ZERO_DIVISOR
    if name.startswith("nll_loss") and name.endswith("_forward"):
        return _empty_mean(args[1], args[2], args[4])
    if name.endswith("ctc_loss") and _lacks_frames(*args[1:4]):
        return Cause.TOO_FEW_FRAMES
    is_mean = name in ("mean", "nanmean") or "loss" in name or "cross_entropy" in name
    if is_mean and isinstance(args[0], torch.Tensor) and not args[0].numel():
        return Cause.EMPTY_MEAN
    return Cause.OVERFLOW if output.dtype == _NARROW and _overflows(op, name, args, kwargs, output) else None
