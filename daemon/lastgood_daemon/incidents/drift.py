"""Notices DDP replicas that have parted: after the all-reduce, their gradients should have one norm."""

import math
from dataclasses import dataclass, field

_KEPT_UPDATES = 1024
_IN_A_ROW = 3
_TOLERANCE = 1e-6


@dataclass
class Drift:
    warning: str | None = None
    _first_heard: dict[int, tuple[int, float]] = field(default_factory=dict)  # the rank and its norm, by update
    _differing: dict[frozenset[int], int] = field(default_factory=dict)  # updates in a row, by pair of ranks

    def hear(self, rank: int, update: int, norm: float) -> bool:
        """Compares one rank's gradient norm with the others'. Returns True the first time that it has a warning."""
        if self.warning or not math.isfinite(norm):
            return False
        other, theirs = self._first_heard.setdefault(update, (rank, norm))
        if len(self._first_heard) > _KEPT_UPDATES:
            del self._first_heard[next(iter(self._first_heard))]
        if other == rank:
            return False
        pair = frozenset((rank, other))
        self._differing[pair] = (
            0 if math.isclose(norm, theirs, rel_tol=_TOLERANCE) else self._differing.get(pair, 0) + 1
        )
        if self._differing[pair] >= _IN_A_ROW:
            (low, first), (high, second) = sorted([(rank, norm), (other, theirs)])
            self.warning = (
                f"the DDP replicas are drifting apart: at optimizer step {update} the gradient norm is {first:.7g} on "
                f"rank {low} and {second:.7g} on rank {high}. Look for a trained parameter outside DDP, or a forward "
                "pass that does not go through the DDP wrapper"
            )
        return self.warning is not None
