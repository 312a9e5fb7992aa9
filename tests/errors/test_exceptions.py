"""Exceptions on the host: an incident if data caused them, and silence if not."""

import pytest

from tests.support.jobs import line_of
from tests.support.scripts import edit, names, quarantined, run, summary

LOOP = """
    for rows, targets in DataLoader(Broken(), 8, num_workers={workers}):  # fetches
        update(F.cross_entropy(model(rows), targets))
"""
UNREADABLE = """
    class Broken(Files):
        def __getitem__(self, index):
            if index in {bad}:
                raise OSError("truncated")  # fails
            return super().__getitem__(index)
"""


def unreadable(bad, workers=0):
    return UNREADABLE.format(bad=bad) + LOOP.format(workers=workers)


def assert_silent(space, report):
    assert space.ask("list") == [] and "failed in" not in report
    space.assert_nothing_left()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_sample_that_cannot_be_read_is_named_scanned_quarantined_and_replayed(space, workers):
    script, _ = run(space, unreadable((41, 127), workers))
    incident = space.incident()
    assert (summary(incident), names(incident)) == (("reproduced", "data", [41]), ["41.png"])
    assert (incident["family"], incident["step"], incident["failure"]["line"]) == ("host_error", 6, line_of(script))
    assert (incident["error"]["message"], quarantined(space)) == ("truncated", [41])
    assert (space.pull(incident["id"]) / "report.html").exists()
    found = space.ask("scan", "last", "--quarantine", "bad.txt")["samples"]
    assert [(sample["index"], sample["name"]) for sample in found] == [(41, "41.png"), (127, "127.png")]
    assert space.run(script, flags=["--quarantine", "bad.txt"]).returncode == 0
    edit(script, "(41, 127)", "()")
    assert space.lastgood("replay", "last").returncode == 0


def test_a_bad_sample_in_the_first_batch_is_found(space):
    run(space, unreadable((3,)))
    assert summary(space.incident()) == ("reproduced", "data", [3])


def test_a_dataset_that_reads_nothing_is_an_ordinary_bug(space):
    assert_silent(space, report := run(space, unreadable("range(128)"))[1])
    assert report.endswith("could not tell whether the data is the cause: no other batch could be built either.")


def test_a_typo_in_the_first_step_starts_no_replay(space):
    source = """
    open("started", "w")
    for rows, targets in DataLoader(Files(), 8):
        update(F.cross_entropy(model(rows.T), targets))
    """
    _, report = run(space, source)
    assert report.endswith("(4x8 and 4x3)")
    # A replay starts from a capture, and none has come and gone.
    assert (space.state / "captures").stat().st_mtime < (space.cwd / "started").stat().st_mtime
    assert_silent(space, report)


def test_a_bug_that_every_batch_would_meet_later_is_no_incident(space):
    source = """
    for step, (rows, targets) in enumerate(DataLoader(Files(), 8)):
        update(F.cross_entropy(model(rows), targets))
        if step == 9:
            open("no/such/folder", "w")
    """
    assert_silent(space, report := run(space, source)[1])
    assert report.endswith("lastgood: the data is not the cause: a good batch fails in the same way.")
    assert report.count("lastgood:") == 1


def test_a_bug_that_only_a_long_run_would_meet_again_gets_one_short_check(space):
    source = """
    import time
    for step, (rows, targets) in enumerate(DataLoader(Files(), 4)):
        update(F.cross_entropy(model(rows), targets))
        time.sleep(0.1)
        if step == 30:
            print({}["accuracy"])
    """
    assert_silent(space, report := run(space, source)[1])
    assert report.endswith("the data is not the cause, as far as a replay shows: the same batch passes there.")


def test_an_error_that_the_script_survives_stays_silent(space):
    source = """
    batches = iter(DataLoader(Broken(), 8))
    for _ in range(16):
        try:
            rows, targets = next(batches)
        except OSError:
            continue
        update(F.cross_entropy(model(rows), targets))
    """
    _, report = run(space, UNREADABLE.format(bad=(41,)) + source)
    assert report == ""
    assert_silent(space, report)


def test_the_mask_that_does_not_collate_is_told_from_its_picture(space):
    source = """
    import numpy
    for number in range(33):
        numpy.save(f"picture{number}.npy", features[number])
        numpy.save(f"mask{number}.npy", numpy.zeros(3 if number in (21, 32) else 1))
    class Broken(Dataset):
        def __len__(self):
            return 33
        def __getitem__(self, index):
            return numpy.load(f"picture{index}.npy"), numpy.load(f"mask{index}.npy")
    for rows, masks in DataLoader(Broken(), 8):  # fails
        update((model(rows) - masks).square().mean())
    """
    script, report = run(space, source)
    incident = space.incident()
    assert (summary(incident), incident["failure"]["line"]) == (("reproduced", "data", [21]), line_of(script))
    assert incident["samples"][0]["bad_file"] == "mask21.npy" and "file mask21.npy:" in report
    found = [sample["name"] for sample in space.ask("scan", "last")["samples"]]
    assert found == [*names(incident), "picture32.npy, mask32.npy"]


def test_a_bad_label_is_traced_to_its_own_file(space):
    source = """
    import numpy
    for number in range(32):
        numpy.save(f"picture{number}.npy", features[number])
        with open(f"label{number}.txt", "w") as file:
            file.write("7" if number == 21 else "1")
    class Pairs(Dataset):
        def __len__(self):
            return 32
        def __getitem__(self, index):
            return numpy.load(f"picture{index}.npy"), int(open(f"label{index}.txt").read())
    for rows, targets in DataLoader(Pairs(), 8):
        update(F.cross_entropy(model(rows), targets))
    """
    _, report = run(space, source)
    assert [sample["bad_file"] for sample in space.incident()["samples"]] == ["label21.txt"]
    assert "made by" not in report


def test_a_check_in_the_model_is_traced_to_its_samples_and_scanned(space):
    source = """
    features[41, 0] = features[90, 0] = -1
    for rows, targets in DataLoader(Files(), 4):
        scores = model(rows)
        assert (rows > 0).all(), "a feature is negative"  # fails
        update(F.cross_entropy(scores, targets))
    """
    script, _ = run(space, source)
    incident = space.incident()
    assert (summary(incident), incident["failure"]["line"]) == (("reproduced", "data", [41]), line_of(script))
    scan = space.ask("scan", "last")
    assert ([sample["name"] for sample in scan["samples"]], scan["complete"]) == (["41.png", "90.png"], True)


@pytest.mark.parametrize("layer", ["nn.BatchNorm1d(3)", "lambda scores: scores / scores.std(0)"])
def test_a_last_batch_of_one_blames_no_sample(space, layer):
    source = f"""
    layer = {layer}
    for rows, targets in DataLoader(Subset(Files(), range(33)), 8):
        update(F.cross_entropy(layer(model(rows)), targets))
    """
    _, report = run(space, source)
    assert summary(space.incident()) == ("reproduced", "data", []) and "drop_last=True" in report
    assert quarantined(space) == [] and space.lastgood("scan", "last").returncode == 125


def test_a_stream_that_raises_names_its_batch_and_the_samples_place(space):
    source = """
    class Broken(torch.utils.data.IterableDataset):
        def __iter__(self):
            for index in range(128):
                yield features[index], labels[index] + 0 // (index - 41)  # fails
    """
    script, report = run(space, source + LOOP.format(workers=1))
    incident = space.incident()
    assert (summary(incident), incident["failure"]["line"]) == (("reproduced", "data", [None]), line_of(script))
    assert "the stream gives 5 batches" in report and "number 42 of worker 0's stream, row 1" in report


def test_one_ranks_unreadable_sample_makes_the_other_a_victim(space):
    source = """
    torch.distributed.init_process_group("gloo")
    model, data = nn.parallel.DistributedDataParallel(model), Broken()
    sampler = torch.utils.data.DistributedSampler(data, shuffle=False)
    for epoch in range(4):
        data.epoch = epoch
        for step, (rows, targets) in enumerate(DataLoader(data, 8, sampler=sampler), 1):
            F.cross_entropy(model(rows), targets).backward()
            if step % 4 == 0:
                optimizer.step()
    """
    _, report = run(space, UNREADABLE.format(bad="[41] * (self.epoch == 2)") + source, ranks=2)
    incident = space.incident()
    assert (summary(incident), incident["rank"], incident["victims"]) == (("reproduced", "data", [41]), 1, [0])
    assert "rank 1 failed in epoch 2, step 19 (optimizer step 5)." in report


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_loader_is_watched(space, workers):
    source = f"""
    from torchdata.stateful_dataloader import StatefulDataLoader
    labels[41] = 3
    loader = StatefulDataLoader(Files(), 8, shuffle=True, num_workers={workers})
    for rows, targets in loader:
        update(F.cross_entropy(model(rows), targets))
        loader.state_dict()
    """
    run(space, source)
    incident = space.incident()
    assert (summary(incident), names(incident)) == (("reproduced", "data", [41]), ["41.png"])


def test_a_loader_whose_one_pass_never_ends_is_watched_and_counts_epochs(space):
    source = """
    import itertools
    class Endless(DataLoader):
        batches = None
        def __len__(self):
            return 16
        def __iter__(self):
            self.batches = self._get_iterator() if self.batches is None else self.batches
            return (next(self.batches) for _ in range(16))
    loader = Endless(Files(), batch_sampler=itertools.cycle(torch.arange(128).view(16, 8).tolist()))
    for epoch in range(9):
        for rows, targets in loader:
            update(F.cross_entropy(model(rows), targets + 3 * (epoch >= 2) * (rows[:, 0] == features[41, 0])))
    """
    run(space, source)
    incident = space.incident()
    assert (summary(incident), names(incident), incident["epoch"]) == (("reproduced", "data", [41]), ["41.png"], 3)


NOW_AND_THEN = """
    class Net(nn.Linear):
        def forward(self, rows, is_due):
            if is_due and rows.max() > {limit}:
                raise ValueError("out of range")
            return super().forward(rows)
    net, step = Net(4, 3), 0
    features[42] = 9
    for _ in range(30):
        for rows, targets in DataLoader(Files(), 8):
            step += 1
            F.cross_entropy(net(rows, step > 40 and step % 3 == 0), targets).backward()
"""


def test_a_bug_in_a_branch_of_every_third_step_is_no_incident(space):
    assert_silent(space, report := run(space, NOW_AND_THEN.format(limit=0))[1])
    assert report.endswith("the data is not the cause: a good batch fails in the same way.")


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_batch_that_passed_with_the_bad_sample_before_the_branch_began_does_not_clear_the_data(space, is_stream):
    source = f"""
    class Net(nn.Linear):
        def forward(self, rows, is_due):
            if is_due and rows.max() > 5:
                raise ValueError("out of range")
            return super().forward(rows)
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (Files()[index] for index in range(64))
    net, features[42] = Net(4, 3), 9
    for epoch in range(3):
        for rows, targets in DataLoader(Stream() if {is_stream} else Subset(Files(), range(64)), 8):
            F.cross_entropy(net(rows, epoch == 2), targets).backward()
    """
    _, report = run(space, source)
    assert "the data is not the cause" not in report
    assert is_stream or summary(space.incident()) == ("reproduced", "data", [42])


def test_a_sample_that_fails_only_in_such_a_branch_is_named(space):
    run(space, NOW_AND_THEN.format(limit=5))
    assert summary(space.incident()) == ("reproduced", "data", [42])


def test_an_error_after_the_loader_has_ended_is_not_of_the_batch_that_the_script_skipped(space):
    source = """
    for number, (rows, targets) in enumerate(DataLoader(Files(), 8), 1):
        if number < 16:
            update(F.cross_entropy(model(rows), targets))
    torch.empty(1 << 50)
    """
    run(space, source, env={"LASTGOOD_REPLAY": "0"})
    assert space.incident()["step"] == 15
