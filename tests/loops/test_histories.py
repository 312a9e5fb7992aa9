"""The epoch, the optimizer step and the trend are those of the model that failed, or are left out."""

import pytest

from tests.support.scripts import run, summary

FAILS_IN_SECOND_EPOCH = """
    for epoch in (1, 2):
        labels[41] = 3 if epoch == 2 else 0
        for rows, targets in loader:
            update(F.cross_entropy(model(rows), targets))
        {after_epoch}
"""


@pytest.mark.parametrize(
    ("before", "after_epoch"),
    [
        ("next(iter(loader))", "pass"),
        ("rows, targets = next(iter(loader)); update(F.cross_entropy(model(rows), targets))", "pass"),
        ("pass", "for rows, _ in DataLoader(Files(), 8): model(rows)"),
        ("for _ in loader: pass", "pass"),
    ],
    ids=["a look", "a trial step", "a validation of the same shape", "a pass for statistics"],
)
def test_only_a_pass_that_trains_is_an_epoch(space, before, after_epoch):
    start = f"    loader = DataLoader(Files(), 8)\n    {before}"
    run(space, start + FAILS_IN_SECOND_EPOCH.format(after_epoch=after_epoch))
    incident = space.incident()
    assert (incident["epoch"], summary(incident)) == (2, ("reproduced", "data", [41]))


def test_many_short_lived_loaders_leave_nothing_behind_and_do_not_disturb_the_epoch(space):
    source = """
    import gc
    loader, kinds = DataLoader(Files(), 8), ("Pass", "FollowedBatch")
    for epoch in (1, 2, 3):
        labels[41] = 3 if epoch == 3 else 0
        for rows, targets in loader:
            update(F.cross_entropy(model(rows), targets))
        for size in range(9, 39):
            rows, targets = next(iter(DataLoader(Subset(Files(), range(size)), 8)))
            assert rows.min().item() > 0
            update(F.cross_entropy(model(rows), targets))
        gc.collect()
        print(sum(type(each).__name__ in kinds for each in gc.get_objects()), file=open("alive.txt", "w"))
    """
    run(space, source)
    assert space.incident()["epoch"] == 3
    assert 0 < int((space.cwd / "alive.txt").read_text()) < 10


def test_a_resumed_run_has_no_counted_epoch(space):
    source = """
    loader, optimizer = DataLoader(Files(), 8), torch.optim.Adam(model.parameters())
    first = {"step": torch.tensor(500.0), "exp_avg": torch.zeros(3, 4), "exp_avg_sq": torch.zeros(3, 4)}
    optimizer.load_state_dict({**optimizer.state_dict(), "state": {0: first}})
    """
    run(space, source + FAILS_IN_SECOND_EPOCH.format(after_epoch="pass"))
    incident = space.incident()
    assert (incident["epoch"], incident["optimizer_step"]) == (None, 522)


def test_each_model_of_a_sweep_has_its_own_history(space):
    source = """
    kept = []
    for rate in (0.01, 1e6, 0.02):
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=rate)
        for epoch in range(2):
            for rows, targets in DataLoader(Files(), 8):
                update(F.mse_loss(model(rows)[:, 0], targets.float()))
        kept.append((model, optimizer))
    """
    _, report = run(space, source)
    incident = space.incident()
    assert (incident["model"], incident["epoch"]) == ({"number": 2, "kind": "Linear", "since": 33}, 1)
    assert incident["optimizer_step"] == incident["step"] - 32
    assert "trend steps 33-" in report and "learning rate from 1e+06 to 1e+06" in report


def test_a_critic_that_joins_later_is_no_other_model(space):
    source = """
    for epoch in (1, 2, 3):
        if epoch == 2:
            critic = nn.Linear(3, 1)
            its_optimizer = torch.optim.SGD(critic.parameters(), lr=0.01)
        labels[41] = 3 if epoch == 3 else 0
        for rows, targets in DataLoader(Files(), 8):
            judged = critic(rows[:, :3]).mean() if epoch > 1 else 0
            update(judged + F.cross_entropy(model(rows), targets))
            if epoch > 1:
                its_optimizer.step()
    """
    run(space, source)
    incident = space.incident()
    assert (incident.get("model"), incident["epoch"], incident["optimizer_step"]) == (None, 3, 38)


def test_an_update_counts_if_the_scaler_lets_any_optimizer_step(space):
    source = """
    head, scaler = nn.Linear(3, 3), torch.amp.GradScaler("cpu")
    second = torch.optim.Adam(head.parameters())
    labels[81] = 3
    for step, (rows, targets) in enumerate(DataLoader(Files(), 8), 1):
        scaler.scale(F.cross_entropy(head(model(rows)), targets)).backward()
        if step in (4, 6):
            model.weight.grad.fill_(torch.inf)
        if step == 6:
            head.weight.grad.fill_(torch.inf)
        for each in (optimizer, second):
            scaler.step(each)
            each.zero_grad()
        scaler.update()
        open("count.txt", "w").write(str(int(second.state[head.weight]["step"])))
    """
    run(space, source)
    incident, done = space.incident(), int((space.cwd / "count.txt").read_text())
    assert (incident["step"], done, incident["optimizer_step"]) == (11, 9, 10)


def test_a_batch_that_was_good_only_for_its_steps_branch_does_not_fill_the_replay(space):
    source = """
    labels[41], step = 3, 0
    for order in [range(40), range(40), [*range(40, 104), *range(40, 48)]]:
        for rows, targets in DataLoader(Files(), 8, sampler=iter(order)):
            step += 1
            update(F.cross_entropy(model(rows), targets) if step != 11 else model(rows).square().mean())
    """
    run(space, source)
    incident = space.incident()
    assert (summary(incident), incident["step"], incident["replay"]["method"]) == (
        ("reproduced", "data", [41]),
        19,
        "steps",
    )


def test_a_second_models_own_infinity_does_not_tie_its_error_to_a_skipped_nan(space):
    source = """
    first = nn.Linear(1, 1)
    for rows in DataLoader(torch.ones(16, 1), 8):
        first(rows).sum().backward()

    class Picky(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.prior = model, nn.Parameter(torch.tensor([0, -torch.inf]))

        def forward(self, rows, targets):
            if targets.max() > 2:
                raise ValueError("unknown class")
            return self.body(rows)

    picky, labels[41] = Picky(), 3
    labels[8:16] = -100
    for rows, targets in DataLoader(Files(), 8):
        loss = F.cross_entropy(picky(rows, targets), targets)
        if not loss.isnan():
            update(loss)
    """
    run(space, source)
    (entry,) = (entry for entry in space.ask("list") if entry["family"] == "host_error")
    assert [sample["index"] for sample in space.ask("show", entry["id"])["samples"]] == [41]
