"""Sums what a rank sends and receives in a step, on its device, so that the first non-finite tensor can be found."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lastgood.batches.structure import tensors_in
from lastgood.hook.device.devices import RankDevice
from lastgood.intercept.collectives import Exchange
from lastgood.records.kinds import CameFrom
from lastgood.tensors.torch_private import local_part, storage_id

_CELLS = 2048
_MAX_UNCHECKED = 256
_FIGURE = 8  # at most so many values outside a backward pass are a count or a metric
_REDUCTIONS = (Exchange.REDUCE, Exchange.REDUCE_SCATTER)


@dataclass
class Exchanged:
    """What a rank has sent and received in one step."""

    # For each sum: whose value it shows if it is the first that is not finite, and whether that is a gradient's shards.
    sums: list[tuple[CameFrom, bool]] = field(default_factory=list)
    is_exposed: bool = False  # the step has computed with values of other ranks that were not looked at
    is_complete: bool = True  # all that its backward pass reduced has a sum
    reduced: int = 0  # values, in its backward pass
    covers_gradients: bool = False  # they are all of the step's gradients
    earlier_updates: int = 0
    ends_update: bool = False

    @property
    def own_shards(self) -> int:
        """A bit for each sum of gradients that this rank sent to be sharded. Sums count from 1."""
        return sum(1 << number for number, kind in enumerate(self.sums, 1) if kind == (CameFrom.OWN, True))


class Exchanges:
    def __init__(self, device: RankDevice) -> None:
        self.device = device
        self.is_sharded = False  # so the weights are gathered in each step
        self.step, self._told = Exchanged(), 0
        self._in_backward = self._is_after_backward = self._has_scattered = False
        self._unchecked: set[int] = set()  # storages that a receive was posted for, and which may not be filled yet
        with torch.inference_mode(False):
            self._cells = device.scratch(_CELLS // 2).view(torch.float32)  # the first stays 0

    def pass_starting(self, inputs: Any, *, is_backward: bool) -> None:
        """Checks the received tensors that a forward or backward pass is given, since they have arrived by then."""
        self._in_backward, self._is_after_backward = is_backward, False
        for tensor in tensors_in(inputs) if self._unchecked else ():
            if (local := local_part(tensor)) is not None and storage_id(local) in self._unchecked:
                self._unchecked.discard(storage_id(local))
                self.step.is_exposed |= not self._add(local, CameFrom.PEER)

    def backward_done(self) -> None:
        self._in_backward, self._is_after_backward = False, True

    def exchanging(self, kind: Exchange, tensors: list[Tensor]) -> None:
        tensors = [tensor for tensor in tensors if tensor.is_floating_point() and tensor.numel()]
        if kind == Exchange.RECEIVE:
            if len(self._unchecked) < _MAX_UNCHECKED:
                self._unchecked.update(storage_id(each) for each in map(local_part, tensors) if each is not None)
        elif kind == Exchange.SEND:
            for tensor in tensors:
                self._add(tensor, self._whose())
        elif self._in_backward and kind in _REDUCTIONS:
            self._reducing(kind, tensors)
        elif self._is_after_backward or (kind == Exchange.GATHER and self.is_sharded):
            return
        elif any(tensor.numel() > _FIGURE for tensor in tensors):
            for tensor in () if self.step.is_exposed else tensors:
                self._add(tensor, self._whose())
            self.step.is_exposed = True

    def _whose(self) -> CameFrom:
        return CameFrom.MIXED if self.step.is_exposed or self._unchecked else CameFrom.OWN

    def _reducing(self, kind: Exchange, tensors: list[Tensor]) -> None:
        is_scatter = kind == Exchange.REDUCE_SCATTER
        # Hybrid sharding goes on to all-reduce the shard that a reduce-scatter has brought.
        whose = CameFrom.MIXED if self._has_scattered and not is_scatter else self._whose()
        self._has_scattered |= is_scatter
        for tensor in tensors:
            self.step.is_complete &= self._add(tensor, whose, is_scatter and self.is_sharded)
            self.step.reduced += tensor.numel()

    def _add(self, tensor: Tensor, whose: CameFrom, is_of_shards: bool = False) -> bool:
        sums, local = self.step.sums, local_part(tensor)
        if local is None or local.device != self._cells.device or local.element_size() < 2 or len(sums) >= _CELLS - 1:
            return False
        sums.append((whose, is_of_shards))
        torch.sum(local.detach(), None, dtype=torch.float32, out=self._cells[len(sums)])
        return True

    def first_bad(self) -> Tensor | None:
        """The number of the first sum that is not finite, counted from 1, or 0. None if there is no new sum."""
        count, told = len(self.step.sums), self._told
        self._told = count
        return self._cells[: count + 1].mul(0).argmax() if count > told else None  # NaN counts as the largest

    def end_step(self, gradient_values: int) -> None:
        self.step.covers_gradients = self.step.is_complete and self.step.reduced >= gradient_values > 0
        self.step, self._told = Exchanged(), 0
        self._in_backward = self._has_scattered = False
