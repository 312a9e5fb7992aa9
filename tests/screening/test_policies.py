"""`--on-fault`, the quarantine and `lastgood scan`, on real jobs."""

import json
import re

import pytest
from safetensors.numpy import load_file

from lastgood import quarantine_file
from lastgood.batches import quarantine
from tests.support.jobs import launcher
from tests.support.scripts import listed_in

SCRIPT = """
    import os, random, sys
    import torch, torch.distributed as dist, torch.nn.functional as F
    from torch import nn
    from torch.utils.data import DataLoader, Dataset, DistributedSampler

    torch.multiprocessing.set_start_method("fork")

    class Tiles(Dataset):
        def __init__(self, count, wrong, blank=(), lost=(), risky=()):
            self.count, self.wrong, self.blank, self.lost, self.risky = count, wrong, blank, lost, risky
            self.paths = [f"tiles/{index}.png" for index in range(count)]

        def __len__(self):
            return self.count

        def __getitem__(self, index):
            if index in self.lost:
                raise FileNotFoundError(self.paths[index])
            tile = torch.arange(6.0) * (index not in self.blank) * (index not in self.risky or random.random() > 0.1)
            return {"tile": tile / tile.std(), "label": 7 if index in self.wrong else index % 3, "index": index}

    ranks, scanned = int(os.environ.get("WORLD_SIZE", 1)), "scanned" in sys.argv
    data = Tiles(int(os.environ.get("COUNT", 48)), {29, 40}, {35}, *(({12}, {20}) if scanned else ()))
    model = nn.Linear(6, 3)
    if ranks > 1:
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    sampler = DistributedSampler(data, shuffle=False) if ranks > 1 else None
    loader = DataLoader(data, batch_size=4, sampler=sampler, num_workers=ranks - 1)
    validation = DataLoader(Tiles(10, {9} if scanned else ()), batch_size=4)
    seen = set()
    try:
        for epoch in range(2):
            open("log.txt", "w").close()
            for batch in loader:
                assert len(batch["label"]) == 4 or "COUNT" in os.environ
                seen.update(batch["index"].tolist())
                F.cross_entropy(model(batch["tile"]), batch["label"]).backward()
            for batch in validation if epoch else ():
                with torch.no_grad():
                    F.cross_entropy(model(batch["tile"]), batch["label"])
    finally:
        finite = all(p.grad.isfinite().all() for p in model.parameters())
        print(f"finite {finite}, bad samples seen {sorted(seen & {29, 35, 40})}\\n", end="")
"""


def test_stop_raises_before_the_op_and_the_batch_is_still_diagnosed(space):
    result = space.run(space.write(SCRIPT), flags=["--on-fault", "stop"])
    assert (result.returncode, result.stdout) == (1, "finite True, bad samples seen [29]\n")
    assert re.search(
        r'BadBatchError: .* samples \[29\]: batch\["label"\] is outside \[0, 2\] or -100 .*: 7', result.stderr
    )
    incident = space.incident()
    assert (incident["family"], incident["verdict"]) == ("class_target", "reproduced")
    assert [sample["name"] for sample in incident["samples"]] == ["tiles/29.png"]
    assert (space.pull(incident["id"]) / "quarantine.txt").read_text().splitlines()[1].startswith("29  # tiles/29.png")

    found = space.lastgood("scan", incident["id"], "--json")
    assert (found.returncode, [sample["index"] for sample in json.loads(found.stdout)["samples"]]) == (1, [29, 40])


def test_skip_keeps_two_ranks_in_step_and_a_later_run_leaves_the_samples_out(space):
    script, listed = space.write(SCRIPT), space.cwd / "bad.txt"
    result = space.run(script, ranks=2, flags=["--on-fault", "skip", "--quarantine", listed])
    seen = sorted(result.stdout.splitlines())  # each gets as far as its op once, and is then replaced at the loader
    assert seen == ["finite True, bad samples seen [29, 35]", "finite True, bad samples seen [40]"], result.stderr
    assert (result.returncode, result.stderr.count("lastgood: skipped"), result.stderr.count("lastgood: dropped")) == (
        0,
        3,
        1,
    )
    assert list(listed_in(listed).values()) == [{29, 35, 40}]

    later = space.run(script, flags=["--quarantine", listed])
    assert (later.returncode, later.stdout) == (0, "finite True, bad samples seen []\n")
    assert "leaving out 3 quarantined samples of Tiles" in later.stderr and "skipped" not in later.stderr
    assert len(space.ask("list")) == 1

    flags = ["--quarantine", listed, "--on-fault", "skip", "--skip-budget", "2", "--no-replay"]
    changed = space.run(script, flags=flags, env={"COUNT": "50"})
    assert "which has changed" in changed.stderr
    assert changed.returncode == 1 and "3 different samples, over the budget of 2" in changed.stderr


@pytest.mark.parametrize("options", ["", ", num_workers=1, persistent_workers=True"])
def test_skip_and_the_quarantine_work_on_a_loader_that_no_variable_holds(space, options):
    script = space.write(SCRIPT.replace("in loader:", f"in DataLoader(data, batch_size=4{options}):"))
    for flags, seen in ((["--on-fault", "skip", "--no-replay"], [29, 35]), ([], [])):
        result = space.run(script, flags=[*flags, "--quarantine", space.cwd / "bad.txt"])
        assert (result.returncode, result.stdout) == (0, f"finite True, bad samples seen {seen}\n"), result.stderr


SAMPLERS = """
    import numpy, torch
    from torch.utils.data import DataLoader, Dataset

    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], 0.1)  # so these passes are expected to train

    class Numbers(Dataset):
        def __init__(self):
            self.names = list("abcdef")

        def __len__(self):
            return 6

        def __getitem__(self, key):
            return torch.as_tensor(key)

    def show(name, **options):
        batches = list(DataLoader(Numbers(), **options))
        print(name, [list(batch.shape) for batch in batches], any((batch == 4).any() for batch in batches))

    for kind in (list, tuple, numpy.array, torch.tensor):
        show("batched", batch_sampler=[kind([0, 1, 2]), kind([3, 5]), kind([4])])
    show("batched", batch_sampler=[range(3), range(3, 5), range(5, 6)])
    for kind in (list, numpy.array, torch.tensor):
        show("whole", sampler=[kind([0, 4, 2])], batch_size=None)
    show("single", sampler=numpy.array([3, 4]), batch_size=None)
    print([batch.tolist() for batch in DataLoader(Numbers(), batch_sampler=[[3, 4], [4], [4, 5]])])
    show("keyed", batch_sampler=[[(0, 4), (1, 4)]])
    show("keyed", sampler=[(0, 4)], batch_size=None)
"""


def test_the_quarantine_takes_any_container_of_indices_and_leaves_other_keys_alone(space):
    class Numbers(list):
        def __init__(self, numbers):
            super().__init__(numbers)
            self.names = list("abcdef")

    quarantine_file.add(
        listed := space.cwd / "bad.txt",
        quarantine.identify(Numbers(range(6))),
        [quarantine_file.ListedSample(4, "bad")],
    )
    result = space.run(space.write(SAMPLERS), flags=["--quarantine", listed])
    assert result.stdout.splitlines() == [
        *["batched [[3], [2], [1]] False"] * 5,
        *["whole [[3]] False"] * 3,
        "single [[], []] False",
        "[[3, 3], [3], [5, 5]]",
        "keyed [[2, 2]] True",
        "keyed [[2]] True",
    ], result.stderr
    assert result.stderr.count("the quarantine cannot be applied to a sampler's keys of type tuple") == 1


SPANS = """
    import torch

    features, labels = torch.ones(24, 4), torch.arange(24) % 3
    labels[13] = 3

    class Spans(torch.utils.data.Dataset):
        def __len__(self):
            return 24

        def __getitem__(self, span):
            return features[span[0] : span[1]], labels[span[0] : span[1]]

    model, spans = torch.nn.Linear(4, 3), [(first, first + 4) for first in range(0, 24, 4)]
    for x, y in torch.utils.data.DataLoader(Spans(), batch_size=None, sampler=spans, num_workers=WORKERS):
        torch.nn.functional.cross_entropy(model(x), y).backward()
"""


@pytest.mark.parametrize("workers", ["0", "1, multiprocessing_context='fork'"])
def test_a_key_that_is_no_index_names_no_sample_and_is_scanned_as_a_stream(space, workers):
    assert space.run(space.write(SPANS.replace("WORKERS", workers))).returncode == 1
    incident = space.incident()
    assert [(sample["index"], sample["row"]) for sample in incident["samples"]] == [(None, 1)]

    found = json.loads(space.lastgood("scan", incident["id"], "--json").stdout)
    assert [(sample["index"], sample["position"], sample["values"]) for sample in found["samples"]] == [(None, 13, [3])]


def test_stop_ends_a_run_that_has_gone_nan_before_the_optimizer_spreads_it(space):
    script = space.write("""
        import torch, lastgood
        model = torch.nn.Linear(2, 1)
        try:
            for step, x in enumerate(torch.utils.data.DataLoader(torch.ones(9, 2))):
                (model(x) * (step != 4) / (step != 4)).sum().backward()
                model.weight.data -= model.weight.grad
        except lastgood.BadBatchError as error:
            print(step, model.weight.isfinite().all().item(), error)
    """)
    result = space.run(script, flags=["--on-fault", "stop", "--no-replay"])
    assert result.stdout == "4 True lastgood stopped the run before the update: the loss was not finite\n"


def test_masks_are_no_fault_and_declared_limits_are(space):
    script = space.write("""
        import torch
        mask = torch.full((3, 3), float("-inf")).triu(1)
        data = [{"x": torch.ones(3), "mask": mask, "age": 200 if index == 13 else 30} for index in range(16)]
        model = torch.nn.Linear(3, 3)
        for batch in torch.utils.data.DataLoader(data, batch_size=4):
            (model(batch["x"])[:, None] + batch["mask"]).softmax(-1).std().backward()
    """)
    config = space.write(
        'on_fault = "stop"\nreplay = false\n[[limits]]\nfield = "age"\nlow = 0\nhigh = 120\n', "lastgood.toml"
    )
    result = space.run(script, flags=["--config", config])
    assert 'step 4, samples [13]: batch["age"] is outside [0, 120] (declared): 200' in result.stderr
    assert "holds NaN" not in result.stderr


def test_a_scan_before_training_covers_every_loader_and_leaves_no_trace(space):
    script = space.write(SCRIPT)
    result = space.lastgood("scan", "--json", "--draws", 60, "--", *launcher(2), script, "scanned")
    report = json.loads(result.stdout)
    assert (result.returncode, report["complete"], report["unknown"]) == (1, True, [])
    found = {(sample["loader"].partition("/")[0], sample["index"]): sample["cause"] for sample in report["samples"]}
    assert sorted(found) == [("Tiles[10]", 9), *(("Tiles[48]", index) for index in (12, 20, 29, 35, 40))]
    assert found["Tiles[48]", 12] == "it cannot be loaded"
    assert report["counts"]['batch["tile"] holds NaN or inf'] == 2
    assert {loader["method"] for loader in report["loaders"]} == {"limits"}
    assert [path.name for path in space.cwd.iterdir()] == ["train.py"]


def test_a_scan_steps_where_no_limit_can_be_learned_and_outlasts_the_script(space):
    script = space.write("""
        import sys, torch
        data = [(torch.ones(2), 10 if i in (3, 77) and len(sys.argv) == 1 else 1 + i % 3) for i in range(80)]
        model = torch.nn.Linear(2, 3)
        for step, (x, y) in zip(range(24), torch.utils.data.DataLoader(data, batch_size=4, shuffle=True)):
            torch.nn.functional.cross_entropy(model(x), y - 1).backward()
    """)
    result = space.lastgood("scan", "--", *launcher(), script)
    assert result.returncode == 1
    assert result.stdout.splitlines() == [
        "2 samples: target is outside [0, 3) or -100 (nll_loss at train.py:5)",
        "  list[3]  9",
        "  list[77]  9",
        "Scanned list[80] by guarded steps.",
    ]
    assert space.lastgood("scan", "--", *launcher(), script, "clean").returncode == 0
    broken = space.lastgood("scan", "--", *launcher(), "missing.py")
    assert broken.returncode == 125 and "missing.py" in broken.stderr


def test_skip_covers_batches_that_were_fetched_before_their_limits_were_known(space):
    script = space.write("""
        import torch
        data = [(torch.tensor([99 if i == 1 else 2]), 9 if i == 11 else 1) for i in range(16)]
        model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Flatten())
        for tokens, labels in list(torch.utils.data.DataLoader(data, batch_size=2)):
            torch.nn.functional.cross_entropy(model(tokens), labels).backward()
        print(model[0].weight.grad.isfinite().all().item())
    """)
    result = space.run(script, flags=["--on-fault", "skip", "--quarantine", "bad.txt"])
    assert (result.returncode, result.stdout) == (0, "True\n"), result.stderr
    assert list(listed_in(space.cwd / "bad.txt").values()) == [{1, 11}]


def test_without_contents_the_bundle_holds_no_batch_and_the_replay_fetches_it_again(space):
    assert space.run(space.write(SCRIPT), flags=["--no-batch-contents"]).returncode == 1
    incident = space.incident()
    assert (incident["verdict"], [sample["index"] for sample in incident["samples"]]) == ("reproduced", [29])
    bundle = space.pull(incident["id"])
    assert load_file(bundle / "batches/failing/batch-0.safetensors") == {}
    assert json.loads((bundle / "batches/failing/batch-0.json").read_text())["indices"] == [28, 29, 30, 31]
    assert not list(bundle.glob("repro.*"))


READY_BATCHES = """
    import lastgood, torch

    lastgood.limit(1, 0, 2)
    batches = [(torch.ones(4, 4), torch.tensor([0, 1, 7 if index == 3 else 2, 0])) for index in range(6)]
    model = torch.nn.Linear(4, 3)
    for epoch in range(3):
        for x, y in torch.utils.data.DataLoader(batches, batch_size=None):
            torch.nn.functional.cross_entropy(model(x), y).backward()
"""


def test_skip_replaces_an_item_that_is_a_whole_batch_and_counts_it_once(space):
    listed = space.cwd / "bad.txt"
    flags = ["--on-fault", "skip", "--skip-budget", "1", "--quarantine", listed, "--no-replay"]
    result = space.run(space.write(READY_BATCHES), flags=flags)
    assert (result.returncode, result.stderr.count("lastgood: skipped")) == (0, 1), result.stderr
    assert list(listed_in(listed).values()) == [{3}]
