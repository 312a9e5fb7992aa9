"""Runs the self-test's jobs, apart from the user's incidents, spools, daemon, archive and webhook."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from lastgood.errors import LastgoodError
from lastgood.records.incidents import Incident
from lastgood.settings import Settings
from lastgood.spool import layout
from lastgood.system import documents
from lastgood.system.environment import PACKAGE_FOLDER
from lastgood_daemon.readers.local import LocalReader

SCRIPT = PACKAGE_FOLDER / "demo" / "self_test.py"
JOB_SECONDS = 300  # with its replay

# Those of lastgood, and of a launcher or a scheduler around the self-test, which would make it part of their job.
_FOREIGN = re.compile(
    r"_?LASTGOOD_|SLURM_|OMPI_|PMIX?_|TORCHELASTIC_|MASTER_|NCCL_COMM_ID$|(\w+_)?(RANK|WORLD_SIZE)$|LOCAL_SIZE$"
)
_LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_FAMILY": "AF_INET",
    "NCCL_NET": "Socket",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",  # its port is fixed, and may be a running job's
}
_STATE = "LASTGOOD_STATE_DIR"


@dataclass(frozen=True)
class Machine:
    gpus: int
    has_guards: bool = True

    @property
    def ranks(self) -> int:
        return 1 if self.gpus == 1 else 2

    @property
    def backend(self) -> str:
        return "nccl" if self.gpus else "gloo"


@dataclass
class RankResult:
    rank: int
    digest: str
    is_finite: bool
    step_ms: list[float]


@dataclass
class JobResult:
    status: int
    ranks: list[RankResult]  # those that reached the end, in order
    log: str
    incidents: list[Incident]

    @property
    def digests(self) -> list[str]:
        return [rank.digest for rank in self.ranks]


def own_variables(inherited: Mapping[str, str]) -> dict[str, str]:
    variables = {name: value for name, value in inherited.items() if not _FOREIGN.match(name)}
    if search_path := variables.get("PYTHONPATH"):  # the jobs run in another folder
        variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, search_path.split(os.pathsep)))
    return variables | _LOOPBACK


def _end_processes(state_dir: Path) -> None:
    """Relays and daemons leave the job's process tree, so they are known by the state folder that they were given."""
    for _ in range(3):  # one may have started another meanwhile
        found = [each for each in psutil.process_iter(["environ"]) if _is_given(each.info["environ"], state_dir)]
        if not found:
            return
        for process in found:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(found, timeout=2)


def _is_given(variables: Mapping[str, str] | None, state_dir: Path) -> bool:
    return (variables or {}).get(_STATE) == str(state_dir)


@dataclass
class Jobs:
    """Runs the self-test's jobs. Each gets a folder inside `folder`, with its output and its state folder."""

    machine: Machine
    users: Settings  # only what they say about this machine is used
    folder: Path
    on_progress: Callable[[str], None] = lambda _: None
    seconds: float = JOB_SECONDS

    def bare(self, name: str, *arguments: str) -> JobResult:
        return self._run(name, [], arguments)

    def watched(self, name: str, *arguments: str, flags: tuple[str, ...] = ()) -> JobResult:
        return self._run(name, [sys.executable, "-m", "lastgood_daemon", "run", *flags, "--"], arguments)

    def _run(self, name: str, watcher: list[str], arguments: tuple[str, ...]) -> JobResult:
        self.on_progress(f"running the job '{name}'")
        command = [*watcher, sys.executable, str(SCRIPT), self.machine.backend, str(self.machine.ranks), *arguments]
        folder = self.folder / name
        (folder / "tmp").mkdir(parents=True)
        # A run takes up the spools that killed jobs have left. The user's must not end in a state folder of ours.
        with tempfile.TemporaryDirectory(prefix="lastgood-self-test-", dir=layout.choose(self.users, 1)[0]) as spools:
            settings = Settings(
                state_dir=folder / "state",
                spool_dir=Path(spools),
                spool_budget=self.users.spool_budget,
                isolation=self.users.isolation,
                termination_log=folder / "termination.log",
            )
            status = self._wait_for(command, folder, settings)
        output, log = ((folder / part).read_text(errors="replace") for part in ("stdout.log", "stderr.log"))
        printed = re.findall(r"^result (.*)", output, re.MULTILINE)
        ranks = sorted((documents.parse(RankResult, line, "a rank's result") for line in printed), key=lambda r: r.rank)
        reader = LocalReader(settings)
        return JobResult(status, ranks, log, [reader.open(each.id).incident for each in reader.summaries()])

    def _wait_for(self, command: list[str], folder: Path, settings: Settings) -> int:
        variables = {**own_variables(os.environ), **settings.as_environment(), "TMPDIR": str(folder / "tmp")}
        with open(folder / "stdout.log", "wb") as out, open(folder / "stderr.log", "wb") as err:
            try:
                job = subprocess.Popen(
                    command, cwd=folder, env=variables, stdin=subprocess.DEVNULL, stdout=out, stderr=err
                )
                return job.wait(self.seconds)
            except subprocess.TimeoutExpired:
                raise LastgoodError(f"the job '{folder.name}' did not end within {self.seconds:g} s") from None
            finally:
                _end_processes(settings.state_dir)
