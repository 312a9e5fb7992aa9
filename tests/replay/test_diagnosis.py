"""Real jobs, from the fault to the report."""

import textwrap

import pytest

from tests.support.jobs import line_of

START = """
import dataclasses, torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0)
features, labels = torch.rand(64, 4) + 0.5, torch.arange(64) % 3
model = torch.nn.Linear(4, 3)

def update(loss):
    loss.backward()
    with torch.no_grad():
        for weight in model.parameters():
            weight -= 0.01 * weight.grad
    model.zero_grad()
"""


def run(space, source, **options):
    script = space.write(START + textwrap.dedent(source))
    result = space.run(script, **options)
    print(result.stderr[-3000:])
    return script, result


def summary(incident):
    return incident["verdict"], incident["family"], incident["origin"], [s["index"] for s in incident["samples"]]


def test_one_ranks_nan_trips_an_assert_on_every_rank_a_step_later(space):
    source = """
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
    features[37] = 0
    loader = DataLoader(TensorDataset(features), 4, sampler=range(torch.distributed.get_rank(), 64, 2))
    for (rows,) in loader:
        scores = model(rows)
        spread = (scores[:, :1] * rows).pow(2).sum(1).sqrt()  # makes
        update(F.binary_cross_entropy(scores.sigmoid(), torch.ones(4, 3)) + spread.mean())  # fails
    """
    script, _ = run(space, source, ranks=2)
    incident = space.incident()
    assert summary(incident) == ("reproduced", "probability_range", "data", [37])
    assert (incident["rank"], incident["step"], incident["failure"]["line"]) == (1, 5, line_of(script))
    first = incident["first_non_finite"]
    assert (first["op"], first["phase"], first["line"]) == ("sqrt", "backward", line_of(script, "# makes"))


def test_a_bad_label_before_the_forward_pass_in_a_script_that_catches_another_error(space):
    source = """
    labels[41] = 3
    for rows, targets in DataLoader(TensorDataset(features, labels), 8):
        try:
            torch.zeros(1)[targets + 5]
        except IndexError:
            pass
        wanted = F.one_hot(targets, 3)  # fails
        update(F.mse_loss(model(rows), wanted.float()))
    labels[41] = 2  # trials must not let the script get here, or the sample could not be fetched again
    for rows, targets in DataLoader(TensorDataset(features, labels), 8):
        update(model(rows).sum())
    """
    script, _ = run(space, source)
    incident = space.incident()
    assert summary(incident)[::2] == ("reproduced", "data")
    assert (summary(incident)[3], incident["failure"]["line"]) == ([41], line_of(script))
    assert incident["unknown"] == []


def test_a_plain_index_error_is_no_incident(space):
    source = """
    for at, (rows, targets) in enumerate(DataLoader(TensorDataset(features, labels), 4)):
        update(F.cross_entropy(model(rows), targets))
        rows[7 if at == 5 else 0]
    """
    _, result = run(space, source)
    assert (result.returncode, space.ask("list")) == (1, [])


def test_a_script_that_exits_on_nan_with_padded_batches_in_a_dataclass(space):
    source = """
    @dataclasses.dataclass(frozen=True)
    class Batch:
        rows: torch.Tensor
        names: list

    def collate(samples):
        rows, names = zip(*samples)
        return Batch(torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=1), list(names))

    features[41, 0] = -1
    clips = [(features[at].expand(1 + at % 7, 4), f"clip{at}") for at in range(64)]
    for batch in DataLoader(clips, 4, collate_fn=collate):
        loss = (model(batch.rows).mean(-1) * batch.rows.log().sum(-1)).mean()  # makes
        if not loss.isfinite():
            exit("the loss is NaN")
        update(loss)
    """
    script, result = run(space, source)
    incident = space.incident()
    assert (result.returncode, *summary(incident)) == (1, "reproduced", "non_finite", "data", [41])
    assert incident["first_non_finite"]["line"] == line_of(script, "# makes")
    assert incident["samples"][0]["fields"] == {"batch.names": "clip41"}


def test_a_metric_that_objects_to_short_passes_does_not_end_the_replay(space):
    source = """
    import lastgood
    data = TensorDataset(features, labels)
    lastgood.name_samples(data, "slide-{}".format)
    for epoch in range(4):
        labels[1] = 3 if epoch == 2 else 1
        losses = []
        for rows, targets in DataLoader(data, 8):
            losses.append(F.cross_entropy(model(rows), targets))  # fails
            lastgood.check(targets < 2, "a rare class")
            update(losses[-1])
        print(losses[7])
    """
    script, result = run(space, source)
    incident = space.incident()
    assert result.stderr.count("check failed in step 1: a rare class") == 1
    assert incident["samples"][0]["name"] == "slide-1"
    assert summary(incident) == ("reproduced", "class_target", "data", [1])
    assert incident["failure"]["line"] == line_of(script)


MAKERS = {
    "collate function": """
    def collate(rows):
        batch = torch.stack(rows)
        return batch / batch.std(1, keepdim=True)  # fails
    loader = DataLoader(list(features), 4, collate_fn=collate)
    """,
    "stream": """
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            for row in features:
                row = row / row.std()  # fails
                yield row
    loader = DataLoader(Stream(), 4)
    """,
    "dataset with a generator of its own": """
    import numpy
    class Noisy(list):
        def __getitem__(self, index, noise=numpy.random.default_rng()):
            row = features[index] / features[index].std()  # fails
            return row + noise.normal()
    loader = DataLoader(Noisy(features), 4)
    """,
}


@pytest.mark.parametrize("place", MAKERS)
def test_a_nan_is_traced_to_its_line_in_a(space, place):
    loop = """
    for rows in loader:
        update(model(rows).square().mean())
    """
    script, _ = run(space, "\n    features[37] = 0" + MAKERS[place] + loop)
    incident = space.incident()
    assert [sample["row"] for sample in incident["samples"]] == [1]
    assert (incident["first_non_finite"]["line"], incident["made_by"]["op"]) == (line_of(script), "div")


UNTRAINED_LOSSES = {
    "skipped": """
    def train():
        for rows in DataLoader(features, 4):
            loss = model(rows.log()).square().mean()  # fails
            if not loss.isfinite():
                continue
            update(loss)
    train()
    """,
    "evaluated": """
    for rows in DataLoader(features[:16], 4):
        update(loss := model(rows).square().mean())
    with torch.no_grad():
        for rows in DataLoader(features, 4):
            loss = model(rows.log()).square().mean()  # fails
    """,
}


@pytest.mark.parametrize("how", UNTRAINED_LOSSES)
def test_a_nan_loss_that_never_reaches_backward_is_an_incident(space, how):
    script, result = run(space, "\n    features[37] = -1" + UNTRAINED_LOSSES[how])
    incident = space.incident()
    assert (result.returncode, summary(incident)) == (0, ("reproduced", "non_finite", "data", [37]))
    assert incident["first_non_finite"]["line"] == line_of(script)


def test_looking_for_a_loss_keeps_no_tensor_alive_and_ignores_a_placeholder(space):
    source = """
    import weakref
    @torch.no_grad()
    def evaluate():
        earlier = lambda: None
        for rows in DataLoader(features, 4):
            scores = model(rows)
            loss = scores.mean()
            assert earlier() is None
            earlier = weakref.ref(scores)
    evaluate()
    loss = torch.tensor(float("inf"))
    with torch.no_grad():
        for rows in DataLoader(features, 4):
            model(rows)
    """
    assert (run(space, source, flags=["--no-learn-limits"])[1].returncode, space.ask("list")) == (0, [])
