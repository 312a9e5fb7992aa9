"""How long a user waits for each of lastgood's commands and calls, on a small input and on one ten times the size."""

import json
import os
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.harness import LASTGOOD, ROOT, Row, scratch

_JOB = [sys.executable, str(ROOT / "benchmarks/faulty_job.py")]
_CALLS = """
import json, sys, time, torch, lastgood
values, model, seconds = torch.rand(int(sys.argv[1])), torch.nn.Linear(4, 1), {}
condition = values >= 0
calls = {
    "step": lambda: lastgood.step(values),
    "track": lambda: lastgood.track("values", values),
    "check": lambda: lastgood.check(condition, "no value is negative"),
    "set_epoch": lambda: lastgood.set_epoch(1),
}
for _ in range(300):
    for name, call in calls.items():
        started = time.perf_counter()
        call()
        seconds.setdefault(name, []).append(time.perf_counter() - started)
    model(values[:4]).backward()
print(json.dumps({name: sorted(each)[150] for name, each in seconds.items()}))
"""
_NOTEBOOK = '''
import json, sys, time
from IPython.core.interactiveshell import InteractiveShell
shell, seconds = InteractiveShell.instance(), []
shell.run_cell("%load_ext lastgood" if sys.argv[2] == "watched" else "pass")
shell.run_cell(f"""import torch
model, labels = torch.nn.Linear(4, 3), torch.arange({sys.argv[1]} * 8) % 3
data = torch.utils.data.TensorDataset(torch.rand(len(labels), 4), labels)
def fit():
    for rows, targets in torch.utils.data.DataLoader(data, 8):
        torch.nn.functional.cross_entropy(model(rows), targets).backward()""")
for cell in ["fit()"] * 5 + ["labels[-1] = 3", "fit()"]:
    started = time.perf_counter()
    shell.run_cell(cell)
    seconds.append(time.perf_counter() - started)
print(json.dumps([sorted(seconds[:5])[2], seconds[-1]]))
'''


class Run(NamedTuple):
    """In seconds."""

    start_up: float  # to the end of the first step
    training: float
    wait: float  # from the job's end to the end of the report
    report: str


def run_job(variables: dict[str, str], *arguments: str, flags: tuple[str, ...] = ()) -> Run:
    started, command = time.time(), [*LASTGOOD, "run", *flags, "--", *_JOB, *arguments]
    with tempfile.TemporaryFile("w+") as report:
        with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=report, text=True) as run:
            assert run.stdout
            pid, first = run.stdout.readline().split()
            job = os.pidfd_open(int(pid))
            last = run.stdout.readline()
            select.select([job], [], [])
            ended = time.time()
            os.close(job)
        wait = time.time() - ended
        report.seek(0)
        return Run(float(first) - started, float(last) - float(first), wait, report.read())


def _diagnosed(variables: dict[str, str], *arguments: str) -> Run:
    if "TensorDataset[" not in (run := run_job(variables, *arguments)).report:
        raise RuntimeError(f"the fault was not traced to its sample: {run.report[-2000:]}")
    return run


def _seconds(variables: dict[str, str], *arguments: str, exit_code: int) -> float:
    started = time.monotonic()
    done = subprocess.run([*LASTGOOD, *arguments], env=variables, capture_output=True, text=True)
    if done.returncode != exit_code:
        raise RuntimeError(f"`lastgood {arguments[0]}` ended with {done.returncode}: {done.stderr[-2000:]}")
    return time.monotonic() - started


def start_ups(quick: bool) -> Iterator[Row]:
    for fault, name, target, says in (
        ("label", "a bad label", "2", "TensorDataset["),
        ("exception", "an exception in the model", "2", "TensorDataset["),
        ("logging", "a KeyError in a logging line", "1.5", "the data is not the cause"),
    ):
        runs = []
        for _ in range(1 if quick else 3):
            with scratch() as (_, variables):
                runs.append(run_job(variables, fault))
        run = sorted(runs, key=lambda each: each.wait / each.start_up)[len(runs) // 2]
        if says not in run.report:
            raise RuntimeError(f"the report lacks {says!r}: {run.report[-2000:]}")
        measured = f"{run.wait / run.start_up:.1f} start-ups of {run.start_up:.1f} s"
        yield f"From the job's end to the full report: {name}", measured, target


def _after_a_fault(option: str, sizes: tuple[int, int], unit: str) -> Iterator[Row]:
    seconds: dict[str, list[float]] = {"The diagnosis": [], "replay": [], "pull": [], "scan": []}
    for size in sizes:
        with scratch() as (folder, variables):
            steps = ("--step", "8") if option == "--megabytes" else ()
            seconds["The diagnosis"].append(_diagnosed(variables, "label", option, str(size), *steps).wait)
            seconds["replay"].append(_seconds(variables, "replay", "last", exit_code=1))
            seconds["pull"].append(_seconds(variables, "pull", "last", "-o", str(folder / "pulled"), exit_code=0))
            seconds["scan"].append(_seconds(variables, "scan", "last", exit_code=1))
    for name, (small, large) in seconds.items():
        yield f"{name}: {unit.format(*sizes)}", f"{small:.1f}, {large:.1f} s", ""


def large_model(quick: bool) -> Iterator[Row]:
    return _after_a_fault("--megabytes", (10, 100) if quick else (100, 1000), "{} and {:,} MB of weights")


def late_fault(quick: bool) -> Iterator[Row]:
    return _after_a_fault("--step", (2_000, 20_000) if quick else (20_000, 200_000), "a fault at step {:,} and {:,}")


def skipping(_quick: bool) -> Iterator[Row]:
    flags, steps, faults = ("--on-fault", "skip", "--no-replay", "--skip-budget", "1000"), 2000, 200
    with scratch() as (_, variables):
        clean = run_job(variables, "none", "--step", str(steps), flags=flags).training
    for fault, name in (("label", "a bad label"), ("exception", "an exception in the model")):
        with scratch() as (_, variables):
            run = run_job(variables, fault, "--step", str(steps), "--every", str(steps // faults), flags=flags)
        added = 1e3 * (run.training - clean) / faults
        yield f"skip: added for each of {faults} times {name}", f"{added:.0f} ms", ""


def _printed(script: str, *arguments: str, launcher: tuple[str, ...] = ()) -> str:
    with scratch() as (folder, variables):
        (folder / "job.py").write_text(script)
        command = [*launcher, sys.executable, "job.py", *arguments]
        done = subprocess.run(command, env=variables, cwd=folder, capture_output=True, text=True, check=True)
    return done.stdout.splitlines()[-1]


def calls(_quick: bool) -> Iterator[Row]:
    small, large = (
        json.loads(_printed(_CALLS, size, launcher=(*LASTGOOD, "run", "--"))) for size in ("10000", "100000")
    )
    for name in small:
        yield f"lastgood.{name}: 10,000 and 100,000 values", f"{1e6 * small[name]:.0f}, {1e6 * large[name]:.0f} us", ""


def notebook(_quick: bool) -> Iterator[Row]:
    for steps in ("50", "500"):
        (bare, _), (watched, failing) = (json.loads(_printed(_NOTEBOOK, steps, kind)) for kind in ("bare", "watched"))
        yield f"Notebook: added to a cell of {steps} steps; its report", f"{watched - bare:.2f} s; {failing:.1f} s", ""


def measure(quick: bool = False) -> Iterator[Row]:
    for part in (start_ups, large_model, late_fault, skipping, calls, notebook):
        yield from part(quick)
