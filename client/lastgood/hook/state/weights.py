"""Copies weights and buffers to the spool as each step begins, as often as a share of the run's time allows."""

from pathlib import Path
from time import perf_counter

import torch

from lastgood.hook.device.devices import CpuDevice, RankDevice
from lastgood.hook.device.pages import aligned
from lastgood.hook.state.weight_slots import Slots, form_of
from lastgood.records.spool import WeightsLayout
from lastgood.spool.layout import WEIGHTS_HEADER, WEIGHTS_LAYOUT
from lastgood.steps.models import Models, Weight
from lastgood.system import documents
from lastgood.tensors import torch_private
from lastgood.tensors.contents import as_tensors

SHARE_OF_TIME = 0.003
ALWAYS_BELOW = 1 << 20  # bytes, with the next for each tensor
_BYTES_PER_TENSOR = 2 << 10  # as many could be copied in the time that it takes to look at one
_FIRST_CREDIT_SECONDS = 0.05
_ALLOCATED_BYTES_PER_SECOND = 1e9
_REFRESH_SECONDS = 10.0


def _slot_count(size: int, device: RankDevice) -> int:
    if size < ALWAYS_BELOW and not isinstance(device, CpuDevice):
        return 64  # one for each step that the host may be ahead: CUDA queues about a thousand kernels
    return 12 if size < 4 * ALWAYS_BELOW else 3 if size < 1 << 30 else 2


class WeightCopier:
    def __init__(self, spool: Path, models: Models) -> None:
        self._frozen: Path | None = None
        self.sharded = False
        self._spool = spool
        self._models = models
        self._slots: Slots | None = None
        self._seen: int | None = None
        self._chosen: list[int] = []
        self._note: str | None = None
        self._size = 0
        self._is_cheap = True  # so it is copied in every step
        self.bytes_held = 0
        self._refused = False
        self._credit, self._price = _FIRST_CREDIT_SECONDS, 0.0  # in seconds; the latter of what it has to do next
        self._clock = self._refreshed = perf_counter()

    def _choose(self, weights: list[Weight], device: RankDevice, room: int) -> None:
        """Chooses the weights to copy. It keeps their positions, so that the script can still free its model."""
        self.sharded |= any(torch_private.is_sharded(weight.tensor) for weight in weights)
        readable = [
            position
            for position, weight in enumerate(weights)
            if torch_private.local_part(weight.tensor) is not None
            and (weight.tensor.is_cpu or device.holds(weight.tensor))
        ]
        trained = [at for at in readable if weights[at].tensor.requires_grad or weights[at].is_buffer]
        some = "some are on another device or of a special type" if len(readable) < len(weights) else None
        frozen = "frozen parameters are over the spool's budget"
        for chosen, note in ((readable, some), (trained, frozen)):
            self._chosen, self._note = chosen, note
            self._measure([weights[position].tensor for position in chosen])
            if 2 * self._size <= room and not self.sharded:
                return
        self.give_up("they are sharded over the ranks" if self.sharded else "they are over the spool's budget")

    def _measure(self, tensors: list[torch.Tensor]) -> None:
        self._size = sum(aligned(tensor.nbytes) for tensor in tensors)
        self._is_cheap = self._size + _BYTES_PER_TENSOR * len(tensors) < ALWAYS_BELOW

    def pause_until_gone(self, frozen: Path) -> None:
        """Stops copying until the relay has sealed and removed that frozen evidence, which shares the file."""
        self._frozen = frozen

    @property
    def copies(self) -> list[int]:
        """The steps that have one."""
        return sorted(filter(None, self._slots.steps)) if self._slots else []

    def hold(self, steps: list[int], *, all_slots: bool = False) -> None:
        """Keeps the copies of these steps. Unless `all_slots`, the last give way to leave a slot for new copies."""
        if self._slots:
            self._slots.hold(list(dict.fromkeys(steps))[: len(self._slots.steps) - (not all_slots)])

    def hurry(self) -> None:
        """Makes the next copy due now."""
        self._credit = max(self._credit, self._price)

    def restart(self) -> None:
        """Gives up the slots, since the model has moved to a device or the spool was deleted."""
        self._remove_slots()
        self._models.refresh()

    def give_up(self, reason: str) -> None:
        self._chosen = []
        if self._slots is None or self._remove_slots():
            documents.write(self._spool / WEIGHTS_LAYOUT, WeightsLayout(absent=reason))

    def _remove_slots(self) -> bool:
        if self._slots and self._slots.have_landed:
            (self._spool / WEIGHTS_LAYOUT).unlink(missing_ok=True)
            self._slots.pages.remove()
            self._slots, self.bytes_held = None, 0
        return self._slots is None

    def _allocate(self, tensors: list[torch.Tensor], device: RankDevice, room: int, forced: bool) -> None:
        count = min(_slot_count(self._size, device), max(2, room // max(1, self._size)))
        self._price = 0 if self._size < ALWAYS_BELOW else count * self._size / _ALLOCATED_BYTES_PER_SECOND
        if (self._credit < self._price and not forced) or not self._remove_slots():
            return
        self._price, self._credit = 0, min(self._credit, _FIRST_CREDIT_SECONDS)
        try:
            self._slots = Slots(self._spool, tensors, count)
            self.bytes_held = len(self._slots.pages.memory)
            if self._slots.pages.share_with(device):
                return
            reason = "the device cannot copy into a spool that is not in shared memory"
        except OSError as error:
            reason = f"the spool cannot hold them: {error.strerror}"
        self._refused = True
        self.give_up(reason)

    def keep(self, step: int, confirmed: int, device: RankDevice, room: int, *, at_fault: bool = False) -> None:
        """Copies the weights if that is due. `confirmed` is the newest step known to be good, `room` their budget."""
        now = perf_counter()
        earned, self._clock = (now - self._clock) * SHARE_OF_TIME, now
        self._credit = min(self._credit + earned, max(self._credit, self._price))  # nothing is saved up for a burst
        if self._frozen and not self._frozen.exists():
            self._frozen = None
        if self._frozen or self._refused or not (at_fault or self._is_cheap or self._credit >= self._price):
            return
        if at_fault and self._slots and step in self._slots.steps:
            return
        if now - self._refreshed > _REFRESH_SECONDS:
            self._models.refresh()
            self._refreshed = now
        if self.bytes_held > room + WEIGHTS_HEADER:
            self.give_up("they are over the spool's budget")
        sources, slots = self._sources(device, room, at_fault), self._slots
        if sources and slots and (slot := slots.free_slot(confirmed)) is not None:
            views, word = slots.views[slot], step + at_fault / 2
            slots.begin(slot, word)
            device.copy(views or slots.make_views(slot, sources), sources)
            device.commit(slots.words, slot, word)
            # The first copy into a slot also pays for its views and page faults.
            self._price = max(self._size / device.bytes_per_second, perf_counter() - now if views else self._price)
            self._credit = max(0, self._credit - self._price)

    def _sources(self, device: RankDevice, room: int, forced: bool) -> list[torch.Tensor]:
        """The tensors to copy; none unless the slots are theirs."""
        weights = self._models.weights()
        if is_new := self._seen != self._models.revision:
            self._choose(weights, device, room)
        if len(weights) != len(self._chosen):
            weights = [weights[at] for at in self._chosen]
        try:
            tensors = as_tensors([table[key].data for _, _, _, table, key in weights])
            form = form_of(tensors)
        except (KeyError, AttributeError):  # pruning has taken one away, or the script has freed its memory
            self._models.refresh()
            return []
        if tensors and (self._slots is None or self._slots.form != form):
            self._measure(tensors)
            self._allocate(tensors, device, room, forced)
        if not (tensors and (slots := self._slots) and slots.form == form):
            self._seen = self._models.revision
            return []
        if (is_new or not slots.names) and slots.names != [weight.name for weight in weights]:
            if not slots.have_landed:
                return []
            slots.assign_to(weights, self._note)
        self._seen = self._models.revision
        return tensors
