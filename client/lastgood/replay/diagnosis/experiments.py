"""Runs trials so that a pass means something: a script may reach the failing op only once in several steps."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

_MAX_PERIOD = 128
_EQUAL_GAPS, _MAX_GAPS = 3, 5  # between failures: a branch that is taken by chance has no period


@dataclass(eq=False)
class Trial:
    purpose: str
    batches: dict[str, Callable[[], Any]] = field(default_factory=dict)  # by source; the others are as recorded
    weights: Literal["recorded", "startup", "unloaded"] = "recorded"  # the last from before any `load_state_dict`
    checks_source: bool = False  # a NaN counts as the failure only if it starts where the job's did


# It yields trials, and is sent whether each failed: None if it ended in some other error.
Outcome = Generator[Trial, bool | None, bool | None]
AS_RECORDED = Trial("running the failing batch again")


class Experiments:
    def __init__(self, first_trials: list[int]) -> None:
        """`first_trials` began a new process, and so ran at the very step at which the job failed."""
        self.period = 1
        self._first_trials, self._asked = first_trials, 0

    @property
    def _is_first(self) -> bool:
        return self._asked in self._first_trials

    def _once(self, trial: Trial) -> Outcome:
        outcome = yield replace(trial)  # each step has a trial of its own
        self._asked += 1
        return outcome

    def _gap(self, spacer: Trial) -> Generator[Trial, bool | None, int | None]:
        """The number of steps after which the recorded batch fails again."""
        if self._is_first:
            yield from self._once(spacer)
            if self._is_first:
                return 1  # the script ends after this step, so every trial will run at it
        for gap in range(1, _MAX_PERIOD + 1):
            if self._is_first:
                return None
            # At a later step the script may take a branch with a fault of its own.
            if (fails := (yield from self._once(replace(AS_RECORDED, checks_source=True)))) is not False:
                return gap if fails else None
        return None

    def calibrate(self, spacer: Trial) -> Generator[Trial, bool | None, bool]:
        """Finds the failure's period. False if it cannot be repeated at will. `spacer` is a trial that should pass."""
        gaps: list[int] = []
        while len(gaps) < _MAX_GAPS and (gap := (yield from self._gap(spacer))):
            gaps.append(gap)
            # Where each failure ends the script, another look costs a whole start-up.
            needed = min(gap, 2) if self._is_first else _EQUAL_GAPS
            if gaps[-needed:] == [gap] * needed:
                self.period = gap
                return True
        return False

    def fails(self, trial: Trial) -> Outcome:
        """Runs a trial. It has passed once it has done so for a whole period."""
        for _ in range(self.period):
            is_first = self._is_first
            if (outcome := (yield from self._once(trial))) is not False or is_first:
                return outcome
        return False
