"""Claims that would be false without their control."""

import pytest

from tests.support.jobs import line_of
from tests.support.scripts import edit, quarantined, run, summary

BAD_LABEL = """
    labels[41], labels[90] = 3, 3
    for rows, targets in DataLoader(Files(), 8):
        update(F.cross_entropy(model(rows), targets))
"""
MASKS = {
    "TensorDataset": "data = TensorDataset(images, masks)",
    "own": """class Streets(Files):
        def __getitem__(self, index):
            return images[index] * 2, masks[index]
    data = Streets()""",
}


@pytest.mark.parametrize("dataset", MASKS)
def test_a_stored_label_is_not_made_by_the_image_beside_it(space, dataset):
    source = f"""
    images, masks = torch.rand(128, 4, 6, 6), torch.randint(3, (128, 6, 6))
    masks[41, -2:] = 255
    {MASKS[dataset]}
    for rows, targets in DataLoader(data, 8):
        update(F.cross_entropy(model(rows.movedim(1, -1)).movedim(-1, 1), targets))
    """
    run(space, source)
    incident = space.incident()
    assert (summary(incident), incident["made_by"], incident["traced"]) == (("reproduced", "data", [41]), None, True)


@pytest.mark.parametrize("generator", ["random", "random.Random(4)"])
def test_a_mosaics_innocent_tile_is_neither_quarantined_nor_listed(space, generator):
    source = f"""
    random.seed(4)
    labels[127], draw = 5, {generator}
    class Mosaics(Files):
        def __getitem__(self, index):
            tiles = [index, *draw.sample(range(128), 4)]
            return features[tiles], labels[tiles]
    for rows, targets in DataLoader(Mosaics(), 4):
        update(F.cross_entropy(model(rows).flatten(0, 1), targets.flatten()))
    """
    _, report = run(space, source)
    incident = space.incident()
    assert incident["step"] < 32
    if generator == "random":
        assert (
            quarantined(space) == [127] and "Mosaics[127] (127.png), which the dataset mixed into its sample" in report
        )
    else:
        assert quarantined(space) == [] and "it depends on the draw" in report
    assert [sample["index"] for sample in space.ask("scan", "last")["samples"]] == [127]


def test_a_field_that_happens_to_hold_the_same_value_is_not_named(space):
    source = """
    others = torch.zeros_like(labels)
    labels[41] = others[42] = 3
    for rows, _, targets in DataLoader(TensorDataset(features, others, labels), 8):
        update(F.cross_entropy(model(rows), targets))
    """
    run(space, source)
    assert [(sample["index"], sample["field"]) for sample in space.incident()["samples"]] == [(41, "batch[2]")]


def test_batch_norm_is_not_blamed_for_the_overflow_before_it(space):
    source = """
    model = nn.Sequential(nn.BatchNorm1d(4), model)
    features[45] = 700
    for rows, targets in DataLoader(Files(), 8):
        scaled = (rows * 100).half().float()  # fails
        update(F.cross_entropy(model(scaled), targets))
    """
    script, _ = run(space, source)
    incident = space.incident()
    assert (summary(incident), incident["first_non_finite"]["line"]) == (("reproduced", "data", [45]), line_of(script))


@pytest.mark.parametrize("loss", ["F.cross_entropy(scores, targets + 3)", "(scores - 9).sqrt().mean()"])
@pytest.mark.parametrize("after", [0, 4])
def test_a_bug_that_fails_for_every_batch_is_not_the_datas(space, loss, after):
    source = f"""
    for step, (rows, targets) in enumerate(DataLoader(Files(), 8)):
        scores = model(rows)
        update({loss} if step >= {after} else scores.mean())
    """
    _, report = run(space, source)
    assert (summary(space.incident()), quarantined(space)) == (("reproduced", "unknown", []), [])
    assert "every batch that was tried fails" in report


def test_a_bad_first_sample_in_a_batch_of_one_is_told_by_other_samples(space):
    run(space, BAD_LABEL.replace("[41]", "[0]").replace("Files(), 8", "Files(), 1"))
    assert summary(space.incident()) == ("reproduced", "data", [0])


@pytest.mark.parametrize(
    ("loss", "said"),
    [
        ("(scores.half() / (targets != 2).any().half()).float().mean()", "divides by zero"),
        ("F.cross_entropy(scores, targets, torch.tensor([1.0, 1, 0]))", "has a weight of 0"),
        ("F.cross_entropy(scores, targets, ignore_index=2)", "Every target of the batch is ignored"),
    ],
)
def test_advice_names_the_cause_that_the_values_show(space, loss, said):
    source = f"""
    labels[40:48] = 2
    for rows, targets in DataLoader(Files(), 8):
        scores = model(rows)
        update({loss})
    """
    run(space, source)
    (advice,) = space.incident()["advice"]
    assert said in advice


def test_a_scan_finds_the_fault_of_an_incident_that_was_never_replayed(space):
    script, _ = run(space, BAD_LABEL, flags=["--no-replay"])
    found = space.lastgood("scan", "last")
    assert (found.returncode, "Files[41]" in found.stdout, "Files[90]" in found.stdout) == (1, True, True)
    edit(script, "nn.Linear(4, 3)", "nn.Linear(4, 4)")
    assert space.lastgood("replay", "last").returncode == 0, "the job's own code still fails, so the pass counts"


def test_a_scan_says_that_no_sample_fails_only_if_it_could_have_found_one(space):
    script, _ = run(space, BAD_LABEL)
    edit(script, "    update(F.cross", "\n\n    update(F.cross")
    for flags in ([], ["--forward"]):
        assert [sample["index"] for sample in space.ask("scan", "last", *flags)["samples"]] == [41, 90]
    edit(script, "= 3, 3", "= 2, 2")
    mended = space.lastgood("scan", "last")
    assert (mended.returncode, mended.stdout.splitlines()[-1]) == (0, "No sample fails.")
    edit(script, "F.cross_entropy(model(rows), targets)", "model(rows).mean()")
    blind = space.lastgood("scan", "last")
    assert (blind.returncode, blind.stderr.splitlines()[-1]) == (125, "Could not tell whether a sample fails.")


def test_a_pass_shows_nothing_if_the_incidents_own_replay_passed_too(space):
    source = """
    for step, (rows, targets) in enumerate(DataLoader(Files(), 8)):
        is_unlucky = step == 5 and "CUDA_LAUNCH_BLOCKING" not in os.environ
        update(F.cross_entropy(model(rows), targets + 3 * is_unlucky))
    """
    run(space, source)
    assert space.incident()["verdict"] == "not_reproduced"
    result = space.lastgood("replay", "last")
    assert (result.returncode, "passes now" in result.stdout) == (125, False)
    assert "the incident's own replay passed too" in result.stdout


def test_a_replay_that_fails_on_another_value_blames_nothing(space):
    source = """
    labels[41] = 3
    for rows, targets in DataLoader(Files(), 8):
        update(F.cross_entropy(model(rows), targets + (targets == 3) * ("CUDA_LAUNCH_BLOCKING" in os.environ)))
    """
    _, report = run(space, source)
    assert summary(space.incident()) == ("different_failure", "unknown", [])
    assert "the replay failed on the value 4, and the job on 3" in report


def test_indices_into_a_dataset_that_has_shrunk_are_not_fetched_again(space):
    script, _ = run(space, BAD_LABEL.replace("labels[41], labels[90] = 3, 3", "labels[127] = 3"))
    edit(script, "range(128)]", "range(127)]")
    result = space.lastgood("replay", "last", "--refetch")
    assert (result.returncode, "IndexError" in result.stdout + result.stderr) == (125, False)
    assert "the recorded indices stand for other samples" in " ".join(result.stdout.split())
    assert space.lastgood("scan", "last").returncode == 0


def test_a_scale_that_collapses_is_reproduced_and_not_laid_on_a_sample(space):
    source = """
    scaler = torch.amp.GradScaler("cpu")
    for step, (rows, _) in enumerate(DataLoader(Files(), 2)):
        scaler.scale((model(rows) * (step < 5)).square().sum().sqrt()).backward()  # fails
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    """
    script, _ = run(space, source)
    incident = space.incident()
    assert (summary(incident), incident["first_non_finite"]["line"]) == (("reproduced", "unknown", []), line_of(script))


def test_a_skipped_nan_is_not_the_cause_of_the_next_steps_bad_label(space):
    source = """
    labels[41] = 3
    for step, (rows, targets) in enumerate(DataLoader(Files(), 8), 1):
        loss = F.cross_entropy(model(rows), torch.full_like(targets, -100) if step == 5 else targets)
        if step != 5:
            update(loss)
    """
    run(space, source)
    incident, skipped = (space.ask("show", each["id"]) for each in space.ask("list"))
    assert (skipped["step"], skipped["family"]) == (5, "non_finite")
    assert (summary(incident), incident["step"], incident["first_non_finite"]) == (
        ("reproduced", "data", [41]),
        6,
        None,
    )


def test_a_collate_function_that_changes_its_samples_can_be_given_one_twice(space):
    source = """
    labels[2] = 3
    def collate(samples):
        return torch.stack([each.pop("x") for each in samples]), torch.stack([each.pop("y") for each in samples])
    class Records(Files):
        def __getitem__(self, index):
            return {"x": features[index], "y": labels[index]}
    for rows, targets in DataLoader(Records(), 4, collate_fn=collate):
        update(F.cross_entropy(model(rows), targets))
    """
    run(space, source)
    assert summary(space.incident()) == ("reproduced", "data", [2])


@pytest.mark.parametrize("start", ["3", "20"])
def test_a_later_branchs_nan_does_not_stand_in_for_one_that_trials_cannot_repeat(space, start):
    source = """
        features[9, 0] = -1
        for step, (x, y) in enumerate(DataLoader(Files(), 4, sampler=list(range(128)) * 9), 1):
            loss = F.cross_entropy(model(x), y * 0 - 100 if step == 3 else y)
            if step != 3:
                update(loss + (model(x.log()).mean() if step > START else 0))
    """
    run(space, source.replace("START", start))
    skipped = space.ask("show", space.ask("list")[-1]["id"])
    assert (skipped["step"], skipped["first_non_finite"]["op"]) == (3, "nll_loss_forward")
    assert summary(skipped) == ("reproduced", "unknown", [])


def test_a_rerun_does_not_blame_a_nan_that_the_script_got_over(space):
    source = """
        different = set()
        for step, (x, y) in enumerate(DataLoader(Files(), 4), 1):
            different.add(float(x[0, 0]))  # only a run from the start gets to 30 of them
            rows = torch.arange(4) + (len(different) == 30)
            loss = F.cross_entropy(model(x)[rows], y * 0 - 100 if step == 3 else y)
            if step != 3:
                update(loss)
    """
    run(space, source)
    incident = space.ask("show", "last")
    assert (incident["replay"]["method"], incident["step"], incident["replay"]["step"]) == ("rerun", 30, 30)
    assert incident["first_non_finite"] is None and "ignored" not in "".join(incident["advice"])
