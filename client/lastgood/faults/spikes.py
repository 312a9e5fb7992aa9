"""Tells a loss that rises and stays up from noise. Pure: it sees the numbers of one training task, step by step."""

from collections import deque
from dataclasses import dataclass, field
from math import inf
from statistics import median

_WINDOW, _LEAST_STEPS, _REFRESH = 128, 32, 16
_DEVIATIONS = 6 * 1.4826  # six standard deviations, in median absolute ones
_LEAST_RISE = 0.10
_NEAR_ZERO = 0.05  # itself, or that share of the first loss. Below it, a loss may jump by any factor and mean nothing
_RESTART_SHARE = 0.75  # of the way back up to the first loss, which a warm restart may take
NORM_FACTOR, EXTREME = 4, 4
LASTING = 8  # high losses, among two more
_QUIET, _QUIET_AFTER_EXTREME = 3, 24  # steps until an outlier is forgotten; momentum spreads a large one over many
_SLOW_RISE = 0.25


@dataclass(eq=False)
class Rise:
    """An outlier and what has followed it, or a level that creeps up."""

    onset: int
    usual: float
    limit: float  # a loss above it is high
    lasting: int = LASTING
    is_slow: bool = False
    is_extreme: bool = False  # its first loss or gradient was far beyond the limit
    losses: list[float] = field(default_factory=list)  # the newest
    high_count: int = 0  # of those
    peak: float = 0.0
    quiet: int = 0  # steps in a row that were no outliers

    @property
    def level(self) -> float:
        return median(self.losses)

    def add(self, loss: float) -> None:
        self.losses, self.peak = [*self.losses[-self.lasting - 1 :], loss], max(self.peak, loss)
        self.high_count = sum([each > self.limit for each in self.losses])

    @property
    def may_last(self) -> bool:
        return 2 * self.high_count >= self.lasting

    @property
    def lasts(self) -> bool:
        return self.high_count >= self.lasting

    @property
    def is_high(self) -> bool:
        return self.level > self.limit

    @property
    def is_over(self) -> bool:
        """Asks for more than not being high, so that a loss which hovers at the limit stays one rise."""
        return not self.high_count and self.level < (self.usual + self.limit) / 2


def _level_and_margin(values: deque[float]) -> tuple[float, float]:
    """The median, and how far noise may lie above it. The top tenth counts too, since a small batch's has a tail."""
    ranked = sorted(values)
    level, upper = ranked[len(ranked) // 2], ranked[len(ranked) * 9 // 10]
    spread = sorted([abs(value - level) for value in ranked])[len(ranked) // 2]
    return level, max(_DEVIATIONS * spread, 1.5 * (upper - level))


class Curve:
    """Follows one loss. `rise` is the one that it may be in, and is a new object for each onset."""

    def __init__(self, first: float = 0.0, lasting: int = LASTING) -> None:
        """`first` is the model's loss as it began to train, if that was earlier."""
        self.first, self.count, self._lasting = first, 0, lasting
        self.start_over()

    def start_over(self) -> None:
        """Takes whatever level comes next for the usual one."""
        self.rise: Rise | None = None
        self._losses: deque[float] = deque(maxlen=_WINDOW)
        self._norms: deque[float] = deque(maxlen=_WINDOW)
        self._usual = 0.0
        self._limit = self._norm_limit = inf
        self.creep: Rise | None = None  # a slow rise, which is `rise` unless an outlier has come since
        self._best = Rise(0, inf, inf)  # the lowest level so far

    def expect_restart(self) -> None:
        """Starts over, but still objects to a loss that goes most of the way back to its first value."""
        if not (self.rise and self.rise.may_last):
            usual, limit = self._usual, self._limit
            self.start_over()
            self._usual, self._limit = usual, max(limit, usual + _RESTART_SHARE * (self.first - usual))

    def add(self, step: int, loss: float, norm: float) -> None:
        if not self.count or loss < 0:  # a loss that can be negative has no scale, so that no rise is a large one
            self.first = inf if loss < 0 else max(self.first, loss)
        self.count += 1
        if loss > self._limit or norm > self._norm_limit:
            self._note_outlier(step, loss, norm)
        elif (rise := self.rise) and not rise.is_slow:
            rise.quiet += 1
            if rise.quiet >= (_QUIET_AFTER_EXTREME if rise.is_extreme else _QUIET) and not rise.may_last:
                self.rise = self.creep
        if rise := self.rise:
            rise.add(loss)
        if not rise or rise.is_slow or not rise.may_last:
            self._losses.append(loss)
            self._norms.append(norm)
            if self.count % _REFRESH == 0:
                self._refresh(step)

    def _note_outlier(self, step: int, loss: float, norm: float) -> None:
        is_extreme = norm > EXTREME * self._norm_limit or loss - self._usual > EXTREME * (self._limit - self._usual)
        rise = self.rise
        if rise is None or rise.is_slow or (is_extreme and rise.quiet and not (rise.is_extreme or rise.may_last)):
            self.rise = Rise(step, self._usual, self._limit, self._lasting, is_extreme=is_extreme)
        else:
            rise.quiet = 0

    def _refresh(self, step: int) -> None:
        if len(self._losses) < _LEAST_STEPS:
            return
        self._usual, margin = _level_and_margin(self._losses)
        self._limit = max(self._usual + max(margin, _LEAST_RISE * self._usual), _NEAR_ZERO * max(1, self.first))
        norm, norm_margin = _level_and_margin(self._norms)
        self._norm_limit = max(norm + norm_margin, NORM_FACTOR * norm) or inf
        self._follow_level(step)

    def _follow_level(self, step: int) -> None:
        """Compares the level with the best one, since the window follows a slow rise and sees no outlier in it."""
        best, usual = self._best, self._usual
        if usual <= best.usual:
            best = self._best = Rise(step, usual, max(self._limit, (1 + _SLOW_RISE) * usual))
        if usual <= best.usual + (best.limit - best.usual) / 4:
            self.creep = None
        elif self.creep is None:
            self.creep = Rise(step, best.usual, best.limit, self._lasting, is_slow=True)
        if self.rise is None or self.rise.is_slow:
            self.rise = self.creep
