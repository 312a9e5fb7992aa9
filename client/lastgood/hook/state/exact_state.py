"""Streams the weights, buffers and optimizer state to the state folder, piece by piece, outside the spool's budget."""

import hashlib
import os
import shutil
import threading
import time
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import torch

from lastgood import state
from lastgood.batches.structure import take_apart
from lastgood.bundle import saved_state
from lastgood.bundle import shards as shard_files
from lastgood.bundle.manifest import MANIFEST, new_id
from lastgood.bundle.writer import BundleWriter
from lastgood.errors import LastgoodError
from lastgood.guards import agreement
from lastgood.hook.gate_status import GateStatus
from lastgood.hook.rank.identity import local_ranks
from lastgood.hook.state import streaming
from lastgood.hook.state.shard_writer import write_shards
from lastgood.records.batches import OptimizerHeader, OptimizersHeader, ShardsHeader, WeightsHeader
from lastgood.records.spool import Identity, SavedShards, SavedState
from lastgood.settings import Settings
from lastgood.steps.models import Models, Weight
from lastgood.system import locks
from lastgood.tensors import sharding
from lastgood.tensors.contents import as_tensor
from lastgood.tensors.cuda_state import waiting_allowed
from lastgood.tensors.torch_private import is_sharded, local_part

_WRITING_SHARE = 0.8  # of the time allowed; the rest is for the disk to take what was written


def _describe_optimizers(models: Models) -> tuple[OptimizersHeader, dict[str, torch.Tensor]]:
    header, values = OptimizersHeader(optimizers=[], tensors=[]), {}

    def tree(prefix: str, value: Any) -> Any:
        parts = take_apart(value, prefix)
        leaves = {name: as_tensor(leaf) for name, leaf in parts.leaves.items()}
        if not parts.plain or any(leaf is None for leaf in leaves.values()):
            raise LastgoodError("an optimizer holds objects other than tensors and numbers")
        values.update({name: leaf for name, leaf in leaves.items() if leaf is not None})
        return parts.tree

    for number, optimizer in models.optimizers().items():
        if hasattr(optimizer, "consolidate_state_dict"):
            raise LastgoodError("an optimizer's state is sharded over the ranks")
        packed = torch.optim.Optimizer.state_dict(optimizer)
        groups = [tree(f"{number}.group{at}", group) for at, group in enumerate(packed["param_groups"])]
        states = {str(at): tree(f"{number}.state{at}", dict(held)) for at, held in packed["state"].items()}
        header.optimizers.append(
            OptimizerHeader(number=number, kind=type(optimizer).__name__, groups=groups, state=states)
        )
    header.tensors = [streaming.entry_of(name, tensor) for name, tensor in values.items()]
    return header, values


class ExactState:
    def __init__(self, settings: Settings, models: Models, gate: GateStatus) -> None:
        self._settings, self._models, self._gate = settings, models, gate
        self._started = time.time()
        self.sees_updates = False  # an optimizer has come to the gate, so none goes round it
        self._updates = self._updated_in = 0
        self._updated_at, self._update_seconds = self._started, 0.0
        self._newest: SavedState | None = None
        self._shards: SavedShards | None = None  # since the last update

    def note_update(self, step: int) -> None:
        self._updates, self._updated_in = self._updates + 1, step
        now, self._shards = time.time(), None
        self._updated_at, self._update_seconds = now, now - self._updated_at

    def before(self, step: int, identity: Identity) -> SavedState | None:
        """Saves the state from before that step. None once an update has changed it."""
        if not (self._newest and self._newest.step == step):
            is_intact = self._updated_in < step and self.sees_updates and self._gate.policy == self._settings.on_fault
            self._newest = self._save_in_time(step, identity) if is_intact else None
        return self._newest

    def shards_for_peer(self, step: int, identity: Identity) -> SavedShards | None:
        """Saves this rank's part of the weights, which the replay of another rank's bad step needs."""
        is_collected = self._settings.on_fault == "stop" or identity.world_size <= local_ranks()
        saved = self.before(step, identity) if is_collected and self._is_sharded() else None
        return saved.shards if saved else None

    def _is_sharded(self) -> bool:
        is_seen = any(is_sharded(weight.tensor) for weight in self._models.weights())
        return is_seen or sharding.has_fsdp2(self._models.roots().values())  # which may be gathered just now

    def _values_of(self, weights: list[Weight]) -> dict[str, torch.Tensor]:
        buffer_of = self._gate.buffer_before_step
        return {w.name: buffer_of(w.name, w.tensor) if buffer_of and w.is_buffer else w.tensor for w in weights}

    def _save_shards(self, step: int, identity: Identity, deadline: float) -> SavedShards | None:
        if not (shards := sharding.shards_of(self._models.roots())):
            return None
        node = shard_files.node_folder(self._settings.state_dir, identity.attempt, self._updates)
        if self._shards is None:
            seen = {id(parameter) for shard in shards for parameter in shard.parameters}
            weights = [w for w in self._models.weights() if id(w.tensor) not in seen and not is_sharded(w.tensor)]
            weights = [weight for weight in weights if local_part(weight.tensor) is not None]
            header = ShardsHeader(
                tensors=[streaming.entry_of(w.name, w.tensor, w.alias, w.is_buffer) for w in weights],
                rank=identity.rank,
                ranks=sorted({rank for shard in shards for rank in shard.ranks}),
                updates=self._updates,
                first_step=self._updated_in + 1,
                time=time.time(),
            )
            node.mkdir(parents=True, exist_ok=True, mode=0o700)
            room = streaming.room_in(node, self._settings) // local_ranks()
            write_shards(node, header, shards, self._values_of(weights), room, deadline)
        self._shards = SavedShards(
            folder=str(node),
            step=step,
            since=self._started,
            time=time.time(),
            update_seconds=self._update_seconds,
            local_ranks=local_ranks(),
        )
        return self._shards

    @waiting_allowed()
    def _save_in_time(self, step: int, identity: Identity) -> SavedState:
        """Saves the state in a thread, since a file server can block. It reads nothing past the deadline."""
        seconds, done = streaming.time_allowed(), Future[SavedState]()
        deadline = time.monotonic() + seconds * _WRITING_SHARE

        def save() -> None:
            try:
                done.set_result(self._save(step, identity, deadline))
            except Exception as error:
                done.set_exception(error)

        threading.Thread(target=save, name="lastgood-state", daemon=True).start()
        if not wait([done], seconds).done:
            return SavedState(step=step, folder=None, has_clean_buffers=False, problem=streaming.TOO_SLOW)
        return done.result()

    def _save(self, step: int, identity: Identity, deadline: float) -> SavedState:
        saved = SavedState(step=step, folder=None, has_clean_buffers=self._gate.buffer_before_step is not None)
        if self._is_sharded():
            saved.problem = "they are sharded over the ranks"
            try:
                state.saved_states(self._settings.state_dir).mkdir(parents=True, exist_ok=True, mode=0o700)
                saved.shards = self._save_shards(step, identity, deadline)
                saved.folder = saved.shards.folder if saved.shards else None
            except Exception as error:  # FSDP's private parts may have changed, and the batch matters more
                why = getattr(error, "strerror", None) or str(error)[:200]
                saved.problem += f", and the shards could not be written: {why}"
            return saved
        peers = agreement.peers_of(self._models.trained(), self._models.called())
        is_replica = peers.replicated is not None and peers.size == identity.world_size
        owner = f"{identity.attempt}/{self._updates}" if is_replica else f"{identity.pid}/{time.time()}"
        folder = state.saved_states(self._settings.state_dir) / hashlib.sha256(owner.encode()).hexdigest()[:16]
        try:
            saved.problem, saved.folder = self._write_once(folder, deadline), str(folder)
        except (OSError, LastgoodError) as error:
            saved.problem = getattr(error, "strerror", None) or str(error)
        return saved

    def _write_once(self, folder: Path, deadline: float) -> str | None:
        """The first of a node's replicas writes, and the others find it there."""
        folder.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        while (lock := locks.acquire(folder.parent / state.CAPTURE_LOCK)) is None:
            if time.monotonic() > deadline:
                raise LastgoodError("another rank took too long to write its own")
            time.sleep(0.05)
        try:
            if (folder / MANIFEST).exists() and (folder / MANIFEST).stat().st_mtime >= self._started:
                return None
            shutil.rmtree(folder, ignore_errors=True)
            return self._write(folder, deadline)
        finally:
            os.close(lock)

    def _write(self, folder: Path, deadline: float) -> str | None:
        """Returns why the optimizers' state is left out, if it is."""
        weights = [weight for weight in self._models.weights() if local_part(weight.tensor) is not None]
        values = self._values_of(weights)
        header = WeightsHeader(tensors=[streaming.entry_of(w.name, w.tensor, w.alias, w.is_buffer) for w in weights])
        room = streaming.room_in(folder.parent, self._settings)
        if (room := room - sum(entry.size for entry in header.tensors)) < 0:
            raise LastgoodError("the store's limit or the free disk leaves no room for them")
        with BundleWriter(folder.parent) as writer:
            streaming.add_tensors(writer, saved_state.WEIGHTS, header.tensors, values, deadline)
            writer.add_document(f"{saved_state.WEIGHTS}.json", header)
            try:
                optimizers, values = _describe_optimizers(self._models)
                if sum(entry.size for entry in optimizers.tensors) > room:
                    raise LastgoodError("the store's limit or the free disk leaves no room for it")
                streaming.add_tensors(writer, saved_state.OPTIMIZERS, optimizers.tensors, values, deadline)
                writer.add_document(f"{saved_state.OPTIMIZERS}.json", optimizers)
                problem = None
            except Exception as error:  # any optimizer's own code runs here, and the weights matter more
                problem = str(error)[:200]
            writer.commit(folder, {"id": new_id(time.time())}, None)
        return problem
