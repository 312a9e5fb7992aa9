"""What `replay` and `scan` share: finding a bundle, asking before a stranger's runs, and rebuilding its command."""

import argparse
import contextlib
import functools
import os
import shlex
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pynvml

from lastgood.bundle import private_start
from lastgood.bundle.manifest import Bundle, is_replayed
from lastgood.errors import LastgoodError
from lastgood.records.codec import Record
from lastgood.records.conclusions import Findings, ReplayResult
from lastgood.records.incidents import Incident
from lastgood.records.kinds import Verdict
from lastgood.records.recording import Recording
from lastgood.records.replays import ConfirmPlan
from lastgood.redaction.names import RANK_VARIABLES, allowed_variables
from lastgood.redaction.redactor import Redactor
from lastgood.redaction.shapes import HIDDEN
from lastgood.replay.driver import rank_variables
from lastgood.replay.launch import Launcher
from lastgood.replay.surroundings import of_job
from lastgood.settings import Settings
from lastgood.system import frames
from lastgood.system.text import printable
from lastgood_daemon.cli import options as flags
from lastgood_daemon.gpu import nvml
from lastgood_daemon.incidents import builder
from lastgood_daemon.readers import lookup
from lastgood_daemon.readers.download import pull
from lastgood_daemon.readers.local import LocalReader
from lastgood_daemon.terminal import ProgressLine, say


def add_arguments(parser: argparse.ArgumentParser, *settings: str) -> None:
    parser.add_argument("--device", metavar="DEVICE", help="cpu, cuda, cuda:N or a GPU's UUID; by default as recorded")
    parser.add_argument("--cwd", type=Path, metavar="FOLDER", help="run in another checkout")
    parser.add_argument("-y", "--yes", action="store_true", help="run a bundle from elsewhere without asking")
    flags.add_settings(parser, *flags.READING, "replay_time_limit", "replay_network", "isolation", *settings)


def open_bundle(name: str, settings: Settings, scratch: Path) -> tuple[Bundle, Recording]:
    bundle = lookup.bundle_at(name)
    if bundle is None:
        reader, incident_id, _ = lookup.find(settings, name, None)
        local = isinstance(reader, LocalReader)
        bundle = reader.open(incident_id) if local else pull(reader, incident_id, scratch / "bundle")
    if not (recording := bundle.verify(is_replayed).recording) or not recording.steps:
        raise LastgoodError(f"incident {bundle.id} holds no recorded step")
    if not recording.command:
        raise LastgoodError(f"the bundle {bundle.folder} is damaged: its recording lacks 'command'")
    start = private_start.load(bundle, settings.state_dir)
    recording.command = (start and start.command) or recording.command
    return bundle, recording


def _is_own(bundle: Bundle, settings: Settings) -> bool:
    """Whether the bundle lies in this user's own state folder, and came from this user's job."""
    local, incident_id = LocalReader(settings), bundle.id
    try:
        same = local.open(incident_id).manifest["checksum"] == bundle.manifest["checksum"]
    except LastgoodError:
        return False
    return same and local.store.owner_of(incident_id) in (None, f"uid:{os.getuid()}")


def _ask(bundle: Bundle, host: str, command: list[str], cwd: Path, variables: dict[str, str]) -> None:
    lines = [f"This bundle comes from {host}. Replaying it runs, in {cwd}:", f"  {shlex.join(command)}"]
    lines += [f"  with {name}={value}" for name, value in variables.items() if name not in RANK_VARIABLES]
    if bundle.start and any(source.text for source in bundle.start.sources.values()):
        lines.append("Where your source files differ from the job's, it may also run the bundle's copies of them.")
    if any(name.endswith(".pickle") for name in bundle.files):
        lines.append("It also loads the bundle's pickled batch structure, which can run any code.")
    print(*map(printable, lines), "Run it? [y/N] ", sep="\n", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline() if sys.stdin else ""
    if not os.isatty(0):
        print(file=sys.stderr)
    if answer.strip().lower() not in ("y", "yes"):
        raise LastgoodError("not run: answer y, or pass --yes")


def _has_gpu() -> bool:
    """Whether a GPU driver's files are there. NVIDIA's are only made at the first use, such as by NVML."""
    if any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg"))):
        return True
    try:
        _, count = nvml.initialise()
    except pynvml.NVMLError:
        return False
    nvml.shut_down()
    return count > 0


def choose_device(wanted: str | None, recorded: str | None) -> tuple[str, str | None]:
    """The kind of device, and what CUDA_VISIBLE_DEVICES is to be."""
    if wanted is None:
        has_gpu = recorded != "cpu" and _has_gpu()
        if recorded == "cuda" and not has_gpu:
            say("this machine has no GPU, so the replay runs on the CPU")
        wanted = "cuda" if has_gpu else "cpu"
    if wanted in ("cpu", "cuda"):
        return wanted, None
    if wanted.startswith(("GPU-", "MIG-")):
        return "cuda", wanted
    kind, _, index = wanted.partition(":")
    visible = [gpu for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu]
    if kind != "cuda" or not index.isdecimal() or (visible and int(index) >= len(visible)):
        raise LastgoodError(f"{wanted!r} is not a device here: use cpu, cuda, cuda:N or a GPU's UUID")
    return "cuda", visible[int(index)] if visible else index


def _rebased(word: str, old: str, new: Path) -> str:
    return str(new) + word.removeprefix(old) if word == old or word.startswith(f"{old}/") else word


def _script_in(words: list[str]) -> str | None:
    return next((word for word in words if word.endswith(".py") and not word.startswith("-")), None)


def _jobs_command(recording: Recording, folder: Path) -> list[str]:
    python, *words = recording.command
    same_machine = recording.host == socket.gethostname() and os.access(python, os.X_OK)
    return [python if same_machine else sys.executable, *(_rebased(word, recording.cwd, folder) for word in words)]


def _one_process(command: list[str]) -> list[str]:
    """Checks that the command is one rank's. People give the one that they started the whole job with."""
    launchers = ("torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate", "deepspeed", "srun")
    if any(os.path.basename(word) in launchers for word in command[:3]):
        raise LastgoodError("a replay runs one rank: give its command without the launcher, as in `python train.py`")
    return command


def _start_of(recording: Recording, cwd: Path | None, given: list[str]) -> tuple[list[str], Path, dict[str, str]]:
    old = recording.cwd
    if cwd is None and not os.path.isdir(old):
        say(f"the job ran in {old}, which is not here; using this folder (see --cwd)")
    folder = (cwd or Path(old if os.path.isdir(old) else ".")).absolute()
    command = _one_process(given) or _jobs_command(recording, folder)
    script = None if given or cwd is None else _script_in(command[1:])
    if script and not (folder / script).resolve().is_relative_to(folder.resolve()) and not frames.is_library(script):
        say(f"--cwd does not move {script}, which lay outside the job's folder; to run another, add `-- COMMAND`")
    variables = allowed_variables(recording.environment)
    variables.pop("CUDA_VISIBLE_DEVICES", None)
    variables = {name: value for name, value in variables.items() if name in RANK_VARIABLES or name not in os.environ}
    if "PYTHONPATH" in variables:
        variables["PYTHONPATH"] = os.pathsep.join(
            _rebased(part, old, folder) for part in variables["PYTHONPATH"].split(os.pathsep)
        )
    return command, folder, {**variables, **rank_variables(recording, variables)}


@contextlib.contextmanager
def prepared(name: str, options: argparse.Namespace, settings: Settings) -> Iterator[tuple[Bundle, Launcher]]:
    with tempfile.TemporaryDirectory(prefix="lastgood-replay-") as folder, ProgressLine() as progress:
        scratch = Path(folder).resolve()
        bundle, recording = open_bundle(name, settings, scratch)
        command, cwd, variables = _start_of(recording, options.cwd, options.command)
        device, gpu = choose_device(options.device, recording.device.type)
        if not options.yes and not _is_own(bundle, settings):
            _ask(bundle, recording.host, command, cwd, variables)
        if any(HIDDEN in word for word in command):
            say(f"a secret in the command was not kept, and is passed as {HIDDEN}; `-- COMMAND` gives the whole")
        shown = (lambda _: None) if getattr(options, "pdb", False) else progress
        launcher = Launcher(command, cwd, {**os.environ, **variables}, settings, scratch, device, gpu, shown)
        incident = bundle.incident
        ended = max(incident.time or 0, (incident.replay and incident.replay.time) or 0)
        ended = ended if incident.final else time.time()  # the job may still be writing checkpoints
        launcher.surroundings = of_job.as_job_started(private_start.load(bundle, settings.state_dir), ended, {}, bundle)
        with contextlib.closing(launcher):
            yield bundle, launcher


def with_jobs_code(bundle: Bundle, launcher: Launcher) -> Launcher:
    """A launcher for the job's own code. Raises LastgoodError if a file has changed, and its copy is not here."""
    assert bundle.recording
    moved = functools.partial(_rebased, old=bundle.recording.cwd, new=launcher.cwd)
    sources = of_job.edited_sources(private_start.load(bundle, launcher.settings.state_dir), moved)
    command = _jobs_command(bundle.recording, launcher.cwd)
    return replace(launcher, command=command, surroundings=replace(launcher.surroundings, sources=sources))


def without_secrets(found: Record, launcher: Launcher) -> Record:
    redactor = Redactor(launcher.command, launcher.variables, enabled=not launcher.settings.keep_secrets)
    return redactor.document(found)


def plan_for(incident: Incident) -> ConfirmPlan:
    """The plan that looks for the incident's fault in today's code."""
    found = incident.replay if incident.verdict == Verdict.REPRODUCED else None
    family, signal = found.family if found else incident.family, incident.ending.signal if incident.ending else None
    return ConfirmPlan(family=family, error=incident.error, signal=signal, is_jobs_code=False)


def with_result(bundle: Bundle, result: ReplayResult) -> Incident:
    """The incident as this replay alone tells it."""
    assert bundle.recording
    fresh = replace(bundle.incident, **vars(Findings(traced=False)), trend=None)
    return builder.finished(builder.with_replay(fresh, result, bundle.recording.rank), bundle.recording)
