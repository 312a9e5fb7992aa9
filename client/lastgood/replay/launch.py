"""Starts one replay process in isolation, and reads what it left."""

import os
import signal
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from lastgood.errors import LastgoodError
from lastgood.isolation.network_log import NetworkLog
from lastgood.isolation.process import Outcome, run_isolated
from lastgood.records.codec import from_json
from lastgood.records.replays import ConfirmPlan, Plan, ProcessResult, Progress
from lastgood.records.start import Surroundings
from lastgood.replay import exchange
from lastgood.settings import Settings
from lastgood.system import documents, environment
from lastgood.system.processes import FATAL_SIGNALS, memory_limit

Result = TypeVar("Result", bound=ProcessResult)
_LAUNCHERS_OWN = (
    "TORCHELASTIC_ERROR_FILE",
    "TORCHELASTIC_USE_AGENT_STORE",
    "TORCHELASTIC_SIGNALS_TO_HANDLE",
    environment.RUN,
)
_MEMORY_SHARE = 0.8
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
    outcome: Outcome | None = field(default=None, init=False)
    _shown: str | None = field(default=None, init=False)

    @property
    def _visible_gpu(self) -> str:
        if self.device == "cpu":
            return ""
        return self.gpu or self.variables.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]

    def _environment(self, eager: bool) -> dict[str, str]:
        variables = {name: value for name, value in self.variables.items() if name not in _LAUNCHERS_OWN}
        variables |= {environment.REPLAY: str(self.folder), "CUDA_LAUNCH_BLOCKING": "1", "PYTHONUNBUFFERED": "1"}
        variables["CUDA_VISIBLE_DEVICES"] = self._visible_gpu
        if eager:
            variables |= {"TORCHDYNAMO_DISABLE": "1", "TORCH_COMPILE_DISABLE": "1"}
        return environment.with_boot_folder(variables)

    def _tick(self) -> bool:
        progress = documents.load(Progress, self.folder / exchange.PROGRESS)
        if progress and progress.message != self._shown:
            self._shown = progress.message
            self.on_progress(progress.message)
        return self.goes_on()

    def _isolated(self, command: list[str], variables: dict[str, str], time_limit: float | None) -> Outcome:
        """With no time limit the process is interactive."""
        self.outcome = run_isolated(
            command,
            cwd=self.cwd,
            env=variables,
            exchange=self.folder,
            time_limit=time_limit,
            log=None if time_limit is None else self.folder / exchange.LOG,
            memory_limit=self.settings.replay_memory_limit or int(_MEMORY_SHARE * memory_limit()),
            network=self.settings.replay_network,
            mode=self.settings.isolation,
            on_tick=self._tick,
        )
        return self.outcome

    def run(self, plan: Plan, so_far: Result, time_limit: float | None) -> Result:
        """`so_far` stands if the process saves nothing. Raises OSError if the command cannot be started."""
        for name in (exchange.RESULT, exchange.PROGRESS, exchange.HIDDEN):
            (self.folder / name).unlink(missing_ok=True)
        NetworkLog(self.folder).clear()
        documents.write(self.folder / exchange.PLAN, replace(plan, device=self.device, visible_gpu=self._visible_gpu))
        hidden = None if plan.sees_checkpoints else self.surroundings.hidden
        own = [str(self.folder), *filter(None, [plan.bundle])]
        surroundings = replace(self.surroundings, hidden=hidden, shown=[*own, *map(os.path.realpath, own)])
        documents.write(self.folder / exchange.SURROUNDINGS, surroundings)
        eager = not isinstance(plan, ConfirmPlan) or plan.pdb is not None or plan.coasts
        outcome = self._isolated(self.command, self._environment(eager), time_limit)
        try:
            saved = documents.read_if_there(self.folder / exchange.RESULT)
            result = from_json(type(so_far), saved, "the replay's result") if saved else so_far
        except LastgoodError as error:
            result = replace(so_far, problem=f"lastgood's own error: {error}")
        return replace(result, ended_by=outcome.ended_by, exit_code=outcome.exit_code)

    def why_not(self, result: ProcessResult, time_limit: float, goal: str) -> str:
        """Why the last process ended before `goal`."""
        if result.problem:
            return result.problem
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
        """For a process that stopped short: the hosts that it asked for. None if a network would not have helped."""
        if self.settings.replay_network or result.ended_by not in ("exit", "time"):
            return None
        has_failed_to_start = not (result.started or result.problem) and bool(result.error or result.exit_code != 0)
        return NetworkLog(self.folder).connections()[:3] or ([] if has_failed_to_start else None)

    def run_script(self, script: Path, time_limit: float) -> Outcome:
        variables = self._environment(eager=False)
        del variables[environment.REPLAY]
        return self._isolated([self.command[0], str(script)], variables, time_limit)

    def hidden_files(self) -> list[str]:
        """Those that the last process looked for, and was not shown."""
        log = self.folder / exchange.HIDDEN
        return os.fsdecode(log.read_bytes()).splitlines() if log.exists() else []

    def output(self) -> bytes:
        try:
            return (self.folder / exchange.LOG).read_bytes()[-_LOG_TAIL:]
        except OSError:
            return b""
