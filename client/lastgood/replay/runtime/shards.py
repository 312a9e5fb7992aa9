"""Puts a sharded model's recorded weights in place, and knows when a step runs on anything else."""

import functools
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from lastgood.bundle import shards as names
from lastgood.bundle import tensors as tensor_files
from lastgood.errors import LastgoodError
from lastgood.records.batches import ShardsHeader, WeightEntry
from lastgood.records.replays import Startup
from lastgood.replay import shard_files
from lastgood.replay.runtime import state
from lastgood.replay.runtime.recorded import Recorded, read_tensors
from lastgood.replay.standins.gathers import Parts, gathers
from lastgood.replay.standins.traffic import traffic
from lastgood.steps.models import Models
from lastgood.system import documents
from lastgood.tensors import sharding
from lastgood.tensors.contents import dtype_name
from lastgood.tensors.sharding import Shard


class _RankFile:
    """Reads one shard at a time, and keeps none."""

    def __init__(self, tensors: Path, header: Path) -> None:
        self._path = tensors
        self.header = documents.parse(ShardsHeader, header.read_text(), header.name)
        self._entries = {entry.name: entry for entry in self.header.shards}
        with open(tensors, "rb") as file:
            self._spans = tensor_files.index(file)

    def fits(self, name: str, like: torch.Tensor) -> bool:
        entry, size = self._entries.get(name), self._spans.get(name, (0, -1))[1]
        return entry is not None and (entry.dtype, size) == (dtype_name(like.dtype), like.nbytes)

    def read(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        offset, size = self._spans[name]
        data = torch.empty(size, dtype=torch.uint8, device="cpu")
        with open(self._path, "rb") as file:
            file.seek(offset)
            file.readinto(data.numpy().data)
        return data.view(dtype)


class ShardLoader:
    def __init__(self, recorded: Recorded, models: Models, folder: Path) -> None:
        self._recorded, self._models, self._folder = recorded, models, folder
        self._wanted, self._rank = recorded.recording.weights.shards, recorded.recording.rank
        self._shards: list[Shard] = []
        self._generation = -1
        self._placed: dict[int, Parts] = {}
        self._is_on = False

    @functools.cached_property
    def _files(self) -> dict[int, _RankFile]:
        """The shard files of all the ranks that are needed, as one update left them, or else none."""
        needed = self._wanted.needed if self._wanted and dist.get_world_size() > max(self._wanted.needed) else []
        paths = {rank: shard_files.locate(self._recorded.bundle, self._folder, rank) for rank in needed}
        try:
            files = {rank: _RankFile(*found) for rank, found in paths.items() if found}
        except (OSError, LastgoodError) as error:
            self._recorded.note(f"the shards cannot be read: {error}"[:300])
            return {}
        if len({file.header.updates for file in files.values()}) > 1:
            self._recorded.note("the ranks wrote their shards in different steps, so none were used")
            return {}
        return files if len(files) == len(needed) else {}

    def covers(self, step: int) -> bool:
        return bool(self._wanted and step >= self._wanted.first_step and dist.is_initialized() and self._files)

    def is_before(self, step: int) -> bool:
        """Whether the job's weights are known only for a later step, so that this one shows little."""
        return bool(self._wanted and step < self._wanted.first_step and self.covers(self._wanted.first_step))

    def model_seen(self) -> None:
        if self._generation != self._models.generation:
            self._generation, self._shards = self._models.generation, sharding.shards_of(self._models.roots())
            if self._shards:
                gathers.check_startup(self._shards, dist.get_rank())
            if self._is_on:
                self._place()

    def step_began(self) -> None:
        gathers.has_repeated = False
        for shard in self._shards:
            shard.drop_gathered()

    def restore(self, step: int, load_whole: Callable[[list[tuple[WeightEntry, torch.Tensor]]], None]) -> None:
        """Restores the shards. Later steps go on from there, as the job did, but train this rank's shard alone."""
        if self.covers(step) and not self._is_on:
            self._is_on = True
            self._place()
            path, entries = names.path_of(self._rank), self._files[self._rank].header.tensors
            load_whole(list(read_tensors(self._recorded.bundle, path, entries)))
            state.forget_non_finite_moments(self._models)

    def use_recorded(self, is_wanted: bool) -> None:
        """Chooses between the recorded and the start-up weights, for the peers' shards."""
        gathers.recorded = self._placed if is_wanted else {}

    def _place(self) -> None:
        for shard in (shard for shard in self._shards if id(shard.owner) not in self._placed):
            own, files = shard.values, [self._files[rank] for rank in shard.ranks if rank in self._files]
            if own is None or len(files) < len(shard.ranks) or not all(file.fits(shard.name, own) for file in files):
                self._recorded.note("some shards do not fit the model as it is now: not restored")
                continue
            self._placed[id(shard.owner)] = functools.partial(_read_part, files, shard.name, own.dtype)
            state.assign(own, self._files[self._rank].read(shard.name, own.dtype))
        self.use_recorded(True)

    @property
    def lacks(self) -> str | None:
        """What the open step has had in the job, and has only stand-ins for here."""
        if traffic.has_received:
            return "what the other ranks sent"
        if not self._recorded.recording.sharded:
            return None
        ours = {id(parameter) for shard in self._shards for parameter in shard.parameters}
        others = [weight.tensor for weight in self._models.weights() if id(weight.tensor) not in ours]
        if any(shard.is_tensor_parallel for shard in self._shards) or any(
            hasattr(each, "placements") for each in others
        ):
            return "the other ranks' part of the computation"
        is_whole = self._shards and all(id(shard.owner) in gathers.recorded for shard in self._shards)
        return None if is_whole and not gathers.has_repeated else "the job's sharded weights"

    @property
    def startup(self) -> Startup:
        """What the last step had for start-up weights.

        Any untrained shard will do for another; a trained one will not.
        """
        is_repeated = gathers.has_repeated or (self._recorded.recording.sharded and not self._shards)
        if traffic.lacks_startup_weights or (is_repeated and traffic.has_loaded_checkpoint):
            return "unsound"
        return "repeated" if is_repeated else "own"


def _read_part(files: list[_RankFile], name: str, dtype: torch.dtype, place: int) -> torch.Tensor:
    return files[place].read(name, dtype)
