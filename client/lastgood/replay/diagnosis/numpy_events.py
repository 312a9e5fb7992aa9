"""Notes where NumPy meets a division by zero, an overflow or an invalid value. The guard sees torch's ops only."""

from collections.abc import Callable

import numpy

from lastgood.records.conclusions import NumpyEvent
from lastgood.system import frames

_MAX_PLACES, _SHOWN = 256, 3


class NumpyEvents:
    def __init__(self, step_number: Callable[[], int]) -> None:
        self._step_number = step_number
        self._first: dict[tuple[str | None, int | None], tuple[int, NumpyEvent]] = {}  # by place, with its step

    def listen(self) -> None:
        numpy.seterrcall(self._note)
        numpy.seterr(divide="call", over="call", invalid="call")

    def _note(self, what: str, _flag: int) -> None:
        if len(self._first) < _MAX_PLACES and not frames.called_from("lastgood") and (place := frames.here()):
            event = NumpyEvent(**vars(place), what=what)
            self._first.setdefault((place.file, place.line), (self._step_number(), event))

    def new_ones(self) -> list[NumpyEvent]:
        """Those of this step or the one that prepared its data, from lines that had none in any earlier step."""
        return [event for step, event in self._first.values() if step >= self._step_number() - 1][:_SHOWN]
