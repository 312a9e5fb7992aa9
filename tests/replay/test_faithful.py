"""Scripts whose replay differs from the job unless lastgood takes care. Each must end with the right answer."""

import textwrap

import pytest

from tests.support.jobs import launcher, line_of, wait_for
from tests.support.scripts import START, edit, names, quarantined, run, summary

LOOP = """
    for rows, targets in loader:
        update(F.cross_entropy(model(rows), targets))  # fails
"""
ORDERS = {
    "torch": "torch.set_rng_state(first_state); order = torch.randperm(128).tolist()",
    "random and NumPy": """import numpy; order = numpy.random.permutation(128).tolist()
    random.shuffle(order); random.Random().shuffle(order); numpy.random.default_rng().shuffle(order)
    random.seed(); random.shuffle(order); torch.seed(); order = [order[at] for at in torch.randperm(128)]""",
}


@pytest.mark.parametrize("generator", ORDERS)
def test_a_split_without_a_seed_is_repeated(space, generator):
    source = f"""
    labels[77] = 3
    {ORDERS[generator]}
    loader = DataLoader(Subset(Files(), order), 4)
    """
    script, _ = run(space, source + LOOP)
    assert names(space.incident()) == ["77.png"]
    assert space.lastgood("replay", "last", "--refetch").returncode == 1
    edit(script, "labels[77] = 3", "")
    assert space.lastgood("replay", "last", "--refetch").returncode == 0


def test_seeds_are_repeated_from_the_call_of_watch_on(space):
    source = """
    labels[77] = 3
    torch.seed()
    import lastgood
    lastgood.watch()
    loader = DataLoader(Subset(Files(), torch.randperm(128).tolist()), 4)
    """
    with space.daemon():
        space.call(*launcher(), space.write(START + textwrap.dedent(source + LOOP)))
        wait_for(lambda: space.ask("list") and space.incident()["final"], "the diagnosis")
        assert names(space.incident()) == ["77.png"]


def test_a_split_that_cannot_be_repeated_names_no_file(space):
    source = """
    labels[77] = 3
    loader = DataLoader(Subset(Files(), random.SystemRandom().sample(range(128), 128)), 4)
    """
    _, report = run(space, source + LOOP)
    incident = space.incident()
    assert (incident["origin"], names(incident), incident["samples"][0]["through"]) == ("data", [None], [])
    assert "which file or record it is: the replay's dataset gives another sample" in report
    assert quarantined(space) == []
    assert space.lastgood("replay", "last", "--refetch").returncode == 125


RESUMES = {
    "exists": 'path = "out/last.pt" if os.path.exists("out/last.pt") else None',
    "glob": 'import pathlib; path = next(pathlib.Path("out").glob("*.pt"), None)',
    "tries": """path = "out/last.pt"
    try: torch.load(path)
    except FileNotFoundError: path = None""",
}


@pytest.mark.parametrize(("how", "isolation"), [("exists", "auto"), ("glob", "redirect"), ("tries", "auto")])
def test_the_replay_does_not_resume_from_the_jobs_own_checkpoint(space, how, isolation):
    source = f"""
    features[77, 2] = -1
    os.makedirs("out", exist_ok=True)
    {RESUMES[how]}
    for epoch in range(torch.load(path) if path else 0, 3):
        for rows, targets in DataLoader(Files(), 8):
            update(F.cross_entropy(model(rows.log()), targets))
        torch.save(epoch + 1, "out/last.pt")
    """
    run(space, source, flags=["--isolation", isolation])
    assert summary(space.incident()) == ("reproduced", "data", [77])
    assert space.lastgood("replay", "last").returncode == 1
    assert (space.cwd / "out/last.pt").exists()


def test_a_job_that_resumed_and_skipped_batches_is_reached_by_its_count(space):
    source = """
    labels[101] = 3
    for position, (rows, targets) in enumerate(DataLoader(Files(), 2)):
        if position >= 30:
            update(F.cross_entropy(model(rows), targets))
    """
    run(space, source)
    assert summary(space.incident()) == ("reproduced", "data", [101])


def test_weights_from_a_checkpoint_are_not_far_from_the_fault(space):
    source = """
    features[77] *= 1.5
    model.load_state_dict({"weight": torch.full((3, 4), 10.5), "bias": torch.zeros(3)})
    for rows, _ in DataLoader(TensorDataset(features.clamp(max=1.5).index_fill(0, torch.tensor(77), 1.6), labels), 8):
        update((1000 * model(rows)).half().float().mean() * 1e-9)
    """
    _, report = run(space, source)
    assert summary(space.incident()) == ("reproduced", "unknown", [])
    assert "fails with the weights that the script loads, and not with untrained ones" in report


@pytest.mark.parametrize("branch", ["step > 100", "step % 5 == 0"])
def test_a_branch_on_the_step_count_is_taken_in_the_replay_and_in_each_trial(space, branch):
    source = f"""
    labels[38] = 3
    step = 0
    for epoch in range(9):
        for rows, targets in DataLoader(Files(), 4):
            step += 1
            scores = model(rows)
            update(F.cross_entropy(scores, targets) if {branch} else scores.mean())  # fails
    """
    script, _ = run(space, source)
    incident = space.incident()
    assert (summary(incident), incident["failure"]["line"]) == (("reproduced", "data", [38]), line_of(script))
    assert [sample["index"] for sample in space.ask("scan", "last")["samples"]] == [38]


def test_a_long_job_is_brought_to_its_step_count_without_the_models_work(space):
    source = """
    import time
    class Slow(nn.Linear):
        calls = 0
        def forward(self, rows):
            Slow.calls += 1
            assert Slow.calls < 100 or "CUDA_LAUNCH_BLOCKING" not in os.environ
            time.sleep(0.05 if step > 620 else 0)
            return super().forward(rows)
    model, step, scaler = Slow(4, 3), 0, torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    labels[38] = 3
    for epoch in range(30):
        for rows, targets in DataLoader(Files(), 4):
            step += 1
            scores = model(rows)
            scaler.scale(F.cross_entropy(scores, targets) if step > 640 else scores.mean()).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    """
    run(space, source)
    incident = space.incident()
    assert (summary(incident), incident["replay"]["method"]) == (("reproduced", "data", [38]), "steps")


def test_no_step_is_played_on_later_weights(space):
    source = """
    model.table = nn.Parameter(torch.zeros(12_000_000), requires_grad=False)
    for rows, _ in DataLoader(Files(), 4):
        price = (1000 * model(rows)).half().float()  # fails
        update((price / 1000 - 90).square().mean() * 2)
    """
    script, _ = run(space, source)
    incident = space.incident()
    assert (summary(incident), incident["first_non_finite"]["line"]) == (("reproduced", "model", []), line_of(script))
    assert "overflows float16" in incident["advice"][0]


@pytest.mark.parametrize("isolation", ["auto", "redirect"])
def test_a_script_that_is_edited_while_it_runs_is_replayed_as_it_was(space, isolation):
    space.write("CLASSES = 3\npassword = 'not-for-a-bundle'\n", "shapes.py")
    source = """
    from shapes import CLASSES
    labels[41], labels[101] = 2, 3
    if not (text := open(__file__).read()).startswith("#"):
        open(__file__, "w").write("# tomorrow's\\n" + text.replace("= 2, " + "3", "= 3, 2"))
        open("shapes.py", "w").write("CLASSES = 2")
    for rows, targets in DataLoader(Files(), 8):
        update(F.cross_entropy(model(rows)[:, :CLASSES], targets))  # fails
    """
    script, report = run(space, source, flags=["--isolation", isolation])
    incident = space.incident()
    assert (summary(incident), incident["step"]) == (("reproduced", "data", [101]), 13)
    assert (incident["failure"]["line"], "# fails" in incident["failure"]["code"]) == (line_of(script) - 1, True)
    assert "the job's own copy of shapes.py, train.py" in report
    assert (space.cwd / "shapes.py").read_text() == "CLASSES = 2" and script.read_text().startswith("#")
    assert "not-for-a-bundle" not in (space.pull(incident["id"]) / "start.json").read_text()
    assert space.ask("replay", "last")["verdict"] == "different_failure", "it runs today's code"


def test_a_weight_may_be_infinite_by_design(space):
    source = """
    model.prior = nn.Parameter(torch.tensor([0, 0, 0, -torch.inf]))
    optimizer = torch.optim.Adam(model.parameters())
    features[101, 2] = -1
    for rows, targets in DataLoader(Files(), 8):
        update(F.cross_entropy(F.pad(model(rows.log()), (0, 1)) + model.prior, targets))
    """
    run(space, source)
    incident = space.incident()
    assert (summary(incident), incident["step"]) == (("reproduced", "data", [101]), 13)
    assert [loss["same"] for loss in incident["replay"]["losses"]] == [True] * 7


def test_a_nan_from_the_optimizers_state_is_the_models(space):
    source = """
    optimizer = torch.optim.Adam(model.parameters())
    for step, (rows, targets) in enumerate(DataLoader(Files(), 4)):
        update(F.cross_entropy(model(rows), targets))
        state = optimizer.state[model.bias]
        if state["step"] == 20:
            state["exp_avg_sq"].neg_()
    """
    script, _ = run(space, source)
    incident = space.incident()
    assert summary(incident) == ("reproduced", "model", [])
    assert incident["first_non_finite"]["line"] == line_of(script, "# updates")


def test_a_batch_with_a_row_for_each_box_from_a_generator_of_the_datasets_own(space):
    source = """
    class Scenes(Files):
        jitter = random.Random()
        def __getitem__(self, index):
            return features[index] * self.jitter.uniform(0.8, 1.2), labels[index].repeat(1 + index % 3)
    def collate(scenes):
        images, boxes = zip(*scenes)
        return torch.stack(images), torch.cat(boxes), torch.cat([torch.full_like(b, at) for at, b in enumerate(boxes)])
    labels[29] = 5
    for images, classes, owners in DataLoader(Scenes(), 4, collate_fn=collate):
        update(F.cross_entropy(model(images)[owners], classes))
    """
    run(space, source)
    assert (summary(space.incident()), quarantined(space)) == (("reproduced", "data", [29]), [29])


def test_two_loaders_of_one_shape_are_both_recorded(space):
    source = """
    others = labels.clone()
    others[77] = 3
    pairs = zip(DataLoader(TensorDataset(features, labels), 8), DataLoader(TensorDataset(features + 1, others), 8))
    for (rows, targets), (more_rows, more_targets) in pairs:
        update(F.cross_entropy(model(rows), targets) + F.cross_entropy(model(more_rows), more_targets))
    """
    run(space, source)
    incident = space.incident()
    assert (summary(incident), incident["batch"]["source"][-2:]) == (("reproduced", "data", [77]), "#2")
    assert len(list(space.pull(incident["id"]).glob("batches/failing/*.safetensors"))) == 2
    assert [sample["index"] for sample in space.ask("scan", "last")["samples"]] == [77]


@pytest.mark.parametrize("real", [13, 101])
def test_a_skipped_nan_does_not_hide_a_real_one(space, real):
    source = f"""
    labels[4:8], features[{real}, 2] = -100, -1
    for rows, targets in DataLoader(Files(), 4):
        loss = F.cross_entropy(model(rows.log()), targets)
        if (targets >= 0).any():
            update(loss)
    """
    run(space, source)
    last = max((space.ask("show", each["id"]) for each in space.ask("list")), key=lambda each: each["step"])
    assert (summary(last), last["first_non_finite"]["op"]) == (("reproduced", "data", [real]), "log")


def test_a_nan_reward_is_the_datas(space):
    source = """
    import numpy
    for turn in range(30):
        rewards = numpy.random.rand(8, 3).astype("float32") * (numpy.nan if turn == 20 else 1)
        update(F.mse_loss(model(torch.rand(8, 4)), torch.tensor(rewards)))  # fails
    """
    script, _ = run(space, source)
    incident = space.incident()
    assert (summary(incident), incident["first_non_finite"]["line"]) == (("reproduced", "data", []), line_of(script))
