"""The spool's file of weight copies: a commit word for each slot, then the slots."""

import itertools
import operator
import struct
from pathlib import Path

import torch

from lastgood.hook.device.pages import Pages, aligned, view_of
from lastgood.records.batches import WeightEntry
from lastgood.records.spool import WeightsLayout
from lastgood.spool.layout import WEIGHTS, WEIGHTS_HEADER, WEIGHTS_LAYOUT
from lastgood.steps.models import Weight
from lastgood.system import documents
from lastgood.tensors.contents import dtype_name

_shape_and_type = operator.attrgetter("shape", "dtype")
_WORD = struct.Struct("<d")


class Slots:
    """One file of equal slots, for one set of tensors."""

    def __init__(self, spool: Path, tensors: list[torch.Tensor], count: int) -> None:
        self.form = form_of(tensors)
        *self._offsets, slot_bytes = itertools.accumulate((aligned(tensor.nbytes) for tensor in tensors), initial=0)
        self._spool, self._starts = spool, [WEIGHTS_HEADER + slot * slot_bytes for slot in range(count)]
        self.pages = Pages(spool / WEIGHTS, WEIGHTS_HEADER + count * slot_bytes)
        self.words = self.pages.words(count)
        self.steps = [0] * count
        self.views: list[list[torch.Tensor] | None] = [None] * count
        self.names: list[str] = []
        self._turns = list(range(count))  # the oldest first, without those that are held

    def assign_to(self, weights: list[Weight], note: str | None) -> None:
        """Empties the slots, and names their tensors. Only once every copy has landed."""
        self.pages.memory[: self.words.nbytes] = bytes(self.words.nbytes)
        self.steps, self.names = [0] * len(self.steps), [weight.name for weight in weights]
        self.hold([])
        tensors = [
            WeightEntry(
                name=weight.name,
                alias=weight.alias,
                buffer=weight.is_buffer,
                offset=offset,
                dtype=dtype_name(dtype),
                shape=list(shape),
                size=shape.numel() * dtype.itemsize,
            )
            for offset, weight, (shape, dtype) in zip(self._offsets, weights, self.form, strict=True)
        ]
        documents.write(self._spool / WEIGHTS_LAYOUT, WeightsLayout(starts=self._starts, tensors=tensors, note=note))

    def make_views(self, slot: int, like: list[torch.Tensor]) -> list[torch.Tensor]:
        views = self.views[slot] = view_of(self.pages.bytes[self._starts[slot] :], self._offsets, like)
        return views

    def begin(self, slot: int, word: float) -> None:
        _WORD.pack_into(self.pages.memory, slot * 8, 0)
        self.steps[slot], self._turns = int(word), [*self._turns[1:], slot]

    def hold(self, steps: list[int]) -> None:
        """Keeps the copies of these steps, and no others, from being written again."""
        free = (slot for slot, step in enumerate(self.steps) if step not in steps)
        self._turns = sorted(free, key=self.steps.__getitem__)

    @property
    def have_landed(self) -> bool:
        return list(map(int, self.words.tolist())) == self.steps

    def free_slot(self, confirmed: int) -> int | None:
        """The oldest slot, unless it is the last confirmed copy or one that the device has yet to vouch for."""
        turns, steps = self._turns, self.steps
        return None if not turns or (steps[turns[0]] and steps[turns[1 % len(turns)]] > confirmed) else turns[0]


def form_of(tensors: list[torch.Tensor]) -> list[tuple[torch.Size, torch.dtype]]:
    return list(map(_shape_and_type, tensors))
