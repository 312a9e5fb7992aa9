"""`lastgood replay`, on one recorded fault."""

import json
import shutil
import sys

import pytest

from lastgood.bundle.manifest import checksum, file_digest
from tests.support.jobs import Workspace, line_of

SCRIPT = """
import os, torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset
open("log.txt", "w").close()
torch.manual_seed(0)
labels = torch.arange(64) % 3
labels[41] = 3
model = torch.nn.Linear(4, 3)
for rows, targets in DataLoader(TensorDataset(torch.rand(64, 4), labels), 8):
    F.cross_entropy(model(rows), targets).backward()  # fails
"""


@pytest.fixture(scope="module")
def recorded(tmp_path_factory, warm_environment):
    space = Workspace(tmp_path_factory.mktemp("recorded"), env=warm_environment)
    assert space.run(space.write(SCRIPT)).returncode == 1
    space.id = space.incident()["id"]
    yield space
    space.close()


def replay(space, *flags, change=("", ""), **options):
    space.write(SCRIPT.replace(*change))
    return space.lastgood("replay", space.id, *flags, **options)


def test_a_fix_to_the_dataset_alone_leaves_the_recorded_batch_failing_and_touches_no_file(recorded):
    log = recorded.write("kept", "log.txt")
    result = replay(recorded, "--json", "--device", "cpu", "--isolation", "redirect", change=("[41] = 3", "[41] = 2"))
    incident = json.loads(result.stdout)
    assert (result.returncode, incident["verdict"], log.read_text()) == (1, "reproduced", "kept")
    assert (incident["replay"]["device"], incident["replay"]["isolation"][:8]) == ("cpu", "redirect")


def test_refetch_shows_that_the_dataset_is_fixed(recorded):
    assert replay(recorded, "--refetch", change=("[41] = 3", "[41] = 2")).returncode == 0


def test_a_wider_layer_in_another_checkout_passes(recorded):
    recorded.write(SCRIPT.replace("Linear(4, 3)", "Linear(4, 4)"), "fixed/train.py")
    result = replay(recorded, "--cwd", "fixed")
    assert result.returncode == 0
    assert "weight is now [4, 4], was [3, 4]: not restored" in result.stdout


def test_a_script_that_cannot_start_gives_125_and_its_error(recorded):
    result = replay(recorded, "--json", change=("torch.manual_seed(0)", "{}['seed']"))
    reason = json.loads(result.stdout)["replay"]["reason"]
    assert (result.returncode, reason) == (
        125,
        "the script raised KeyError at train.py:5 before the recorded step: 'seed'",
    )


def test_pdb_stops_in_the_users_frame(recorded):
    result = replay(recorded, "--pdb", input="p targets.tolist()\ncontinue\n")
    assert f"train.py({line_of(recorded.cwd / 'train.py')})" in result.stdout
    assert ("[1, 3, 0, 1, 2, 0, 1, 2]" in result.stdout, result.returncode) == (True, 1)
    assert "Reproduced" in result.stdout + result.stderr


def test_a_bundle_from_elsewhere_asks_first(recorded, space):
    recorded.write(SCRIPT)
    bundle = recorded.pull(recorded.id)
    refused = space.lastgood("replay", bundle, input="n\n")
    assert (refused.returncode, "Run it? [y/N]" in refused.stderr) == (125, True)
    assert space.lastgood("replay", bundle, input="y\n").returncode == 1
    (repro,) = bundle.rglob("repro.py")
    assert "Target 3 is out of bounds" in space.call(sys.executable, repro).stderr


def no_shapes(folder, manifest):
    for name in (name for name in manifest["files"] if name.startswith("batches/") and name.endswith(".json")):
        (folder / name).write_text('{"tensors": [{"name": "batch[0]", "shape": "wide"}]}')
        manifest["files"][name] = {"size": (folder / name).stat().st_size, "sha256": file_digest(folder / name)}


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (no_shapes, "has no valid tensors.shape"),
        (lambda _, manifest: manifest["recording"].update(device=7), "has no valid device"),
        (lambda _, manifest: manifest["recording"].pop("command"), "its recording lacks 'command'"),
    ],
    ids=["header", "device", "command"],
)
def test_a_damaged_bundle_is_not_replayed(recorded, space, damage, complaint):
    recorded.write(SCRIPT)
    (original,) = recorded.state.rglob("bundle-*")
    folder = shutil.copytree(original, space.cwd / "damaged")
    manifest = json.loads((folder / "manifest.json").read_text())
    damage(folder, manifest)
    (folder / "manifest.json").write_text(json.dumps({**manifest, "checksum": checksum(manifest)}))
    result = space.lastgood("replay", folder, "--yes", "--json")
    assert (result.returncode, complaint in result.stdout + result.stderr) == (125, True)
