"""Writes a job from its traits, and runs it under lastgood. Its answer comes from the planting alone."""

import json
import random
import socket
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2

from benchmarks.accuracy.traits import Traits
from benchmarks.harness import LASTGOOD, scratch

_HERE = Path(__file__).parent
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_HERE),
    trim_blocks=True,
    keep_trailing_newline=True,
    undefined=jinja2.StrictUndefined,
)
_TIME_LIMIT_SECONDS = 900


@dataclass
class Job:
    traits: Traits
    seed: int
    on_gpu: bool = False  # which then gives its own symptoms, whatever the trait `device` says
    planted: int = field(init=False)  # the number of the bad record
    source: str = field(init=False)

    def __post_init__(self) -> None:
        draw, fault = random.Random(self.seed), self.traits["fault"]
        self.planted = draw.randrange(96)
        # Two runs of a healthy job are compared, so it takes nothing from the system.
        is_healthy = fault == "none"
        self.source = _TEMPLATES.get_template("train.py.jinja").render(
            self.traits,
            seed=self.seed,
            on_gpu=self.on_gpu,
            planted=self.planted,
            bad_label=draw.randint(3, 9),
            onset=draw.randint(15, 60),
            system_seed=1 if is_healthy else "",
            split_generator=", generator=torch.Generator()" if is_healthy else "",
            marks=lambda *faults: "  # fails" if fault in faults else "",
        )

    def line(self, mark: str) -> int | None:
        return next((at for at, text in enumerate(self.source.splitlines(), 1) if text.endswith(f"# {mark}")), None)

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
class Run:
    exit_code: int
    output: list[str]
    errors: str
    first_met: dict[int, int]  # by rank, the step in which the job first used the bad record
    incidents: list[dict[str, Any]]  # as `lastgood show --json` prints them, oldest first
    quarantined: list[str]


def run(job: Job, *, watched: bool = True) -> Run:
    with scratch() as (root, variables):
        (cwd := root / "job").mkdir()
        (cwd / "train.py").write_text(job.source)

        def call(*command: str) -> subprocess.CompletedProcess[str]:
            return subprocess.run(
                command, cwd=cwd, env=variables, capture_output=True, text=True, timeout=_TIME_LIMIT_SECONDS
            )

        ended = call(*([*LASTGOOD, "run", "--"] if watched else []), *job.command())
        listed = json.loads(call(*LASTGOOD, "list", "--json").stdout) if watched else []
        incidents = [json.loads(call(*LASTGOOD, "show", entry["id"], "--json").stdout) for entry in listed]
        quarantines = (path.read_text().splitlines() for path in (root / "state").rglob("quarantine.txt"))
        return Run(
            ended.returncode,
            sorted(ended.stdout.splitlines()),
            ended.stderr,
            {int(log.stem[-1]): int(log.read_text().split()[0]) for log in cwd.glob("planted-*.txt")},
            sorted(incidents, key=lambda incident: incident["step"] or 0),
            [line for lines in quarantines for line in lines if line[:1].isdigit()],
        )
