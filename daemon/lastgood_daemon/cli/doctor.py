"""`lastgood doctor`: it tries each thing that lastgood relies on."""

import argparse
import functools
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from lastgood import state
from lastgood.errors import LastgoodError
from lastgood.isolation.process import probe
from lastgood.records.status import BROKEN, LIMITED, OK, Check, PatchStatus
from lastgood.settings import Settings
from lastgood.spool import layout
from lastgood.system import documents
from lastgood_daemon.cli import options as flags
from lastgood_daemon.gpu.watch import GpuWatch
from lastgood_daemon.readers.remote import RemoteReader
from lastgood_daemon.selftest.checks import SelfTest
from lastgood_daemon.selftest.jobs import Jobs, Machine
from lastgood_daemon.terminal import ProgressLine, say, table

_TORCH_SECONDS = 120
_TORCH_SCRIPT = """import torch, lastgood.hook.install
from lastgood.hook.protection import cover
from lastgood.intercept import registry
from lastgood.system.documents import encode
found = {"version": str(torch.__version__), "gpus": torch.cuda.device_count(), "patches": registry.survey()}
print(encode(found | {"uncovered": cover.missing_with_this_torch()}))
"""


@dataclass
class _Torch:
    version: str
    gpus: int
    patches: list[PatchStatus]
    uncovered: str | None


class _NoTorchError(LastgoodError):
    """The rest of lastgood works without it."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--patches", action="store_true", help="list what lastgood patches in a job, and why")
    instead.add_argument(
        "--self-test", action="store_true", help="run short real jobs, healthy and failing, on up to two GPUs"
    )
    flags.add_settings(parser, *flags.CLIENT)


@functools.cache
def _ask_torch() -> _Torch:
    try:
        answer = subprocess.run([sys.executable, "-c", _TORCH_SCRIPT], capture_output=True, timeout=_TORCH_SECONDS)
    except subprocess.TimeoutExpired:
        raise LastgoodError(f"torch was not imported within {_TORCH_SECONDS} s") from None
    if answer.returncode:
        why = answer.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise _NoTorchError(f"jobs cannot be watched or replayed by this Python: {why}")
    return documents.parse(_Torch, answer.stdout.strip().rpartition(b"\n")[2], "the answer about torch")


def _torch(_settings: Settings) -> tuple[str, str]:
    return OK, f"{_ask_torch().version}, with {_ask_torch().gpus} CUDA devices"


def _patches(_settings: Settings) -> tuple[str, str]:
    patches = _ask_torch().patches
    if missing := [patch.target for patch in patches if patch.state == "missing"]:
        return LIMITED, f"their targets are missing: {', '.join(missing)}"
    return OK, f"{sum(patch.state == 'ok' for patch in patches)} have their targets; --patches lists them"


def _on_fault(_settings: Settings) -> tuple[str, str]:
    if uncovered := _ask_torch().uncovered:
        return LIMITED, f"skip and stop cover NaN, but not {uncovered}"
    return OK, "skip and stop cover device-side asserts and NaN; each job says what else holds for it"


def _state(settings: Settings) -> tuple[str, str]:
    state.prepare(settings.state_dir)
    return OK, str(settings.state_dir)


def _spool(settings: Settings) -> tuple[str, str]:
    root, budget = layout.choose(settings, 1)
    if settings.spool_dir is None and str(root) != "/dev/shm":
        return LIMITED, f"/dev/shm is small, so {root} is used; a GPU may be unable to copy weights there"
    return OK, f"{root}, with a budget of {budget >> 20} MiB for this node's ranks"


def _isolation(settings: Settings) -> tuple[str, str]:
    try:
        outcome = probe(settings.isolation)
    except OSError as error:
        return LIMITED, f"no replay starts: {error.strerror or error}"
    if outcome.mode == "overlay":
        return OK, "a replay gets a private overlay of the file system"
    others = "; ".join(outcome.notes) or "the kernel refuses other writes"
    return LIMITED, f"Python's file calls are redirected; {others}"


def _gpus(_settings: Settings) -> tuple[str, str]:
    watch = GpuWatch()
    watch.start()
    watch.wait_started(5)
    watch.refresh(2)
    gpus, description = watch.latest(), watch.describe()
    watch.stop()
    unwell = [f"GPU {gpu.index} is {gpu.health}" for gpu in gpus if gpu.health != "ok"]
    return OK if gpus and not unwell else LIMITED, "; ".join([description, *unwell])


def _daemon(settings: Settings) -> tuple[str, str]:
    for address in settings.daemon:
        RemoteReader(address, settings).status()
    return OK, ", ".join(settings.daemon) or "none is set, so `lastgood run` embeds one"


_CHECKS: dict[str, Callable[[Settings], tuple[str, str]]] = {
    **{"torch": _torch, "patches": _patches, "on-fault": _on_fault, "state folder": _state, "spool": _spool},
    **{"isolation": _isolation, "NVML": _gpus, "daemon": _daemon},
}


def _look_around(settings: Settings) -> list[Check]:
    results = []
    for name, check in _CHECKS.items():
        try:
            results.append(Check(name, *check(settings)))
        except (LastgoodError, OSError) as error:
            results.append(Check(name, LIMITED if isinstance(error, _NoTorchError) else BROKEN, str(error)))
    return results


def _device(machine: Machine) -> Check:
    torch = f"torch {_ask_torch().version}"
    if not machine.gpus:
        return Check("device", LIMITED, f"the CPU, on two ranks under Gloo: {torch} finds no GPU, so none is tested")
    used = "one GPU" if machine.gpus == 1 else f"the first two of {machine.gpus} GPUs, under NCCL"
    return Check("device", OK, f"{used}, with {torch}")


def _self_test(settings: Settings) -> list[Check]:
    """Runs the self-test. The jobs' output is kept only if something did not hold."""
    machine = Machine(_ask_torch().gpus, has_guards=not _ask_torch().uncovered)
    results = [_device(machine)]
    say(f"the self-test takes a few minutes; it runs on {results[0].detail}")
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the running job is ended too
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    folder = Path(tempfile.mkdtemp(prefix="lastgood-self-test-")).resolve()
    try:
        with ProgressLine() as progress:
            results += SelfTest(Jobs(machine, settings, folder, progress)).run()
    finally:
        if any(result.status == BROKEN for result in results):
            say(f"each job's output and state folder are kept in {folder}")
        else:
            shutil.rmtree(folder, ignore_errors=True)
    return results


def main(options: argparse.Namespace) -> int:
    if options.patches:
        patches = _ask_torch().patches
        rows = ((patch.target, patch.state, patch.purpose) for patch in patches)
        print(documents.encode(patches) if options.json else table(("TARGET", "STATE", "PURPOSE"), rows))
        return 0
    results = (_self_test if options.self_test else _look_around)(flags.load_settings(options))
    lines = ((result.check, result.status, result.detail) for result in results)
    print(documents.encode(results) if options.json else table(("CHECK", "STATUS", ""), lines))
    return int(any(result.status == BROKEN for result in results))
