"""From a rank on the second GPU, through the daemon and NVML, to a replay on the first and a metric in Prometheus."""

import pynvml
import pytest

from tests import simulated_gpu
from tests.support.jobs import LASTGOOD, launcher, line_of, wait_for
from tests.support.monitoring import eventually, prometheus

pytestmark = [pytest.mark.gpu, pytest.mark.simulated, pytest.mark.whole_job]

SCRIPT = """
    import os, time, torch, torch.distributed as dist
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl", device_id=device)
    data = TensorDataset(torch.ones(64, 4), torch.arange(64) % 3)
    data.tensors[1][41] = 3
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 3).to(device))
    for step, (x, y) in enumerate(DataLoader(data, 4, sampler=DistributedSampler(data, shuffle=False))):
        while step == 3 and not os.path.exists("go"):
            time.sleep(0.1)
        torch.nn.functional.cross_entropy(model(x.to(device)), y.to(device)).backward()  # fails
"""


def test_a_fault_on_a_doubtful_gpu_is_tried_on_the_other_and_shows_in_prometheus(space, tmp_path):
    nvml, variables = simulated_gpu.machine(tmp_path / "machine", 2)
    first, second = nvml.uuids
    space.env |= {name: value for name, value in variables.items() if name != "PYTHONPATH"}
    script = space.write(SCRIPT)
    with space.daemon() as daemon, prometheus(tmp_path, [daemon.metrics.split("/")[2]]) as server:
        job = space.start(*LASTGOOD, "run", "--daemon", daemon.address, "--", *launcher(2), script)
        in_use = 'lastgood_rank_gpu_info{rank="1"} * on (UUID) group_left lastgood_gpu_memory_used_bytes > 0'
        assert eventually(lambda: server.query(in_use), 200)[0]["metric"]["UUID"] == second
        with nvml.loaded():
            pynvml.nvmlInit()
            (holder,) = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(1))
        assert [each.environ()["RANK"] for each in space.processes() if each.pid == holder.pid] == ["1"]

        nvml.set(1, nvlink_recovery_errors=1)
        (space.cwd / "go").touch()
        assert "device-side assert triggered" in job.communicate()[1]
        wait_for(lambda: space.incident("--daemon", daemon.address)["final"], "the replays")
        found = space.incident("--daemon", daemon.address)
        assert (found["rank"], found["gpu_uuid"], found["failure"]["line"]) == (1, second, line_of(script))
        assert [sample["index"] for sample in found["samples"]] == [41]
        assert found["hardware"]["second_gpu"] == {
            "gpu": first,
            "verdict": "reproduced",
            "fails_only_on_own_gpu": False,
        }
        eventually(lambda: server.query('lastgood_replays_total{verdict="reproduced"} == 1'))
        assert server.query('lastgood_incident_timestamp_seconds{family="class_target", role="culprit"}')
