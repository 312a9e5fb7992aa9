"""Writes a job from its traits, and runs it under lastgood. Its answer comes from the planting alone."""

import contextlib
import json
import random
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
import psutil

from benchmarks.accuracy.traits import HANGS, Traits
from benchmarks.harness import LASTGOOD, processes_of, scratch

_HERE = Path(__file__).parent
TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_HERE),
    trim_blocks=True,
    keep_trailing_newline=True,
    undefined=jinja2.StrictUndefined,
)
_TIME_LIMIT_SECONDS, _HANG_SECONDS = 900, 300
_STALL_SECONDS = "8"  # torch itself pauses for 5 s when it closes a loader whose worker hangs


@dataclass
class Job:
    traits: Traits
    seed: int
    on_gpu: bool = False  # which then gives its own symptoms, whatever the trait `device` says
    planted: int = field(init=False)  # the number of the bad record
    bad_value: str = field(init=False)  # as a report prints it
    source: str = field(init=False)

    def __post_init__(self) -> None:
        draw, fault = random.Random(self.seed), self.traits["fault"]
        self.planted, bad_label = draw.randrange(96), draw.randint(3, 9)
        stored = {"token": 10 + bad_label, "probability": 255, "negative_scale": -1}
        self.bad_value = str(stored.get(fault, bad_label))
        self.on_gpu &= fault not in HANGS  # the simulated NCCL cannot time out
        # Two runs of a healthy job are compared, so it takes nothing from the system.
        is_healthy = fault == "none"
        self.source = TEMPLATES.get_template("train.py.jinja").render(
            self.traits,
            seed=self.seed,
            on_gpu=self.on_gpu,
            planted=self.planted,
            bad_label=bad_label,
            hangs=fault in HANGS,
            onset=draw.randint(15, 60),
            system_seed=1 if is_healthy else "",
            split_generator=", generator=torch.Generator()" if is_healthy else "",
            marks=lambda *faults: "  # fails" if fault in faults else "",
        )

    def line(self, mark: str) -> int | None:
        return next((at for at, text in enumerate(self.source.splitlines(), 1) if text.endswith(f"# {mark}")), None)

    def lines(self, mark: str) -> list[int]:
        """The marked line, and one at which the same fault may come first."""
        return [line for each in (mark, f"or {mark}") if (line := self.line(each))]

    def command(self) -> list[str]:
        launcher = []
        if self.traits["ranks"] != "1":
            with socket.create_server(("127.0.0.1", 0)) as probe:
                meeting = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
            launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={self.traits['ranks']}", *meeting]
        is_plain = self.on_gpu or self.traits["device"] == "native"
        device = [] if is_plain else [str(_HERE / "device.py"), self.traits["device"]]
        return [sys.executable, *launcher, *device, "train.py"]


@dataclass
class Trip:
    """One batch's trip through a model, which lastgood calls a step, as the job itself has logged it."""

    number: int
    epoch: int
    update: int
    is_own_model: bool = True  # and not the one that a sweep trains first
    is_faulty: bool = False  # it meets the planted fault, where the script can tell that beforehand
    is_skipped: bool = False
    spoils_weights: bool = False
    loss: float | None = None
    gradient_norm: float | None = None
    learning_rate: float | None = None


@dataclass
class Run:
    exit_code: int
    output: list[str]
    errors: str
    trips: dict[int, list[Trip]]  # by rank
    next_trips: dict[int, Trip]  # that each rank would have made
    loaded_planted: list[int]  # the ranks whose loader has met a record that it cannot deliver
    incidents: list[dict[str, Any]]  # as `lastgood show --json` prints them, oldest first, with the `printed` report
    quarantined: list[str]


def _read_log(path: Path) -> list[Trip]:
    """Each line adds to what is known of a trip. The last trip is the one that is yet to come."""
    known: dict[int, dict[str, Any]] = {}
    for entry in map(json.loads, path.read_text().splitlines()):
        known.setdefault(entry["number"], {}).update(entry)
    return [Trip(**entry) for _, entry in sorted(known.items())]


def _end_once_diagnosed(job: subprocess.Popen[str], ask: Callable[..., Any]) -> None:
    deadline = time.monotonic() + _HANG_SECONDS
    while job.poll() is None and time.monotonic() < deadline:
        time.sleep(1)
        stalls = (ask("show", entry["id"]) for entry in ask("list") if entry["family"] == "stall")
        if any(each["origin"] != "unknown" or "waits" not in each["replay"].get("reason", "waits") for each in stalls):
            time.sleep(1)
            break
    job.terminate()


def run(job: Job, *, watched: bool = True) -> Run:
    with scratch() as (root, variables):
        (cwd := root / "job").mkdir()
        (cwd / "train.py").write_text(job.source)
        never_ends = job.traits["fault"] == "endless_sample"
        variables |= {"COLUMNS": "1000", **({"LASTGOOD_STALL_SECONDS": _STALL_SECONDS} if never_ends else {})}
        how: dict[str, Any] = {"cwd": cwd, "env": variables, "text": True}

        def lastgood(*arguments: str) -> str:
            return subprocess.run([*LASTGOOD, *arguments], capture_output=True, check=True, **how).stdout

        def ask(*arguments: str) -> Any:
            return json.loads(lastgood(*arguments, "--json"))

        with open(root / "out", "w") as output, open(root / "err", "w") as errors:
            command = [*([*LASTGOOD, "run", "--"] if watched else []), *job.command()]
            process = subprocess.Popen(command, stdout=output, stderr=errors, **how)
            try:
                if never_ends:
                    _end_once_diagnosed(process, ask)
                process.wait(_TIME_LIMIT_SECONDS)
            finally:
                for left in processes_of(variables, "") if never_ends or process.returncode is None else ():
                    with contextlib.suppress(psutil.Error):
                        left.kill()  # a worker that hangs outlives its job
        listed = [entry["id"] for entry in ask("list")] if watched else []
        incidents = [{**ask("show", name), "printed": lastgood("show", name)} for name in listed]
        quarantines = (path.read_text().splitlines() for path in (root / "state").rglob("quarantine.txt"))
        logs = {int(log.stem[-1]): _read_log(log) for log in sorted(cwd.glob("trips-*.txt"))}
        return Run(
            process.returncode,
            sorted((root / "out").read_text().splitlines()),
            (root / "err").read_text(),
            {rank: trips[:-1] for rank, trips in logs.items()},
            {rank: trips[-1] for rank, trips in logs.items()},
            [int(log.stem[-1]) for log in cwd.glob("planted-*.txt")],
            sorted(incidents, key=lambda incident: incident["step"] or 0),
            [line for lines in quarantines for line in lines if line[:1].isdigit()],
        )
