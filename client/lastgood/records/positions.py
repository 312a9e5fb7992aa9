"""Where a rank stood when its job hung, and what the ranks' counts show of the cause."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from lastgood.records.codec import omitted
from lastgood.records.places import Place


@dataclass(kw_only=True)
class Counts:
    """What a rank of a distributed job has begun since its start."""

    fetches: int = 0  # from loaders that train
    broadcasts: int = 0  # forward passes in which DDP sent its buffers
    backwards: int = 0
    collectives: int = 0  # that the tap sees


@dataclass(kw_only=True)
class Fetching:
    """Where the fetch stands that a rank waits for."""

    worker: int | None = None
    place: Place | None = None


@dataclass(kw_only=True)
class Position:
    rank: int
    step: int  # the last that it began
    batches: int | None = None  # that it has fetched in the newest pass over a loader
    loader_ended: bool = False
    waits_in: str | None = None  # a collective's name, "backward" or "device"; None if it waits for no other rank
    place: Place | None = None
    counts: Counts | None = omitted()
    fetching: Fetching | None = omitted()

    @property
    def is_between_steps(self) -> bool:
        """Whether it has surely done all that it will for its batches. Under NCCL a rank can wait at any line."""
        return self.loader_ended or self.waits_in == "barrier"


class Departure(NamedTuple):
    """The ranks that have left the others' pattern, with the count that shows it."""

    how: Literal["fewer_batches", "fewer_backwards", "lone_forward", "lone_collective"]
    ranks: list[int]
    own: int
    others: int


def _departure(one: Position, other: Position) -> Departure | None:
    """How a rank differs from another that waits."""
    own, its = one.counts, other.counts
    if own is None or its is None or not other.waits_in or one.fetching:
        return None
    is_behind = own.backwards < its.backwards or (own.backwards == its.backwards and one.step < other.step)
    if one.loader_ended and own.fetches < its.fetches and is_behind:
        return Departure("fewer_batches", [one.rank], own.fetches, its.fetches)
    if one.is_between_steps and own.fetches >= its.fetches and own.backwards < its.backwards:
        return Departure("fewer_backwards", [one.rank], own.backwards, its.backwards)
    if not (one.waits_in and other.is_between_steps) or (own.fetches, own.backwards) != (its.fetches, its.backwards):
        return None
    if own.broadcasts > its.broadcasts:
        return Departure("lone_forward", [one.rank], own.broadcasts, its.broadcasts)
    if own.broadcasts == its.broadcasts and own.collectives > its.collectives:
        return Departure("lone_collective", [one.rank], own.collectives, its.collectives)
    return None


def departure(positions: list[Position]) -> Departure | None:
    """None unless the counts show one kind of difference."""
    unlike = {repr((each.step, each.counts, each.waits_in, each.loader_ended)): each for each in positions}.values()
    found = [each for one in positions for other in unlike if (each := _departure(one, other))]
    if len({each.how for each in found}) != 1:
        return None
    return found[0]._replace(ranks=sorted({each.ranks[0] for each in found}))
