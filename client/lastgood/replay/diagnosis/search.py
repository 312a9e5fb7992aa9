"""Finds the rows that make a batch fail, with as few trials as it can. It knows nothing of tensors."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

Result = TypeVar("Result")

# Runs the batch with only these of its rows left in. True if it fails, None if the trial was inconclusive.
Test = Callable[[Sequence[int]], Generator[Any, Any, bool | None]]


@dataclass
class BadRows:
    rows: list[int] = field(default_factory=list)  # each was seen to fail alone
    complete: bool = False  # and the batch was seen to pass without them
    problem: str | None = None


class _GiveUpError(Exception):
    pass


def at_once(steps: Generator[Any, Any, Result]) -> Result:
    """The result of a search whose tests need no step, and so yield nothing."""
    try:
        next(steps)
    except StopIteration as end:
        return end.value
    raise AssertionError("it asked for a step")


def _ask(test: Test, rows: Sequence[int]) -> Generator[Any, Any, bool]:
    fails = yield from test(rows)
    if fails is None:
        raise _GiveUpError("a trial ended in some other error")
    return fails


def _find_one(test: Test, rows: list[int], cleared: set[int], seen_to_fail: bool) -> Generator[Any, Any, int]:
    """Halves a failing set. Where the first half passes, the second is taken to fail until the last row is tried."""
    while len(rows) > 1:
        first, second = rows[: len(rows) // 2], rows[len(rows) // 2 :]
        seen_to_fail = yield from _ask(test, first)
        if not seen_to_fail:
            cleared.update(first)
        rows = first if seen_to_fail else second
    if not seen_to_fail and not (yield from _ask(test, rows)):
        raise _GiveUpError("no sample fails alone: it takes several together")
    return rows[0]


def try_each(size: int, alone: Test, test: Test, bad: BadRows) -> Generator[Any, Any, None]:
    """Tries the rows one by one with `alone`, and takes those that fail if the batch passes without them."""
    failing = []
    for row in range(size):
        failing += [row] if (yield from alone([row])) else []
    if failing and (yield from test([row for row in range(size) if row not in failing])) is False:
        bad.rows, bad.complete = failing, True


def find_bad_rows(size: int, test: Test, bad: BadRows) -> Generator[Any, Any, None]:
    """Fills in `bad` as it searches a batch that fails whole, and passes with no row left in."""
    cleared: set[int] = set()
    try:
        while True:
            suspects = [row for row in range(size) if row not in cleared and row not in bad.rows]
            if len(bad.rows) >= 2 and 4 * len(bad.rows) > len(cleared):
                for row in suspects:  # bad rows are dense, and halving no longer pays
                    if (yield from _ask(test, [row])):
                        bad.rows.append(row)
                    else:
                        cleared.add(row)
            elif suspects:
                bad.rows.append((yield from _find_one(test, suspects, cleared, len(suspects) == size)))
            rest = [row for row in range(size) if row not in bad.rows]
            if not rest or not (yield from _ask(test, rest)):
                bad.complete = True
                return
            if cleared.issuperset(rest):
                raise _GiveUpError("the other samples also fail, but only together")
    except _GiveUpError as reason:
        bad.problem = str(reason)
