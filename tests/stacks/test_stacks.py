"""Other people's training loops, each healthy and with one fault planted in its data."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.stacks, pytest.mark.whole_job]

NO_TELEMETRY = {"HF_HUB_DISABLE_TELEMETRY": "1", "YOLO_OFFLINE": "true", "WANDB_MODE": "disabled", "DO_NOT_TRACK": "1"}
# By script: the family, the library that holds the failing line, and what the report must say.
FAULTS = {
    "timm_mixup": ("index_range", "timm", ["stray/0.png", "scatter"]),
    "trl_lora": ("index_range", "transformers", ["[21]", "<tool>", "resize_token_embeddings"]),
    "yolo_detect": ("index_range", "ultralytics", ["in epoch 1,", "YOLODataset[", "images/train/13.png"]),
    "pyg_graphs": ("index_range", "torch_geometric", ["[37]"]),
    "sb3_ppo": ("sampling_probability", "stable_baselines3", ["row 1 of", "as it reached the model"]),
    "detection": ("host_error", "torchvision", ["street_17.xml", "positive height and width"]),
    "pyg_molecules": ("index_range", "torch_geometric", ["TUDataset[23]"]),
    "fastai_pets": ("host_error", "PIL", ["in epoch 1,", "Datasets[17] (pets/"]),
    "monai_crops": (
        "index_range",
        "monai",
        ["Dataset[9]", 'row 4 of batch["mask"]', "scans/mask9.npy: the sample passes"],
    ),
    "webdataset_shards": ("class_target", None, ["clip101 in shard-2.tar"]),
    "keras_words": ("index_range", "keras", ["in epoch 1,", "TensorDataset[70]"]),
    "skorch_folds": ("class_target", "skorch", ["nll_loss at skorch_folds.py", "Dataset[60]"]),
    "diffusers_unet": ("index_range", "diffusers", ["TensorDataset[29]", "class_embedding has 4 rows"]),
}

# The first's fault is its environment's, and the others' optimizers are not torch's, so no update can be held back.
NOT_SKIPPED = ("sb3_ppo", "fastai_pets", "keras_words")


@pytest.fixture(autouse=True)
def _scripts(space):
    shutil.copytree(Path(__file__).with_name("scripts"), space.cwd, dirs_exist_ok=True)
    homes = {name: str(space.root) for name in ("YOLO_CONFIG_DIR", "IPYTHONDIR", "JUPYTER_RUNTIME_DIR")}
    space.env |= NO_TELEMETRY | homes | {"PATH": f"{Path(sys.executable).parent}:{space.env['PATH']}"}


def results(run):
    assert run.returncode == 0, run.stderr[-3000:]
    return [line for line in run.stdout.splitlines() if line.startswith("result ")]


@pytest.mark.parametrize("name", FAULTS)
def test_a_healthy_run_is_unchanged(space, name):
    bare, watched = space.call(sys.executable, f"{name}.py"), space.run(f"{name}.py")
    assert results(bare) and results(bare) == results(watched)
    assert "lastgood:" not in watched.stderr and space.ask("list") == []


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_in_the_data_is_named(space, name):
    family, package, phrases = FAULTS[name]
    report = space.run(f"{name}.py", "fault").stderr
    print(report[-3000:])
    report, incident = report.rpartition("lastgood: rank 0 failed")[2], space.incident()
    assert (incident["verdict"], incident["origin"], incident["family"]) == ("reproduced", "data", family)
    assert (incident["failure"].get("inner", {}).get("package"), len(incident["samples"])) == (package, 1)
    assert [phrase for phrase in [*phrases, f"(in {package}/" if package else ""] if phrase not in report] == []


@pytest.mark.parametrize("name", [name for name in FAULTS if name not in NOT_SKIPPED])
def test_it_finishes_under_skip(space, name):
    run = space.run(f"{name}.py", "fault", flags=["--on-fault", "skip", "--no-replay"])
    print(run.stderr[-3000:])
    assert results(run) and not re.search(r"\b(nan|inf)\b", "".join(results(run)))
    assert re.search("lastgood: (dropped the update of|skipped in) step", run.stderr)


@pytest.mark.parametrize("name", FAULTS)
def test_a_healthy_run_is_unchanged_under_skip(space, name):
    bare, watched = space.call(sys.executable, f"{name}.py"), space.run(f"{name}.py", flags=["--on-fault", "skip"])
    processes = 2 if name == "skorch_folds" else 1  # each says what is covered
    assert results(bare) == results(watched) and 0 < watched.stderr.count("lastgood:") <= processes


SET_UP = """import torch
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0)
features, labels = torch.rand(96, 4), torch.arange(96) % 3
model = torch.nn.Linear(4, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def fit():
    for rows, targets in DataLoader(TensorDataset(features, labels), 8):
        torch.nn.functional.cross_entropy(model(rows), targets).backward()
        optimizer.step()
    print("result", model.weight.tolist())"""


def execute(space, cells, *launcher):
    """Each cell's printed text, from a real kernel."""
    listed = [
        {"cell_type": "code", "source": cell, "metadata": {}, "outputs": [], "execution_count": None} for cell in cells
    ]
    space.write(json.dumps({"cells": listed, "metadata": {}, "nbformat": 4, "nbformat_minor": 4}), "fit.ipynb")
    command = [
        sys.executable,
        "-m",
        "nbconvert",
        "--to",
        "notebook",
        "--execute",
        "--allow-errors",
        "--stdout",
        "fit.ipynb",
    ]
    run = space.lastgood(*launcher, *command) if launcher else space.call(*command)
    ran = json.loads(run.stdout)["cells"]
    return ["".join(text for output in cell["outputs"] for text in output.get("text", [])) for cell in ran], run.stderr


def test_a_notebook_shows_the_report_under_the_cell_that_failed_and_goes_on(space):
    cells = [SET_UP, "fit()", "len(5)", "labels[61] = 3", "fit()", "labels[61] = 0", "fit()"]
    (bare, _), (shown, _) = execute(space, ["pass", *cells]), execute(space, ["%load_ext lastgood", *cells])
    print(shown[5])
    assert "nll_loss at <cell 2>:9" in shown[5] and "TensorDataset[61]" in shown[5]
    assert shown[:5] + shown[6:] == bare[:5] + bare[6:] and bare[-1].startswith("result ")
    assert (space.incident()["verdict"], space.lastgood("replay", "last").returncode) == ("reproduced", 1)
    space.assert_nothing_left()


def test_nbconvert_under_run_gets_its_report_at_the_end(space):
    _, report = execute(space, [SET_UP, "labels[61] = 3", "fit()"], "run", "--")
    assert "nll_loss at <cell 1>:9" in report and "TensorDataset[61]" in report
