"""Faults that take two ranks, with real jobs on one node."""

import pytest

from tests.support.jobs import launcher, line_of

HEAD = """
    import datetime, hashlib, sys
    import torch
    import torch.distributed as dist
    from torch import nn
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=int(sys.argv[1])))
    rank = dist.get_rank()
    torch.manual_seed(0)
    data = TensorDataset(torch.rand(96, 4) + 1)
    loader = DataLoader(data, batch_size=4, sampler=DistributedSampler(data, shuffle=False))
"""
ENV = {"GLOO_SOCKET_IFNAME": "lo"}


def printed(result):
    return " ".join(result.stderr[result.stderr.find("lastgood: ") :].split())


def test_ddps_unused_parameters_are_named_with_their_rank_and_step(space):
    body = """
    class Experts(nn.ModuleList):
        def forward(self, x, idle):
            return sum(expert(x) for at, expert in enumerate(self) if at != idle)

    experts = Experts(nn.Linear(4, 1) for _ in range(3))
    experts[0].weight.requires_grad_(False)
    model = nn.parallel.DistributedDataParallel(experts)
    for step, (x,) in enumerate(loader, 1):
        model(x, 1 if (rank, step) == (1, 5) else None).sum().backward()  # fails
    """
    script = space.write(HEAD + body)
    result, found = space.run(script, "60", ranks=2, env=ENV), space.incident()
    assert (found["family"], found["rank"], found["failure"]["line"]) == ("unused_parameters", 1, line_of(script))
    assert "1.weight, 1.bias got no gradient on rank 1 in step 5" in printed(result)


@pytest.mark.cluster
def test_a_timeout_is_not_filed_under_a_batch_that_the_rank_has_skipped(space):
    body = """
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
    for step, x in enumerate(DataLoader(torch.rand(40, 4), batch_size=4), 1):
        if (rank, step) != (1, 7):
            model(x).sum().backward()
        if step == 7:
            break
    dist.barrier()
    """
    space.run(space.write(HEAD + body), "4", ranks=2, env=ENV)
    found = space.incident()
    assert (found["family"], found["rank"], found["step"]) == ("collective_timeout", 1, 6)


@pytest.mark.cluster
@pytest.mark.parametrize(("ending", "family"), [("dist.barrier()", "collective_timeout"), ("", "peer_lost")])
def test_uneven_data_is_explained(space, ending, family):
    body = f"""
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
    for x in DataLoader(torch.rand(28 - 4 * rank, 4), batch_size=4):
        model(x).sum().backward()  # fails
    {ending}
    """
    script = space.write(HEAD + body)
    result, found = space.run(script, "20", ranks=2, env=ENV), space.incident()
    assert (found["family"], found["rank"]) == (family, 1)
    assert "rank 1's loader ended after 6 batches" + " and it waits in a barrier" * bool(ending) in printed(result)
    assert f"rank 0 has fetched 7 batches and waits in backward at train.py:{line_of(script)}" in printed(result)
    assert "model.join()" in printed(result)


TRAINING = """
    model, scale = nn.parallel.DistributedDataParallel(nn.Linear(4, 1)), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([*model.parameters(), scale], lr=0.01)
    for step, (x,) in enumerate(loader):
        with model.no_sync() if step % 2 == 0 else torch.enable_grad():
            ({loss}).square().mean().backward()
        if step % 2:
            {before_update}
            optimizer.step()
            optimizer.zero_grad()
    weights = b"".join(each.detach().numpy().tobytes() for each in model.parameters())
    if rank == 0:
        print(hashlib.sha256(weights).hexdigest())
"""


def test_the_tap_changes_no_bit_and_replicas_that_agree_raise_no_warning(space):
    script = space.write(HEAD + TRAINING.format(loss="model(x)", before_update="pass"))
    watched, plain = space.run(script, "60", ranks=2, env=ENV), space.call(*launcher(2), script, "60", env=ENV)
    assert (watched.returncode, watched.stdout) == (0, plain.stdout) and plain.stdout
    assert "lastgood" not in watched.stderr


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("loss", "before_update", "drifts"),
    [
        ("model(x) * scale", "pass", True),
        ("model.module(x)", "pass", True),
        ("model(x) * scale", "dist.all_reduce(scale.grad)", False),
    ],
)
def test_replicas_that_drift_apart_get_a_warning(space, loss, before_update, drifts):
    script = space.write(HEAD + TRAINING.format(loss=loss, before_update=before_update))
    result = space.run(script, "60", ranks=2, env=ENV)
    assert (result.returncode, result.stderr.count("replicas are drifting apart")) == (0, drifts), result.stderr
    assert space.ask("list") == []


@pytest.mark.cluster
@pytest.mark.parametrize("wrapped", ["DDP(model)", "torch.compile(DDP(model), backend='aot_eager')", "sharded(model)"])
def test_a_nan_of_one_ranks_backward_pass_has_its_rank_without_a_replay(space, wrapped):
    body = f"""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.nn.parallel import DistributedDataParallel as DDP

    def sharded(model):
        return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))

    data.tensors[0][41] = 0
    model = nn.Linear(4, 2, bias=False)
    model = {wrapped}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for (x,) in loader:
        model(x)[:, 0].abs().sqrt().sum().backward()  # under FSDP, only rank 0's shard of the gradient is NaN
        optimizer.step()
        optimizer.zero_grad()
    """
    space.run(space.write(HEAD + body), "60", ranks=2, flags=["--no-replay"], env=ENV)
    found = space.incident()
    assert (found["role"], found["rank"], found["step"], found["came_from"]) == ("culprit", 1, 6, "own")
