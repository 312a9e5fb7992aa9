"""On a real GPU the hook changes nothing, and never waits."""

import sys
import urllib.request

import pytest
import torch

from tests.support.jobs import launcher, wait_for

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("switch", ["plain", "resident", "large", "nccl"])
def test_a_run_never_waits_for_the_device_and_ends_with_the_same_weights(space, script, switch):
    command = [*(launcher(1, "--nnodes=1") if switch == "nccl" else launcher()), script, switch, "never_wait"]
    watched, bare = space.lastgood("run", "--", *command), space.call(*command)
    assert (watched.returncode, watched.stdout) == (0, bare.stdout), watched.stderr
    assert "lastgood:" not in watched.stderr and space.ask("list") == []


def test_a_failed_check_is_told_and_leaves_the_context_alive(space, script):
    result = space.run(script, "check", "never_wait")
    assert result.returncode == 0 and "check failed in step 38: not this step" in result.stderr


def test_a_captured_graph_holds_nothing_of_lastgood(space):
    script = space.write("""
        import torch
        torch.manual_seed(0)
        model, x = torch.nn.Linear(8, 8).cuda(), torch.ones(4, 8, device="cuda")
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            model(x).sum().backward()
        stream.synchronize()
        model.zero_grad()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            model(x).sum().backward()
        for batch in torch.utils.data.DataLoader(torch.ones(40, 8), batch_size=4):
            x.copy_(batch)
            graph.replay()
        print(model.weight.grad.sum().item())
    """)
    result = space.run(script)
    assert (result.returncode, result.stdout) == (0, "256.0\n") and "lastgood" not in result.stderr, result.stderr


def test_the_daemon_joins_a_rank_to_its_gpu(space, script):
    uuid = str(torch.cuda.get_device_properties(0).uuid)
    with space.daemon() as daemon:
        assert space.lastgood("run", "--daemon", daemon.address, "--", sys.executable, script).returncode == 0

        def scrape():
            lines = urllib.request.urlopen(daemon.metrics).read().decode().splitlines()
            print(*(line for line in lines if line.startswith("lastgood_")), sep="\n")
            return {line.partition("{")[0] for line in lines if uuid in line}

        wanted = {"lastgood_rank_gpu_info", "lastgood_gpu_temperature_celsius", "lastgood_gpu_memory_used_bytes"}
        assert wait_for(scrape, "the GPU's metrics", 10) >= wanted
    assert {row["check"]: row["status"] for row in space.ask("doctor")}["NVML"] == "ok"
