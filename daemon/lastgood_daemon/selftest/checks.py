"""What must hold of each job. A check that does not hold raises LastgoodError, which says what was seen."""

import statistics
from collections.abc import Callable, Iterator

from lastgood.errors import LastgoodError
from lastgood.records.incidents import Incident
from lastgood.records.kinds import CameFrom, Family, Verdict
from lastgood.records.status import BROKEN, LIMITED, OK, Check
from lastgood_daemon.selftest.jobs import JobResult, Jobs, Machine

# Samples are dealt to the ranks in turn, so odd ones go to the last. These lie in the warm-up, which is not timed.
BAD_LABEL, BAD_INDEX, BAD_GRADIENT = 101, 85, 165


def _require(holds: object, seen: str) -> None:
    if not holds:
        raise LastgoodError(seen)


def _last_error(outcome: JobResult) -> str:
    lines = outcome.log.strip().splitlines()
    errors = [line for line in lines if "Error" in line.partition(": ")[0]]
    return (errors or lines or ["it printed nothing"])[-1].strip()[:300]


def _finished(outcome: JobResult, machine: Machine, what: str) -> JobResult:
    ended = outcome.status == 0 and len(outcome.ranks) == machine.ranks
    _require(ended, f"{what} failed with status {outcome.status}: {_last_error(outcome)}")
    _require(all(rank.is_finite for rank in outcome.ranks), f"{what} ended with weights that are not finite")
    return outcome


def _only_incident(outcome: JobResult) -> Incident:
    count = len(outcome.incidents)
    _require(count == 1, f"{count} incidents were filed in place of one: {_last_error(outcome)}")
    return outcome.incidents[0]


def diagnosed(outcome: JobResult, machine: Machine, family: Family, sample: int) -> str:
    incident, rank, device = _only_incident(outcome), sample % machine.ranks, "cuda" if machine.gpus else "cpu"
    _require(incident.family == family, f"it was taken for {incident.family}, not {family}: {_last_error(outcome)}")
    _require(incident.rank == rank, f"rank {incident.rank} was blamed in place of rank {rank}")
    reason = f": {incident.replay.reason}" if incident.replay and incident.replay.reason else ""
    _require(incident.verdict == Verdict.REPRODUCED, f"the replay's verdict is {incident.verdict}{reason}")
    _require(incident.replay and incident.replay.device == device, f"the replay did not run on {device}")
    named = [each.index for each in incident.samples]
    _require(named == [sample], f"the samples {named} were named in place of sample {sample}")
    return f"reproduced, and traced to sample {sample} on rank {rank}"


def overhead(bare: JobResult, watched: JobResult, skipping: JobResult | None) -> Check:
    """Compares step times. No figure fails it. The runs are separate processes, hence the word on noise."""
    runs = {"bare": bare, "watched": watched, "skip": skipping}
    times = {name: round(statistics.median(run.ranks[0].step_ms), 3) for name, run in runs.items() if run}
    quartiles = [statistics.quantiles(run.ranks[0].step_ms) for run in (bare, watched)]
    noise = max(high - low for low, _, high in quartiles)
    added = f"{times['watched'] - times['bare']:+.2f} ms on a step of {times['bare']:.2f} ms"
    under_skip = f", and {times['skip'] - times['bare']:+.2f} ms under skip" if skipping else ""
    return Check("overhead", OK, f"{added}{under_skip}; the steps vary by {noise:.2f} ms", times)


class SelfTest:
    def __init__(self, jobs: Jobs) -> None:
        self._jobs, self._machine = jobs, jobs.machine
        self._watched: JobResult | None = None
        self._skipping: JobResult | None = None
        self._with_nan: JobResult | None = None

    def run(self) -> Iterator[Check]:
        try:
            bare = self._bare("bare")
        except LastgoodError as error:  # the other jobs would only fail the same way
            yield Check("healthy run", BROKEN, str(error))
            return
        checks: dict[str, Callable[[], tuple[str, str]]] = {
            "healthy run": lambda: self._healthy(bare),
            **{"assert": self._assert, "NaN": self._nan, "tap": self._tap, "skip": self._skip},
        }
        for name, check in checks.items():
            try:
                yield Check(name, *check())
            except LastgoodError as error:
                yield Check(name, BROKEN, str(error))
        if self._watched:
            yield overhead(bare, self._watched, self._skipping)

    def _bare(self, name: str, *arguments: str) -> JobResult:
        return _finished(self._jobs.bare(name, *arguments), self._machine, "even without lastgood, the job")

    def _require_same_bits(self, watched: JobResult, bare: JobResult, name: str, *arguments: str) -> None:
        """Requires equal weights. A difference is lastgood's only if the job repeats itself without it."""
        if watched.digests != bare.digests:
            repeats = self._bare(f"{name}-again", *arguments).digests == bare.digests
            _require(repeats, "could not tell: two runs without lastgood differ from each other here")
            raise LastgoodError("it ends with other bits than two runs without lastgood, which agree")

    def _healthy(self, bare: JobResult) -> tuple[str, str]:
        watched = _finished(self._jobs.watched("healthy"), self._machine, "the watched job")
        warnings = [line for line in watched.log.splitlines() if line.startswith("lastgood: ")]
        _require(not warnings, f"it got a warning, and may not have been watched: {' '.join(warnings)[:300]}")
        _require(not watched.incidents, "an incident was filed for it")
        self._watched = watched
        self._require_same_bits(watched, bare, "bare")
        return OK, "the weights and the optimizer's state are those of a run without lastgood, bit for bit"

    def _assert(self) -> tuple[str, str]:
        outcome = self._jobs.watched("assert", f"--label={BAD_LABEL}")
        _require(outcome.status != 0, "the job passed with a label that is out of range")
        found = diagnosed(outcome, self._machine, Family.CLASS_TARGET, BAD_LABEL)
        if not self._machine.gpus:
            return OK, f"a bad label, which on the CPU raises an exception, was {found}"
        _require("Assertion" in outcome.log or "device-side assert" in outcome.log, "the GPU printed no assert")
        return OK, f"a device-side assert was {found}"

    def _nan(self) -> tuple[str, str]:
        self._with_nan = outcome = self._jobs.watched("nan", f"--nan={BAD_GRADIENT}")
        _require(outcome.status == 0, f"the job failed with status {outcome.status}: {_last_error(outcome)}")
        return OK, f"a NaN in a gradient was {diagnosed(outcome, self._machine, Family.NON_FINITE, BAD_GRADIENT)}"

    def _tap(self) -> tuple[str, str]:
        if self._machine.ranks == 1:
            return LIMITED, "not tried: it takes two GPUs"
        if self._with_nan is None:
            raise LastgoodError("could not tell: the job with the NaN did not end")
        incident, rank = _only_incident(self._with_nan), BAD_GRADIENT % self._machine.ranks
        seen = f"the incident has came_from {incident.came_from} on rank {incident.rank}, not own on rank {rank}"
        _require((incident.came_from, incident.rank) == (CameFrom.OWN, rank), seen)
        return OK, f"it saw that the NaN was rank {rank}'s own, before the all-reduce spread it"

    def _skip(self) -> tuple[str, str]:
        faults = {Family.NON_FINITE: f"--nan={BAD_GRADIENT}"}
        if self._machine.has_guards:
            faults[Family.INDEX_RANGE] = f"--index={BAD_INDEX}"
        outcome = self._jobs.watched("skip", *faults.values(), flags=("--on-fault=skip", "--no-replay"))
        self._skipping = _finished(outcome, self._machine, "the job")
        dropped = sorted(str(incident.family) for incident in outcome.incidents if incident.is_survived)
        _require(dropped == sorted(faults), f"steps were dropped for {dropped}, not for {sorted(map(str, faults))}")
        reference = ("left-out", *faults.values(), "--leave-out")
        self._require_same_bits(outcome, self._bare(*reference), *reference)
        if not self._machine.has_guards:
            return LIMITED, "a NaN cost one step, bit for bit; with this torch, skip cannot prevent an assert"
        return OK, "a bad index and a NaN cost one step each: the bits are those of a run that leaves both out"
