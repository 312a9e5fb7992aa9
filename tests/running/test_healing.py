"""Under `skip`, one bad sample costs updates only until it is found, and never the run."""

import pytest

from tests.running.jobs import EVERYWHERE, ON_CPU, SKIP, Running
from tests.support.jobs import LASTGOOD, free_port, launcher, wait_for
from tests.support.scripts import run, summary


def dropped_lines(log):
    return [line for line in log.splitlines() if line.startswith("lastgood: dropped the update")]


@pytest.mark.parametrize("machine", EVERYWHERE)
def test_no_update_is_lost_after_the_diagnosis(space, machine):
    epochs, hold = (16, 8) if machine.gpus else (300, 8)
    job = Running(space, f"epochs={epochs}", f"hold={hold}", machine=machine, flags=(*SKIP, "--skip-budget", "2"))
    job.wait_for_report()
    job.wait((space.cwd / "held").exists, "the pause")
    assert job.finish() == 0
    assert job.lost_epochs[-1] <= hold  # its first batch after the pause is drawn before any update
    incident = space.incident()
    assert (summary(incident), incident["drop"]["count"]) == (("reproduced", "data", [41]), len(job.lost_epochs))
    assert job.log.count("left out 1 quarantined sample") == machine.ranks and len(dropped_lines(job.log)) <= 2


@pytest.mark.parametrize("machine", ON_CPU)
@pytest.mark.parametrize("fault", ["gradient=0", "gradient=1"])
def test_without_a_replay_the_job_finishes_and_names_a_suspect(space, machine, fault):
    job = Running(space, "epochs=110", fault, machine=machine, flags=(*SKIP, "--no-replay"))
    assert job.finish() == 0 and len(job.lost_epochs) == 110
    incident = space.incident()
    assert (incident["samples"], incident["origin"], incident["drop"]["count"]) == ([], "unknown", 110)
    assert incident["drop"]["suspects"] == [{"indices": [41], "names": "41.npy", "count": 110}]
    assert "  suspect   sample 41 (41.npy), in 110 dropped updates" in job.log and len(dropped_lines(job.log)) == 4
    assert not list(space.state.rglob("quarantine*.txt"))


def test_a_second_sample_of_the_same_cause_gets_its_own_diagnosis(space):
    job = Running(space, "bad=2", "until=1", "epochs=1000000", "workers=1", flags=SKIP)
    job.wait_for_report(2)
    assert job.finish() == 0
    found = [summary(space.ask("show", entry["id"])) for entry in space.ask("list")]
    assert sorted(found) == [("reproduced", "data", [41]), ("reproduced", "data", [77])]


def test_a_node_that_ran_no_replay_leaves_the_sample_out_too(space):
    script, port = space.write(Running.SOURCE.read_text()), free_port()
    nodes = []
    for node in range(2):
        own = {f"LASTGOOD_{name}_DIR": str(space.root / f"{name}-{node}") for name in ("STATE", "SPOOL")}
        torchrun = [*launcher(1, "--nnodes=2", f"--node-rank={node}"), f"--master-port={port}"]
        with open(space.root / f"log-{node}", "w") as log:
            command = [*LASTGOOD, "run", *SKIP, "--", *torchrun, script, "epochs=30", "hold=1"]
            nodes.append(space.start(*command, env=own, stderr=log))
    logs = lambda: [path.read_text() for path in space.root.glob("log-*")]  # noqa: E731
    wait_for(lambda: any("lastgood show" in log for log in logs()), "the report", 300)
    (space.cwd / "go").touch()
    assert [node.wait(300) for node in nodes] == [0, 0]
    assert all("left out 1 quarantined sample" in log for log in logs())
    assert sum(len(path.read_text().splitlines()) for path in space.cwd.glob("lost-*")) == 1


def test_a_fault_that_spreads_over_the_samples_still_spends_the_budget(space):
    source = """
    step = 0
    for epoch in range(50):
        for rows, targets in DataLoader(Files(), 8, shuffle=True):
            step += 1
            update(F.cross_entropy(model(rows), targets) * (float("nan") if step % 3 == 0 else 1))
    """
    _, report = run(space, source, flags=(*SKIP, "--skip-budget", "20", "--no-replay"))
    assert "It has dropped 20 steps, not counting repeats, which is its --skip-budget" in report


def test_five_bad_updates_in_a_row_stop_the_job_though_they_are_repeats(space):
    source = """
    features[41] = -1
    for rows, targets in DataLoader(Files(), 4, sampler=[*range(16), *[41, 1, 2, 3] * 9]):
        update(F.cross_entropy(model(rows.sqrt()), targets))
    """
    _, report = run(space, source, flags=(*SKIP, "--no-replay"))
    assert "The last 5 steps have all failed" in report
