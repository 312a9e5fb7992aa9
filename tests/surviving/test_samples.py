"""Bad samples under `skip`, and healthy runs that only look as if they had some."""

import re
import sys
import textwrap
import urllib.request

import pytest

from tests.support.scripts import START, listed_in, run

SKIP = ["--on-fault", "skip", "--quarantine", "bad.txt"]
BROKEN = """
    torch.multiprocessing.set_start_method("fork")
    class Broken(Files):
        def __getitem__(self, index):
            if index == 41:
                raise OSError("truncated")
            return torch.ones(5) if index == 72 else features[index], labels[index], index
    seen = []
    for x, y, indices in DataLoader(Broken(), 4, num_workers=WORKERS):
        seen += indices.tolist()
        update(F.cross_entropy(model(x), y))
        EACH_STEP
    print(len(seen), sorted(set(range(128)) - set(seen)))
"""


def listed(space):
    return list(listed_in(space.cwd / "bad.txt").values())


@pytest.mark.parametrize("workers", ["0", "1"])
def test_a_sample_that_does_not_load_or_collate_is_replaced_and_quarantined(space, workers):
    script = space.write(START + textwrap.dedent(BROKEN).replace("WORKERS", workers).replace("EACH_STEP", ""))
    result = space.run(script, flags=SKIP)
    assert (result.returncode, result.stdout, listed(space)) == (0, "128 [41, 72]\n", [{41, 72}]), result.stderr
    assert "skipped in step 11, samples [41]: OSError: truncated; 41 is 41.png" in result.stderr


@pytest.mark.own_error
def test_skip_and_the_quarantine_outlive_the_recorder(space):
    breaks = "import lastgood.hook.recorder as ours; ours.pack = None"
    source = textwrap.dedent(BROKEN).replace("WORKERS", "1").replace("EACH_STEP", breaks)
    script = space.write(START + source + source.partition("\n\n")[0].partition('"fork")')[2])
    result = space.run(script, flags=SKIP)
    assert "stopped recording" in result.stderr
    assert (result.returncode, result.stdout) == (0, "128 [41, 72]\n" * 2), result.stderr
    later = space.run(script, flags=SKIP[2:])
    assert "--quarantine goes on" in later.stderr and (later.returncode, later.stdout) == (0, result.stdout)


def test_a_dataset_whose_every_sample_fails_is_a_bug(space):
    _, report = run(space, "next(iter(DataLoader(Subset(Files(), range(200, 300)), 4)))", flags=SKIP)
    assert "IndexError" in report and "skipped" not in report and "cannot go on" not in report


def test_healthy_runs_that_look_faulty_are_unchanged(space):
    script = space.write(
        START
        + textwrap.dedent("""
        class Tasks(Dataset):
            def __len__(self):
                return 64
            def __getitem__(self, index):
                if index == 50:
                    raise OSError("the script handles this")
                weight = float("nan") if index == 21 else 1.0  # marks a missing value
                return features[index], index % (3 if index < 24 and not epoch else 10), weight
        class Heads(nn.Module):
            def __init__(self):
                super().__init__()
                self.heads = nn.ModuleList([nn.Linear(4, 3), nn.Linear(4, 10)])
            def forward(self, x, task):
                return self.heads[task](x)
        model = Heads()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for epoch in range(2):
            batches = iter(DataLoader(Tasks(), 4))
            for step in range(16):
                try:
                    x, y, weights = next(batches)
                except OSError:
                    print("passed over", step)
                    continue
                losses = F.cross_entropy(model(x, int(step >= 6 or epoch)), y, reduction="none")
                update((losses * weights.nan_to_num()).mean())
        print([weight.tolist() for weight in model.parameters()])
    """)
    )
    bare = space.call(sys.executable, script)
    for policy in ("skip", "stop"):
        result = space.run(script, flags=["--on-fault", policy, "--quarantine", "bad.txt"])
        assert (result.returncode, result.stdout) == (0, bare.stdout), result.stderr
        assert result.stderr.count("lastgood:") == 1 and not (space.cwd / "bad.txt").exists()


def test_a_loop_without_a_loader_survives_an_op_before_its_forward_pass_and_only_warns(space):
    source = """
        labels[21] = 3
        for step in range(12):
            rows = slice(4 * step, 4 * step + 4)
            targets = F.one_hot(labels[rows], 3).float()
            before = model.weight.clone()
            update(F.cross_entropy(model(features[rows]), targets))
            print(int(model.weight.equal(before)), end="")
    """
    script = space.write(START + textwrap.dedent(source))
    with space.daemon() as daemon:
        result = space.run(script, flags=["--on-fault", "skip", "--daemon", daemon.address])
        metrics = urllib.request.urlopen(daemon.metrics).read().decode()
    assert (result.returncode, result.stdout) == (0, "000001000000"), result.stderr
    assert "It does not cover errors while loading" in result.stderr
    assert re.search(r"^lastgood_dropped_updates_total\S+ 1.0$", metrics, re.MULTILINE)
    assert "lastgood_last_drop_timestamp_seconds{" in metrics and "lastgood_incident_timestamp_seconds{" not in metrics
    assert (space.incident()["family"], space.incident()["verdict"]) == ("index_range", "reproduced")


def test_a_nan_observation_costs_a_policy_one_update(space):
    source = """
        features[21] = float("nan")
        for rows in features[:48].split(4):
            with torch.no_grad():
                actions = torch.distributions.Categorical(logits=model(rows)).sample()
            update(-torch.distributions.Categorical(logits=model(rows)).log_prob(actions).mean())
        assert model.weight.isfinite().all()
    """
    result = space.run(space.write(START + textwrap.dedent(source)), flags=["--on-fault", "skip", "--no-replay"])
    assert result.returncode == 0 and "dropped the update of step 12: a distribution was given" in result.stderr


def test_a_script_that_exits_at_a_nan_loss_has_not_survived_it(space):
    source = """
        for step, (x, y) in enumerate(DataLoader(Files(), 4)):
            loss = F.cross_entropy(model(x), y) / (step != 5)
            if not loss.isfinite():
                raise RuntimeError("the loss is not finite")
            update(loss)
    """
    run(space, source, flags=["--on-fault", "skip", "--no-replay"])
    assert (space.incident()["step"], "drop" in space.incident()) == (6, False)


def test_an_update_that_goes_round_the_gate_gets_zeros_and_is_owned_up_to(space):
    source = """
        for step, (x, y) in enumerate(DataLoader(Files(), 4)):
            optimizer.zero_grad()
            (F.cross_entropy(model(x), y) / (step != 5)).backward()
            with torch.no_grad():
                for weight in model.parameters():
                    weight -= 0.01 * weight.grad
        assert model.weight.isfinite().all()
    """
    result = space.run(space.write(START + textwrap.dedent(source)), flags=["--on-fault", "skip", "--no-replay"])
    assert result.returncode == 0 and "does not cover an update that is compiled or made by hand" in result.stderr
