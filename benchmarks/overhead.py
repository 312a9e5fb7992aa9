"""What lastgood costs a training loop, beside the usual alternatives.

Live processes take turns in short shuffled blocks, and each figure is the median of the paired results.
"""

import contextlib
import importlib.util
import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

from benchmarks.harness import LASTGOOD, ROOT, Row, processes_of, scratch

WATCHED, OVER_BUDGET, SKIPPING = "lastgood", "lastgood, over its spool budget", "lastgood --on-fault skip"
UNTAPPED = "lastgood --no-tap"
_TWO_RANKS = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1")
_FLAGS = {WATCHED: [], UNTAPPED: ["--no-tap"], OVER_BUDGET: ["--spool-budget", "10M"], SKIPPING: ["--on-fault", "skip"]}
_NEEDS = {"tensorboard": "tensorboard", "DebugUnderflowOverflow": "transformers"}
_ALTERNATIVES = ("tensorboard", "torch.save", "detect_anomaly", "DebugUnderflowOverflow")


class Trainer:
    def __init__(self, workload: str, variant: str, variables: dict[str, str]) -> None:
        workload, has_peer, _ = workload.partition(" on two ranks")
        launcher = _TWO_RANKS if has_peer else ()
        command = [sys.executable, *launcher, str(ROOT / "benchmarks/workloads.py"), workload, variant]
        if variant in _FLAGS:
            command = [*LASTGOOD, "run", "--stall-seconds", "0", *_FLAGS[variant], "--", *command]
        quiet = subprocess.DEVNULL if variant in (OVER_BUDGET, SKIPPING) else None
        self.process = subprocess.Popen(
            command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=quiet, text=True
        )

    def steps(self, count: int) -> dict[str, float]:
        """Seconds per step: in all, and in the hook."""
        assert self.process.stdin and self.process.stdout
        print(count, file=self.process.stdin, flush=True)
        return {key: value / count for key, value in json.loads(self.process.stdout.readline()).items()}

    def settle(self) -> None:
        """Room for large weights is made only once the run is old enough. The figures are for the time after that."""
        deadline = time.monotonic() + 120
        while not self.steps(1)["keeps_weights"]:
            if time.monotonic() > deadline:
                raise RuntimeError("lastgood keeps no weights here, which would flatter it; see `lastgood doctor`")


@contextlib.contextmanager
def trainers(workload: str, variants: list[str], variables: dict[str, str]) -> Iterator[dict[str, Trainer]]:
    started = {variant: Trainer(workload, variant, variables) for variant in variants}
    try:
        yield started
    finally:
        for trainer in started.values():
            trainer.process.communicate()


def take_turns(
    workload: str, variants: list[str], rounds: int, block: int, warm_up: int, starts: int = 1
) -> dict[str, list[dict[str, float]]]:
    """A process stays a few percent fast or slow for all its life, so each of the `starts` has new ones."""
    order = random.Random(0)
    times: dict[str, list[dict[str, float]]] = {variant: [] for variant in variants}
    for _ in range(starts):
        with scratch() as (_folder, variables), trainers(workload, variants, variables) as running:
            for trainer in running.values():
                trainer.steps(warm_up)
            for variant in running.keys() & {WATCHED, UNTAPPED, SKIPPING}:
                running[variant].settle()
            for _ in range(rounds):
                for variant in order.sample(variants, len(variants)):
                    times[variant].append(running[variant].steps(block))
    return times


def _ratio(times: dict[str, list[dict[str, float]]], variant: str, against: str = "bare") -> str:
    pairs = zip(times[variant], times[against], strict=True)
    return f"{statistics.median(own['seconds'] / bare['seconds'] for own, bare in pairs):.3f}x"


def step_times(workload: str, quick: bool) -> Iterator[Row]:
    name, (rounds, starts) = workload.upper(), (12, 1) if quick else (20, 3)
    times = take_turns(workload, ["bare", "control", WATCHED, OVER_BUDGET], rounds, 3, 8, starts)
    yield f"{name}: bare step", f"{1000 * statistics.median(t['seconds'] for t in times['bare']):.0f} ms", ""
    yield f"{name}: a second bare process", _ratio(times, "control"), ""
    yield f"{name}: {WATCHED}", _ratio(times, WATCHED), "1.015x"
    share = sum(t["hook"] for t in times[WATCHED]) / sum(t["seconds"] for t in times[WATCHED])
    yield f"{name}: the hook's own time", f"{share:.2%}", ""
    yield f"{name}: {OVER_BUDGET}", _ratio(times, OVER_BUDGET), "1.015x"
    others = [variant for variant in _ALTERNATIVES if importlib.util.find_spec(_NEEDS.get(variant, "torch"))]
    times = take_turns(workload, ["bare", *others], 3 if quick else 5, 3, 3)
    yield from ((f"{name}: {variant}", _ratio(times, variant), "") for variant in others)


def under_skip(quick: bool) -> Iterator[Row]:
    for workload in ("cnn", "lm"):
        times = take_turns(workload, ["bare", WATCHED, SKIPPING], *((12, 3, 8, 1) if quick else (20, 3, 8, 2)))
        yield (
            f"{workload.upper()}: {SKIPPING}, and beside it {WATCHED}",
            f"{_ratio(times, SKIPPING)}, {_ratio(times, WATCHED)}",
            "1.025x",
        )


def tap(quick: bool) -> Iterator[Row]:
    for workload in ("cnn", "lm"):
        rounds, starts = (12, 1) if quick else (20, 2)
        times = take_turns(f"{workload} on two ranks", ["bare", UNTAPPED, WATCHED], rounds, 3, 8, starts)
        name = f"{workload.upper()} on two ranks"
        yield f"{name}: with the tap, against --no-tap", _ratio(times, WATCHED, UNTAPPED), ""
        yield f"{name}: with the tap, against the bare job", _ratio(times, WATCHED), "1.025x"


def state_memory(_quick: bool) -> Iterator[Row]:
    with scratch() as (_, variables):
        flags = ["--on-fault", "skip", "--no-replay", "--spool-budget", "64M"]
        command = [*LASTGOOD, "run", *flags, "--", sys.executable, str(ROOT / "benchmarks/large_state.py")]
        found = json.loads(subprocess.run(command, env=variables, capture_output=True, check=True).stdout)
    measured = f"{found['extra'] / 1e6:.0f} MB, for {found['seconds']:.0f} s"
    yield f"Extra host memory while the gate writes {found['written'] / 1e9:.1f} GB", measured, "300 MB"


def fixed_cost(quick: bool) -> Iterator[Row]:
    times = take_turns("tiny", ["bare", "control", WATCHED, SKIPPING], 12, 200, 200, starts=1 if quick else 3)
    bare, watched = (statistics.median(t["seconds"] for t in times[variant]) for variant in ("bare", WATCHED))
    yield "Two-layer MLP: bare step, and what lastgood adds", f"{1e6 * bare:.0f}, {1e6 * (watched - bare):.0f} us", ""
    yield "Two-layer MLP: a second bare process", _ratio(times, "control"), ""
    yield f"Two-layer MLP: {WATCHED}", _ratio(times, WATCHED), "1.45x"
    yield f"Two-layer MLP: {SKIPPING}", _ratio(times, SKIPPING), ""


def odd_jobs(quick: bool) -> Iterator[Row]:
    for workload, name, block, target in (
        ("many_tensors", "5,000 parameter tensors", 2, "1.2x"),
        ("many_fields", "A batch of 500 fields", 16, "2x"),
        ("many_models", "300 short-lived models, of 10 steps each", 250, "2x"),
    ):
        yield name, _ratio(take_turns(workload, ["bare", WATCHED], 12, block, 20, 1 if quick else 2), WATCHED), target


def _hook_time(workload: str, block: int, warm_up: int, rounds: int = 9) -> float:
    return statistics.median(t["hook"] for t in take_turns(workload, [WATCHED], rounds, block, warm_up)[WATCHED])


def odd_batches(_quick: bool) -> Iterator[Row]:
    plain = _hook_time("tiny", 100, 100)
    yield (
        "16 x 2,048 ints in lists: added to the hook's time",
        f"{1e3 * (_hook_time('lists', 50, 50) - plain):.2f} ms",
        "2 ms",
    )
    if importlib.util.find_spec("transformers"):
        times = ", ".join(f"{1e6 * _hook_time(workload, 100, 100):.0f}" for workload in ("encoding", "dict"))
        yield "The hook's time with a BatchEncoding, and with a dict", f"{times} us", "equal"
    times = ", ".join(f"{1e3 * _hook_time('tasks', 2, count, rounds=15):.2f}" for count in (10, 2000))
    yield "The hook's time with a new loader, after 10 and after 2,000", f"{times} ms", "equal"


def large_batch(quick: bool) -> Iterator[Row]:
    times = take_turns("large", [WATCHED], 5 if quick else 20, 1, 8)
    yield (
        "154 MB batch: cost to the training thread",
        f"{1000 * statistics.median(t['hook'] for t in times[WATCHED]):.2f} ms",
        "3 ms",
    )


def start_up(quick: bool) -> Iterator[Row]:
    def until_first_step(variant: str) -> float:
        started = time.perf_counter()
        with scratch() as (_, variables), trainers("tiny", [variant], variables) as running:
            running[variant].steps(1)
            return time.perf_counter() - started

    added = [until_first_step(WATCHED) - until_first_step("bare") for _ in range(3 if quick else 7)]
    yield "Added start-up time, to the end of the first step", f"{statistics.median(added):.2f} s", "0.5 s"


def memory(quick: bool) -> Iterator[Row]:
    first, last = (2_000, 20_000) if quick else (10_000, 100_000)
    parts = {
        "rank": ("workloads.py", "flat"),
        "relay": ("lastgood.relay", "flat, 60 MB"),
        "daemon": ("server.embedded", "flat, 100 MB"),
    }
    with scratch() as (_, variables), trainers("tiny", [WATCHED], variables) as running:
        sizes = []
        for count in (first, last - first):
            running[WATCHED].steps(count)
            time.sleep(1)
            found = {part: processes_of(variables, mark) for part, (mark, _) in parts.items()}
            sizes.append({part: max(p.memory_info().rss for p in found[part]) / 1e6 for part in parts})
    for part, (_, target) in parts.items():
        yield (
            f"Resident memory of the {part}, step {first:,} and {last:,}",
            f"{sizes[0][part]:.1f}, {sizes[1][part]:.1f} MB",
            target,
        )


def cnn(quick: bool) -> Iterator[Row]:
    return step_times("cnn", quick)


def lm(quick: bool) -> Iterator[Row]:
    return step_times("lm", quick)


def measure(quick: bool = False) -> Iterator[Row]:
    for part in (
        cnn,
        lm,
        tap,
        under_skip,
        state_memory,
        fixed_cost,
        odd_jobs,
        odd_batches,
        large_batch,
        start_up,
        memory,
    ):
        yield from part(quick)
