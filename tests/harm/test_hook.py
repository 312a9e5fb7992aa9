"""The hook costs a script no memory, depth or time that would end it."""

import sys
import textwrap

import pytest

from tests.support.jobs import LASTGOOD, launcher
from tests.support.scripts import START, run, summary


@pytest.mark.parametrize("policy", ["record", "skip"])
def test_nothing_stays_alive_that_the_script_has_let_go(space, policy):
    source = """
        import gc, weakref, lastgood
        watched = []
        def look(number, **options):
            data = TensorDataset(features.clone()[number:], labels[number:])
            lastgood.name_samples(data, lambda index: str(len(data)))
            loader = DataLoader(data, **options)
            batch = next(iter(loader))
            watched.extend(map(weakref.ref, (data, data.tensors[0], loader, batch[0])))
            return batch
        look(0, batch_size=8, num_workers=1, persistent_workers=True)
        look(1, batch_size=None, sampler=[slice(0, 8)])
        gc.collect()
        print(sum(each() is not None for each in watched))
        batch = look(2, batch_size=8)
        update(F.cross_entropy(model(batch[0]), batch[1]))
        del batch
        gc.collect()
        print(sum(each() is not None for each in watched))
    """
    result = space.run(space.write(START + textwrap.dedent(source)), flags=["--on-fault", policy])
    assert result.stdout == "0\n0\n", result.stderr


def test_a_recursive_module_gets_as_deep_as_it_does_bare(space):
    source = """
        class Tree(nn.Module):
            def forward(self, x, depth):
                return self(x, depth - 1) if depth else x
        for depth in range(200, 400):
            try:
                Tree()(features, depth)
            except RecursionError:
                break
        print(depth)
    """
    script = space.write(START + textwrap.dedent(source))
    assert space.run(script).stdout == space.call(sys.executable, script).stdout != ""


SCRIPTED = """
    import sys
    layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    teacher = torch.jit.script(nn.Linear(4, 4).requires_grad_(False))
    model = nn.Sequential(torch.jit.script(layers), torch.jit.trace(nn.Linear(4, 3), features))
    model = torch.jit.script(model) if sys.argv[1] == "root" else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    labels[50] = int(sys.argv[2])
    for x, y in DataLoader(Files(), 8):
        update(F.cross_entropy(model(teacher(x)), y))
    print([value.tolist() for value in model.state_dict().values()])
"""


@pytest.mark.parametrize("where", ["root", "inside"])
def test_torchscript_is_recorded(space, where):
    script, report = run(space, SCRIPTED, where, 9)
    incident = space.incident()
    assert (summary(incident), incident["weights"]["state"]) == (("reproduced", "data", [50]), "exact")
    assert "differs" not in report
    healthy = space.run(script, where, 1, flags=["--on-fault", "skip"])
    assert (healthy.returncode, healthy.stdout) == (0, space.call(sys.executable, script, where, 1).stdout)
    assert "stopped" not in healthy.stderr


def test_a_blocked_disk_holds_no_rank_past_its_timeout(space):
    source = """
        import datetime, time, torch.distributed as dist
        from lastgood.bundle.writer import BundleWriter
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
        dist.barrier()
        group = dist.new_group(timeout=datetime.timedelta(seconds=6))
        if dist.get_rank() == 0:
            BundleWriter.add = lambda *_: time.sleep(600)
        else:
            from lastgood.hook.health.monitor import HealthMonitor
            HealthMonitor.look_before_update = HealthMonitor._state_before = lambda *_: None  # it sees the NaN too late
        for step, (x, y) in enumerate(DataLoader(Files(), 16)):
            update(F.cross_entropy(model(x), y) / (step != 5))
            dist.barrier(group)
    """
    result = space.run(space.write(START + textwrap.dedent(source)), ranks=2, flags=["--no-replay"])
    assert result.returncode == 0, result.stderr


PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10)
"""


@pytest.mark.answers
@pytest.mark.whole_job
def test_a_dataset_in_memory_is_not_copied_for_each_sample(space):
    source = """
        features, labels = torch.rand(60_000, 784), torch.arange(60_000) % 3
        model = nn.Linear(784, 3)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        labels[1283] = 3
        for x, y in DataLoader(TensorDataset(features, labels), 128):
            update(F.cross_entropy(model(x), y))
    """
    script = space.write(START + textwrap.dedent(source))
    megabytes = int(space.call(sys.executable, "-c", PEAK, *launcher(), script).stdout)
    limit = {"LASTGOOD_REPLAY_MEMORY_LIMIT": f"{megabytes + 200}M"}
    space.run(script, env=limit)
    assert summary(space.incident()) == ("reproduced", "data", [1283])
    scan = space.call(*LASTGOOD, "scan", "last", "--forward", env=limit)
    assert "TensorDataset[1283]" in scan.stdout and "Not covered" not in scan.stdout, scan.stderr
