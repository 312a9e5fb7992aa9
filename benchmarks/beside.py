"""A replay beside its running job: how soon it names the sample, what it costs the job, and what `skip` then loses."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.harness import LASTGOOD, ROOT, Row, scratch

_JOB = [sys.executable, str(ROOT / "benchmarks/running_job.py"), "width=1024"]
_STEPS_AN_EPOCH = 24
_BEFORE_THE_REPLAY = 1.0  # seconds after the fault, in which its evidence is sealed and stored


class Run(NamedTuple):
    losses: list[float]  # the times at which the bad sample reached the model
    named: float  # the time at which the job's log had the report
    start_up: float
    steps: list[tuple[float, float]]  # when each began, and how long it took
    weights: str


def _run(*options: str, flags: tuple[str, ...] = ()) -> Run:
    """With `until=1`, the job trains on after the report for as long as it has run since the fault."""
    with scratch() as (folder, variables), open(log := folder / "log", "w") as errors:
        command = [*LASTGOOD, "run", *flags, "--", *_JOB, *options]
        job = subprocess.Popen(command, cwd=folder, env=variables, stdout=subprocess.PIPE, stderr=errors, text=True)
        while "Readings[41]" not in log.read_text():
            if job.poll() is not None:
                raise RuntimeError(f"the sample was not named:\n{log.read_text()}")
            time.sleep(0.05)
        named = time.time()
        time.sleep(named - float((folder / "lost-0").read_text().split()[1]))
        (folder / "go").touch()
        weights = job.communicate()[0]
        if job.returncode:
            raise RuntimeError(f"the job did not finish:\n{log.read_text()}")
        (manifest,) = folder.glob("state/incidents/*/bundle-*/manifest.json")
        steps = (map(float, line.split()) for line in (folder / "times-0").read_text().splitlines())
        return Run(
            [float(line.split()[1]) for line in (folder / "lost-0").read_text().splitlines()],
            named,
            json.loads(manifest.read_text())["recording"]["startup_seconds"],
            [(began, took) for began, took in steps],
            weights,
        )


def _slowdown(run: Run) -> float:
    during = [took for began, took in run.steps if run.losses[0] + _BEFORE_THE_REPLAY < began < run.named]
    return statistics.median(during) / statistics.median(took for began, took in run.steps if began > run.named)


def _has_bare_bits(run: Run) -> bool:
    with scratch() as (folder, variables):
        command = [*_JOB, f"epochs={len(run.steps) // _STEPS_AN_EPOCH}"]
        return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True).stdout == run.weights


def measure(quick: bool = False) -> Iterator[Row]:
    runs = [_run("until=1", "epochs=1000000") for _ in range(3 if quick else 7)]
    wait, start_up = (
        statistics.median(each) for each in zip(*((r.named - r.losses[0], r.start_up) for r in runs), strict=True)
    )
    yield "From a NaN to the named sample in the job's log", f"{wait:.1f} s", f"3 x {start_up:.1f} s of start-up + 15 s"
    ratios = sorted(map(_slowdown, runs))
    spread = f"{statistics.median(ratios):.3f}x, from {ratios[0]:.2f}x to {ratios[-1]:.2f}x"
    yield "The job's step while that replay runs, against after it", spread, "1.03x"
    yield "Its weights, against a bare run's", "the same" if _has_bare_bits(runs[0]) else "different", "the same"
    healed = _run("epochs=300", flags=("--on-fault", "skip"))
    late = sum(moment > healed.named for moment in healed.losses)
    yield "Updates lost to one bad sample in 300 epochs; after its diagnosis", f"{len(healed.losses)}; {late}", "any; 0"
