"""Groups bad steps into episodes, and says when evidence must be frozen. Pure: it sees numbers only."""

import copy
from dataclasses import dataclass
from math import inf

from lastgood.hook.state.window import MIN_STEPS, USUAL_STEPS
from lastgood.records.faults import Fault, StepValues, judge
from lastgood.records.kinds import NonFinite

_MAX_SCALE_CUTS = 40  # from GradScaler's usual 2**16 down to 2**-24, below which float16 holds nothing
_MAX_SKIPPED_STEPS = 500
_FIRST_PAUSE_SECONDS = 600.0
_LASTING = 2
_COLLAPSED_SCALE = 2.0**-100  # a little lower, its inverse overflows, and that ruins the weights in any step


@dataclass
class _Streak:
    """A run of faulty steps with no good training step between them."""

    first: int
    gravity: int = 0  # how many of them reached backward: none if the script skips them, and many once it is ruined
    is_frozen: bool = False
    was_skipped: bool = False  # the script left out the backward pass of each, so they have spoiled nothing


class Episodes:
    def __init__(self) -> None:
        self.count = 0
        self._near_until = 0
        self._spreads_until = 0  # a frozen fault may have spoiled weights that only some steps use
        self._frozen_episode_is_open = False
        self._next_freeze = -inf
        self.streak: _Streak | None = None
        self._gravest = -1  # of the frozen streaks
        self._skipped = 0
        self._scales: set[float] = set()
        self._scale = 1.0

    def judge(self, values: StepValues) -> Fault | None:
        """Judges each step in turn. One that GradScaler skips is routine; a long run of them is not."""
        self._scale = self._scale if values.loss_scale is None else values.loss_scale
        fault = judge(values, counts_overflow=True)
        if fault and fault.non_finite == NonFinite.OVERFLOW:
            self._skipped += 1
            if len(self._scales) < _MAX_SCALE_CUTS:
                self._scales.add(self._scale)
            has_collapsed = len(self._scales) >= _MAX_SCALE_CUTS or self._skipped >= _MAX_SKIPPED_STEPS
            return fault if has_collapsed else judge(values)
        if self._skipped and values.gradient_norm is not None and not (fault and fault.non_finite):
            self._skipped, self._scales = 0, set()
        return fault

    def note(self, step: int, now: float, *, trained: bool = True, is_skipped: bool = False) -> int | None:
        """Note a faulty step. If evidence must be frozen, returns the step at which the trouble began.

        Each episode waits twice as long as the one before, unless it is graver than all of them.
        """
        is_near, self._near_until = step <= self._near_until, step + USUAL_STEPS
        is_another = trained and self.streak is not None and self.streak.was_skipped
        if self.streak is None or not is_near or is_another:
            self.streak = _Streak(step, is_frozen=step <= self._spreads_until)
        streak = self.streak
        streak.was_skipped = is_skipped and (streak.was_skipped or streak.first == step)
        streak.gravity = min(streak.gravity + trained, _LASTING)
        is_due = streak.gravity > self._gravest or (now >= self._next_freeze and not is_near)
        is_due &= not (self.count and self._scale < _COLLAPSED_SCALE)  # the earlier episode has caused this one
        if streak.is_frozen or is_due:
            self._gravest = max(self._gravest, streak.gravity)
        if streak.is_frozen or not is_due:
            self._frozen_episode_is_open &= is_near
            return None
        streak.is_frozen = self._frozen_episode_is_open = True
        self._next_freeze = now + _FIRST_PAUSE_SECONDS * 2**self.count
        self._spreads_until = step + USUAL_STEPS if trained else 0
        self.count += 1
        return streak.first if step - streak.first < MIN_STEPS else step

    def would_freeze(self, step: int, now: float) -> bool:
        return copy.deepcopy(self).note(step, now) is not None

    def frozen_at(self, step: int) -> int | None:
        """The frozen episode that a crash in this step would be the end of."""
        return self.count if self._frozen_episode_is_open and step <= self._near_until else None
