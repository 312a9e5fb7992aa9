"""A state folder that a release wrote must still list, show, pull, replay and scan."""

import json

import pytest

from tests.goldens.compare import check
from tests.goldens.observe import RELEASES, Observer, checksum, digest, said_by
from tests.goldens.scenarios import SCENARIOS

RERUNS = [pytest.param(s, command, id=f"{s.name}-{command}") for s in SCENARIOS for command in s.reruns]
pytestmark = pytest.mark.parametrize("release", RELEASES)


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.name)
def test_it_lists_shows_and_pulls(space, scenario, release):
    observer, expected = Observer(space), said_by(release, scenario)
    observer.unpack(scenario, release)
    (path,) = space.state.glob("incidents/*/bundle-*/manifest.json")
    stored, incident_id = json.loads(path.read_bytes()), expected["show"]["id"]
    shown = observer.shown(incident_id)
    check(expected["list"], observer.answer("list")["json"])
    check(expected["show"], shown["json"])
    assert any(incident_id in line for line in shown["text"])
    folder = space.pull(incident_id)
    manifest = json.loads((folder / "manifest.json").read_bytes())
    assert manifest == stored and manifest["checksum"] == checksum(manifest)
    copied = {name: digest((folder / name).read_bytes()) for name in manifest["files"]}
    assert copied == {name: entry["sha256"] for name, entry in stored["files"].items()}


def _findings(answer):
    failure = answer.get("failure") or {}
    return (
        answer.get("verdict"),
        [failure.get(key) for key in ("op", "line")],
        [(sample["index"], sample["name"]) for sample in answer["samples"]],
    )


@pytest.mark.parametrize(("scenario", "command"), RERUNS)
def test_it_runs_again(space, scenario, command, release):
    observer, expected = Observer(space), said_by(release, scenario)
    observer.unpack(scenario, release)
    found = observer.rerun(command, expected["show"]["id"])
    assert found["exit"] == 1
    assert _findings(found["json"]) == _findings(expected[command])
