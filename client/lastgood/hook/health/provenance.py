"""Whether a non-finite step is this rank's doing, from what it sent and received. Pure: it sees numbers only."""

from lastgood.hook.device.exchanges import Exchanged
from lastgood.records.kinds import CameFrom, NonFinite


class Provenance:
    """Follows the steps behind one optimizer step, since a pipeline's stage may meet the NaN in a later one."""

    def __init__(self) -> None:
        self.came_from: CameFrom | None = None  # of the newest fault; None if nothing shows it
        self._first: CameFrom | None = None
        self._is_decided = False
        self._sends_infinities = False  # in good steps too, as in a mask, so they show nothing
        self._has_seen_gradients = False

    def note(self, step: Exchanged, first_bad: int) -> None:
        self._has_seen_gradients |= step.covers_gradients
        if first_bad and not self._first:
            self._first = step.sums[first_bad - 1][0]

    def decide(self, step: Exchanged, fault: NonFinite) -> bool:
        """Decides whose the fault is.

        True for the first, which alone counts: spoiled weights make all ranks send NaN.
        """
        is_first, self._is_decided = not self._is_decided, True
        if is_first:
            self.came_from = None if self._sends_infinities else self._whose(step, fault)
        return is_first

    def _whose(self, step: Exchanged, fault: NonFinite) -> CameFrom | None:
        if self._first:
            return self._first
        if fault == NonFinite.LOSS:
            return CameFrom.MIXED if step.is_exposed else None
        if step.covers_gradients:
            return CameFrom.PEER
        is_alone = not (step.sums or step.reduced or step.is_exposed)  # as under DDP's `no_sync`
        return CameFrom.OWN if is_alone and self._has_seen_gradients else None

    def start_over(self, *, went_well: bool) -> None:
        """Forgets the steps so far, after a good update or one that was left out."""
        self._sends_infinities |= went_well and self._first is not None and not self._is_decided
        self._first, self._is_decided = None, False
