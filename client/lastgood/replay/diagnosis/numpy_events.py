"""Notes where NumPy meets a division by zero, an overflow or an invalid value. The guard sees torch's ops only."""

import numpy

from lastgood.records.conclusions import NumpyEvent
from lastgood.records.replays import Line
from lastgood.steps.tracker import StepTracker
from lastgood.system import frames

_MAX_PLACES = 256


class NumpyEvents:
    def __init__(self, tracker: StepTracker) -> None:
        self._tracker = tracker
        self._first: dict[Line, tuple[int, int, NumpyEvent]] = {}  # with the counts of steps and updates

    def listen(self) -> None:
        numpy.seterrcall(self._note)
        numpy.seterr(divide="call", over="call", invalid="call")

    def _note(self, what: str, _flag: int) -> None:
        if len(self._first) < _MAX_PLACES and not frames.called_from("lastgood") and (place := frames.here()):
            event = NumpyEvent(**vars(place), what=what)
            self._first.setdefault((place.file, place.line), (self._tracker.steps, self._tracker.updates, event))

    def new_ones(self) -> list[NumpyEvent]:
        """Those since the last update or the last step, from lines that had none before."""
        steps, updates = self._tracker.steps, self._tracker.updates
        return [event for step, update, event in self._first.values() if step >= steps - 1 or update == updates > 0]
