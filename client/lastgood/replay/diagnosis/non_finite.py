"""Follows NaN and infinity from op to op, so that the one which reaches the fault can be traced to its source.

The first non-finite value in a step is often harmless: a mask, or a `log(0)` that is thrown away.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from lastgood.batches.structure import take_apart
from lastgood.records.conclusions import FirstNonFinite
from lastgood.records.kinds import Phase
from lastgood.records.places import OpPlace, Site
from lastgood.tensors.contents import dtype_name
from lastgood.tensors.pieces import any_is, count, finite_range, is_finite
from lastgood.tensors.torch_private import DisableTorchDispatch, local_part, storage_id

UNINITIALISED = ("empty", "new_empty", "resize", "set_", "_resize_output", "_efficientzerotensor")
_MAX_PATH = 12
_COPIES = ("_to_copy", "copy_", "clone", "_pin_memory")


@dataclass(frozen=True)
class Trail:
    """Where non-finite values came from. `first` is None if they are on purpose, or were never written."""

    first: FirstNonFinite | None
    uninitialised: bool = False


DELIBERATE, GARBAGE = Trail(None), Trail(None, uninitialised=True)


def flatten(values: Iterable[Any]) -> list[Any]:
    return [item for value in values for item in (flatten(value) if isinstance(value, list | tuple) else [value])]


def float_tensors(values: Iterable[Any]) -> list[torch.Tensor]:
    local = (local_part(value) for value in flatten(values) if isinstance(value, torch.Tensor))
    return [t for t in local if t is not None and (t.is_floating_point() or t.is_complex()) and t.numel()]


def _first_seen(tensor: torch.Tensor, site: Site) -> FirstNonFinite:
    nans = count(torch.isnan, tensor)
    first = FirstNonFinite(**vars(site), total=tensor.numel(), dtype=dtype_name(tensor.dtype))
    return replace(first, value="nan" if nans else "inf", count=nans or count(torch.isinf, tensor))


class Trails:
    def __init__(self) -> None:
        self._trails: dict[int, Trail] = {}

    def clear(self) -> None:
        self._trails.clear()

    def of(self, tensor: torch.Tensor) -> Trail | None:
        return self._trails.get(storage_id(tensor))

    def source_of(self, tensors: list[torch.Tensor]) -> FirstNonFinite | None:
        """The nearest start of a trail that leads to one of them."""
        starts = [trail.first for tensor in tensors if (trail := self.of(tensor)) and trail.first]
        return min(starts, key=lambda first: len(first.path), default=None)

    def mark(self, tensor: torch.Tensor, trail: Trail) -> None:
        self._trails[storage_id(tensor)] = trail

    def mark_fields(self, batch: Any) -> None:
        """A trail starts at each field that is not finite as the batch leaves its loader."""
        with DisableTorchDispatch():
            for path, leaf in take_apart(batch).leaves.items():
                for tensor in float_tensors([leaf]):
                    if not is_finite(tensor):
                        self.mark(tensor, Trail(replace(_first_seen(tensor, Site(phase=Phase.BATCH)), field=path)))

    def forget(self, tensor: torch.Tensor) -> None:
        self._trails.pop(storage_id(tensor), None)

    def inherited(self, inputs: list[torch.Tensor], scalars: list[Any], site: Site) -> list[tuple[Trail, bool]]:
        """The trail of each non-finite input, and whether it holds a NaN. Call it before an in-place op."""
        found = [(DELIBERATE, math.isnan(x)) for x in scalars if isinstance(x, float) and not math.isfinite(x)]
        for tensor in inputs:
            if not is_finite(tensor):
                has_nan = any_is(torch.isnan, tensor)
                unseen = Trail(replace(_first_seen(tensor, site), op=None, before=site.op))
                found.append((self.of(tensor) or (unseen if has_nan else DELIBERATE), has_nan))
        return found

    def trail_for(
        self, output: torch.Tensor, inherited: list[tuple[Trail, bool]], inputs: list[torch.Tensor], site: Site
    ) -> Trail:
        """The trail of an op's non-finite output."""
        has_nan = any_is(torch.isnan, output)
        real = [trail.first for trail, nan in sorted(inherited, key=lambda item: item[1] != has_nan) if trail.first]
        if real:
            return Trail(_extended(real[0], site))
        if any(trail.uninitialised for trail, _ in inherited):
            return GARBAGE
        if inherited and (not has_nan or any(nan for _, nan in inherited)):
            return DELIBERATE
        extents = [finite_range(tensor) for tensor in inputs[:3]]
        return Trail(replace(_first_seen(output, site), inputs=extents, from_infinite_mask=bool(inherited)))


def _extended(first: FirstNonFinite, site: Site) -> FirstNonFinite:
    last = first.path[-1] if first.path else first
    is_copy = site.op in _COPIES  # as to the GPU, which tells the reader nothing
    if is_copy or site.file is None or (last.file, last.line) == (site.file, site.line) or len(first.path) >= _MAX_PATH:
        return first
    return replace(first, path=[*first.path, OpPlace(op=site.op, file=site.file, line=site.line)])
