"""A replay's checks take any type, size and layout of tensor."""

import math

import pytest
import torch

from lastgood.guards import preconditions
from lastgood.tensors import pieces
from tests.support.scripts import run, summary
from tests.surviving.test_gate import SKIP


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.mT, lambda x: x[:, 1:2].expand(3, 9, 7)])
def test_the_pieces_add_up_to_the_whole(monkeypatch, dtype, view):
    monkeypatch.setattr(pieces, "PIECE", 4)
    values = torch.randn(3, 5, 7, generator=torch.Generator().manual_seed(0))
    assert pieces.is_finite(view(values.to(dtype)))
    values[2, 1, 6], values[0, 1, 0] = math.nan, -math.inf
    tensor = view(values.to(dtype))
    whole = tensor.double()
    assert max(part.numel() for (part,) in pieces.pieces(tensor)) <= 4 and not pieces.is_finite(tensor)
    assert pieces.count(torch.isnan, tensor) == whole.isnan().sum()
    assert pieces.mask_of(torch.isinf, tensor).equal(whole.isinf())
    assert pieces.finite_range(tensor) == list(whole[whole.isfinite()].aminmax())


@pytest.mark.gpu
def test_a_precondition_that_holds_takes_little_memory():
    source, aten = torch.zeros((), device="cuda").expand(1 << 14, 1 << 14), torch.ops.aten
    index, mask = source[:1].long().expand_as(source), source[:1].bool().expand_as(source)
    torch.cuda.reset_peak_memory_stats()
    assert preconditions.check(aten.gather.default, (source, 0, index), {}) is None
    assert preconditions.check(aten.masked_scatter_.default, (source, mask, source[0]), {}) is None
    assert preconditions.check(aten.binary_cross_entropy.default, (source, source), {}) is None
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 256 << 20


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("flags", [[], SKIP])
def test_a_model_with_float8_weights_is_diagnosed(space, device, flags):
    source = f"""
        model.register_buffer("codes", torch.ones(4).to(torch.float8_e4m3fn))
        model.frozen = nn.Parameter(torch.ones(4).to(torch.float8_e5m2), requires_grad=False)
        model.to("{device}")
        features[21] = float("nan")
        for x, y in DataLoader(TensorDataset(features[:32], labels[:32]), 8):
            x = x.to("{device}").to(torch.float8_e4m3fn).float() * model.codes.float() * model.frozen.float()
            update(F.cross_entropy(model(x), y.to("{device}")))
    """
    run(space, source, flags=flags)
    assert summary(space.incident()) == ("reproduced", "data", [21])
