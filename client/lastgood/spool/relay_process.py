"""Starts a spool's relay."""

import os
import subprocess
import sys
from pathlib import Path

from lastgood import environment, locks
from lastgood.spool import layout

# The working folder stays off the path, where a user's own grpc.py or random.py would shadow ours.
_PROGRAM = "import sys; sys.path[0] = sys.argv[1]; from lastgood.relay.main import main; main(*sys.argv[2:])"


def start_relay(spool: Path) -> "subprocess.Popen[bytes] | None":
    """None if the spool has a relay already. The process forks at once, so it is nobody's child for long."""
    lock = locks.acquire(spool / layout.RELAY_LOCK)
    if lock is None:
        return None
    python = os.environ.get(environment.PYTHON, sys.executable)
    package_parent = Path(environment.__file__).parent.parent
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
