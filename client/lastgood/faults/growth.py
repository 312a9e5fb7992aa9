"""Finds steady growth in the levels of one pool of memory. Pure: it sees numbers only."""

import itertools
import statistics
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from lastgood.records.memory import Growth, Level

_PARTS = 4  # of a rise, each of which must rise by itself
_FLATTEST, _STEEPEST = 0.4, 2.0  # a part, against the whole
_LEAST_PACE = 0.7  # of the last part against the first. A rise that slows more may level off
_LEAST_RISE = 8 << 20
_LEAST_SHARE = 0.1  # of the room, for a rise to have a part in a shortage
_MAX_LEVELS, _GAP_PER_AGE = 768, 0.025


class Forecast(NamedTuple):
    growth: Growth
    free: int
    seconds_left: float


class Levels(list[Level]):
    """A bounded history. The older its levels, the further apart, so it shows both a slow rise and a sudden one."""

    def add(self, level: Level) -> None:
        if self and level.at.step <= self[-1].at.step:
            return
        level.highest = max(level.used, self[-1].highest if self else 0)
        self.append(level)
        if len(self) > _MAX_LEVELS:
            kept = self[:1]
            for each in self[1:]:
                if each.at.step - kept[-1].at.step >= _GAP_PER_AGE * (level.at.step - each.at.step):
                    kept.append(each)
            self[:] = kept


def _floors(levels: Sequence[Level]) -> list[int]:
    """At each level, the use that was never given back."""
    return list(itertools.accumulate((level.used for level in reversed(levels)), min))[::-1]


def _steady_from(start: int, steps: list[int], floors: list[int], least_pace: float = 0) -> Growth | None:
    span, rise = steps[-1] - steps[start], floors[-1] - floors[start]
    marks = sorted({bisect_left(steps, steps[start] + span * part // _PARTS) for part in range(_PARTS + 1)})
    if len(marks) <= _PARTS or rise < _LEAST_RISE:
        return None
    slopes = [(floors[end] - floors[at]) / (steps[end] - steps[at]) for at, end in itertools.pairwise(marks)]
    if not all(_FLATTEST <= slope * span / rise <= _STEEPEST for slope in slopes):
        return None
    if slopes[-1] < least_pace * slopes[0]:
        return None
    per_step = round(statistics.median(slopes))
    return Growth(from_step=steps[start], to_step=steps[-1], first=floors[start], last=floors[-1], per_step=per_step)


def longest_growth(levels: Sequence[Level]) -> Growth | None:
    """The longest steady rise that lasts to the newest level, without the flat stretch before it."""
    steps, floors = [level.at.step for level in levels], _floors(levels)
    rises = [growth for start in range(len(levels)) if (growth := _steady_from(start, steps, floors))]
    return [each for each in rises if each.total >= 0.98 * rises[0].total][-1] if rises else None


def growth_behind(levels: Sequence[Level], limit: int) -> Growth | None:
    """The rise that has a part in running out of memory at the newest level."""
    growth = longest_growth(levels)
    evaluation = list(itertools.takewhile(lambda level: not level.at.trains, reversed(levels)))[::-1]
    if (own := longest_growth(evaluation)) and 2 * own.total >= (growth or own).total:
        growth = replace(own, in_evaluation=True, updates=evaluation[0].at.updates)
    return growth if growth and growth.total >= _LEAST_SHARE * (limit - growth.first) else None


def forecast(levels: Sequence[Level]) -> Forecast | None:
    """When the limit will be reached, once a steady rise to a new height has taken as much as is still free."""
    if not levels:
        return None
    now, floors = levels[-1], _floors(levels)
    # A step needs room above the level. A peak that does not rise with the level is some earlier work's.
    for free, needs_peak in ((now.limit - max(now.peak, now.used), True), (now.limit - now.used, False)):
        start = bisect_left(floors, now.used - max(free, _LEAST_RISE) + 1) - 1
        growth = _steady_from(start, [level.at.step for level in levels], floors, _LEAST_PACE) if start >= 0 else None
        if growth is None or (needs_peak and 2 * (now.peak - levels[start].peak) < growth.total):
            continue
        unseen = max(growth.total // 20, now.used - levels[-2].used)  # an earlier peak may lie between two readings
        was_higher = levels[start].highest > now.used - unseen
        if was_higher or _may_level_off(levels, growth, free):
            return None
        seconds = (now.at.time - levels[start].at.time) * max(0, free) / growth.total
        return Forecast(growth, max(0, free), seconds)
    return None


def _may_level_off(levels: Sequence[Level], growth: Growth, free: int) -> bool:
    """Whether it may be a cache, which is full after its loader's first pass, or results that a pass collects."""
    now, since = levels[-1].at, growth.to_step - (growth.to_step - growth.from_step) // (2 * _PARTS)
    if now.is_first_pass:
        return now.steps_left is not None and now.steps_left * growth.per_step < free
    lately = [level for level in levels if level.at.step >= min(since, levels[-2].at.step)]  # one alone looks flat
    has_stopped = lately[-1].used - min(level.used for level in lately) < growth.total // (8 * _PARTS)
    return has_stopped or any(level.at.is_first_pass for level in lately)
