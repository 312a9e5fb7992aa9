"""What the ranks' counts show of a hang, and the sample that a loader hangs on."""

import textwrap
from dataclasses import replace

import pytest

from lastgood.records.positions import Counts, Position, departure
from tests.support.jobs import LASTGOOD, launcher, line_of, wait_for
from tests.support.scripts import START, names, run, summary


def at(rank, waits_in, fetches, backwards, *, ended=False, **more):
    counts = Counts(fetches=fetches, backwards=backwards, **more)
    return Position(rank=rank, step=backwards, waits_in=waits_in, loader_ended=ended, counts=counts)


@pytest.mark.parametrize(
    ("one", "other", "how"),
    [
        (at(1, "barrier", 6, 6, ended=True), at(0, "backward", 7, 7), "fewer_batches"),
        (replace(at(1, "barrier", 6, 6, ended=True), step=9), at(0, "backward", 7, 7), "fewer_batches"),  # it validated
        (at(1, "barrier", 30, 27, ended=True), at(0, "backward", 28, 28), "fewer_backwards"),
        (at(1, "collective", 8, 8, broadcasts=9), at(0, "barrier", 8, 8, broadcasts=8), "lone_forward"),
        (at(1, "all_reduce", 8, 8, collectives=9), at(0, "barrier", 8, 8, collectives=8), "lone_collective"),
        (at(1, None, 8, 7), at(0, "backward", 8, 8), None),  # it is only slow
        (at(1, "all_reduce", 8, 7), at(0, "device", 8, 8), None),  # both wait for a third, at different lines
        (at(1, "barrier", 8, 8, ended=True), at(0, "barrier", 8, 8, ended=True), None),
    ],
)
def test_a_cause_is_given_only_if_the_counts_show_it(one, other, how):
    found = departure([other, one])
    assert (found and (found.how, found.ranks)) == (how and (how, [1]))


@pytest.mark.parametrize(
    ("in_loop", "after_loop", "rank", "advice"),
    [
        ("if rank and step == 5: continue", "pass", 1, "Rank 1 has left out a backward pass: 15 against 16"),
        ("pass", "rank or model(features)", 0, "Rank 0 has called the DDP wrapper without the others"),
    ],
)
def test_the_rank_that_left_the_pattern_is_named(space, in_loop, after_loop, rank, advice):
    source = f"""
    import datetime
    torch.distributed.init_process_group("gloo")
    norm, rank = nn.BatchNorm1d(3, track_running_stats={rank == 0}), int(os.environ["RANK"])
    model = nn.parallel.DistributedDataParallel(nn.Sequential(model, norm))
    for step, (rows, targets) in enumerate(DataLoader(Files(), 8)):
        if step == 2:
            torch.distributed.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=3))
        {in_loop}
        update(F.cross_entropy(model(rows), targets))
    {after_loop}
    torch.distributed.barrier()
    """
    _, report = run(space, source, ranks=2)
    assert (space.incident()["rank"], space.incident()["victims"]) == (rank, [1 - rank])
    assert advice in report and "different numbers of batches" not in report


@pytest.mark.answers
@pytest.mark.whole_job
@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_that_never_gives_a_record_names_it(space, workers):
    source = f"""
    import time
    class Stuck(Files):
        def __getitem__(self, index):
            if index == 41:
                time.sleep(900)
            return super().__getitem__(index)
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            worker = torch.utils.data.get_worker_info()
            return (Stuck()[index] for index in (range(worker.id, 128, 2) if worker else range(128)))
    for rows, targets in DataLoader(Stream(), 8, num_workers={workers}):
        update(F.cross_entropy(model(rows), targets))
    """
    script = space.write(START + textwrap.dedent(source))
    job = space.start(*LASTGOOD, "run", "--stall-seconds", "1", "--", *launcher(), script)
    incident = wait_for(lambda: space.ask("list") and (found := space.incident())["samples"] and found, "the sample")
    assert (job.poll(), incident["origin"], names(incident)) == (None, "data", ["41.png"])


@pytest.mark.whole_job
@pytest.mark.parametrize("workers", [0, 2])
def test_a_fetch_that_never_returns_names_its_sample_while_the_job_hangs(space, workers):
    source = f"""
    import time
    class Stuck(Files):
        def __getitem__(self, index):
            if index == 41:
                time.sleep(900)  # fails
            return super().__getitem__(index)
    for rows, targets in DataLoader(Stuck(), 8, num_workers={workers}):
        update(F.cross_entropy(model(rows), targets))
    """
    script = space.write(START + textwrap.dedent(source))
    job = space.start(*LASTGOOD, "run", "--stall-seconds", "1", "--", *launcher(), script)
    incident = wait_for(lambda: space.ask("list") and (found := space.incident())["samples"] and found, "the sample")
    assert job.poll() is None and (summary(incident), names(incident)) == (("reproduced", "data", [41]), ["41.png"])
    where = "waits for worker 1 of the data loader, which hangs" if workers else "hangs in the data loader"
    assert f"{where} at train.py:{line_of(script)}" in " ".join(space.lastgood("show", "last").stdout.split())


@pytest.mark.answers
@pytest.mark.whole_job
def test_a_stream_that_waits_for_a_producer_is_not_blamed(space):
    source = """
    import queue
    made = queue.Queue()
    for index in range(0 if "_LASTGOOD_REPLAY" in os.environ else 40):
        made.put(index)
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (Files()[index] for index in iter(made.get, None))
    for rows, targets in DataLoader(Stream(), 8):
        update(F.cross_entropy(model(rows), targets))
    """
    space.start(
        *LASTGOOD, "run", "--stall-seconds", "1", "--", *launcher(), space.write(START + textwrap.dedent(source))
    )
    wait_for(lambda: space.ask("list") and "showed nothing" in space.incident()["replay"]["reason"], "the replay")
    assert summary(space.incident()) == ("not_replayed", "unknown", [])


@pytest.mark.answers
@pytest.mark.whole_job
def test_a_hung_fetch_is_not_filed_under_a_nan_that_the_script_skipped_before(space):
    source = """
    import time
    class Stuck(Files):
        def __getitem__(self, index):
            if index == 41:
                time.sleep(900)
            return super().__getitem__(index)
    for step, (rows, targets) in enumerate(DataLoader(Stuck(), 8), 1):
        loss = F.cross_entropy(model(rows), targets * 0 - 100 if step == 3 else targets)
        if not loss.isnan():
            update(loss)
    """
    space.start(
        *LASTGOOD, "run", "--stall-seconds", "1", "--", *launcher(), space.write(START + textwrap.dedent(source))
    )

    def diagnosed_stalls():
        stalls = (space.ask("show", each["id"]) for each in space.ask("list") if each["family"] == "stall")
        return [each for each in stalls if each["controls"]]

    (incident,) = wait_for(diagnosed_stalls, "the diagnosis")
    assert (incident["step"], incident["first_non_finite"]) == (6, None)
