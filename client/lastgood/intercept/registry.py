"""Every patch that a watched process gets. `lastgood doctor --patches` lists them."""

import atexit
import functools
import importlib
from importlib.util import find_spec

from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lastgood.intercept import cells, exits, model, seeds, sources, suspension
from lastgood.intercept.loaders import accelerate, fastai, regrouping, torch_data, torchdata, webdataset, workers
from lastgood.intercept.patch import Patch
from lastgood.records.status import PatchStatus
from lastgood.system import pools

_TASK_ERROR = "sees the error that ends a pool's task"
_SHARDED_SCALER = "torch.distributed.fsdp.sharded_grad_scaler:ShardedGradScaler"

PATCHES = (
    Patch("torch.nn:Module.__call__", model.forward, "begins a step"),
    Patch("torch.autograd:backward", model.backward, "reads the loss and the gradients"),
    Patch("torch.autograd:_engine_run_backward", model.run_engine, "reads the loss of `autograd.grad`", True),
    Patch("torch.optim:Optimizer.__init__", model.new_optimizer, "finds the trained parameters and their rates"),
    Patch("torch.optim:Optimizer.load_state_dict", model.load_optimizer, "learns that earlier epochs are not known"),
    Patch("torch.nn.parallel:DistributedDataParallel.__init__", model.new_replica, "learns that ranks share a model"),
    Patch("torch.amp:GradScaler.scale", model.scale, "reads the unscaled loss"),
    Patch(f"{_SHARDED_SCALER}.scale", model.scale, "reads the unscaled loss", is_optional=True),
    Patch("torch:compile", suspension.compile_, "keeps limit learning out of compiled code"),
    *torch_data.PATCHES,
    *accelerate.PATCHES,
    *torchdata.PATCHES,
    *fastai.PATCHES,
    *webdataset.PATCHES,
    Patch("IPython.core.interactiveshell:InteractiveShell.__init__", cells.new_shell, "sees cells end", True),
    Patch("sys:excepthook", exits.excepthook, "sees the error that ends the script"),
    Patch("sys:exit", exits.exit_, "sees a failing exit"),
    Patch("_sitebuiltins:Quitter.__call__", exits.quit_, "sees a failing exit() or quit()"),
    Patch("os:_exit", exits.exit_now, "sees an exit that skips atexit"),
    Patch("multiprocessing.process:BaseProcess.run", exits.run_process, "sees the error that ends a spawned rank"),
    Patch(f"{pools.FUTURES}:_ExceptionWithTraceback.__init__", exits.task_error, _TASK_ERROR, is_optional=True),
    Patch(f"{pools.JOBLIB}:_ExceptionWithTraceback.__init__", exits.task_error, _TASK_ERROR, is_optional=True),
    Patch(f"{pools.POOL}:ExceptionWithTraceback.__init__", exits.task_error, _TASK_ERROR, is_optional=True),
)
_UNDER_POLICY = "under --on-fault skip or stop"
GATE_PATCHES = (
    Patch("torch.distributions:Distribution.__init__", model.new_distribution, f"{_UNDER_POLICY}, guards its check"),
    Patch("torch.amp:GradScaler.step", model.scaler_step, f"{_UNDER_POLICY}, holds a bad update"),
    Patch("torch.amp:GradScaler.update", model.scaler_update, f"{_UNDER_POLICY}, keeps the scale after one"),
    Patch(f"{_SHARDED_SCALER}.update", model.scaler_update, f"{_UNDER_POLICY}, keeps the scale after one", True),
    Patch("torch.cuda:CUDAGraph.capture_end", model.end_capture, f"{_UNDER_POLICY}, turns a graph's guards on or off"),
    Patch(
        "torch.nn.parallel:DistributedDataParallel._run_ddp_forward",
        model.replicated_forward,
        f"{_UNDER_POLICY}, sees an exception in the model",
        is_optional=True,
    ),
)


@functools.cache
def install_gate() -> None:
    for patch in GATE_PATCHES:
        patch.apply()


def install() -> None:
    """Applies the patches. Raises, with nothing changed, if torch lacks a target."""
    for patch in (*PATCHES, *workers.PATCHES):
        if not patch.is_optional:
            patch.find()
    for patch in PATCHES:
        patch.apply()
    register_optimizer_step_pre_hook(model.optimizer_stepping)
    register_optimizer_step_post_hook(model.optimizer_stepped)
    cells.watch_running_shell()
    atexit.register(exits.at_exit)
    importlib.import_module("lastgood.intercept.script_calls")  # which the public calls look for


def _status(patch: Patch) -> PatchStatus:
    status = PatchStatus(target=patch.target.replace(":", "."), purpose=patch.purpose, state="ok")
    try:
        patch.find()
    except (ImportError, AttributeError):
        status.state = "missing" if find_spec(status.target.partition(".")[0]) else "not installed"
    return status


def survey() -> list[PatchStatus]:
    """The status of every patch. It imports the optional targets' modules, so it is not for a rank."""
    return list(
        map(_status, (*PATCHES, *GATE_PATCHES, *workers.PATCHES, regrouping.PATCH, *seeds.PATCHES, *sources.PATCHES))
    )
