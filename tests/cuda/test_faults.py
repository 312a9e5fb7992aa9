"""Real asserts, streams and NCCL."""

import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.support.jobs import launcher, line_of

pytestmark = pytest.mark.gpu


def watch(space, *command, flags=(), **options):
    result = space.lastgood("run", *flags, "--", *command, **options)
    print(result.stderr[-5000:])
    return result


def samples_of(incident):
    return [sample["index"] for sample in incident["samples"]]


def assert_names_the_label(incident, script, rank=0):
    assert (incident["family"], incident["verdict"], incident["rank"]) == ("class_target", "reproduced", rank)
    assert (incident["failure"]["line"], incident["replay"]["device"]) == (line_of(script), "cuda")
    assert (samples_of(incident), incident["origin"]) == ([301], "data")
    assert rank or incident["replay"]["differences"] == []  # SyncBatchNorm's statistics depend on the other ranks


def assert_holds_the_true_weights(space, script, bundle, *switches):
    assert space.call(sys.executable, script, "save", *switches).returncode == 0
    snapshots = list(bundle.glob("weights/*.safetensors"))
    assert snapshots
    for snapshot in snapshots:
        recorded = {name.partition(".")[2]: tensor for name, tensor in load_file(snapshot).items()}
        true = torch.load(space.cwd / f"{snapshot.stem}.pt", map_location="cpu")
        torch.testing.assert_close(recorded, dict(true), rtol=0, atol=0)


@pytest.mark.parametrize("isolation", ["auto", "redirect"])
def test_an_assert_is_reproduced_and_diagnosed(space, script, isolation):
    result = watch(space, sys.executable, script, "label", flags=["--isolation", isolation])
    assert "t >= 0 && t < n_classes" in result.stderr
    incident = space.incident()
    assert_names_the_label(incident, script)
    assert incident["weights"]["state"] == "exact" and incident["gpu_uuid"].startswith(("GPU-", "MIG-"))
    bundle = space.pull(incident["id"])
    assert 10 in load_file(bundle / "batches/failing/batch-0.safetensors")["batch[1]"]
    assert incident["gpu_uuid"] in (bundle / "gpu.json").read_text()
    if isolation == "auto":
        assert_holds_the_true_weights(space, script, bundle)
    else:
        assert space.ask("replay", incident["id"], "--device", "cpu")["verdict"] == "reproduced"


def test_an_assert_under_nccl(space, script):
    ranks = min(2, torch.cuda.device_count())
    watch(space, *launcher(ranks, "--nnodes=1"), script, "label", "bfloat16")
    assert_names_the_label(space.incident(), script, 301 % ranks)


def test_an_assert_on_one_of_two_ranks_with_sync_batch_norm(space, script):
    watch(space, *launcher(2), script, "label", "gloo")
    incident = space.incident()
    assert (incident["verdict"], incident["rank"], incident["victims"]) == ("reproduced", 1, [0])
    assert samples_of(incident) == [301]


def test_batches_that_were_never_on_the_host(space, script):
    watch(space, sys.executable, script, "label", "resident")
    assert_names_the_label(space.incident(), script)


def test_a_model_that_is_too_large_to_copy_every_step(space, script):
    watch(space, sys.executable, script, "label", "large")
    incident = space.incident()
    assert (incident["verdict"], samples_of(incident)) == ("reproduced", [301])
    assert_holds_the_true_weights(space, script, space.pull(incident["id"]), "large")


def test_a_spool_on_disk(space, script, tmp_path):
    watch(space, sys.executable, script, "label", env={"LASTGOOD_SPOOL_DIR": str(tmp_path / "disk")})
    incident = space.incident()
    assert_names_the_label(incident, script)
    assert incident["weights"]["state"] == "exact" or "not in shared memory" in incident["weights"]["note"]


def test_a_nan_is_caught_although_the_host_ran_ahead(space, script):
    assert watch(space, sys.executable, script, "nan").returncode == 0
    incident = space.incident()
    assert (incident["family"], incident["step"], samples_of(incident)) == ("non_finite", 38, [301])


def test_a_killed_rank_leaves_its_batch(space, script):
    watch(space, sys.executable, script, "kill")
    incident = space.incident()
    assert (incident["family"], incident["step"]) == ("killed", 38)
    labels = load_file(space.pull(incident["id"]) / "batches/failing/batch-0.safetensors")["batch[1]"]
    assert labels.tolist() == [index % 10 for index in range(296, 304)]


def test_out_of_memory(space, script):
    watch(space, sys.executable, script, "memory")
    incident = space.incident()
    assert (incident["family"], incident["step"]) == ("out_of_memory", 38)


def test_stop_keeps_a_bad_label_from_the_device(space, script):
    result = watch(space, sys.executable, script, "label", flags=["--on-fault", "stop"])
    assert "BadBatchError" in result.stderr and "Assertion" not in result.stderr
    assert samples_of(space.incident()) == [301]


def test_skip_trains_on(space, script):
    result = watch(space, sys.executable, script, "label", flags=["--on-fault", "skip"])
    assert result.returncode == 0 and "samples [301]" in result.stderr


def test_a_scan_finds_the_label_before_training(space, script):
    assert samples_of(space.ask("scan", "--", sys.executable, script, "label")) == [301]


def test_a_job_that_fails_in_its_first_fetch_is_replayed_with_its_gpu(space):
    source = """
    import torch
    model = torch.nn.Linear(4, 1).to(f"cuda:{0 % torch.cuda.device_count()}")
    rows = [torch.ones(3 if index == 2 else 4) for index in range(32)]
    for batch in torch.utils.data.DataLoader(rows, 8):
        model(batch.cuda()).sum().backward()
    """
    watch(space, sys.executable, space.write(source))
    incident = space.incident()
    assert (samples_of(incident), incident["replay"]["device"]) == ([2], "cuda")
