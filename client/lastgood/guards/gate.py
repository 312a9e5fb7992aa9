"""Gathers what is wrong with the steps behind an update, and learns it with one wait, the same on all their ranks."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lastgood.guards import causes
from lastgood.guards.agreement import Peers, place_in_job
from lastgood.guards.causes import Code, gravest
from lastgood.guards.flags import Flags
from lastgood.tensors.torch_private import local_part

Read = Callable[[Tensor], list[float]]  # waits for the device
_NEWS = 2.0  # in the gradients' cell, which is not needed where the whole job is asked


class Decision(NamedTuple):
    code: int = 0
    rank: int = 0  # the lowest with that cause
    is_own: bool = True
    is_shared: bool = True  # every rank of the job has come to the same one
    has_news: bool = False  # one of the ranks has something to tell the others

    @property
    def where(self) -> str:
        """The rank at fault, for a message. A bad gradient has been shared by now, so it is no one rank's."""
        return f" on rank {self.rank}" if place_in_job()[1] > 1 and self.code != causes.GRADIENT else ""


class Gate:
    def __init__(self, flags: Flags) -> None:
        self.flags = flags
        self._accumulated: Code = 0.0  # of steps whose gradients wait for the update
        self._unused: Code = 0.0  # of forward passes that no backward pass has followed yet
        self._guarded: Code = 0.0  # in the open step

    def _take_flags(self) -> Code:
        code = self.flags.take()
        self._guarded = gravest(self._guarded, code)
        return code

    def code_if_non_finite(self, value: Tensor | float | None, code: int) -> Code:
        if isinstance(value, Tensor) and (value := local_part(value.detach())) is not None:
            is_bad = ~value.isfinite().all()
            return is_bad * float(code) if self.flags.lags(is_bad) else float(code * bool(is_bad))
        return 0.0 if value is None or value - value == 0 else float(code)

    def note(self, code: Code) -> None:
        self._accumulated = gravest(self._accumulated, code)

    def note_loss(self, loss: Tensor) -> None:
        self._unused = gravest(self._unused, self.code_if_non_finite(loss, causes.LOSS))

    def note_backward(self, starts_afresh: bool) -> None:
        """Notes a backward pass. It `starts_afresh` if the script has thrown the earlier steps' gradients away."""
        self._accumulated = self._unused if starts_afresh else gravest(self._accumulated, self._unused)
        self._unused = 0.0

    def end_step(self, *, feeds_update: bool, has_backward: bool, leaves_flags: bool) -> Code:
        """Returns a cause that its loss may not show. With `leaves_flags`, raised ones count for the next step."""
        code = 0.0 if leaves_flags else self._take_flags()
        if feeds_update and has_backward:
            self.note(code)
        elif feeds_update:
            self._unused = gravest(self._unused, code)
        guarded, self._guarded = self._guarded, 0.0
        return guarded

    def decide(self, gradients: Code, peers: Peers, read: Read, has_news: bool) -> Decision:
        own = gravest(gravest(self._accumulated, self._unused), gravest(self._take_flags(), gradients))
        self._accumulated = self._unused = 0.0
        rank, world = place_in_job()
        if not (peers.groups and peers.can_be_asked):
            peers = Peers()
        is_whole_job = peers.size >= world
        gradients = gravest(gradients, _NEWS) if has_news and is_whole_job else gradients
        device = peers.device or (own.device if isinstance(own, Tensor) else None)
        if device is None:
            values = [float(own) * world + world - 1 - rank, float(gradients), float(own)]
        else:
            cells = torch.stack([_as_cell(code, device) for code in (own, gradients, own)])
            cells[0].mul_(world).add_(world - 1 - rank)  # so that the maximum tells the rank too
            peers.maximum(cells[:2])
            values = read(cells)
        code, place = divmod(int(values[0]), world)
        if code == causes.GRADIENT:  # any rank may have made it, even one whose own shard is finite
            self._guarded, values[2] = gravest(self._guarded, float(code)), code
        # Whatever joins the other ranks to these brings them a NaN in the gradients, but no flag.
        is_shared, has_news = is_whole_job or bool(values[1]), has_news or values[1] == _NEWS
        return Decision(code, world - 1 - place, code == int(values[2]), is_shared, has_news)


def _as_cell(code: Code, device: torch.device) -> Tensor:
    if isinstance(code, Tensor):
        return code.to(device, torch.float64)
    return torch.full((), code, dtype=torch.float64, device=device)
