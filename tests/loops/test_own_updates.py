"""Loops that make their gradients, scale their loss or load their weights in a way of their own."""

import pytest

from tests.support.scripts import run, summary


@pytest.mark.parametrize("apply", ["weight.grad = gradient; optimizer.step()", "weight.data -= 0.01 * gradient"])
def test_a_nan_is_seen_without_a_call_of_backward(space, apply):
    source = f"""
    features[41] = -1
    for rows, _ in DataLoader(Files(), 8):
        (gradient,) = torch.autograd.grad(model(rows.log()).square().mean(), [weight := model.weight])
        {apply}
    """
    run(space, source)
    incident = space.incident()
    assert (summary(incident), incident["step"]) == (("reproduced", "data", [41]), 6)


SCALED = """
    model, scale, overflows = model.half(), 2.0**24, 0
    for rows, targets in DataLoader(Files(), 2):
        optimizer.zero_grad()
        (F.cross_entropy(model(rows.half()).float(), targets) * {}).backward()
        if all(weight.grad.isfinite().all() for weight in model.parameters()):
            for weight in model.parameters():
                weight.grad /= scale
            optimizer.step()
        else:
            scale, overflows = scale / 2, overflows + 1
    assert overflows > 5
"""


@pytest.mark.parametrize("scale", ["scale", "torch.tensor([scale])"])
def test_another_scalers_overflows_are_routine(space, scale):
    assert run(space, SCALED.format(scale))[1] == ""


def test_a_nan_loss_under_another_scaler_is_still_a_fault(space):
    run(space, "    features[101] = torch.nan" + SCALED.format("scale"))
    assert summary(space.incident()) == ("reproduced", "data", [101])


def test_a_nan_that_follows_a_skipped_one_has_its_own_incident(space):
    source = """
    features[41] = torch.nan
    for step, (rows, targets) in enumerate(DataLoader(Files(), 8), 1):
        loss = F.cross_entropy(model(rows), torch.full_like(targets, -100) if step == 5 else targets)
        if step != 5:
            update(loss)
    """
    run(space, source)
    skipped, real = sorted((space.ask("show", each["id"]) for each in space.ask("list")), key=lambda each: each["step"])
    assert (skipped["step"], real["step"], summary(real)) == (5, 6, ("reproduced", "data", [41]))


@pytest.mark.parametrize("rate", ["torch.tensor(0.1)", "0.0"], ids=["a rate in a tensor", "updates by hand"])
def test_a_rerun_that_still_trains_does_not_blame_the_data(space, rate):
    source = f"""
    optimizer = torch.optim.SGD(model.parameters(), lr={rate})
    for step in range(99):
        out = model(torch.rand(8, 4))
        update(-out.mean() * torch.tensor(1.0 if out.mean().item() < 2 else torch.nan))
        if {rate} == 0:
            model.bias.data += 0.1
    """
    run(space, source)
    assert summary(space.incident()) == ("reproduced", "unknown", [])


@pytest.mark.parametrize(
    "load",
    [
        'model = torch.load("late.pt", weights_only=False)',
        'model.weight.data = safetensors.safe_open("late.safetensors", "pt").get_tensor("weight")',
    ],
)
def test_a_checkpoint_that_is_not_loaded_as_a_state_dict_is_no_start_up_weights(space, load):
    prepare = """
    import safetensors.torch
    model.weight.data.fill_(10)
    torch.save(model, "late.pt")
    safetensors.torch.save_file({"weight": model.weight.data}, "late.safetensors")
    """
    run(space, prepare)
    source = f"""
    import safetensors
    features[41] = 3
    {load}
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for rows, _ in DataLoader(Files(), 8):
        update(model(rows).exp().mean().log())
    """
    _, report = run(space, source)
    assert summary(space.incident()) == ("reproduced", "unknown", []) and "not with untrained ones" in report


def test_a_nan_that_numpy_made_is_placed_at_its_line(space):
    source = """
    import numpy
    for step in range(12):
        numpy.log(numpy.zeros(1))
        weights = numpy.full(8, 9.0 - step) / (9 - step)  # fails
        update((model(torch.rand(8, 4)).sum(1) * torch.tensor(weights)).mean())
    """
    script, report = run(space, source)
    line = next(at for at, text in enumerate(script.read_text().splitlines(), 1) if "# fails" in text)
    assert f"NumPy met invalid value at train.py:{line};" in report


def test_a_position_during_generation_is_not_called_an_id(space):
    source = """
    positions = nn.Embedding(8, 4)
    lengths = torch.where(torch.arange(128) == 41, 7, 2)
    for rows, known in DataLoader(TensorDataset(features, lengths), 8):
        update(sum(model(rows + positions(known + ahead)) for ahead in range(4)).sum())
    """
    _, report = run(space, source)
    assert "computes the index 8" in report and "needs 9" not in report


def test_a_library_that_pip_put_in_another_folder_is_still_a_library(space):
    space.write(
        "import torch\ndef loss(*both):\n    return torch.nn.functional.cross_entropy(*both)", "extra/kit/losses.py"
    )
    space.write("kit/losses.py,,", "extra/kit-1.0.dist-info/RECORD")
    source = """
    import sys
    sys.path.append("extra")
    from kit.losses import loss
    labels[41] = 3
    for rows, targets in DataLoader(Files(), 8):
        update(loss(model(rows), targets))
    """
    assert "(in kit/losses.py:3)" in run(space, source)[1].partition("nll_loss at train.py")[2]


def test_a_model_on_another_accelerator_is_said_to_be_unwatched(space):
    source = """
    torch._C._lazy_ts_backend._init()
    model = model.to("lazy")
    for rows, _ in DataLoader(Files(), 32):
        model(rows.to("lazy")).sum().backward()
    """
    _, report = run(space, source)
    assert report == "lastgood: this job is not watched: its model is on lazy, and only CPU and CUDA are read"
