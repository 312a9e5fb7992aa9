"""Installs the patches, and gives the step tracker its observers."""

import os
from dataclasses import dataclass, field
from typing import Any

from lastgood import settings
from lastgood.errors import BadBatchError
from lastgood.hook.gate_status import GateStatus
from lastgood.hook.protection.skips import Skips
from lastgood.hook.protection.training import Training
from lastgood.hook.rank import identity
from lastgood.hook.rank.start import ProcessStart
from lastgood.hook.recorder import Recorder, Standby
from lastgood.intercept import collectives, registry, threads
from lastgood.intercept.boundary import boundary
from lastgood.records.kinds import Family
from lastgood.steps.observer import Observer
from lastgood.steps.tracker import StepTracker
from lastgood.system.warnings import warn_once


def observers_for(chosen: settings.Settings, start: ProcessStart, tracker: StepTracker) -> list[Observer]:
    """The recorder's standby, and a protector if the settings ask for one."""
    skips = Skips(chosen, tracker.namers, Training(tracker), lambda notice: tracker.tell(Recorder.add_notice, notice))
    standby = Standby(chosen, start, tracker, skips, GateStatus(chosen.on_fault))
    if chosen.on_fault == "record" and not chosen.quarantine:
        return [standby]
    try:
        from lastgood.hook.protector import Protector  # only now: it reads the schemas of many ops

        return [standby, Protector(chosen, tracker, skips, standby.gate)]
    except Exception as error:
        tracker.stop()
        message = f"lastgood stopped the run, since --on-fault and --quarantine cannot start: {error!r}"
        raise BadBatchError(message, Family.NONE) from error


@dataclass(eq=False)
class _SettingsReader(Observer):
    """Stands in until the script's first call, so that settings given to a later `watch()` still count."""

    start: ProcessStart
    overrides: dict[str, Any]
    inherited: list[StepTracker] = field(default_factory=list)  # freeing a parent's would touch its device memory

    def first_call(self) -> None:
        if (chosen := settings.load(self.overrides)).disable:
            return boundary.tracker.replace(self)
        if chosen.replay_network and self.start.by_watch and identity.launched_as()[0] == 0:  # else `run` says it
            warn_once("network", f"replays get the network: {settings.NETWORK_RISK}")
        boundary.tracker.replace(self, *observers_for(chosen, self.start, boundary.tracker))

    def broke(self, error: Exception) -> None:
        raise error

    def forked(self) -> None:
        """Starts afresh in a forked child. It may be a rank of its own, or a loader worker, which will say so."""
        self.inherited.append(parent := boundary.tracker)
        for observer in (*parent.observers, *parent.stopped):
            if isinstance(observer, Recorder):
                observer.spool.ending.forked()
        boundary.watch(self)
        threads.forget_threads()
        collectives.set_tap(None)


def install(cwd: str, variables: dict[str, str], overrides: dict[str, Any], by_watch: bool) -> None:
    reader = _SettingsReader(ProcessStart(cwd, variables, by_watch), overrides)
    registry.install()
    os.register_at_fork(after_in_child=reader.forked)
    boundary.watch(reader)
