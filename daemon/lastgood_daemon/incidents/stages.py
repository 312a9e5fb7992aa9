"""The stages of an incident in the daemon, and the only moves between them."""

from enum import Enum, auto


class Stage(Enum):
    GATHERING = auto()  # reports may still come in, and each one changes the assessment
    REPLAYING = auto()  # a replay runs, or the next one is being chosen
    STALLED = auto()  # its ranks stand still, and may yet go on
    CLOSED = auto()  # no further replay runs; it is final once the store has it with its capture
    DISMISSED = auto()  # it is no incident after all, and the store has yet to forget it
    STORED = auto()
    REMOVED = auto()

    @property
    def is_open(self) -> bool:
        """Whether a replay may yet change the verdict."""
        return self in (Stage.GATHERING, Stage.REPLAYING)

    @property
    def is_done(self) -> bool:
        return not _MOVES[self]

    @property
    def is_dismissed(self) -> bool:
        return self in (Stage.DISMISSED, Stage.REMOVED)

    def may_become(self, other: "Stage") -> bool:
        return other in _MOVES[self]


# Any open case may end in STORED: an earlier daemon may have finished the incident, or this one may give up on it.
_MOVES = {
    Stage.GATHERING: {Stage.REPLAYING, Stage.CLOSED, Stage.DISMISSED, Stage.STORED},
    Stage.REPLAYING: {Stage.CLOSED, Stage.STORED},
    Stage.STALLED: {Stage.CLOSED, Stage.STORED},
    Stage.CLOSED: {Stage.DISMISSED, Stage.STORED},
    Stage.DISMISSED: {Stage.REMOVED},
    Stage.STORED: set(),
    Stage.REMOVED: set(),
}
