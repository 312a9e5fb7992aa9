"""A task of a process pool that meets a bad label."""

import pytest

from tests.support.scripts import run, summary

pytestmark = pytest.mark.whole_job  # a replay runs the parent's own command line

TASKS = """
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    def train(fold):
        global model, optimizer
        model = nn.Linear(4, 3 + fold % 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        own = labels.clone()
        own[41] = 4 if fold in {bad} else 0
        for rows, targets in DataLoader(TensorDataset(features, own), 8):
            update(F.cross_entropy(model(rows), targets))

    context = multiprocessing.get_context("fork")
"""


@pytest.mark.parametrize(
    "pool", ["context.Pool(2).map(train, range(4), 1)", "list(ProcessPoolExecutor(1, context).map(train, range(4)))"]
)
def test_the_failing_task_is_replayed_and_its_like_make_no_more_incidents(space, pool):
    _, report = run(space, TASKS.format(bad=(1, 3)) + f"    {pool}")
    incident = space.incident()
    assert (summary(incident), incident["epoch"]) == (("reproduced", "data", [41]), 1)
    assert "allowed [0, 4)" in report and "killed" not in report


def test_an_error_that_the_script_catches_makes_no_incident(space):
    source = "    print(ProcessPoolExecutor(1, context).submit(train, 0).exception())"
    run(space, TASKS.format(bad=(0,)) + source)
    assert space.ask("list") == []
    space.assert_nothing_left()


def test_a_worker_that_somebody_else_kills_is_reported(space):
    source = """
    def die():
        train(0)
        os.kill(os.getpid(), 9)
    ProcessPoolExecutor(1, context).submit(die).result()
    """
    run(space, TASKS.format(bad=()) + source)
    assert space.incident()["family"] == "killed"


def test_a_sample_that_cannot_be_read_in_a_task_is_named(space):
    source = """
    from concurrent.futures import ProcessPoolExecutor
    class Cut(Files):
        def __getitem__(self, index):
            if index == 41:
                raise OSError("cut short")
            return super().__getitem__(index)
    def train():
        for rows, targets in DataLoader(Cut(), 8):
            update(F.cross_entropy(model(rows), targets))
    ProcessPoolExecutor(1, torch.multiprocessing.get_context("fork")).submit(train).result()
    """
    run(space, source)
    assert summary(space.incident()) == ("reproduced", "data", [41])
