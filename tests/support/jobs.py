"""Runs real jobs and daemons from the checkout, each test in folders of its own."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

from tests import simulated_gpu

ROOT = Path(__file__).resolve().parents[2]
LASTGOOD = [sys.executable, "-m", "lastgood_daemon"]
SEARCH_PATH = os.pathsep.join(
    [*(str(ROOT / name) for name in ("client", "daemon", "protos")), *simulated_gpu.search_path()]
)


def environment():
    """For a job: this process's own, less its settings."""
    inherited = {name: value for name, value in os.environ.items() if "LASTGOOD_" not in name}
    return {**inherited, "PYTHONPATH": SEARCH_PATH, "OMP_NUM_THREADS": "1"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, what, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


def launcher(ranks=1, *options):
    if ranks == 1 and not options:
        return [sys.executable]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    return [*torchrun, "--master-addr=127.0.0.1", f"--master-port={free_port()}", *options]


def signal_all(processes, number):
    """Signals those that are still there: a helper may have left since they were listed."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def line_of(script, mark="# fails"):
    return next(number for number, line in enumerate(script.read_text().splitlines(), 1) if mark in line)


class Workspace:
    """A working folder, a state folder and a spool folder. Use the `space` fixture."""

    def __init__(self, root, spools=None, env=None):
        self.root = root
        self.cwd, self.state, self.spools = root / "cwd", root / "state", spools or root / "spools"
        self.cwd.mkdir(parents=True)
        self.spools.mkdir(exist_ok=True)
        self.env = {
            **(env or environment()),
            "XDG_CONFIG_HOME": str(root / "config"),
            "LASTGOOD_STATE_DIR": str(self.state),
            "LASTGOOD_SPOOL_DIR": str(self.spools),
            "TEST_WORKSPACE": str(root),
        }

    def write(self, text, name="train.py"):
        path = self.cwd / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    def start(self, *command, env=None, **options):
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        variables = {**self.env, **(env or {})}
        return subprocess.Popen(list(map(str, command)), cwd=self.cwd, env=variables, text=True, **options)

    def call(self, *command, env=None, input=""):
        process = self.start(*command, env=env, stdin=subprocess.PIPE)
        stdout, stderr = process.communicate(input, timeout=300)
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def lastgood(self, *arguments, **options):
        return self.call(*LASTGOOD, *arguments, **options)

    def run(self, script, *arguments, ranks=1, flags=(), **options):
        """`lastgood run` on a script."""
        return self.lastgood("run", *flags, "--", *launcher(ranks), script, *arguments, **options)

    def ask(self, *arguments, **options):
        result = self.lastgood(*arguments[:1], "--json", *arguments[1:], **options)
        assert result.stdout, result.stderr
        return json.loads(result.stdout)

    def incident(self, *flags):
        """The one incident that there must be."""
        (listed,) = self.ask("list", *flags)
        return self.ask("show", listed["id"], *flags)

    def pull(self, incident_id, *flags):
        return Path(self.ask("pull", incident_id, "--output", self.root / "pulled" / incident_id, *flags)["path"])

    @contextlib.contextmanager
    def daemon(self, *flags, env=None):
        """A standing daemon. The process has `.addresses`, `.address` and `.metrics`, a URL."""
        log = self.root / f"daemon-{time.monotonic_ns()}.log"
        with open(log, "w") as output:
            process = self.start(
                *LASTGOOD, "daemon", "--metrics", "127.0.0.1:0", *flags, env=env, stdout=output, stderr=output
            )
        try:
            wait_for(lambda: "listening on" in log.read_text() or process.poll() is not None, "the daemon")
            process.log = log
            assert process.poll() is None, log.read_text()
            process.addresses = re.search(r"listening on (.*)", log.read_text())[1].split(", ")
            process.address = process.addresses[0]
            process.metrics = re.search(r"metrics on (.*)", log.read_text())[1]
            yield process
        finally:
            process.send_signal(signal.SIGCONT)
            process.terminate()
            process.wait(30)

    def processes(self, containing="", of_replay=None):
        """The live processes that were started from this workspace; with `of_replay`, a replay's or the others."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                variables = process.environ()
                ours = variables.get("TEST_WORKSPACE") == str(self.root)
                if (
                    ours
                    and of_replay in (None, "_LASTGOOD_REPLAY" in variables)
                    and containing in " ".join(process.cmdline())
                ):
                    found.append(process)
        return found

    def assert_nothing_left(self):
        wait_for(lambda: not self.processes(), "every process to end", 20)
        assert list(self.spools.iterdir()) == []

    def close(self):
        signal_all(self.processes(), signal.SIGKILL)
