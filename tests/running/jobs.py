"""Starts the job that runs on after its fault, on each kind of machine."""

import re
from typing import NamedTuple

import pytest

from tests import simulated_gpu
from tests.support.jobs import LASTGOOD, ROOT, launcher, wait_for

SKIP = ("--on-fault", "skip")


class Machine(NamedTuple):
    ranks: int = 1
    gpus: int = 0


def on(ranks, gpus):
    marks = [pytest.mark.gpu, pytest.mark.simulated, pytest.mark.whole_job] if gpus else []
    return pytest.param(Machine(ranks, gpus), marks=marks, id=f"{ranks} ranks, {gpus} GPUs")


ON_CPU = [on(1, 0), on(2, 0)]
EVERYWHERE = [*ON_CPU, on(1, 1), on(1, 2), on(2, 2), on(2, 3)]


class Running:
    SOURCE = ROOT / "benchmarks/running_job.py"

    def __init__(self, space, *options, machine=None, flags=(), wrap=(), launch=(), edit=("", "")):
        self.space, self.machine, self._log = space, machine or Machine(), space.root / "stderr"
        self.script = space.write(self.SOURCE.read_text().replace(*edit))
        if self.machine.gpus:
            self.nvml, variables = simulated_gpu.machine(space.root / "machine", self.machine.gpus)
            space.env |= {name: value for name, value in variables.items() if name != "PYTHONPATH"}
        self.command = [*launcher(self.machine.ranks, *launch), self.script, f"gpu={self.machine.gpus}", *options]
        with open(self._log, "w") as log:
            self.process = space.start(*wrap, *LASTGOOD, "run", *flags, "--", *self.command, stderr=log)

    @property
    def log(self):
        return self._log.read_text()

    @property
    def lost_epochs(self):
        """Those in which a bad sample reached the model."""
        lines = (line for path in self.space.cwd.glob("lost-*") for line in path.read_text().splitlines())
        return sorted(int(line.split()[0]) for line in lines)

    def wait(self, condition, what):
        """A replay gets only the time that the other tests leave."""
        found = wait_for(lambda: condition() or self.process.poll() is not None, what, 150)
        assert self.process.poll() is None, self.log
        return found

    def wait_for_report(self, count=1):
        self.wait(lambda: len(re.findall("next +lastgood show", self.log)) >= count, "the report in the job's log")

    def replays(self):
        return self.space.processes("train.py", of_replay=True)

    def finish(self):
        (self.space.cwd / "go").touch()
        self.output = self.process.communicate(timeout=300)[0]
        print(self.log[-6000:])
        return self.process.returncode

    def bare_output(self):
        (self.space.cwd / "last.pt").unlink()
        return self.space.call(*self.command).stdout
