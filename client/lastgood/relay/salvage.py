"""Seals the spools of a job that was killed together with its relays, as a cgroup's out-of-memory kill does.

It is a process of its own, started by `spool/cleanup`. It replays nothing: the GPUs may be another job's by now.
"""

import contextlib
import fcntl
import os
import signal
import time
from dataclasses import replace
from pathlib import Path

from lastgood import settings, state
from lastgood.bundle.manifest import new_id
from lastgood.records.captures import Ending, JobEnd
from lastgood.records.codec import from_json
from lastgood.records.spool import Identity, RelayState, StartedWith
from lastgood.relay.fault_log import FaultLog
from lastgood.relay.rank_process import RankProcess
from lastgood.spool import cleanup, layout
from lastgood.spool.reader import SpoolReader
from lastgood.system import documents

_LOCK = "salvage.lock"


class _DeadRank(RankProcess):
    """A rank that died long ago. Its pid may be another process's by now, so only the spool is asked."""

    def __init__(self, spool: Path, identity: Identity, last_seen: float) -> None:
        super().__init__(spool, replace(identity, pid=-1, pid_started=None))
        self._last_seen = last_seen

    def ending(self) -> Ending:
        ending = super().ending()
        return ending if ending.error else replace(ending, time=self._last_seen)


def _seal(spool: Path, identity: Identity, own_state_dir: Path) -> None:
    started_with = from_json(StartedWith, documents.read(spool / layout.ENVIRONMENT), "the spool")
    chosen, reader = settings.load(environ=started_with.settings), SpoolReader(spool)
    if not os.access(state.captures(chosen.state_dir), os.W_OK):  # it went with the job's container
        chosen = replace(chosen, state_dir=own_state_dir)
    newest = reader.steps.record(reader.steps.newest())
    last_seen = newest.time if newest else time.time()
    saved = documents.load(RelayState, spool / layout.RELAY_STATE) or RelayState()
    saved.ids.setdefault("ending", new_id(last_seen))  # an archive finds a job's nodes by the time in their ids
    with contextlib.suppress(OSError):
        documents.write(spool / layout.RELAY_STATE, saved)
    faults = FaultLog(spool, chosen, started_with.rank)
    faults.seal_frozen(identity)
    if not faults.has_ending:
        faults.seal_ending(identity, _DeadRank(spool, identity, last_seen), reader)
    for folder in filter(Path.exists, map(faults.folder, faults.open_ids)):
        (folder / state.CAPTURE_LEFT).touch()
        if (spool / cleanup.CANCELLED).exists():
            documents.write(folder / state.CAPTURE_END, JobEnd(cancelled=True))


def main(state_dir: str, *folders: str) -> None:
    """Seals the spools. The captures stay locked until all are done, so that a job's ranks make one incident."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.umask(0o077)
    spools = sorted(map(Path, folders))
    for spool in spools:
        with contextlib.suppress(OSError):  # it waits for another that is at it, which then removes the spool
            fcntl.flock(os.open(spool / _LOCK, os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_EX)
    for spool in spools:
        with contextlib.suppress(Exception):  # a damaged one, or another release's, does not hold up the others
            if identity := cleanup.identity_of(spool):
                _seal(spool, identity, Path(state_dir))
    for spool in spools:
        cleanup.remove(spool)
