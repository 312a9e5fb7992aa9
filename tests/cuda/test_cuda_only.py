"""What goes differently on a GPU than on the CPU: numerics, memory, autograd's threads, and sync debug mode."""

import math

import pytest
import torch

from lastgood.hook.device.devices import CudaDevice
from lastgood.hook.device.gradient_norm import gradient_norm
from tests.support.jobs import line_of
from tests.support.scripts import run, summary
from tests.surviving.test_gate import SKIP

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_a_huge_gradient_is_finite_and_is_read_in_place(dtype):
    weight = torch.nn.Parameter(torch.ones(1 << 20, dtype=dtype, device="cuda"))
    weight.grad, device = torch.full_like(weight, 1e20), CudaDevice(weight.device)
    torch.cuda.reset_peak_memory_stats()
    assert gradient_norm([weight], device).item() == pytest.approx(1024e20, rel=0.01)
    assert dtype.is_complex or torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < weight.nbytes / 4
    weight.grad[5] = math.inf
    assert not gradient_norm([weight], device).isfinite()


def test_a_job_at_its_memory_limit_is_diagnosed(space):
    source = """
        limit = 3 * (128 << 20) + (256 << 20)  # the step's three tensors, and what the checks may take
        torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.get_device_properties(0).total_memory)
        model.cuda()
        features[1, 0] = 0
        for x, y in DataLoader(TensorDataset(features[:2], labels[:2]), 2):
            x = x.cuda()
            wide = x[:, :1].bfloat16().expand(2, 1 << 25).contiguous()
            wide = (wide / wide)[:, :4].float()  # fails
            update(F.cross_entropy(model(wide), y.cuda()))
    """
    script, _ = run(space, source)
    incident = space.incident()
    assert summary(incident) == ("reproduced", "data", [1])
    assert (incident["first_non_finite"]["op"], incident["first_non_finite"]["line"]) == ("div", line_of(script))


@pytest.mark.parametrize("loss", ["checkpoint(block, x, gain, use_reentrant=True)", "slope_of(x * gain)"])
def test_a_node_that_is_made_in_the_backward_pass_is_not_taken_for_another(space, loss):
    source = f"""
        from torch.utils.checkpoint import checkpoint
        model.cuda()
        first = nn.Linear(4, 4).cuda()
        optimizer.add_param_group(dict(params=first.parameters()))
        def block(x, gain):
            return (x * gain).sqrt()  # fails with checkpoint
        def slope_of(x):
            curve = (x - 0).pow(1.5)  # fails with slope_of
            return torch.autograd.grad(curve.sum(), x, create_graph=True)[0]
        features[1, 2] = 0
        for x, y in DataLoader(TensorDataset(features[:16], labels[:16]), 4):
            gain = first(x := x.cuda()).exp()
            update(model(torch.tanh({loss})).square().mean())
    """
    script, _ = run(space, source)
    incident, name = space.incident(), loss.partition("(")[0]
    assert summary(incident) == ("reproduced", "data", [1])
    assert incident["first_non_finite"]["op"] == {"checkpoint": "sqrt", "slope_of": "pow"}[name]
    assert incident["first_non_finite"]["line"] == line_of(script, f"# fails with {name}")


@pytest.mark.parametrize("flags", [[], SKIP])
def test_sync_debug_mode_sees_no_wait_of_lastgood_even_at_a_fault(space, flags):
    source = """
        model = nn.Sequential(nn.BatchNorm1d(4), model).cuda()
        features[50] = float("nan")
        torch.cuda.set_sync_debug_mode("error")
        for x, y in DataLoader(TensorDataset(features, labels), 16):
            optimizer.zero_grad()
            F.cross_entropy(model(x.cuda(non_blocking=True)), y.cuda(non_blocking=True)).backward()
            torch.cuda.current_stream().record_event().synchronize()
            optimizer.step()
        assert torch.cuda.get_sync_debug_mode() == 2
    """
    _, report = run(space, source, flags=[*flags, "--no-replay"])
    incident = space.incident()
    assert "Traceback" not in report and incident["step"] == 4
    assert incident.get("has_state") or flags


def test_the_path_of_a_nan_leaves_out_its_copy_to_the_gpu(space):
    source = """
        model.cuda()
        features[5] = float("nan")
        for x, y in DataLoader(TensorDataset(features[:8], labels[:8]), 4):
            x = x.cuda()
            x = x * 2
            update(F.cross_entropy(model(x), y.cuda()))
    """
    _, report = run(space, source)
    assert "path mul train.py" in report and "_to_copy" not in report


@pytest.mark.parametrize("skipped", [1, 2, 5])
def test_a_loop_that_skips_its_first_batches_is_not_taken_for_one_that_fetches_ahead(space, skipped):
    source = f"""
        model.cuda()
        labels[61] = 3
        def train(batches):
            for x, y in batches:
                update(F.cross_entropy(model(x.cuda()), y.cuda()))
        batches = iter(DataLoader(Files(), 8))
        for _ in range({skipped}):
            next(batches)
        train(batches)
    """
    run(space, source)
    assert (summary(space.incident()), space.incident()["step"]) == (("reproduced", "data", [61]), 8 - skipped)
