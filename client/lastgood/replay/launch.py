"""Starts each process of a replay in isolation, and reads what it left. Later ones are forks, where they can be."""

import os
import signal
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from lastgood.errors import LastgoodError
from lastgood.isolation.network_log import NetworkLog
from lastgood.isolation.process import Outcome, Sandbox
from lastgood.records.codec import from_json
from lastgood.records.replays import Plan, ProcessResult, Progress, ReproPlan
from lastgood.records.start import Surroundings
from lastgood.replay import beside, exchange
from lastgood.settings import Settings
from lastgood.system import documents, environment
from lastgood.system.memory import memory_limit
from lastgood.system.processes import FATAL_SIGNALS

Result = TypeVar("Result", bound=ProcessResult)
_LAUNCHERS_OWN = (
    "TORCHELASTIC_ERROR_FILE",
    "TORCHELASTIC_USE_AGENT_STORE",
    "TORCHELASTIC_SIGNALS_TO_HANDLE",
    environment.RUN,
)
_MEMORY_SHARE = 0.8
_CLOCK_TICK_SECONDS = 0.01  # by which the time of a file may lag
_LOG_TAIL = 64 << 10
_ENDED_BY = {
    "time": "the time limit of {:.0f} s was reached",
    "memory": "the memory limit was reached",
    "disk": "half of the free room for temporary files was used up",
    "cancelled": "it was cancelled",
}


def death_of(result: ProcessResult) -> str | None:
    number = -(result.exit_code or 0)
    return f"the process died of {signal.Signals(number).name}" if number in FATAL_SIGNALS else None


@dataclass
class Launcher:
    """Runs the processes of one replay. Close it, since a process may stay for the next fork."""

    command: list[str]
    cwd: Path
    variables: Mapping[str, str]
    settings: Settings
    folder: Path  # the exchange folder
    device: str = "cpu"
    gpu: str | None = None
    on_progress: Callable[[str], None] = lambda _: None
    goes_on: Callable[[], bool] = lambda: True
    surroundings: Surroundings = field(default_factory=Surroundings)
    is_beside_job: bool = False  # which still runs, and comes first
    is_job_stalled: bool = False  # so it has no use for the processor
    outcome: Outcome | None = field(default=None, init=False)
    _sandbox: Sandbox | None = field(default=None, init=False)
    _started_as: object = field(default=None, init=False)  # what a plan must have in common with that one's first
    _trained: list[tuple[float, float]] = field(default_factory=list, init=False)  # when its forks did
    _may_fork: bool = field(default=True, init=False)
    _is_crowded: bool = field(default=False, init=False)
    _shown: str | None = field(default=None, init=False)

    @property
    def _visible_gpu(self) -> str:
        if self.device == "cpu":
            return ""
        return self.gpu or self.variables.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]

    def _environment(self) -> dict[str, str]:
        variables = {name: value for name, value in self.variables.items() if name not in _LAUNCHERS_OWN}
        variables |= {environment.REPLAY: str(self.folder), "CUDA_LAUNCH_BLOCKING": "1", "PYTHONUNBUFFERED": "1"}
        variables["CUDA_VISIBLE_DEVICES"] = self._visible_gpu
        return environment.with_boot_folder(variables)

    def _tick(self) -> bool:
        progress = documents.load(Progress, self.folder / exchange.PROGRESS)
        if progress and progress.message != self._shown:
            self._shown = progress.message
            self.on_progress(progress.message)
        self._is_crowded |= self.is_beside_job and beside.room() < 0
        return self.goes_on() and not self._is_crowded

    def close(self) -> None:
        if self._sandbox:
            self._sandbox.close()
        self._sandbox, self._trained = None, []

    def _open(self, command: list[str], variables: dict[str, str], *, is_interactive: bool, may_fork: bool) -> Sandbox:
        self.close()
        limit = self.settings.replay_memory_limit or int(_MEMORY_SHARE * memory_limit())
        self._sandbox = Sandbox(
            command,
            cwd=self.cwd,
            env=variables,
            exchange=self.folder,
            log=None if is_interactive else self.folder / exchange.LOG,
            memory_limit=min(limit, max(0, beside.room())) if self.is_beside_job else limit,
            gives_way=self.is_beside_job,
            idles=self.is_beside_job and not self.is_job_stalled,
            network=self.settings.replay_network,
            mode=self.settings.isolation,
            may_fork=may_fork and not is_interactive,
        )
        return self._sandbox

    def _write_plan(self, plan: Plan) -> None:
        for name in (exchange.RESULT, exchange.PROGRESS, exchange.HIDDEN):
            (self.folder / name).unlink(missing_ok=True)
        NetworkLog(self.folder).clear()
        plan = replace(plan, device=self.device, visible_gpu=self._visible_gpu, written_by_replays=self._trained)
        documents.write(self.folder / exchange.PLAN, plan)

    def run(self, plan: Plan, so_far: Result, time_limit: float | None) -> Result:
        """Runs the script with this plan, interactively if there is no time limit.

        `so_far` stands if the process saves nothing. Raises OSError if the command cannot be started.
        """
        hidden = None if plan.sees_checkpoints else self.surroundings.hidden
        own = [str(self.folder), *filter(None, [plan.bundle])]
        surroundings = replace(self.surroundings, hidden=hidden, shown=[*own, *map(os.path.realpath, own)])
        sandbox, started_as = self._sandbox, (surroundings, plan.as_rank_zero, time_limit is None)
        if not (is_later := bool(sandbox and sandbox.can_run_again and started_as == self._started_as)) or not sandbox:
            # Forks share their files, and must not resume from each other's checkpoints.
            may_fork, self._started_as = self._may_fork and hidden is not None, started_as
            sandbox = self._open(
                self.command, self._environment(), is_interactive=time_limit is None, may_fork=may_fork
            )
            documents.write(self.folder / exchange.SURROUNDINGS, surroundings)
        self._write_plan(plan)
        outcome = self.outcome = sandbox.run(time_limit, self._tick)
        try:
            saved = documents.read_if_there(self.folder / exchange.RESULT)
            result = from_json(type(so_far), saved, "the replay's result") if saved else so_far
        except LastgoodError as error:
            result = replace(so_far, problem=f"lastgood's own error: {error}")
        if result.started:
            self._trained.append((result.started - _CLOCK_TICK_SECONDS, time.time()))
        elif is_later and outcome.ended_by == "exit" and not result.done:  # what an earlier fork left may be in its way
            self._may_fork, self._started_as = False, None
            return self.run(plan, so_far, time_limit)
        return replace(result, ended_by=outcome.ended_by, exit_code=outcome.exit_code)

    def why_not(self, result: ProcessResult, time_limit: float, goal: str) -> str:
        """Why the last process ended before `goal`."""
        if result.problem:
            return result.problem
        if self._is_crowded or (self.is_beside_job and result.ended_by == "memory"):
            return "it was ended to leave the running job its memory"
        if result.ended_by != "exit":
            return _ENDED_BY[result.ended_by].format(time_limit)
        if error := result.error:
            at = f" at {error.place.short}" if error.place and error.place.short else ""
            return f"the script raised {error.type}{at} before {goal}: {error.message[:200]}"
        if died := death_of(result):
            return f"{died} before {goal}"
        output = self.output().decode(errors="replace").strip() if result.exit_code else ""
        last_line = output.rpartition("\n")[2][:200]
        return f"the script ended before {goal}" + (f": {last_line}" if last_line else "")

    def lacked_network(self, result: ProcessResult) -> list[str] | None:
        """The hosts that a process which stopped short asked for. None if a network would not have helped."""
        if self.settings.replay_network or result.ended_by not in ("exit", "time"):
            return None
        has_failed_to_start = not (result.started or result.problem) and bool(result.error or result.exit_code != 0)
        return NetworkLog(self.folder).connections()[:3] or ([] if has_failed_to_start else None)

    def run_script(self, script: Path, time_limit: float, *, afresh: bool) -> Outcome | None:
        """Runs another script in the job's environment. Unless `afresh` that takes a fork; None if there is none."""
        if afresh:
            variables = {name: value for name, value in self._environment().items() if name != environment.REPLAY}
            self._open([self.command[0], str(script)], variables, is_interactive=False, may_fork=False)
        elif self._sandbox and self._sandbox.can_run_again:
            self._write_plan(ReproPlan(script=str(script)))
        else:
            return None
        assert self._sandbox
        return self._sandbox.run(time_limit, self._tick)

    def hidden_files(self) -> list[str]:
        """The files that the last process looked for, and was not shown."""
        log = self.folder / exchange.HIDDEN
        return os.fsdecode(log.read_bytes()).splitlines() if log.exists() else []

    def output(self) -> bytes:
        try:
            return (self.folder / exchange.LOG).read_bytes()[-_LOG_TAIL:]
        except OSError:
            return b""
