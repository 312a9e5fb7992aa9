"""Awkward batches, and secrets, markup and escape codes in what a job handles."""

import json
import sys

import numpy
from safetensors.numpy import load_file

from tests.faults.training import warnings_in
from tests.support.jobs import LASTGOOD

# One forked rank for each kind of batch, so that torch is imported once.
ODD_BATCHES = """
    import functools, json, os, threading, torch
    from torch.utils.data import DataLoader

    KINDS = {
        "unpicklable": threading.Lock,
        "empty": lambda: [torch.empty(0, 3), {}, (), None],
        "sparse": lambda: torch.eye(3).to_sparse(),
        "strided": lambda: torch.arange(12.0).view(3, 4).t()[::2],
        "deep": lambda: functools.reduce(lambda inner, _: [inner], range(5000), torch.ones(1)),
        "huge": lambda: torch.zeros(10_000_000),
    }

    def train(make):
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 4)
        for x, y, _ in DataLoader([0, 1, 9], collate_fn=lambda y: (torch.randn(1, 2), torch.tensor(y), make())):
            print(model.weight.tolist(), flush=True)
            torch.nn.functional.cross_entropy(model(x), y).backward()
            model.weight.data -= model.weight.grad

    for kind, make in KINDS.items():
        if not os.fork():
            os.environ["SLURM_JOB_ID"] = kind
            try:
                train(make)
            except IndexError:
                os._exit(1)
        assert os.wait()[1] == 256
    raise SystemExit(1)
"""

SECRETS = {
    "argument": "argument-4f9a7c21",
    "assigned": "assigned-77b1e0d3",
    "variable": 'vari"able-é-90c2aa41',
    "allowed variable": "proxy-51d0c9e8",
    "printed": "printed-2ab6f370",
    "name": "name-c81e55d2",
    "shape": "hf_" + "aB3dE5gH7j" * 3,
}
LEAKY = r"""
    import os, sys, torch
    from torch.utils.data import DataLoader

    class Slides(torch.utils.data.Dataset):
        def __len__(self):
            return 12

        def __getitem__(self, index):
            name = f"<script>alert(1)</script>\x1b]0;x\x07/{index}.png?token=" + "name-c81e" + "55d2"
            return {"x": torch.ones(2), "y": 9 if index == 9 else 0, "path": name, "note": os.environ["WANDB_API_KEY"]}

    print(sys.argv, os.environ["WANDB_API_KEY"], {"password": "printed-2ab6" + "f370"}, file=sys.stderr)
    model = torch.nn.Linear(2, 4)
    for batch in DataLoader(Slides(), 4):
        try:
            torch.nn.functional.cross_entropy(model(batch["x"]), batch["y"]).backward()
        except IndexError as error:
            error.args = (f"{error} {sys.argv[2]} {os.environ['WANDB_API_KEY']!r} hf_" + ("aB3dE5" + "gH7j") * 3,)
            raise
"""


def test_awkward_batches_leave_training_alone_and_the_bundle_says_what_it_lacks(space):
    result = space.run(space.write(ODD_BATCHES), flags=["--no-replay", "--spool-budget", "64M"])
    weights = result.stdout.splitlines()
    assert result.returncode == 1 and len(set(weights)) == 3 and weights == weights[:3] * 6, result.stderr
    assert not [line for line in warnings_in(result.stderr) if "stopped recording" in line]
    lacks, tensors = {}, {}
    for path in space.state.glob("incidents/*/bundle-*/manifest.json"):
        incident = json.loads(path.read_text())["incident"]
        lacks[incident["job"]] = " ".join(incident["lacks"])
        tensors[incident["job"]] = load_file(path.parent / "batches/failing/batch-0.safetensors")
    assert [found["batch[1]"].tolist() for found in tensors.values()] == [[9]] * 6
    assert "could not be saved" in lacks["unpicklable"] and "too deeply" in lacks["deep"]
    assert "batch[2]: it is sparse" in lacks["sparse"] and "batch[2]: it is over the spool's budget" in lacks["huge"]
    assert lacks["empty"] == lacks["strided"] == ""
    assert tensors["empty"]["batch[2][0]"].shape == (0, 3)
    assert numpy.array_equal(tensors["strided"]["batch[2]"], [[0, 4, 8], [2, 6, 10]])


def test_no_file_holds_a_secret_and_text_stays_text(space):
    arguments = ["--hub-token", SECRETS["argument"], f"db.password={SECRETS['assigned']}", "--pad_token", "<padding>"]
    variables = {"WANDB_API_KEY": SECRETS["variable"], "NCCL_PROXY": f"http://me:{SECRETS['allowed variable']}@proxy"}
    result = space.call(*LASTGOOD, "run", "--", sys.executable, space.write(LEAKY), *arguments, env=variables)
    assert SECRETS["argument"] in result.stderr and SECRETS["shape"] in result.stderr  # the job's output is its own
    incident = space.incident()
    bundle = space.pull(incident["id"])
    assert (incident["verdict"], [sample["index"] for sample in incident["samples"]]) == ("reproduced", [9])
    files = [path for folder in (bundle, space.state) for path in folder.rglob("*") if path.is_file()]
    assert {"output.log", "report.html", "batch-0.json"} <= {path.name for path in files}
    leaks = [
        (kind, path) for path in files for kind, text in SECRETS.items() if text[-8:].encode() in path.read_bytes()
    ]
    assert leaks == []
    command = json.loads((bundle / "manifest.json").read_text())["recording"]["command"]
    assert command[2:] == ["--hub-token", "[hidden]", "db.password=[hidden]", "--pad_token", "<padding>"]
    page, shown = (bundle / "report.html").read_text(), space.lastgood("show", incident["id"]).stdout
    assert "&lt;script&gt;alert" in page and "<script>alert" not in page
    assert "<script>alert(1)</script>\\x1b]0;x\\x07" in shown and "\x1b" not in shown + result.stderr
