"""The simulated GPU itself. That each op of the table asserts on it is in test_preconditions.py."""

import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]

MODELS = {
    "attention": lambda: nn.TransformerEncoderLayer(8, 1, 16, dropout=0.0, batch_first=True),
    "convolution": lambda: nn.Sequential(nn.Conv1d(6, 4, 3), nn.BatchNorm1d(4), nn.MaxPool1d(2), nn.GroupNorm(2, 4)),
    "lstm": lambda: nn.LSTM(8, 5, 2, bidirectional=True),
    "gru": lambda: nn.GRU(8, 5),
}
FUNCTIONS = {
    "causal attention": lambda x: F.scaled_dot_product_attention(*[x[None]] * 3, is_causal=True),
    "masked attention": lambda x: F.scaled_dot_product_attention(*[x[None]] * 3, attn_mask=x[0, :, :6] > -1),
    "fft": lambda x: torch.fft.irfft(torch.fft.rfft2(x) ** 2),
    "stft": lambda x: torch.stft(x.flatten(), 16, window=x.new_ones(16), return_complex=True).abs(),
    "mask": lambda x: x[x > 0],
    "sorting": lambda x: x.sort(1).values.cumsum(2) + x.topk(1, 1).values + x.detach().round().unique().sum(),
    "linear algebra": lambda x: torch.linalg.solve(x @ x.mT + x.new_ones(6).diag(), x),
    "resizing": lambda x: F.interpolate(x[None], scale_factor=1.5, mode="bilinear"),
}


def assert_agree(on_cpu, on_gpu):
    torch.manual_seed(0)
    found, given = [], torch.randn(4, 6, 8)
    for function, device in ((on_cpu, "cpu"), (on_gpu, "cuda:1")):
        output = function(x := given.to(device, copy=True).requires_grad_())
        (output := output[0] if isinstance(output, tuple) else output).sin().sum().backward()
        found.append([output, x.grad, *(each.grad for each in getattr(function, "parameters", list)())])
    torch.testing.assert_close(*found, check_device=False, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_agrees_with_the_cpu(name):
    assert_agree(model := MODELS[name](), copy.deepcopy(model).to("cuda:1"))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_agrees_with_the_cpu(name):
    assert_agree(FUNCTIONS[name], FUNCTIONS[name])


def test_what_it_cannot_compute_raises():
    values = torch.ones(1, 2, 8, 8, dtype=torch.half, device="cuda")
    with pytest.raises(NotImplementedError, match="cannot compute"):
        torch.ops.aten._scaled_dot_product_flash_attention(values, values, values)
    with pytest.raises(RuntimeError, match="same device"):
        values @ values.to("cuda:1")


def test_without_its_python_half_a_kernel_fails(space):
    result = space.call(
        sys.executable, "-c", "import torch; print(torch.ones(2, device='cuda'))", env={"PYTHONPATH": ""}
    )
    assert (result.returncode, result.stdout) == (1, "")


def test_a_copy_lands_only_when_the_device_gets_there(device):
    target = torch.zeros(2).pin_memory().copy_(torch.ones(2, device="cuda"), non_blocking=True)
    assert target.tolist() == [0, 0] and not device.is_idle()
    torch.cuda.synchronize()
    assert target.tolist() == [1, 1]


@pytest.mark.parametrize(("blocking", "raised"), [("0", "wait next"), ("1", "op wait next")])
def test_an_assert_is_sticky_and_comes_late_unless_launches_block(space, blocking, raised):
    script = space.write("""
        import torch
        from simulated_gpu import runtime
        values, index = torch.ones(3, device="cuda"), torch.tensor([5], device="cuda")
        runtime.is_held.value = 1
        for name, call in dict(op=lambda: values[index], wait=torch.cuda.synchronize, next=values.exp).items():
            try:
                call()
            except torch.AcceleratorError as error:
                assert "device-side assert triggered" in str(error)
                print(name)
    """)
    result = space.call(sys.executable, script, env={"CUDA_LAUNCH_BLOCKING": blocking})
    assert result.stdout.split() == raised.split() and result.stderr.count('"index out of bounds"` failed.') == 1


def test_a_graph_computes_when_it_is_replayed_and_not_before():
    x, weight = torch.ones(2, 4, 4, device="cuda")
    output = torch.zeros_like(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        torch.mm(x + 1, weight, out=output)
    assert not output.any()
    x.fill_(2)
    graph.replay()
    assert output.unique().tolist() == [12]


def test_a_sparse_embedding_trains_as_on_the_cpu():
    tables = [table := nn.Embedding(5, 3, sparse=True), copy.deepcopy(table).cuda()]
    for table in tables:
        table(torch.tensor([1, 3, 1], device=table.weight.device)).square().sum().backward()
        torch.optim.SGD(table.parameters(), lr=0.1).step()
    torch.testing.assert_close(*(table.weight for table in tables), check_device=False)


def test_data_parallel_agrees_with_the_cpu():
    parallel = nn.DataParallel(copy.deepcopy(model := nn.Linear(8, 3)).to("cuda:1"), device_ids=[1, 0])
    assert_agree(model, parallel)
