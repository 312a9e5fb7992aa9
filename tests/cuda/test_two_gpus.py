"""The tap and the Flight Recorder between two ranks under NCCL."""

import pytest
import torch

from tests.support.jobs import LASTGOOD, launcher, line_of, wait_for

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")]

HEAD = """
    import hashlib, os, sys, time
    import torch
    import torch.distributed as dist
    from torch import nn
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    rank = dist.get_rank()
    torch.manual_seed(0)
    data = TensorDataset(torch.rand(96, 4) + 1)
    loader = DataLoader(data, batch_size=4, sampler=DistributedSampler(data, shuffle=False), pin_memory=True)
    model = nn.Linear(4, 2, bias=False).to(device)

    def wait_until_there(name):
        while not os.path.exists(name): time.sleep(0.2)  # holds
"""
TRAINING = """
    if "nan" in sys.argv:
        data.tensors[0][41] = 0
    if "sharded" in sys.argv:
        from torch.distributed.fsdp import fully_shard
        fully_shard(model)
    elif "fsdp1" in sys.argv:
        from torch.distributed.fsdp import FullyShardedDataParallel
        model = FullyShardedDataParallel(model, device_id=device)
    else:
        model = nn.parallel.DistributedDataParallel(model, device_ids=[device])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, (x,) in enumerate(loader, 1):
        torch.cuda.set_sync_debug_mode("error" if "never_wait" in sys.argv and step > 3 else "default")
        torch.cuda._sleep(20_000_000)  # lets the host run ahead
        loss = model(x.to(device, non_blocking=True))[:, 0].abs().sqrt().sum()
        if "hang" in sys.argv and (rank, step) == (1, 4):
            wait_until_there("go")
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if "hang" in sys.argv:
            loss.item()  # waits
    torch.cuda.set_sync_debug_mode("default")
    if rank == 0 and not {"sharded", "fsdp1"} & set(sys.argv):
        print(hashlib.sha256(model.module.weight.detach().cpu().numpy().tobytes()).hexdigest())
    dist.destroy_process_group()
"""
ENV = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}


def test_the_tap_changes_no_bit_and_never_waits(space):
    script = space.write(HEAD + TRAINING)
    watched, bare = space.run(script, "never_wait", ranks=2, env=ENV), space.call(*launcher(2), script, env=ENV)
    assert (watched.returncode, watched.stdout.split()[-1]) == (0, bare.stdout.split()[-1]), watched.stderr
    assert "lastgood:" not in watched.stderr and space.ask("list") == []


@pytest.mark.parametrize("wrapper", ["replicated", "sharded"])
def test_the_tap_names_the_rank_of_a_nan_without_a_replay(space, wrapper):
    space.run(space.write(HEAD + TRAINING), "nan", wrapper, ranks=2, flags=["--no-replay"], env=ENV)
    found = space.incident()
    assert (found["role"], found["rank"], found["step"], found["came_from"]) == ("culprit", 1, 6, "own")


@pytest.mark.not_simulated("collectives that return before the peers have joined them")
def test_the_flight_recorder_lists_a_collective_until_the_other_rank_has_joined_it(space):
    body = """
    from lastgood.tensors.flight_recorder import pending_collectives

    def comes_to_list(names):
        deadline = time.monotonic() + 30  # NCCL's watchdog notes an end a moment later
        while (listed := pending_collectives()) != names and time.monotonic() < deadline:
            time.sleep(0.1)
        assert listed == names, listed

    value = torch.ones(1, device=device)
    dist.all_reduce(value)
    comes_to_list([])
    if rank == 1:
        wait_until_there("go")
    dist.all_reduce(value)
    if rank == 0:
        comes_to_list(["all_reduce"])
        open("go", "w").close()
    assert value.item() == 4
    comes_to_list([])
    dist.destroy_process_group()
    """
    result = space.call(*launcher(2), space.write(HEAD + body), env=ENV)
    assert result.returncode == 0, result.stderr[-5000:]


@pytest.mark.not_simulated("collectives that return before the peers have joined them")
def test_a_rank_that_spins_at_a_line_of_the_script_is_seen_to_wait_in_its_collective(space):
    script = space.write(HEAD + TRAINING)
    job = space.start(*LASTGOOD, "run", "--stall-seconds", "4", "--", *launcher(2), script, "hang", env=ENV)
    wait_for(lambda: list(space.state.glob("incidents/*/record.json")), "the incident", 200)
    found = space.incident()
    stood = {each["rank"]: (each["waits_in"], each["place"]["line"]) for each in found["positions"]}
    assert (found["family"], found["rank"]) == ("stall", 1)
    assert stood == {0: ("all_reduce", line_of(script, "# waits")), 1: (None, line_of(script, "# holds"))}
    (space.cwd / "go").touch()
    errors = job.communicate()[1]
    assert job.returncode == 0 and space.incident()["recovered"], errors


@pytest.mark.parametrize("wrapper", ["sharded", "fsdp1"])
def test_a_nan_that_only_the_tap_sees_is_replayed(space, wrapper):
    space.run(space.write(HEAD + TRAINING), "nan", wrapper, ranks=2, env=ENV)
    found = space.incident()
    assert (found["verdict"], found["rank"], [each["index"] for each in found["samples"]]) == ("reproduced", 1, [41])


@pytest.mark.simulated
def test_a_finished_batch_of_sends_is_not_taken_for_what_the_rank_waits_in(space):
    body = """
    from lastgood.tensors.flight_recorder import pending_collectives
    from simulated_gpu import runtime

    out, into = torch.ones(2, 4, device=device)
    def exchange():
        dist.batch_isend_irecv([dist.P2POp(dist.isend, out, 1 - rank), dist.P2POp(dist.irecv, into, 1 - rank)])
    def waits_in(*calls):
        for call in calls:
            torch.cuda.synchronize()
            call()
        return pending_collectives()

    runtime.is_held.value = 1
    reduce, alone = lambda: dist.all_reduce(out), lambda: (dist.recv if rank else dist.send)(out, 1 - rank)
    assert waits_in(reduce, exchange, reduce) == waits_in(*[exchange] * 40, reduce) == ["all_reduce"]
    assert waits_in(exchange) == ["batch_isend_irecv"]
    assert waits_in(alone) == ["recv" if rank else "send"]
    assert waits_in(exchange, int) == []
    dist.destroy_process_group()
    """
    result = space.call(*launcher(2), space.write(HEAD + body), env=ENV)
    assert result.returncode == 0, result.stderr[-5000:]


def test_gradients_are_not_read_before_fsdp_has_joined_their_stream(space):
    body = """
    from torch.distributed.fsdp import fully_shard
    from lastgood.intercept.boundary import boundary
    from lastgood.spool.reader import SpoolReader

    optimizer = torch.optim.SGD(fully_shard(model).parameters(), lr=0.01)
    for step, (x,) in enumerate(loader, 1):
        model.set_is_last_backward(step % 2 == 0)
        model(x.to(device)).sum().backward()
        if step % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
    torch.cuda.synchronize()
    steps = SpoolReader(boundary.tracker.observers[0].spool.folder).recent_statistics(12)
    assert [step.gradient_norm is not None for step in steps] == [False, True] * 6, steps
    dist.destroy_process_group()
    """
    result = space.run(space.write(HEAD + body), ranks=2, env=ENV)
    assert result.returncode == 0, result.stderr[-5000:]
