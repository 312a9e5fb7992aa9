"""Which bad steps get evidence of their own under `skip` and `stop`: the first of each cause. It sees numbers only."""

from dataclasses import replace
from typing import NamedTuple

from lastgood.records.captures import ErrorReport
from lastgood.records.drops import Drop
from lastgood.records.kinds import NonFinite

_MAX_KEPT = 8


class BadStep(NamedTuple):
    number: int
    update: int  # the same for the steps behind one optimizer step
    drop: Drop
    what: NonFinite | None
    error: ErrorReport | None


class Drops:
    def __init__(self) -> None:
        self._keys: set[str] = set()
        self._explained = self._kept = -1  # updates
        self._newest: BadStep | None = None

    def leave_to_peer(self, update: int, drop: Drop) -> None:
        """Notes that another rank keeps the evidence of this update. Any NaN here came from there."""
        self._explained = update
        self._keys.add(drop.key)

    def is_first_in_update(self, step: BadStep) -> bool:
        """The accumulated gradient stays bad through the steps that follow."""
        if step.drop.outcome == "evaluation":
            return True
        is_first, self._explained = step.update != self._explained, step.update
        return is_first

    def is_new(self, step: BadStep) -> bool:
        self._newest = step
        if step.drop.key in self._keys or len(self._keys) >= _MAX_KEPT:
            return False
        self._keys.add(step.drop.key)
        self._kept = self._kept if step.drop.outcome == "evaluation" else step.update
        return True

    def step_to_keep_at_stop(self, since_update: int) -> BadStep | None:
        """The job stops over the updates after that one. Returns the step to keep, unless one of them was kept."""
        step = self._newest
        if step is None or step.update <= since_update or self._kept > since_update:
            return None
        return step._replace(drop=replace(step.drop, outcome="stopped"))
