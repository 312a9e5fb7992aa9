"""Starts the daemon of one `lastgood run`, replaces it if it dies or freezes, and stops it at the end.

Under `srun` each rank has a run of its own. Those of one node share a daemon, which stays until the last has left.
"""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable

from lastgood import state
from lastgood.settings import Settings
from lastgood.system import locks, processes, slurm
from lastgood_daemon.terminal import ProgressLine

_MAX_STARTS = 6
_STOP_SECONDS, _SCRAPE_SECONDS = 5, 90
_EMBEDDED = "import sys; del sys.path[0]; from lastgood_daemon.server.embedded import main; main(sys.argv[1])"


class EmbeddedDaemon:
    """The daemon that `lastgood run` starts. It does nothing if the run uses a standing one."""

    def __init__(self, settings: Settings, run: str) -> None:
        step = slurm.shared_step(os.environ)
        self._settings, self._name = settings, step or run
        self.socket = state.daemon_socket(settings.state_dir, self._name)
        self._share = locks.share(state.daemon_users(self.socket)) if step and not settings.daemon else None
        self._is_shared = step is not None
        self._process: subprocess.Popen[bytes] | None = None
        self._starts = 0
        self._was_stopped = False

    @property
    def can_start(self) -> bool:
        return not self._settings.daemon and self._starts < _MAX_STARTS

    def _is_anothers(self) -> bool:
        return self._is_shared and locks.is_held(state.daemon_lock(self.socket))

    def _is_working(self) -> bool:
        if self._process is None or self._process.poll() is not None:
            return self._is_anothers()
        stopped = processes.is_stopped(self._process.pid, processes.start_time(self._process.pid))
        frozen, self._was_stopped = stopped and self._was_stopped, stopped
        return not frozen

    def ensure_running(self) -> bool:
        """Replaces a dead or frozen daemon. Returns whether it did."""
        if not self.can_start or self._is_working():
            return False
        self.kill()
        self._starts += 1
        self._process = subprocess.Popen(
            [sys.executable, "-c", _EMBEDDED, self._name],
            env={**os.environ, **self._settings.as_environment(), "GRPC_VERBOSITY": "NONE"},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        assert self._process.stderr
        os.set_blocking(self._process.stderr.fileno(), False)
        return self._starts > 1 and not self._is_shared

    def warnings(self) -> list[str]:
        """What it has logged since the last call, without tracebacks. Its own stderr would run into the job's."""
        logged = self._process and self._process.stderr and self._process.stderr.read()
        lines = (logged or b"").decode(errors="replace").splitlines()
        return [line.removeprefix("lastgood: ") for line in lines if line.startswith("lastgood: ")]

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # a thread stuck in the GPU's driver
                self._process.wait(_STOP_SECONDS)

    def stop(self, lingers: bool, interrupted: Callable[[], bool]) -> None:
        if self._process and self._process.stdin:
            self._process.stdin.close()
        if self._share is not None:
            os.close(self._share)
            if not locks.is_free(state.daemon_users(self.socket)):
                return
        started, patience = time.monotonic(), _SCRAPE_SECONDS if lingers else _STOP_SECONDS
        with ProgressLine() as progress:
            while self._is_running() and time.monotonic() - started < patience and not interrupted():
                time.sleep(0.01)
                if lingers and time.monotonic() - started > 2:
                    progress("waiting for Prometheus to see the incident")
        if self._process:
            self._process.kill()

    def _is_running(self) -> bool:
        return bool(self._process and self._process.poll() is None) or self._is_anothers()
