"""Real jobs under `skip` and `stop`, against bare runs that leave the bad step out. On a GPU they use it."""

from pathlib import Path

import pytest
import torch

from lastgood.guards import kernels
from tests.support.jobs import launcher

pytestmark = pytest.mark.skipif(not kernels.are_available(), reason="this torch has no get_kernel")
SCRIPT = Path(__file__).with_name("training.py")
SKIP, STOP = ["--on-fault", "skip"], ["--on-fault", "stop"]
CAUSES = {
    "index": ("index_range", "embedding was given a value that it rejects"),
    "forward": ("non_finite", "the loss was not finite"),
    "backward": ("non_finite", "the gradient was not finite"),
    "exception": ("host_error", "the model raised an exception"),
}


def learned(result, status=0):
    assert result.returncode == status, result.stderr[-3000:]
    lines = sorted(result.stdout.splitlines())
    assert lines and all("finite True" in line for line in lines)
    return lines


def bare(space, *arguments, ranks=1):
    return learned(space.call(*launcher(ranks), SCRIPT, *arguments))


def assert_names_the_sample(incident, fault, rank):
    assert (incident["family"], incident["drop"]["cause"]) == CAUSES[fault]
    assert (incident["verdict"], incident["rank"]) == ("reproduced", rank)
    assert incident["origin"] == "data"
    assert [(sample["index"], sample["name"]) for sample in incident["samples"]] == [(27, "readings/27.csv")]


@pytest.mark.parametrize(
    ("wrap", "fault"),
    [
        *((wrap, fault) for wrap in ("ddp", "fsdp2") for fault in ("index", "forward", "backward")),
        ("ddp", "exception"),
        ("by_hand", "forward"),
    ],
)
def test_two_ranks_end_with_the_bits_of_a_run_that_leaves_the_step_out(space, wrap, fault):
    result = space.run(SCRIPT, fault, "--wrap", wrap, ranks=2, flags=SKIP)
    assert learned(result) == bare(space, fault, "--wrap", wrap, "--leave-out", ranks=2)
    assert result.stderr.count("lastgood: --on-fault skip covers device-side asserts, NaN") == 1
    incident = space.incident()
    assert_names_the_sample(incident, fault, rank=1)
    assert (incident["step"], incident["drop"]["outcome"], incident["victims"]) == (4, "dropped", [])
    space.assert_nothing_left()
    assert list(space.state.glob("states/*/[!.]*")) == []


@pytest.mark.parametrize(("wrap", "fault"), [("fsdp1", "index"), ("fsdp1", "backward"), ("fsdp2", "backward")])
def test_so_do_ranks_of_which_one_alone_holds_the_bad_shard(space, wrap, fault):
    arguments = fault, "--wrap", wrap, "--gains", 1
    result = space.run(SCRIPT, *arguments, ranks=2, flags=[*SKIP, "--no-replay"])
    assert learned(result) == bare(space, *arguments, "--leave-out", ranks=2)
    assert space.incident()["drop"]["cause"] == CAUSES[fault][1]


@pytest.mark.parametrize(
    "arguments",
    [
        "index --optimizer fused --accumulate 3",
        "forward --optimizer closure",
        "forward --optimizer scaler",
        "exception --optimizer foreach",
        pytest.param("index --compile inductor", marks=pytest.mark.answers),
        "index --optimizer scaler --accumulate 2",
        "backward --accumulate 3",
    ],
)
def test_each_way_of_stepping_drops_the_whole_update_and_repeats_join_one_incident(space, arguments):
    arguments = [*arguments.split(), "--epochs", "3"]
    result = space.run(SCRIPT, *arguments, flags=SKIP)
    assert learned(result) == bare(space, *arguments, "--leave-out")
    incident = space.incident()
    assert (incident["step"], incident["drop"]["count"], [s["index"] for s in incident["samples"]]) == (7, 3, [27])
    assert (
        "met a bad batch in epoch 1, step 7" in result.stderr
        and "dropped   the update of 3 steps: in each" in result.stderr
    )


def test_a_healthy_run_keeps_its_bits(space):
    result = space.run(SCRIPT, "none", "--wrap", "ddp", ranks=2, flags=SKIP)
    assert learned(result) == bare(space, "none", "--wrap", "ddp", ranks=2)
    assert result.stderr.count("lastgood:") == 1 and space.ask("list") == []


def test_stop_raises_on_every_rank_with_a_clean_state_which_the_bundle_holds_too(space):
    result = space.run(SCRIPT, "index", "--wrap", "ddp", ranks=2, flags=STOP)
    clean = bare(space, "index", "--wrap", "ddp", "--end-before", ranks=2)
    assert learned(result, status=1) == clean
    assert result.stderr.count("caught: lastgood stopped the run before the update: embedding was given") == 2
    incident = space.incident()
    assert_names_the_sample(incident, "index", rank=1)
    assert (incident["drop"]["outcome"], incident["victims"]) == ("stopped", [0])
    bundle = space.pull(incident["id"])
    assert "in this order:\nModel, AdamW." in (bundle / "RESUME.md").read_text()
    assert bare(space, "none", "--resume", bundle)[0].split()[2:] == clean[1].split()[2:]


def test_a_nan_that_is_reduced_by_hand_after_accumulation_is_one_incident(space):
    arguments = "forward", "--wrap", "by_hand", "--accumulate", 3
    assert space.run(SCRIPT, *arguments, ranks=2, flags=[*SKIP, "--no-replay"]).returncode == 0
    incident = space.incident()
    assert (incident["rank"], incident["step"], incident["drop"]["cause"]) == (1, 4, "the loss was not finite")


def test_ranks_that_cannot_agree_stop(space):
    result = space.run(SCRIPT, "index", "--wrap", "by_hand", ranks=2, flags=[*SKIP, "--no-replay"])
    assert result.returncode == 1 and "on rank 1. It cannot drop the step on all ranks" in result.stderr
    assert "It does not cover ranks outside DDP and FSDP" in result.stderr


@pytest.mark.parametrize("policy", ["record", "skip"])
def test_the_exact_state_is_kept_when_the_spool_has_no_room_for_weights(space, policy):
    script = space.write("""
        import sys, torch, lastgood
        torch.manual_seed(0)
        data = torch.rand(64, 1024) + 1
        data[37, 5] = -1
        model = torch.nn.Linear(1024, 4096)
        optimizer = torch.optim.Adam(model.parameters())
        if sys.argv[1:]:
            print(lastgood.load_state(sys.argv[1], model, optimizer), end=" ")
        for step, rows in enumerate([] if sys.argv[1:] else torch.utils.data.DataLoader(data, 4), 1):
            if step == 10:
                print(step, model.weight.sum().item(), optimizer.state[model.weight]["exp_avg"].sum().item())
            optimizer.zero_grad()
            model(rows.log()).square().mean().backward()
            optimizer.step()
        if sys.argv[1:]:
            print(model.weight.sum().item(), optimizer.state[model.weight]["exp_avg"].sum().item())
    """)
    result = space.run(script, flags=["--on-fault", policy, "--spool-budget", "24M"])
    incident = space.incident()
    assert (incident["weights"]["state"], [sample["index"] for sample in incident["samples"]]) == ("exact", [37])
    assert space.call(*launcher(), script, space.pull(incident["id"])).stdout == result.stdout

    flags = ["--on-fault", policy, "--spool-budget", "24M", "--no-replay"]
    space.run(script, flags=flags, env={"LASTGOOD_STORE_LIMIT": "20M"})
    assert "the store's limit or the free disk leaves no room" in space.ask("show", "last")["lacks"][0]


def test_an_old_torch_is_owned_up_to(space):
    script = space.write(f"import runpy, torch; del torch.library.get_kernel; runpy.run_path({str(SCRIPT)!r})")
    result = space.run(script, "forward", flags=[*SKIP, "--no-replay"])
    assert learned(result) == bare(space, "forward", "--leave-out")
    assert (
        f"does not cover device-side asserts beyond the limits of a batch, since torch {torch.__version__}"
        in result.stderr
    )
