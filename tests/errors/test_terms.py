"""Reports in the user's own terms: tokens, advice, and the commands that follow."""

import shutil
import sys

import pytest

from tests.support.scripts import START, run, summary

TOKENS = """
    import numpy
    ids = numpy.random.default_rng(0).integers(0, 50, 4096, dtype=numpy.uint16)
    ids[1000] = 77
    ids.tofile("train.bin")
    table = nn.Embedding(50, 3)
    optimizer = torch.optim.SGD(table.parameters(), lr=0.01)
    for first in range(0, 4000, 64):
        data = numpy.memmap("train.bin", dtype=numpy.uint16, mode="r")
        update(table(torch.from_numpy(data[first : first + 64].astype("int64")).view(4, 16)).square().mean())
"""


def test_a_token_is_found_in_its_file(space):
    _, report = run(space, TOKENS)
    incident = space.incident()
    token = incident["samples"][0]["token"]
    assert (token["value"], token["position"], token["offset"], len(token["before"])) == (77, 8, 1000, 4)
    assert f"at offset 1000 of {space.cwd}/train.bin" in report
    assert incident["epoch"] is None and "failed in step 16." in report


@pytest.mark.parametrize("contents", [True, False])
def test_a_samples_text_is_quoted_only_with_batch_contents_and_never_a_secret(space, contents):
    source = """
    labels[41] = 3
    class Reviews(Dataset):
        def __len__(self):
            return 128
        def __getitem__(self, index):
            return {"text": f"review {index} by {os.environ['API_TOKEN']}", "x": features[index], "y": labels[index]}
    for batch in DataLoader(Reviews(), 8):
        update(F.cross_entropy(model(batch["x"]), batch["y"]))
    """
    secret = {"API_TOKEN": "hunter2hunter2"}
    _, report = run(space, source, flags=[] if contents else ["--no-batch-contents"], env=secret)
    assert summary(space.incident()) == ("reproduced", "data", [41])
    listed = "".join(path.read_text() for path in space.state.rglob("quarantine.txt"))
    for text in (report, listed, space.lastgood("scan", "last", env=secret).stdout):
        assert ("review 41 by" in text, "hunter2" in text) == (contents, False)


CAUSES = {
    "fewer frames than a sample's labels need": (
        "features[41] = 9; ones = torch.ones(8, 3).long()",
        "F.ctc_loss(scores.log_softmax(1).expand(3, 8, 3), ones, ones.sum(1), 1 + (rows[:, 0] > 5) * 2)",
    ),
    "takes a mean over no elements": ("labels[40:48] = 0", "scores[targets > 0].mean()"),
    "divides 0 by 0": ("labels[40:48] = 0", "(scores[:, 0] * targets).sum() / targets.sum()"),
    "is masked too late: it is multiplied by 0": (
        "labels = labels.float(); labels[41] = torch.nan",
        "(F.mse_loss(scores[:, 0], targets, reduction='none') * ~targets.isnan()).mean()",
    ),
    "is masked too late: it is multiplied by 0 at": (
        "labels = labels.float(); labels[41] = torch.nan",
        "torch.where(targets.isnan(), 0, (scores[:, 0] - targets) ** 2).mean()",
    ),
    "A standard deviation is -2": (
        "features[41, 0] = -2",
        "-torch.distributions.Normal(scores[:, 0], rows[:, 0]).log_prob(targets).mean()",
    ),
}


@pytest.mark.parametrize("advice", CAUSES)
def test_advice_follows_from_the_recorded_values(space, advice):
    planting, loss = CAUSES[advice]
    source = f"""
    {planting}
    for rows, targets in DataLoader(Subset(Files(), range(56)), 8):
        scores = model(rows)
        update({loss})
    """
    run(space, source)
    (said,) = space.incident()["advice"]
    assert advice in said


def test_a_replay_takes_another_command_and_a_bundle_shows_what_is_intact(space):
    source = """
    import sys
    labels[41] = -1
    for rows, targets in DataLoader(Files(), 8):
        update(F.cross_entropy(model(rows), targets, ignore_index=int(sys.argv[1])))
    """
    script, _ = run(space, source, "-100")
    assert space.lastgood("replay", "last", "--", sys.executable, script, "-1").returncode == 0
    refused = space.lastgood("replay", "last", "--", "torchrun", script)
    assert refused.returncode == 125 and "without the launcher" in refused.stderr

    bundle = space.pull(space.incident()["id"])
    (bundle / "repro.py").unlink()
    (bundle / "repro.py").write_text("edited")
    assert space.lastgood("replay", bundle, "--yes").returncode == 1
    shutil.rmtree(bundle / "weights")
    shown = " ".join(space.lastgood("show", bundle).stdout.split())
    assert "Files[41]" in shown and "changed repro.py" in shown and "missing weights/step-" in shown
    assert space.lastgood("replay", bundle, "--yes").returncode == 125


def test_cwd_says_that_it_does_not_move_a_script_from_elsewhere(space):
    outside = space.root / "outside.py"
    loop = "for rows, targets in DataLoader(Files(), 8): update(F.cross_entropy(model(rows), targets))"
    outside.write_text(f"{START}labels[9] = 3\n{loop}")
    space.run(outside, flags=["--no-replay"])
    (space.root / "new").mkdir()
    assert f"--cwd does not move {outside}" in space.lastgood("replay", "last", "--cwd", space.root / "new").stderr
