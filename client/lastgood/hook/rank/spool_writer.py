"""The writing end of one rank's spool, and the rank's care for the relay that reads it."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from lastgood.hook.device.values import Values
from lastgood.hook.rank import identity
from lastgood.hook.rank.ending import EndingWriter
from lastgood.records.codec import to_json
from lastgood.records.recording import Device
from lastgood.records.spool import (
    BlamedSamples,
    EarlyReports,
    FrozenReason,
    FrozenSpike,
    Notice,
    RelayWarning,
    StartedWith,
)
from lastgood.settings import Settings
from lastgood.spool import batch_files, cleanup, layout
from lastgood.spool.packing import pack
from lastgood.spool.relay_process import FrozenWatch, has_relay, start_relay
from lastgood.spool.ring import RingWriter
from lastgood.system import documents, environment, locks
from lastgood.system.warnings import warn_once

_MAX_RELAY_STARTS = 5
_DETACH_SECONDS = 1.0
_DELETING_SECONDS = 0.2  # for whoever is at it to finish


class SpoolWriter:
    def __init__(self, settings: Settings, cwd: str, variables: dict[str, str]) -> None:
        root, budget = layout.choose(settings, identity.local_ranks())
        run = os.environ.get(environment.RUN, "alone")
        self.folder = Path(tempfile.mkdtemp(prefix=f"{layout.FOLDER_PREFIX}{run}-", dir=root))
        self.budget = max(0, budget - layout.FIXED_BYTES)
        self._settings, self._cwd = settings, cwd
        self.identity = identity.describe(cwd, settings.job)
        self._started_with = StartedWith(rank=variables, settings=settings.as_environment())
        self._identity_path = str(self.folder / layout.IDENTITY)
        self._blamed_path, self._blamed_size = str(self.folder / layout.BLAMED), 0
        self._relay_starts = 0
        self._frozen_watch = FrozenWatch(self.folder)
        try:
            self._create_folders()
            self._rings = [RingWriter(self.folder, name) for name in layout.RINGS]
            self.fetches, self.steps, self.ends, self.rng, self.rates, self._events, *rest = self._rings
            self.fetching, self.counts, self.memory = rest
            self.values = Values(self.folder)
            documents.write(self.folder / layout.IDENTITY, self.identity)
            self.ending = EndingWriter(self.folder)
            self._start_relay()
        except BaseException:
            folder = self.folder
            vars(self).clear()  # each mapping holds a descriptor, and removing the folder needs a few
            cleanup.remove(folder)
            raise

    def _create_folders(self) -> None:
        for name in (layout.BATCHES, layout.FREE):
            (self.folder / name).mkdir()
        documents.write(self.folder / layout.ENVIRONMENT, self._started_with)

    def is_deleted(self) -> bool:
        """Whether the spool is gone. systemd's RemoveIPC empties a user's /dev/shm when they log out."""
        return not os.access(self._identity_path, os.F_OK)

    def restore(self, restore_the_rest: Callable[[], None]) -> None:
        """Makes the spool again from the mappings, which outlive their files.

        The relay then hands over to a new one.
        """
        time.sleep(_DELETING_SECONDS)
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(mode=0o700)
        self._create_folders()
        self.values.read_cells()  # the device must not be writing to the old pages
        for part in self._rings:
            part.restore()
        self.values.restore()
        self.ending.restore()
        restore_the_rest()
        documents.write(self.folder / layout.IDENTITY, self.identity)
        deadline = time.monotonic() + _DETACH_SECONDS
        while not locks.is_held(self.folder / layout.RELAY_LOCK) and time.monotonic() < deadline:
            time.sleep(0.01)
        self._relay_starts = 0
        self._start_relay()

    def describe(self, device: Device, sharded: bool) -> None:
        """Updates the rank's identity. The device and the process group become known late."""
        known = described = self.identity
        if identity.launched_as()[1] > known.world_size:  # but never smaller: the group may be gone by now
            described = identity.describe(self._cwd, self._settings.job)
        self.identity = replace(described, device=device, sharded=sharded, startup_seconds=known.startup_seconds)
        if self.identity != known:
            documents.write(self.folder / layout.IDENTITY, self.identity)

    def leave(self) -> None:
        """Ends the spool of a process that lives on. With no start time, every reader takes it for gone."""
        self.ending.close()
        documents.write(self.folder / layout.IDENTITY, replace(self.identity, pid_started=None))

    def mark_stopped(self, reason: str) -> None:
        """The file's name alone says it, and needs no room on a full file system."""
        with contextlib.suppress(OSError):
            (self.folder / layout.STOPPED).touch()
            documents.write(self.folder / layout.STOPPED, {"reason": reason})

    def reserve(self, wanted: int) -> int:
        """Takes up to a quarter of the budget, for good. Returns how many bytes that is."""
        self.budget -= (granted := max(4096, min(self.budget // 4, wanted)))
        return granted

    def add_notice(self, notice: Notice) -> None:
        self._events.append(pack(to_json(notice)))

    def newly_blamed(self) -> BlamedSamples | None:
        """All the samples that relays have blamed, if there are more than at the last call."""
        with contextlib.suppress(OSError):
            if (size := os.stat(self._blamed_path).st_size) != self._blamed_size:
                self._blamed_size = size
                return documents.load(BlamedSamples, self.folder / layout.BLAMED)
        return None

    def freeze(self, reason: FrozenReason | FrozenSpike, batch_names: Iterable[str]) -> Path:
        """Sets the evidence aside as a spool of its own, which the relay removes once it is sealed."""
        if isinstance(reason, FrozenSpike):  # its name sorts before that of a NaN which follows from it
            name, file = f"{layout.FROZEN_PREFIX}0-{reason.spike.onset}", layout.FROZEN_SPIKE
        else:
            name, file = f"{layout.FROZEN_PREFIX}{reason.episode}", layout.FROZEN_REASON
        partial = self.folder / f".{name}"
        try:
            self._copy_into(partial, batch_names)
            documents.write(partial / file, reason)
        except OSError:
            shutil.rmtree(partial, ignore_errors=True)  # it may have filled the room that loader workers need
            raise
        return partial.rename(self.folder / name)

    def _copy_into(self, partial: Path, batch_names: Iterable[str]) -> None:
        (partial / layout.BATCHES).mkdir(parents=True)
        for name in (*layout.RINGS, layout.VALUES, layout.ARENA, layout.LOADERS, layout.WEIGHTS_LAYOUT):
            if (self.folder / name).exists():
                shutil.copyfile(self.folder / name, partial / name)
        linked = [f"{layout.BATCHES}/{batch_files.file_of(name)}" for name in batch_names]
        for name in (layout.WEIGHTS, layout.START, *linked):
            if (self.folder / name).exists():
                os.link(self.folder / name, partial / name)

    def _start_relay(self) -> None:
        if self._relay_starts < _MAX_RELAY_STARTS and (relay := start_relay(self.folder)):
            self._relay_starts += 1
            with contextlib.suppress(subprocess.TimeoutExpired):
                relay.wait(_DETACH_SECONDS)  # or the script's own `os.wait()` would collect it

    def ensure_relay(self, *, running: bool = False) -> None:
        """Restarts a dead or frozen relay. While `running` a quick look will do, since there will be another."""
        self._frozen_watch.look()
        if not (locks.is_held(self.folder / layout.RELAY_LOCK) if running else has_relay(self.folder)):
            warn_once("relay", "this rank's relay died or froze, and is being restarted; training goes on")
            with contextlib.suppress(OSError):  # out of processes or files, for now
                self._start_relay()
        if not self.identity.run and (warning := documents.load(RelayWarning, self.folder / layout.RELAY_WARNING)):
            warn_once("relay", warning.message)
        early = None if self.identity.run else documents.load(EarlyReports, self.folder / layout.EARLY_REPORTS)
        for incident_id, report in early.by_incident.items() if early else ():
            warn_once("report", report, about=incident_id, keeps_lines=True)
