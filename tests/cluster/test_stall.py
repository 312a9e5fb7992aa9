import subprocess
from pathlib import Path

import pytest

from lastgood.records.positions import Position
from lastgood.records.spool import Pending
from lastgood.relay.stall import StackSample, StallWatch, is_working, waits_in
from lastgood.spool import layout
from lastgood.spool.reader import SpoolReader
from lastgood_daemon.incidents.assessment import StalledRank, assess_stall
from lastgood_daemon.report import hangs
from tests.support.jobs import LASTGOOD, launcher, line_of, wait_for

IN_BARRIER = '  File "/lib/torch/distributed/distributed_c10d.py", line 9 in barrier'
IN_SCRIPT = '  File "/train.py", line 9 in train'


def readings(stack, cpu_seconds=0, io_bytes=0, **known):
    return StackSample(0, stack, 0, 0), StackSample(10, stack, cpu_seconds, io_bytes, **known)


@pytest.mark.parametrize(
    ("pair", "expected"),
    [
        (readings(IN_SCRIPT), False),
        (readings(IN_SCRIPT, 9), True),
        (readings(IN_SCRIPT, 0, 10**8), True),
        (readings(IN_BARRIER, 9), False),
        (readings('  File "/train.py", line 9 in retrieval_loss'), False),
        (readings('  File "/lib/torch/utils/checkpoint.py", line 9 in checkpoint'), False),
        (readings('  File "/lib/torch/_inductor/compile_fx.py", line 9 in wait'), True),
    ],
)
def test_work_between_steps_is_no_stall(pair, expected):
    assert is_working(*pair) == expected


@pytest.mark.parametrize(
    ("known", "expected"),
    [
        ({"pending": Pending(collective="all_reduce")}, "all_reduce"),
        ({"has_unfinished_step": True}, "device"),
        ({"is_inside_step": True}, "device"),
        ({"is_inside_step": True, "pending": Pending(collective=None)}, None),
    ],
)
def test_a_rank_that_spins_on_nccl_at_a_line_of_the_script_is_waiting(known, expected):
    pair = readings(IN_SCRIPT, 10, **known)
    assert (waits_in(*pair), is_working(*pair)) == (expected, expected is None)


@pytest.mark.parametrize(
    ("waits", "world_size", "expected"),
    [
        (["barrier", None], 2, ("culprit", 1)),
        (["barrier", "barrier"], 2, ("suspect", None)),
        (["barrier", "device"], 4, ("victim", None)),
        ([None, None], 2, None),
    ],
)
def test_the_rank_that_waits_for_nobody_holds_the_others_up(waits, world_size, expected):
    common = {"time": 0, "job": "j", "host": "node", "step": 5, "in_pass": False, "world_size": world_size, "stack": ""}
    positions = [Position(rank=rank, step=5, waits_in=wait) for rank, wait in enumerate(waits)]
    found = assess_stall([StalledRank(rank=each.rank, position=each, **common) for each in positions])
    assert (found and (found.role, found.rank)) == expected


def test_ranks_that_stand_alike_share_a_clause():
    positions = [Position(rank=rank, step=7, batches=7, waits_in="backward") for rank in (0, 1, 3)]
    positions.append(Position(rank=2, step=6, batches=6, loader_ended=True, waits_in="barrier"))
    assert hangs.describe(positions, None) == (
        "rank 2's loader ended after 6 batches and it waits in a barrier; "
        "ranks 0-1, 3 have fetched 7 batches and wait in backward"
    )


@pytest.mark.skipif("SigCgt" not in Path("/proc/self/status").read_text(), reason="the kernel does not show handlers")
def test_a_rank_without_the_stack_handler_survives_being_probed(tmp_path):
    (tmp_path / layout.STACK).touch()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as rank:
        watch = StallWatch(SpoolReader(tmp_path), rank.pid, 0.2)
        wait_for(lambda: watch.update(1) or watch.stalled, "the stall")
    assert (rank.returncode, watch.stack[:9]) == (0, "(no stack")


# Rank 0 waits as it would under NCCL: the collective returns at once, and a later line spins.
SCRIPT = """
    import os, time
    import torch
    import torch.distributed as dist
    from torch.utils.data import DataLoader

    def retrieval_loss():
        while not os.path.exists("go"): time.sleep(0.2)  # fails

    def score():
        end = time.time() + 4
        while time.time() < end:
            pass

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 3))
    for step, x in enumerate(DataLoader(torch.randn(64, 4), batch_size=4)):
        model(x).sum().backward()
        if step == 2 and dist.get_rank() == 1:
            retrieval_loss()
        work = dist.all_reduce(torch.ones(1), async_op=True)
        while not work.is_completed(): pass
        if step == 6:
            if dist.get_rank() == 0:
                score()
            dist.barrier()
"""


def test_a_stall_names_the_holder_and_a_job_that_goes_on_ends_without_a_report(space):
    script = space.write(SCRIPT)
    flags = ("--stall-seconds", "2")
    job = space.start(*LASTGOOD, "run", *flags, "--", *launcher(2), script, env={"GLOO_SOCKET_IFNAME": "lo"})
    wait_for(lambda: list(space.state.glob("incidents/*/record.json")), "the incident", 200)
    report = " ".join(space.lastgood("show", "last").stdout.split())
    assert "rank 1 stalled in epoch 1, step 3" in report
    assert f"rank 1 has fetched 3 batches and is at train.py:{line_of(script)}; rank 0 has" in report
    assert "waits in all_reduce at train.py" in report

    (space.cwd / "go").touch()
    errors = job.communicate()[1]
    assert job.returncode == 0 and "lastgood" not in errors, errors
    found = space.incident()
    assert (found["family"], found["rank"], found["recovered"], found["final"]) == ("stall", 1, True, True)
    assert f'train.py", line {line_of(script)} in' in found["stacks"]["1"]
    assert "stalled" not in space.lastgood("show", "last").stdout
