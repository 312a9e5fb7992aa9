"""Real asserts, streams and NCCL. `make test-gpu` runs these; without a GPU they are skipped."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support.jobs import launcher, line_of

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]

SCRIPT = """
    import hashlib, os, sys
    import torch, torch.distributed as dist, torch.nn.functional as F
    from torch import nn
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

    fault = sys.argv[1]
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    torch.manual_seed(0)
    features, labels = torch.randn(512, 64), torch.arange(512) % 10
    if fault == "label":
        labels[301] = 10
    if fault == "nan":
        features[301] = float("nan")
    data, sampler = TensorDataset(features, labels), None
    model = nn.Sequential(nn.Linear(64, 256), nn.Dropout(0.1), nn.ReLU(), nn.Linear(256, 10)).to(device)
    if "RANK" in os.environ:
        dist.init_process_group("nccl", device_id=device)
        model, sampler = nn.parallel.DistributedDataParallel(model), DistributedSampler(data, shuffle=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, (x, y) in enumerate(DataLoader(data, batch_size=8, sampler=sampler, num_workers=2, pin_memory=True)):
        torch.cuda.set_sync_debug_mode("error" if fault == "none" and step > 3 else "default")
        torch.cuda._sleep(20_000_000)  # lets the host run ahead
        loss = F.cross_entropy(model(x.to(device, non_blocking=True)), y.to(device, non_blocking=True))  # fails
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    torch.cuda.set_sync_debug_mode("default")
    print(hashlib.sha256(b"".join(p.detach().cpu().numpy().tobytes() for p in model.parameters())).hexdigest())
"""


def test_a_healthy_run_never_waits_for_the_device_and_ends_with_the_same_weights(space):
    script = space.write(SCRIPT)
    watched, bare = space.run(script, "none"), space.call(*launcher(), script, "none")
    assert (watched.returncode, watched.stdout) == (0, bare.stdout)
    assert "lastgood" not in watched.stderr and space.ask("list") == []


@pytest.mark.parametrize("nccl", [False, True])
def test_a_real_assert_is_reproduced_and_diagnosed(space, nccl):
    script, ranks = space.write(SCRIPT), min(2, torch.cuda.device_count()) if nccl else 1
    result = space.lastgood("run", "--", *(launcher(ranks, "--nnodes=1") if nccl else launcher()), script, "label")
    assert "t >= 0 && t < n_classes" in result.stderr
    incident = space.incident()
    assert (incident["family"], incident["verdict"], incident["rank"]) == ("class_target", "reproduced", 301 % ranks)
    assert (incident["failure"]["line"], incident["replay"]["device"]) == (line_of(script), "cuda")
    assert [sample["index"] for sample in incident["samples"]] == [301]
    assert incident["weights"]["state"] != "absent" and incident["gpu_uuid"].startswith(("GPU-", "MIG-"))
    bundle = space.pull(incident["id"])
    assert 10 in load_file(bundle / "batches/failing/batch-0.safetensors")["batch[1]"]
    assert incident["gpu_uuid"] in (bundle / "gpu.json").read_text()
    assert space.lastgood("replay", incident["id"], "--device", "cpu").returncode == 1


def test_a_nan_is_caught_although_the_host_ran_ahead(space):
    assert space.run(space.write(SCRIPT), "nan").returncode == 0
    incident = space.incident()
    assert (incident["family"], incident["step"]) == ("non_finite", 38)
    assert [sample["index"] for sample in incident["samples"]] == [301]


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
    assert (result.returncode, result.stdout) == (0, "256.0\n") and "lastgood" not in result.stderr
