import functools
import os
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import pytest

import lastgood
from lastgood.isolation.process import MODES, Outcome, available_modes, run_isolated

modes_here = functools.cache(available_modes)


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
        search_path = f"{site}:{Path(lastgood.__file__).parents[1]}"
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
