import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.jobs import ROOT, line_of


def test_the_digits_example_names_the_mislabelled_digit(space):
    script = ROOT / "examples/digits.py"
    assert space.run(script, ranks=2).returncode == 1
    incident = space.incident()
    assert (incident["family"], incident["verdict"], incident["origin"]) == ("class_target", "reproduced", "data")
    assert (incident["failure"]["line"], incident["failure"]["values"]) == (line_of(script, "cross_entropy"), [10])
    assert [sample["through"][-1]["index"] for sample in incident["samples"]] == [1025]


@pytest.mark.parametrize(("name", "origin", "samples"), [("blank_scan", "data", [203]), ("diverging", "model", [])])
def test_the_examples_that_go_nan_have_the_origin_that_the_guide_gives(space, name, origin, samples):
    assert space.run(ROOT / f"examples/{name}.py").returncode == 0
    incident = space.incident()
    assert (incident["family"], incident["verdict"], incident["origin"]) == ("non_finite", "reproduced", origin)
    assert [sample["index"] for sample in incident["samples"]] == samples


def check_demo(result):
    assert result.returncode == 0, result.stderr
    report = result.stderr[result.stderr.rindex("lastgood: rank") :]
    assert "failed in epoch 56" in report and "Reproduced" in report
    assert "slides/0011.png" in report and "random_gamma at train_cells.py" in report


def test_the_demo_fails_in_epoch_56_and_is_diagnosed(space):
    check_demo(space.lastgood("demo"))
    space.assert_nothing_left()
    assert list(space.cwd.iterdir()) == []


@pytest.mark.install
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_works_when_installed(space, source):
    """Only lastgood itself is installed; its dependencies are borrowed from this environment."""
    environment = space.root / "venv"
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", space.root / "dist", ROOT], check=True)
    package = next((space.root / "dist").glob("*.whl")) if source == "wheel" else f"git+file://{ROOT}"
    subprocess.run([environment / "bin/pip", "install", "--no-deps", package], check=True)
    (site,) = environment.glob("lib/python*/site-packages")
    Path(site, "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    check_demo(space.call(environment / "bin/lastgood", "demo", env={"PYTHONPATH": ""}))
    assert space.incident()["failure"]["file"].startswith(str(site))
    assert (space.pull(space.incident()["id"]) / "report.html").is_file(), "the templates are installed too"
