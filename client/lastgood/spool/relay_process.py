"""Starts a spool's relay, and tells whether it still works."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from lastgood.records.spool import RelayProcess
from lastgood.spool import layout
from lastgood.system import documents, environment, locks, processes

_DYING_SECONDS = 0.5

# The working folder stays off the path, where a user's own grpc.py or random.py would shadow ours.
_PROGRAM = (
    "import sys; sys.path[0] = sys.argv[1]; from lastgood.spool.relay_process import detach; detach(sys.argv[2]); "
    "from lastgood.relay.main import main; main(sys.argv[2])"
)


def detach(spool: str) -> None:
    """The relay's first act, before its slow imports."""
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        # A scheduler signals every process of the job. The relay leaves by itself, once its rank has.
        signal.signal(number, lambda *_: None)
    if os.fork():
        os._exit(0)  # launchers that end a rank's whole process tree must not find the relay in it
    with contextlib.suppress(OSError):
        identity = RelayProcess(pid=os.getpid(), started=processes.start_time(os.getpid()))
        documents.write(Path(spool) / layout.RELAY_PROCESS, identity)


class FrozenWatch:
    """Kills a relay that is found stopped twice in a row. Once is not enough: a suspended job resumes piecemeal."""

    def __init__(self, spool: Path) -> None:
        self._path = spool / layout.RELAY_PROCESS
        self._was_stopped = False

    def look(self) -> None:
        relay = documents.load(RelayProcess, self._path)
        stopped = relay is not None and processes.is_stopped(relay.pid, relay.started)
        if relay and stopped and self._was_stopped:
            with contextlib.suppress(OSError):
                os.kill(relay.pid, signal.SIGKILL)
        self._was_stopped = stopped


def has_relay(spool: Path) -> bool:
    """A killed relay's lock outlives it by the moment that its threads take to die."""
    relay = documents.load(RelayProcess, spool / layout.RELAY_PROCESS)
    is_dead = relay is not None and not processes.is_alive(relay.pid, relay.started)
    deadline = time.monotonic() + (_DYING_SECONDS if is_dead else 0)
    while (held := locks.is_held(spool / layout.RELAY_LOCK)) and time.monotonic() < deadline:
        time.sleep(0.005)
    return held


def start_relay(spool: Path) -> "subprocess.Popen[bytes] | None":
    """Starts a relay, unless the spool has one. The process forks at once, so it is nobody's child for long."""
    lock = locks.acquire(spool / layout.RELAY_LOCK)
    if lock is None:
        return None
    python = os.environ.get(environment.PYTHON, sys.executable)
    package_parent = environment.PACKAGE_FOLDER.parent
    search_path = [os.path.abspath(part) for part in os.environ.get("PYTHONPATH", "").split(os.pathsep) if part]
    own_path = os.pathsep.join(search_path) if python == sys.executable else ""
    try:
        with open(spool / layout.RELAY_LOG, "ab") as log:
            return subprocess.Popen(
                [python, "-c", _PROGRAM, str(package_parent), str(spool)],
                env={**os.environ, "PYTHONPATH": own_path, "GRPC_ENABLE_FORK_SUPPORT": "0", "GRPC_VERBOSITY": "NONE"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                pass_fds=[lock],
                start_new_session=True,
            )
    finally:
        os.close(lock)
