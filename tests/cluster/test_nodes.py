"""Jobs of several nodes on loopback, each node with a state folder of its own."""

import shutil
import subprocess
import sys
import textwrap
from contextlib import ExitStack

import pytest

from tests.cluster import nccl
from tests.support.jobs import LASTGOOD, free_port, launcher
from tests.support.monitoring import alertmanager, eventually, prometheus, webhook

pytestmark = pytest.mark.cluster

SCRIPT = """
    import torch
    import torch.distributed as dist
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

    dist.init_process_group(
        "gloo",
        rank=int(os.environ.get("RANK") or os.environ["SLURM_PROCID"]),
        world_size=int(os.environ.get("WORLD_SIZE") or os.environ["SLURM_NTASKS"]),
    )
    torch.manual_seed(0)
    inputs, labels = torch.rand(96, 4) + 1, torch.arange(96) % 3
    {poison}
    data = TensorDataset(inputs, labels)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 3, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with as_under_nccl():
        for x, y in DataLoader(data, batch_size=4, sampler=DistributedSampler(data, shuffle=False)):
            torch.nn.functional.cross_entropy(model(x).abs().sqrt(), y).backward()
            optimizer.step()
            optimizer.zero_grad()
"""


def write(space, poison):
    return space.write(nccl.PRELUDE + textwrap.dedent(SCRIPT.format(poison=poison)))


def on_node(space, node):
    return {"LASTGOOD_STATE_DIR": str(space.root / f"node-{node}"), "GLOO_SOCKET_IFNAME": "lo"}


def torchrun_nodes(space, script, flags_by_node):
    torchrun = launcher(1, f"--nnodes={len(flags_by_node)}", f"--master-port={free_port()}")
    nodes = [
        space.start(
            *(*LASTGOOD, "run", "--job", "cells", *flags, "--", *torchrun, f"--node-rank={node}", script),
            env=on_node(space, node),
            stdout=subprocess.DEVNULL,
        )
        for node, flags in enumerate(flags_by_node)
    ]
    return [node.communicate()[1] for node in nodes]


def test_four_nodes_whose_victims_abort_page_once_and_name_the_culprits_node(space):
    script, archive = write(space, "labels[42] = 7"), space.root / "archive"
    with ExitStack() as stack:
        flags = ("--archive", str(archive))
        daemons = [stack.enter_context(space.daemon(*flags, env=on_node(space, node))) for node in range(4)]
        hook = stack.enter_context(webhook())
        manager = stack.enter_context(alertmanager(space.root, hook.url, group_wait="20s"))
        server = stack.enter_context(
            prometheus(space.root, [d.metrics.split("/")[2] for d in daemons], manager.address)
        )
        errors = torchrun_nodes(space, script, [("--daemon", daemon.address) for daemon in daemons])
        assert sum("remote process exited" in text for text in errors) == 3

        eventually(lambda: hook.notifications("page") and len(server.query("daemon:lastgood_incident:recent")) == 4)
        ever = server.query("max_over_time(lastgood_incident_timestamp_seconds[1h])")
        roles = sorted((series["metric"]["role"], series["metric"]["daemon"]) for series in ever)
        victims = sorted(("victim", daemon.address) for daemon in daemons if daemon is not daemons[2])
        assert roles == [("culprit", daemons[2].address), *victims]
        (page,) = hook.notifications("page")
        assert f"class_target; culprit on {daemons[2].address}" in page["commonAnnotations"]["summary"]
        assert page["commonAnnotations"]["command"] == f"lastgood pull --job cells --archive {archive}"


def test_a_nan_of_one_nodes_backward_pass_has_one_culprit_in_the_archive(space):
    archive = ("--archive", str(space.root / "archive"))
    errors = torchrun_nodes(space, write(space, "inputs[41] = 0"), [archive] * 2)
    victim, culprit = (space.ask("show", "last", env=on_node(space, node)) for node in (0, 1))
    assert (victim["role"], victim["rank"], victim["verdict"]) == ("victim", None, "not_replayed")
    assert "the cause lies on another node" in errors[0]
    assert (culprit["role"], culprit["rank"], culprit["samples"][0]["index"]) == ("culprit", 1, 41)

    for node in (0, 1):
        shutil.rmtree(space.root / f"node-{node}")
    joined = space.ask("show", "last", *archive)
    assert (joined["rank"], joined["samples"][0]["index"], len(joined["nodes"])) == (1, 41, 2)


def srun(space, script, nodes, per_node):
    """As `srun lastgood run -- python train.py` would."""
    common = {"SLURM_JOB_ID": "77", "SLURM_STEP_ID": "0", "SLURM_NTASKS": str(nodes * per_node)}
    common |= {"SLURM_STEP_TASKS_PER_NODE": f"{per_node}(x{nodes})", "MASTER_ADDR": "127.0.0.1"}
    common["MASTER_PORT"] = str(free_port())
    tasks = []
    for rank in range(nodes * per_node):
        node, local = divmod(rank, per_node)
        own = {"SLURM_PROCID": str(rank), "SLURM_NODEID": str(node), "SLURM_LOCALID": str(local)}
        tasks.append(
            space.start(*LASTGOOD, "run", "--", sys.executable, script, env=common | own | on_node(space, node))
        )
    return tasks


def test_srun_with_a_task_for_each_rank_gives_one_incident_on_each_node(space):
    errors = [task.communicate()[1] for task in srun(space, write(space, "labels[43] = 7"), 2, 2)]
    (victim,), (culprit,) = (space.ask("list", env=on_node(space, node)) for node in (0, 1))
    assert (victim["role"], victim["family"], victim["job"]) == ("victim", "peer_lost", "77")
    found = space.ask("show", culprit["id"], env=on_node(space, 1))
    assert (found["rank"], found["victims"], found["samples"][0]["index"]) == (3, [2], 43)
    reports = [text.count(" failed in epoch") for text in errors]
    assert (sum(reports[:2]), reports[2:]) == (1, [0, 1]), errors
    space.assert_nothing_left()


def test_a_failed_srun_task_does_not_wait_for_a_sibling_that_hangs(space):
    script = write(space, "labels[43] = 7; os.abort = lambda: __import__('time').sleep(600)")
    hung, failed = srun(space, script, 1, 2)
    assert "TensorDataset[43]" in failed.communicate()[1]
    assert hung.poll() is None
    hung.terminate()
    hung.communicate()
    assert len(space.ask("list", env=on_node(space, 0))) == 1
