"""Finds the transform whose random draw makes a sample fail, where no value is invalid in itself."""

from collections.abc import Generator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from lastgood.batches import refetch
from lastgood.records.conclusions import MadeBy
from lastgood.replay.diagnosis.draws import REDRAWS, Check
from lastgood.replay.tracing.flow import transform_name
from lastgood.system import frames
from lastgood.tensors import rng

_MAX_STEPS, _MAX_CALLS = 8, 2000


@dataclass
class _Step:
    number: int  # among the fetch's calls of transforms
    made_by: MadeBy
    live: FrameType
    states: rng.States  # as it began; as it ended, once it has
    has_inner_draw: bool = False


class _Fetch:
    """One fetch of a sample, in which one step may draw from another seed. The others get the numbers that they had."""

    def __init__(self, other: tuple[_Step, int] | None = None) -> None:
        self.drawing: list[_Step] = []  # the innermost steps that drew from a global generator
        self._other, self._calls = other, 0
        self._open: list[_Step] = []

    def _on_event(self, live: FrameType, event: str, _value: Any) -> None:
        if event == "call" and self._calls < _MAX_CALLS:
            frame = frames.ReplayFrame(live)
            if name := transform_name(frame, frames.is_users(frame.file)):
                self._calls += 1
                place = frames.place_at(frame.file, frame.line, frame.function) if frames.is_users(frame.file) else None
                made_by = MadeBy(**vars(place) if place else {}, transform=name, by_draw=True)
                self._open.append(_Step(self._calls, made_by, live, rng.read()))
                if self._other and self._other[0].number == self._calls:
                    rng.seed(self._other[1])
        elif event == "return" and self._open and self._open[-1].live is live:
            step, after = self._open.pop(), rng.read()
            if self._other and self._other[0].number == step.number:
                rng.restore(self._other[0].states)
            elif after != step.states:
                step.states = after
                self.drawing += [] if step.has_inner_draw else [step]
                for outer in self._open:
                    outer.has_inner_draw = True

    def run(self, dataset: Any, indices: list[int], states: rng.States | None) -> Any:
        return refetch.last_profiled(dataset, indices, states, self._on_event)


def find(
    check: Check, dataset: Any, indices: list[int], states: rng.States | None
) -> Generator[Any, Any, MadeBy | None]:
    """The only step of the last sample's fetch with which it passes when that step alone draws other numbers."""
    (first := _Fetch()).run(dataset, indices, states)
    mending = []
    for step in first.drawing if len(first.drawing) <= _MAX_STEPS else ():
        for seed in REDRAWS:
            if (yield from check(_Fetch((step, seed)).run(dataset, indices, states))) is False:
                mending.append(step.made_by)
                break
    return mending[0] if len(mending) == 1 else None
