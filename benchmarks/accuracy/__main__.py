"""`python -m benchmarks.accuracy` prints the scorecard, and exits with 1 if it misses a target."""

import argparse
import itertools
import json
import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.accuracy import grading, jobs, memory, spikes, traits
from benchmarks.accuracy.grading import HEADLINE, Grade
from benchmarks.accuracy.jobs import Job
from benchmarks.harness import ROOT
from tests import simulated_gpu

_RIGHT_SHARE, _RIGHT_SHARE_OF_CAUSES = 0.95, 0.9


@dataclass
class Score:
    grades: dict[str, Grade] = field(default_factory=dict)  # none for a healthy job
    is_harmed: bool = False

    @property
    def is_wrong(self) -> bool:
        return Grade.WRONG in self.grades.values()

    @property
    def is_right(self) -> bool:
        return all(self.grades.get(name) == Grade.RIGHT for name in HEADLINE)


def _score(number: int, job: Job, keep: Path | None) -> Score:
    run = jobs.run(job)
    if job.traits["fault"] in ("none", *memory.HEALTHY, *spikes.HEALTHY):
        score = Score(is_harmed=grading.is_harmed(run, jobs.run(job, watched=False)))
    elif isinstance(job, memory.MemoryJob):
        score = Score(memory.grade(job, run))
    elif isinstance(job, spikes.SpikeJob):
        score = Score(spikes.grade(job, run))
    elif grading.has_fault(job, run):
        score = Score(grading.grade(job, run))
    else:
        score = Score(is_harmed=grading.is_alarmed(job, run))
    score.is_harmed |= not isinstance(job, memory.MemoryJob) and "is running out of" in run.errors
    flaws = [f"{name} {grade.value}" for name, grade in score.grades.items() if grade != Grade.RIGHT]
    flaws += ["changed or alarmed"] * score.is_harmed
    print(f"job {number}, {job.traits['fault']}: {', '.join(flaws) or 'all right'}", file=sys.stderr, flush=True)
    if keep and flaws:
        keep.mkdir(parents=True, exist_ok=True)
        (keep / f"{number}.py").write_text(job.source)
        (keep / f"{number}.json").write_text(json.dumps({"traits": job.traits, **asdict(run)}, indent=1))
    return score


def _print_memory(jobs: list[dict[str, Grade]]) -> bool:
    wrong, right = sum(Grade.WRONG in job.values() for job in jobs), sum(job["cause"] == Grade.RIGHT for job in jobs)
    warnings = [job["warning"] == Grade.RIGHT for job in jobs if "warning" in job]
    print(f"| Out of memory: reports with any wrong line | {wrong} of {len(jobs)} | 0 |")
    print(f"| Out of memory: the cause right | {right} of {len(jobs)} | {_RIGHT_SHARE_OF_CAUSES:.0%} |")
    print(f"| Leaks warned of with a third of the memory free | {sum(warnings)} of {len(warnings)} | all |")
    return not wrong and right >= _RIGHT_SHARE_OF_CAUSES * len(jobs) and all(warnings)


def _print_spikes(jobs: list[dict[str, Grade]]) -> bool:
    wrong, right = sum(Grade.WRONG in job.values() for job in jobs), sum(job["spike"] == Grade.RIGHT for job in jobs)
    print(f"| Loss spikes: reports with any wrong line | {wrong} of {len(jobs)} | 0 |")
    print(f"| Loss spikes: the onset and the cause right | {right} of {len(jobs)} | {_RIGHT_SHARE_OF_CAUSES:.0%} |")
    return not wrong and right >= _RIGHT_SHARE_OF_CAUSES * len(jobs)


def _print_scorecard(scores: list[Score], chosen: list[traits.Traits]) -> bool:
    of_memory = [score.grades for score in scores if "cause" in score.grades]
    of_spikes = [score.grades for score in scores if "spike" in score.grades]
    faulty = [score for score in scores if score.grades and not {"cause", "spike"} & score.grades.keys()]
    wanted = traits.all_pairs()
    wrong, right = sum(score.is_wrong for score in faulty), sum(score.is_right for score in faulty)
    harmed, met = sum(score.is_harmed for score in scores), set().union(*map(traits.pairs_of, chosen))
    healthy = sum(not score.grades for score in scores)
    print(f"{len(scores)} jobs, in which {len(met)} of {len(wanted)} pairs of traits meet\n")
    print("| Figure | Measured | Target |\n|---|---|---|")
    print(f"| Reports with any wrong line | {wrong} of {len(faulty)} | 0 |")
    print(f"| Op, line, sample and origin all right | {right} of {len(faulty)} | {_RIGHT_SHARE:.0%} |")
    print(f"| Healthy jobs and ordinary bugs, changed or alarmed | {harmed} of {healthy} | 0 |")
    are_causes_met = _print_memory(of_memory) & _print_spikes(of_spikes)
    print("\n| Statement | Right | Unknown | Wrong |\n|---|---|---|---|")
    counts = Counter(pair for score in faulty for pair in score.grades.items())
    for name in dict.fromkeys(name for name, _ in counts):
        print(f"| {name} | {' | '.join(str(counts[name, grade]) for grade in Grade)} |")
    return are_causes_met and not wrong and not harmed and right >= _RIGHT_SHARE * len(faulty)


def _score_simulated(numbers: list[int], options: argparse.Namespace) -> list[Score]:
    """Runs those jobs in a process that has the simulated GPU."""
    python = str(ROOT / ".venv-cuda/bin/python")
    command = [python, "-m", "tests.simulated_gpu", python, "-m", "benchmarks.accuracy", "--device=simulated", "--json"]
    given = {name: getattr(options, name) for name in ("seed", "jobs", "memory_jobs", "spike_jobs", "parallel", "keep")}
    command += [f"--{name.replace('_', '-')}={value}" for name, value in given.items() if value is not None]
    printed = subprocess.run([*command, "--only", *map(str, numbers)], cwd=ROOT, stdout=subprocess.PIPE, check=True)
    scores = json.loads(printed.stdout)
    return [Score({name: Grade(grade) for name, grade in grades.items()}, is_harmed) for grades, is_harmed in scores]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--memory-jobs", type=int, default=40, help="further jobs, which run out of memory")
    parser.add_argument("--spike-jobs", type=int, default=40, help="further jobs, whose loss spikes")
    parser.add_argument("--seed", type=int, default=18)
    parser.add_argument("--only", type=int, nargs="+", metavar="NUMBER", help="run just these of the jobs")
    devices = "mixed runs a quarter of the jobs on the simulated GPU, and the others on the CPU"
    parser.add_argument("--device", choices=("mixed", "cpu", "cuda", "simulated"), default="mixed", help=devices)
    parser.add_argument("--parallel", type=int, default=min(8, os.cpu_count() or 1))
    parser.add_argument("--json", action="store_true", help="print each job's grades in place of the scorecard")
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="save each job that is not all right, with its reports"
    )
    options = parser.parse_args()
    if (options.device == "simulated") != simulated_gpu.is_active():
        parser.error("--device=simulated goes with the simulated GPU: use `make accuracy ARGS=--device=simulated`")
    chosen = dict(enumerate(itertools.islice(traits.choose(options.seed), options.jobs)))
    chosen = {number: each for number, each in chosen.items() if not options.only or number in options.only}
    may_be_simulated = [number for number, each in chosen.items() if each["fault"] not in traits.HANGS]
    simulated = may_be_simulated[::-3][: len(chosen) // 4] if options.device == "mixed" else []
    causes = {}
    further: list[tuple[type[Job], str, bool]] = [
        (memory.MemoryJob, *each) for each in memory.choose(options.memory_jobs)
    ]
    further += [(spikes.SpikeJob, *each) for each in spikes.choose(options.spike_jobs)]
    for number, (kind, cause, uses_gpu) in enumerate(further, options.jobs):
        if not options.only or number in options.only:
            causes[number] = kind, cause
            simulated += [number] * (uses_gpu and options.device == "mixed")
    on_gpu, own = options.device in ("cuda", "simulated"), [number for number in chosen if number not in simulated]
    with ThreadPoolExecutor(options.parallel) as pool:
        planned = {number: Job(chosen[number], 1000 * options.seed + number, on_gpu) for number in own}
        planned |= {
            number: kind({"fault": cause}, 1000 * options.seed + number, on_gpu)
            for number, (kind, cause) in causes.items()
            if number not in simulated and (on_gpu or cause != "fragments")
        }
        scores = list(pool.map(lambda pair: _score(*pair, options.keep), planned.items()))
    scores += _score_simulated(simulated, options) if simulated else []
    if options.json:
        print(
            json.dumps(
                [({name: grade.value for name, grade in each.grades.items()}, each.is_harmed) for each in scores]
            )
        )
    return 0 if options.json or _print_scorecard(scores, list(chosen.values())) else 1


if __name__ == "__main__":
    sys.exit(main())
