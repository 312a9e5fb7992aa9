"""Installs the patches, and gives them a recorder."""

import os
from dataclasses import dataclass, field
from typing import Any

from lastgood import settings
from lastgood.errors import BadBatchError
from lastgood.hook.rank import identity
from lastgood.hook.recorder import Recorder
from lastgood.intercept import collectives, registry, threads
from lastgood.intercept.boundary import boundary
from lastgood.intercept.events import Event, ExitEvent, Listener
from lastgood.records.kinds import Family
from lastgood.system.warnings import warn_once


def _protecting(recorder: Recorder) -> Listener:
    try:
        from lastgood.hook.protector import Protector  # only now: it reads the schemas of many ops

        return Protector(recorder)
    except Exception as error:
        boundary.stop()
        message = f"lastgood stopped the run, since --on-fault and --quarantine cannot start: {error!r}"
        raise BadBatchError(message, Family.NONE) from error


@dataclass
class _Starter:
    """Stands in until the first event, so that settings given to a later `watch()` still count."""

    cwd: str
    variables: dict[str, str]
    overrides: dict[str, Any]
    by_watch: bool
    recorders: list[Recorder] = field(default_factory=list)  # freeing a parent's would touch its device memory

    def handle(self, event: Event) -> Any:
        if isinstance(event, ExitEvent):
            return None
        if boundary.listener is not self:  # another thread's first event came while this one waited for the lock
            return boundary.emit(event)
        if (chosen := settings.load(self.overrides)).disable:
            return boundary.stop()
        if chosen.replay_network and self.by_watch and identity.launched_as()[0] == 0:  # else `lastgood run` says it
            warn_once("network", f"replays get the network: {settings.NETWORK_RISK}")
        self.recorders.append(recorder := Recorder(chosen, self.cwd, self.variables, by_watch=self.by_watch))
        boundary.listener = recorder
        if chosen.on_fault != "record" or chosen.quarantine:
            boundary.listener = _protecting(recorder)
        return boundary.emit(event)

    def broke(self, error: Exception) -> None:
        raise error

    def forked(self) -> None:
        """A forked child may be a rank of its own, or a loader worker, which will say so."""
        if self.recorders and self.recorders[-1].is_open:
            self.recorders[-1].spool.ending.forked()
        boundary.listen(self)
        threads.forget_threads()
        collectives.observe(None)


def install(cwd: str, variables: dict[str, str], overrides: dict[str, Any], by_watch: bool) -> None:
    starter = _Starter(cwd, variables, overrides, by_watch)
    registry.install()
    os.register_at_fork(after_in_child=starter.forked)
    boundary.listen(starter)
