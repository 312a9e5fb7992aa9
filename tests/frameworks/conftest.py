import shutil
from pathlib import Path

import pytest

from tests.support.jobs import line_of


class Stack:
    """Runs the scripts beside this file in a workspace."""

    def __init__(self, space):
        self.space = space
        shutil.copytree(Path(__file__).with_name("scripts"), space.cwd, dirs_exist_ok=True)

    def assert_unharmed(self, *command):
        """The same weights on every rank with and without lastgood, which stays silent."""
        bare, watched = self.space.call(*command), self.space.lastgood("run", "--", *command)
        assert bare.returncode == 0, bare.stderr
        assert watched.returncode == 0, watched.stderr
        results = [
            sorted(line for line in run.stdout.splitlines() if line.startswith("result ")) for run in (bare, watched)
        ]
        assert results[0] and results[0] == results[1]
        assert "lastgood:" not in watched.stderr
        assert self.space.ask("list") == []

    def fail(self, *command):
        result = self.space.lastgood("run", "--", *command)
        assert result.returncode != 0
        print(result.stderr[-3000:])
        return self.space.incident()

    def assert_names(self, incident, script, *, rank=0, sample, mark="# fails"):
        failure = incident["failure"] or {}
        assert (incident["verdict"], incident["origin"], incident["rank"]) == ("reproduced", "data", rank)
        assert (Path(failure["file"]).name, failure["line"]) == (script, line_of(self.space.cwd / script, mark))
        assert [found["index"] for found in incident["samples"]] == [sample]
        assert incident["replay"]["differences"] == []


@pytest.fixture
def stack(space):
    return Stack(space)
