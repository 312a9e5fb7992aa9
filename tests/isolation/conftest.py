import contextlib
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import pytest

import lastgood
from lastgood.isolation.process import MODES, Outcome, probe, run_isolated
from tests.support import old_kernel
from tests.support.jobs import SEARCH_PATH


@functools.cache
def modes_here():
    modes = []
    for mode in MODES:
        with contextlib.suppress(OSError):
            modes += [mode] if probe(mode).exit_code == 0 else []
    return modes


class Sandbox:
    """A user's project with a few files, and the means to run a script on it."""

    def __init__(self, root: Path, mode: str) -> None:
        self.root, self.mode = root, mode
        self.cwd, self.exchange, self.tmp, site = (root / name for name in ("project", "exchange", "tmp", "site"))
        for folder in (self.cwd / "output" / "old", self.exchange, self.tmp, site):
            folder.mkdir(parents=True)
        (self.cwd / "output" / "old" / "best.pt").write_text("weights")
        (self.cwd / "output" / "notes.txt").write_text("notes")
        (self.cwd / "train.log").write_text("epoch 55\n")
        (self.cwd / "latest").symlink_to("output/old")
        (site / "sitecustomize.py").write_text("from lastgood.isolation.inside import enter\nenter()\n")
        self.log = root / "log"
        search_path = f"{site}:{SEARCH_PATH}"
        self.env = {**os.environ, "PYTHONPATH": search_path, "TMPDIR": str(self.tmp), "SANDBOX": str(root)}

    def write(self, source: str) -> list[str]:
        (self.root / "script.py").write_text(textwrap.dedent(source))
        return [sys.executable, str(self.root / "script.py")]

    def run(self, script: str | list[str], **options: Any) -> Outcome:
        """Also checks that the run left no trace."""
        command = self.write(script) if isinstance(script, str) else script
        before = self.files()
        defaults = {"time_limit": 120, "log": self.log, "mode": self.mode}
        try:
            return run_isolated(command, cwd=self.cwd, env=self.env, exchange=self.exchange, **defaults | options)
        finally:
            assert self.files() == before
            assert self.processes() == []

    def output(self, script: str | list[str], **options: Any) -> str:
        outcome = self.run(script, **options)
        assert (outcome.ended_by, outcome.exit_code) == ("exit", 0), self.log.read_text()
        return self.log.read_text()

    def files(self) -> dict[Path, tuple[int, int, bytes]]:
        return {
            path: (path.lstat().st_mode, path.lstat().st_mtime_ns, path.read_bytes() if path.is_file() else b"")
            for path in [*self.cwd.rglob("*"), *self.tmp.rglob("*")]
        }

    def processes(self) -> list[int]:
        everyone = psutil.process_iter(["environ"])
        return [each.pid for each in everyone if (each.info["environ"] or {}).get("SANDBOX") == str(self.root)]


@pytest.fixture(params=MODES)
def sandbox(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Iterator[Sandbox]:
    if request.param not in modes_here():
        pytest.skip(f"{request.param} isolation is not available here")
    # Not tmp_path: a Unix socket's path must be short, and another user must be able to get here.
    with tempfile.TemporaryDirectory() as root:
        box = Sandbox(Path(root).resolve(), request.param)
        monkeypatch.setattr(tempfile, "tempdir", str(box.tmp))  # so that leftover scratch shows as a change
        yield box


PYTHON = "/usr/bin/python3"  # the test's own may be in root's home
USER = 54321
AS_USER = f"setpriv --reuid {USER} --regid {USER} --groups {USER + 1}"
CALLER = """
import json, os, pathlib, sys
from lastgood.isolation.process import run_isolated
root = pathlib.Path(os.environ["SANDBOX"])
try:
    outcome = vars(run_isolated(
        [sys.executable, str(root / "script.py")], cwd=root / "project", env=os.environ, exchange=root / "exchange",
        time_limit=60, log=root / "log", mode=os.environ["MODE"],
    ))
except OSError as error:
    outcome = {"refused": error.strerror}
print(json.dumps(outcome))
"""


@pytest.fixture
def run_as_user(sandbox):
    """Runs a script in isolation as an ordinary user, on a kernel that `lacks` some of `support.old_kernel`'s parts."""
    is_new = "import sys; sys.exit(sys.version_info < (3, 10))"
    if os.geteuid() or not os.path.exists(PYTHON) or subprocess.call([PYTHON, "-c", is_new]):
        pytest.skip("needs root, and a system Python of 3.10 or later")
    if subprocess.call(f"unshare --mount {AS_USER} unshare -Urm true", shell=True):
        pytest.skip("ordinary users have no namespaces here")
    source, package = Path(lastgood.__file__).parent, sandbox.root / "site" / "lastgood"
    shutil.copytree(source, package, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(old_kernel.__file__, sandbox.root)
    for path in [sandbox.root, *sandbox.root.rglob("*")]:
        os.lchown(path, USER, USER)

    def run(script, mounts=":", afterwards=":", become=AS_USER, mode="auto", lacks=(), changes_files=False):
        sandbox.write(script)
        before = sandbox.files()
        python = f"{become} {PYTHON} ../old_kernel.py {','.join(lacks) or 'nothing'} {PYTHON}"
        command = ["unshare", "--mount", "sh", "-ec", f'{mounts}; {python} -c "$0"; {afterwards}', CALLER]
        env = {**sandbox.env, "MODE": mode}
        result = subprocess.run(command, cwd=sandbox.cwd, env=env, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stderr
        assert (sandbox.files() != before) == changes_files
        assert sandbox.processes() == []
        return json.loads(result.stdout), sandbox.log.read_text()

    return run
