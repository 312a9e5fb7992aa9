"""Sets up the replayed process: its stand-ins as soon as it has imported torch, and its player after its imports."""

import functools
import importlib
import os
import runpy
import sys
import traceback
from pathlib import Path
from typing import Any, NoReturn

from lastgood.bundle.manifest import Bundle
from lastgood.intercept import registry
from lastgood.intercept.boundary import boundary
from lastgood.isolation import forks
from lastgood.records.codec import from_json
from lastgood.records.kinds import Family
from lastgood.records.replays import ConfirmPlan, ReproPlan, ScanPlan, TrialsPlan
from lastgood.replay import exchange
from lastgood.replay.diagnosis.debug import Debugger
from lastgood.replay.diagnosis.diagnoser import Diagnoser
from lastgood.replay.leaks.finder import LeakFinder
from lastgood.replay.runtime.confirm import Confirm
from lastgood.replay.runtime.recorded import Recorded
from lastgood.replay.scan.launchers import start_first_rank_only
from lastgood.replay.scan.scanner import Scanner
from lastgood.replay.spikes.player import SpikePlayer
from lastgood.replay.standins import one_device, own_gpu, peers, pipelines, rank_zero, spawned
from lastgood.replay.standins.gathers import gathers
from lastgood.replay.surroundings import inside, later_files, script_imports
from lastgood.system import documents, environment
from lastgood.tensors import torch_private

_NO_BUNDLE = Bundle(Path(), {"recording": {}, "files": {}})  # for a scan before training
_ANY_PLAN: Any = ConfirmPlan | TrialsPlan | ScanPlan | ReproPlan
_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"  # so that a library's `is_available()` does not start CUDA's driver


def _read_plan(folder: Path) -> ConfirmPlan | TrialsPlan | ScanPlan | ReproPlan:
    return from_json(_ANY_PLAN, documents.read(folder / exchange.PLAN), "the replay's plan")


def start() -> None:
    """Sets up what is the same for each plan that a fork of this process may get."""
    if environment.REPLAY_STARTED in os.environ:
        return  # a process that the script started
    plan = _read_plan(folder := Path(os.environ[environment.REPLAY]))
    if plan.bundle:
        os.environ[environment.REPLAY_STARTED] = "1"
    else:
        start_first_rank_only()  # the user's command may be a launcher, which this process then is
    recorded = Recorded(Bundle.open(Path(plan.bundle)) if plan.bundle else _NO_BUNDLE, plan.device)
    rank = recorded.recording
    if plan.bundle and plan.visible_gpu is not None:
        own_gpu.pin(plan.visible_gpu)
    index = rank.device.index
    if index is None and plan.device == "cuda" and os.environ.get("LOCAL_RANK", "").isdecimal():
        index = int(os.environ["LOCAL_RANK"])  # a CPU job's script may now choose that GPU
    one_device.use_one_device(index, rank.device.count or 0, plan.device)
    peers.answer_collectives(as_rank_zero=plan.as_rank_zero)
    gathers.install()
    pipelines.answer_neighbours(rank.stage_inputs)
    if rank.rank and not plan.as_rank_zero:
        rank_zero.watch_start_up()
    if rank.spawned:
        spawned.run_inline(*rank.spawned)
    registry.install()
    if not forks.are_wanted():
        return _play(recorded, folder)
    os.environ.setdefault(_ASK_NVML, "1")
    script_imports.when_done(functools.partial(_play_in_forks, recorded, folder))


def _play_in_forks(recorded: Recorded, folder: Path) -> None:
    importlib.import_module("torch._dynamo")  # the first optimizer would, which takes as long as torch itself
    forks.serve(is_fit=torch_private.can_start_cuda)
    inside.restore_sources()  # which the fork before may have changed, as the job did
    _play(recorded, folder)


def _play(recorded: Recorded, folder: Path) -> None:
    if isinstance(plan := _read_plan(folder), ReproPlan):
        _run_alone(plan.script)
    later_files.also_hide(plan.written_by_replays)
    if not isinstance(plan, ConfirmPlan) or plan.pdb or plan.coasts:
        torch_private.disable_compiler()
    tracker = boundary.watch()
    player: Confirm | Diagnoser | Scanner | LeakFinder | SpikePlayer
    if isinstance(plan, ConfirmPlan) and plan.seeks_leak:
        player = LeakFinder(plan, recorded, folder)
    elif isinstance(plan, ConfirmPlan) and plan.family == Family.LOSS_SPIKE:
        player = SpikePlayer(plan, recorded, folder)
    elif isinstance(plan, ConfirmPlan):
        player = Debugger(plan, recorded, folder) if plan.pdb else Confirm(plan, recorded, folder)
    else:
        player = Scanner(plan, recorded, folder) if isinstance(plan, ScanPlan) else Diagnoser(plan, recorded, folder)
    tracker.set_observers(player)
    os.register_at_fork(after_in_child=boundary.watch)
    if isinstance(player, Debugger | Diagnoser | Scanner) and not plan.limits_room:  # its checks take memory
        player.guard.install()


def _run_alone(script: str) -> NoReturn:
    try:
        runpy.run_path(script, run_name="__main__")
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)
    os._exit(0)
