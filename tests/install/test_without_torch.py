"""The install for a daemon or an on-call laptop, made as deploy/requirements.txt says, in a fresh environment."""

import json
import subprocess
import sys

import pytest

from lastgood.bundle.manifest import Bundle
from tests.goldens.observe import RELEASES, Observer
from tests.goldens.scenarios import LOGS, SCENARIOS
from tests.support import jobs
from tests.support.jobs import ROOT

REQUIREMENTS = ROOT / "deploy/requirements.txt"
(TOKENS,) = (scenario for scenario in SCENARIOS if scenario.name == "tokens")
install = pytest.mark.install


def test_the_requirements_are_the_packages_dependencies_without_torch():
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = [line for line in REQUIREMENTS.read_text().splitlines() if not line.startswith("#")]
    assert listed == [need for need in project["dependencies"] if not need.startswith("torch>")]


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    pip = ["env", "-u", "PYTHONPATH", folder / "bin/pip", "install", "-q"]
    subprocess.run([*pip, "-r", REQUIREMENTS], check=True)
    subprocess.run([*pip, "--no-deps", ROOT], check=True)
    assert list(folder.glob("lib/python*/site-packages/torch*")) == []
    return folder / "bin"


@pytest.fixture
def laptop(space, programs, monkeypatch):
    """Its `lastgood` is the installed one, and its state folder holds an incident from another machine."""
    monkeypatch.setattr(jobs, "LASTGOOD", [programs / "lastgood"])
    space.env["PYTHONPATH"] = ""
    Observer(space).unpack(TOKENS, RELEASES[-1])
    return space


@install
def test_a_daemon_serves_and_on_call_reads(laptop):
    with laptop.daemon() as daemon:
        remote = "--daemon", daemon.address
        found = laptop.incident(*remote)
        assert found["verdict"] == "reproduced" and "Reproduced" in laptop.lastgood("show", "last", *remote).stdout
        assert Bundle.open(laptop.pull(found["id"], *remote)).verify().id == found["id"]
        assert laptop.lastgood("status", *remote).returncode == 0
        doctor = laptop.lastgood("doctor", "--json", *remote)
    rows = {row["check"]: row for row in json.loads(doctor.stdout)}
    assert (doctor.returncode, rows["daemon"]["status"], rows["torch"]["status"]) == (0, "ok", "limited")
    assert "No module named 'torch'" in rows["torch"]["detail"]
    assert any(laptop.ask("explain", laptop.write(log, "crash.log"))["is_assert"] for log in LOGS.values())


@install
@pytest.mark.parametrize(
    ("arguments", "status"),
    [("replay last --yes", 125), ("scan last --yes", 125), ("demo", 1), ("doctor --self-test", 1)],
)
def test_what_needs_torch_says_so(laptop, arguments, status):
    result = laptop.lastgood(*arguments.split())
    said = " ".join((result.stdout + result.stderr).split())
    print(result.stdout, result.stderr)
    assert result.returncode == status and ("No module named 'torch'" in said or "needs torch" in said)


@install
def test_it_watches_and_replays_a_job_whose_own_python_has_torch(laptop):
    script = laptop.write(TOKENS.script)
    assert laptop.run(script, flags=["--job", "own"]).returncode == 1
    assert laptop.ask("show", "--job", "own")["verdict"] == "reproduced"
    assert laptop.ask("replay", "last")["verdict"] == "reproduced"
