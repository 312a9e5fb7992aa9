"""Leaves out the samples that a replay beside the job has blamed. One node hears of them, and tells the others."""

from collections.abc import Callable
from typing import NamedTuple

from lastgood.batches import quarantine
from lastgood.guards.agreement import Peers, place_in_job
from lastgood.hook.gate_status import GateStatus
from lastgood.hook.protection.quarantine import Quarantine
from lastgood.quarantine_file import UNMARKED
from lastgood.records.spool import BlamedSamples

_FETCHED_AHEAD = 64  # updates whose batches a loader may have drawn before it knew


class _Blamed(NamedTuple):
    """A sample in numbers, which ranks can exchange."""

    dataset: int
    sample: int
    mark: int  # one more than its value, and 0 for none


class Healing:
    def __init__(self, applied: Quarantine, status: GateStatus, read: Callable[[], BlamedSamples | None]) -> None:
        """`read` returns None unless the relay has written something new."""
        self._quarantine, self._status, self._read = applied, status, read
        self._known: set[_Blamed] = set()
        self._untold: list[_Blamed] = []
        self._settling = 0

    def has_news(self) -> bool:
        """Looks for blamed samples that the other ranks may not know of. Call it before each decision."""
        if self._settling:
            self._settling -= 1
            if not self._settling:  # a fault of the same cause is now another sample's
                self._status.healed = len(self._known)
        if listed := self._read():
            digests = ((quarantine.digest(each.dataset), each) for each in listed.samples)
            found = (_Blamed(digest, each.index, int(each.mark or "-1", 16) + 1) for digest, each in digests)
            self._untold = [each for each in found if each not in self._known]
        return bool(self._untold)

    def share(self, peers: Peers) -> None:
        """Applies what any of these ranks has heard. Each of them must call it."""
        own = place_in_job()[0] + 1
        while teller := peers.highest([own if self._untold else 0])[0]:
            blamed = _Blamed(*map(int, peers.highest(self._untold[0] if teller == own else (0, 0, 0))))
            self._untold = [each for each in self._untold if each != blamed]
            self._known.add(blamed)
            self._quarantine.add(blamed.dataset, blamed.sample, f"{blamed.mark - 1:012x}" if blamed.mark else UNMARKED)
        self._settling = _FETCHED_AHEAD
