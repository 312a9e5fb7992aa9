"""Spares the tests' processes their imports, which are most of a small job's time.

A Python process that has `site/` on its path asks a server for a fork, hands over its arguments, variables and open
files, and then only stands for that fork: it passes signals on, and ends as the fork does. The product is not changed,
and a replay is isolated as usual. But the fork has another pid and parent than its launcher sees, and torch is there
before the hook. A test that depends on such things is marked `whole_job`, and gets none of this.
"""

import contextlib
import py_compile
import subprocess
import sys
import tempfile
from pathlib import Path

SITE = str(Path(__file__).with_name("site"))
KINDS = ("torch", "tools")
_ROOM_FOR_VARIABLES = 64 << 10  # a fork writes its own over the server's, where /proc shows them


@contextlib.contextmanager
def servers(env):
    """Yields the variable by which processes under `env` find them."""
    with tempfile.TemporaryDirectory(prefix="warm-") as folder, contextlib.ExitStack() as running:
        # Under this name, its frames are not taken for the script's.
        program = py_compile.compile(Path(__file__).with_name("server.py"), f"{folder}/server.pyc", "<warm>")
        variables = {**env, "WARM_ROOM": "." * _ROOM_FOR_VARIABLES}
        options = {"env": variables, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
        started = [subprocess.Popen([sys.executable, program, folder, kind], **options) for kind in KINDS]
        for server in started:
            assert running.enter_context(server).stdout.readline() == b"ready\n"
        yield {"WARM_SERVERS": folder}
