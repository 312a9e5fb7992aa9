"""Leaves a replayed step only as much memory as the job's had. A limit does that without using up the rest."""

import resource

import torch

from lastgood.records.kinds import Pool
from lastgood.records.memory import Shortage
from lastgood.records.recording import RecordedStep
from lastgood.steps.models import Models
from lastgood.system import memory
from lastgood.tensors.memory import gpu_limit, gpu_use

_SHARE_OF_FREE = 0.8  # of the host's memory, so that an allocation fails before the kernel has to kill


class Room:
    def __init__(self, shortage: Shortage, models: Models) -> None:
        self._shortage, self._models, self._on_gpu = shortage, models, shortage.pool == Pool.GPU
        self.covers_update = shortage.is_early  # later the job had its optimizer's state, which a replay may lack
        self._before: int | None = None  # the limit that the script has set
        self._first_state: int | None = None

    def _state(self) -> int:
        held = self._models.size(on_gpu=self._on_gpu)
        return held.gradients + held.optimizer

    def _size(self) -> int:
        """A job's first steps had to make the optimizer's state in their room, so a later trial gets that much less."""
        if not self._shortage.is_early:
            return self._shortage.room
        self._first_state = self._state() if self._first_state is None else self._first_state
        return self._shortage.room - max(0, self._state() - self._first_state)

    def impose(self, step: RecordedStep) -> None:
        self.lift()
        if step.step < self._shortage.step:
            return
        size = max(0, self._size())
        if self._on_gpu:
            self._before = gpu_limit(index := torch.cuda.current_device())
            torch.cuda.empty_cache()
            self._set(gpu_use(index)[0] + size)
        else:
            self._before = resource.getrlimit(resource.RLIMIT_DATA)[0]
            self._set(memory.use_of("self").data + min(size, int(_SHARE_OF_FREE * memory.free_memory())))

    def lift(self) -> None:
        if self._before is not None:
            self._set(self._before)
            self._before = None

    def _set(self, limit: int) -> None:
        if self._on_gpu:
            total = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
            return torch.cuda.set_per_process_memory_fraction(min(1.0, limit / total))
        hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
        resource.setrlimit(resource.RLIMIT_DATA, (memory.within_hard_limit(resource.RLIMIT_DATA, limit), hard))
