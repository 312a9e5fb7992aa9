"""Tells the player what passes between this rank and its stand-in peers."""

from typing import NoReturn, Protocol

from torch import Tensor

from lastgood.records.kinds import NonFinite


class TrafficObserver(Protocol):
    def sent(self, tensor: Tensor, what: NonFinite) -> None:
        """Hears of values that leave the rank, and that it may never see again."""

    def give_up(self, problem: str) -> NoReturn: ...


class Traffic:
    def __init__(self) -> None:
        self.watcher: TrafficObserver | None = None
        self.has_received = False  # numbers that stand in for a peer's, since the player last reset this
        self.lacks_startup_weights = False  # rank 0 was to send them
        self.has_loaded_checkpoint = False

    def send(self, tensor: Tensor, what: NonFinite) -> None:
        if self.watcher and tensor.is_floating_point():
            self.watcher.sent(tensor, what)


traffic = Traffic()
