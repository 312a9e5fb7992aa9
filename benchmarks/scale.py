"""What a standing daemon costs under many ranks, and how fast it scrapes and lists.

The ranks are threads that send what a relay sends, at a relay's pace. The daemon and `lastgood list` are real.
"""

import argparse
import contextlib
import json
import os
import queue
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from lastgood import state
from lastgood.bundle.manifest import new_id
from lastgood.relay.channel import open_channel
from lastgood.settings import Settings
from lastgood_daemon.store.store import RECORD, Store
from lastgood_protos import v1

_STEPS_PER_SECOND = 100
_REPORT_SECONDS = 0.25
_RANKS_PER_JOB = 8
_STORED = 10_000
_LASTGOOD = [sys.executable, "-m", "lastgood_daemon"]


class Node(NamedTuple):
    process: psutil.Process
    address: str
    metrics: str
    folder: Path


def measure(quick: bool = False) -> list[tuple[str, str, str]]:
    """Returns rows of (figure, measured, target). `quick` runs the ranks for 4 s instead of 15."""
    seconds = 4 if quick else 15
    with tempfile.TemporaryDirectory() as folder, _daemon(Path(folder)) as node:
        before, start = _cpu_seconds(node), time.monotonic()
        _run_ranks(node, 8, seconds, fail=False)
        share = (_cpu_seconds(node) - before) / (time.monotonic() - start)
        rows = [("daemon CPU, 8 ranks at 100 steps/s", f"{share:.1%} of a core", "under 15%")]

        scrapes = _run_ranks(node, 64, seconds, fail=True)
        found = [entry["rank"] for entry in _list(node, "--daemon", node.address)]
        rows.append(("incidents, 64 ranks at 100 steps/s in 8 jobs", f"{found.count(3)} of 8", "none lost"))
        rows.append(("scrape, under those 64 ranks", f"{statistics.median(scrapes) * 1000:.0f} ms", "under 100 ms"))

        _fill_store(node.folder)
        for where, flags in (("local", ()), ("through the daemon", ("--daemon", node.address))):
            wall = statistics.median(_timed(_list, node, *flags, expect=_STORED) for _ in range(3))
            rows.append((f"list, 10,000 incidents, {where}", f"{wall:.2f} s", "under 1 s"))
        peak = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{node.process.pid}/status").read_text())[0]
        rows.append(("daemon's peak resident memory", f"{int(peak) * 1024 / 1e6:.0f} MB", "under 100 MB"))
    return rows


def _variables(folder: Path) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("LASTGOOD_")}
    return {**inherited, "LASTGOOD_STATE_DIR": str(folder), "LASTGOOD_CONFIG": os.devnull}


@contextlib.contextmanager
def _daemon(folder: Path) -> Iterator[Node]:
    command = [*_LASTGOOD, "daemon", "--metrics", "127.0.0.1:0"]
    with subprocess.Popen(command, env=_variables(folder), stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            said = (match[1] for line in process.stderr if (match := re.search(r"(?:metrics|listening) on (.*)", line)))
            metrics, address = next(said), next(said)
            yield Node(psutil.Process(process.pid), address, metrics, folder)
        finally:
            process.terminate()


def _cpu_seconds(node: Node) -> float:
    return sum(node.process.cpu_times()[:2])


def _timed(function: Callable[..., object], *arguments: Any, **options: Any) -> float:
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def _scrape(node: Node) -> None:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(node.metrics) as response:
        response.read()


def _list(node: Node, *flags: str, expect: int | None = None) -> list[Any]:
    """With `expect`, prints the table that a user gets, and checks its length."""
    command = [*_LASTGOOD, "list", *flags, *(() if expect else ("--json",))]
    output = subprocess.run(command, env=_variables(node.folder), capture_output=True, check=True).stdout
    if expect and output.count(b"\n") != expect + 1:
        raise RuntimeError(f"the list does not have {expect} incidents")
    return [] if expect else json.loads(output)


def _run_ranks(node: Node, count: int, seconds: float, fail: bool) -> list[float]:
    """With `fail`, rank 3 of each job goes non-finite halfway. Returns the time of each scrape."""
    scrapes = []
    with ThreadPoolExecutor(count) as threads:
        ranks = [threads.submit(_be_rank, node, f"job-{count}-{n // 8}", n % 8, seconds, fail) for n in range(count)]
        while not all(rank.done() for rank in ranks):
            time.sleep(1)
            scrapes.append(_timed(_scrape, node))
        for rank in ranks:
            rank.result()
    return scrapes


def _be_rank(node: Node, job: str, rank: int, seconds: float, fail: bool) -> None:
    place = {"job": job, "attempt": job, "host": "node", "world_size": _RANKS_PER_JOB, "local_ranks": _RANKS_PER_JOB}
    identity = v1.RankIdentity(session=f"{job}-{rank}", rank=rank, **place)
    field = v1.FieldStatistics(name="batch[0]", dtype="float32", shape=[64, 3, 224, 224], min=0, max=1, non_finite=0)
    times = {"step_seconds": 0.009, "forward_seconds": 0.003, "data_wait_seconds": 0.001, "hook_seconds": 0.0001}
    figures = {"loss": 0.5, "gradient_norm": 1.5, "learning_rate": 0.001, **times}
    step = v1.StepStatistics(training=True, confirmed=True, fields=[field, field], **figures)
    fault = {"id": new_id(time.time()), "kind": "non_finite", "what": "loss", "bad_input": True, "captured": False}
    fault |= {"time": time.time(), "step": 1, "epoch": 0, "restart": 0, "gpu_uuid": None, "rank": rank, **place}
    outgoing: queue.SimpleQueue[Any] = queue.SimpleQueue()
    start, sent, has_fault, unanswered = time.monotonic(), 0, fail and rank == 3, fail and rank == 3
    with open_channel(node.address, Settings()) as channel:
        orders = v1.Stub(channel).Watch(iter(outgoing.get, None))
        while (elapsed := time.monotonic() - start) < seconds or (unanswered and elapsed < seconds + 20):
            due = int(elapsed * _STEPS_PER_SECOND)
            state_now = v1.RankState(alive=True, steps_begun=due)
            report = v1.RankReport(identity=identity, state=state_now, steps=[step] * (due - sent))
            if has_fault and elapsed > seconds / 2:
                has_fault = False
                report.faults.add(id=fault["id"], report_json=json.dumps(fault), recent_steps=[step] * 256)
            outgoing.put(report)
            sent, unanswered = due, not next(orders).incident_ids and unanswered
            time.sleep(_REPORT_SECONDS)
        outgoing.put(None)
        list(orders)


def _fill_store(folder: Path) -> None:
    """Copies of a real incident's record, which is all that a list reads."""
    records = list(state.incidents(folder).glob(f"*/{RECORD}"))
    record = json.loads(records[0].read_text())
    for number in range(_STORED - len(records)):
        name = f"20260101-000000-{number:06x}"
        summary = {**record["summary"], "final": True, "id": name, "job": f"job-{number}", "time": float(number)}
        (state.incidents(folder) / name).mkdir()
        (state.incidents(folder) / name / RECORD).write_text(json.dumps({**record, "summary": summary}))
    Store(Settings(state_dir=folder)).prune()  # as the daemon does after each incident


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="run the ranks for 4 s")
    for row in measure(parser.parse_args().quick):
        print(*row, sep=" | ")
