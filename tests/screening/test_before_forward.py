"""A batch can fail before any step has begun with it, and a loop may hold others that it fetched earlier."""

import json

import pytest

SCRIPT = """
    import itertools, sys
    import torch, torch.nn.functional as F
    from torch.utils.data import DataLoader, TensorDataset

    labels = torch.arange(128) % 4
    labels[81] = 9
    loader = DataLoader(TensorDataset(torch.ones(128, 4), labels), batch_size=4)
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def plain():
        return loader

    def one_ahead():
        return (batch for batch, _ in itertools.pairwise(loader))

    def in_bursts():
        batches = iter(loader)
        while burst := list(itertools.islice(batches, 3)):
            yield from burst

    def between_two_steps():
        for number, batch in enumerate(loader, 1):
            yield batch
            if number == 6:
                yield from DataLoader(loader.dataset, batch_sampler=[[80, 81, 82, 83]])

    for inputs, targets in globals()[sys.argv[1]]():
        if "one_hot" in sys.argv:
            targets = F.one_hot(targets, 4).float()
        F.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
"""


def indices_in(space, incident, folder):
    (path,) = space.pull(incident["id"]).glob(f"**/{folder}/*.json")
    return json.loads(path.read_text())["indices"]


@pytest.mark.parametrize(("loop", "step"), [("plain", 21), ("one_ahead", 20), ("in_bursts", 19)])
def test_a_refused_batch_is_the_failing_one_without_a_replay(space, loop, step):
    result = space.run(space.write(SCRIPT), loop, flags=["--on-fault", "stop", "--no-replay"])
    incident = space.incident()
    assert f"step {step}, samples [81]" in result.stderr and incident["step"] == step
    assert indices_in(space, incident, "failing") == [80, 81, 82, 83]


@pytest.mark.parametrize(("switches", "policy"), [([], "stop"), (["one_hot"], "record")])
def test_a_batch_that_was_fetched_behind_others_is_diagnosed(space, switches, policy):
    space.run(space.write(SCRIPT), "in_bursts", *switches, flags=["--on-fault", policy])
    incident = space.incident()
    assert (incident["verdict"], [sample["index"] for sample in incident["samples"]]) == ("reproduced", [81])


@pytest.mark.parametrize(("loop", "step"), [("plain", 21), ("between_two_steps", 7)])
def test_an_error_before_the_forward_pass_belongs_to_the_batch_just_fetched(space, loop, step):
    space.run(space.write(SCRIPT), loop, "one_hot", flags=["--no-replay"])
    incident = space.incident()
    assert (incident["step"], indices_in(space, incident, "failing")) == (step, [80, 81, 82, 83])


@pytest.mark.parametrize("loop", ["plain", "one_ahead", "in_bursts"])
def test_a_warning_names_the_step_that_will_train_on_the_batch(space, loop):
    result = space.run(space.write(SCRIPT), loop, flags=["--no-replay"])
    incident = space.incident()
    assert "lastgood: step 21, samples [81]" in result.stderr and incident["step"] == 21
    assert indices_in(space, incident, "failing") == [80, 81, 82, 83]
