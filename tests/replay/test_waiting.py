"""What the user gets, and how soon, while a diagnosis runs."""

import signal
import socket

from tests.support.jobs import LASTGOOD, launcher, line_of, wait_for

SCRIPT = """
    import socket, sys, time
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    {before}
    torch.manual_seed(0)
    labels = torch.arange(256) % 3
    labels[70] = 7
    model, failures = torch.nn.Linear(4, 3), 0
    for epoch in range(9):
        for x, y in DataLoader(TensorDataset(torch.randn(256, 4), labels), batch_size=16):
            failures += bool(y.max() > 2)
            torch.nn.functional.cross_entropy(model(x), y).backward()  # fails
            {after}
"""


def test_a_metric_that_checks_the_bad_labels_does_not_cost_a_start_for_each_trial(space):
    with socket.socket(type=socket.SOCK_DGRAM) as starts:
        starts.bind(("127.0.0.1", 0))
        tell = f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {starts.getsockname()})"
        space.run(space.write(SCRIPT.format(before=tell, after="assert y.max() < 3")), flags=["--replay-network"])
        starts.sendto(b"end", starts.getsockname())
        assert len(list(iter(lambda: starts.recv(8), b"end"))) == 3  # the job, the replay, the trials
    assert [sample["index"] for sample in space.incident()["samples"]] == [70]


def test_the_headline_comes_before_the_trials_end_and_ctrl_c_keeps_what_they_found(space):
    script = space.write(SCRIPT.format(before="", after="time.sleep(600 * (failures == 3))"))
    run = space.start(*LASTGOOD, "run", "--", *launcher(), script)
    assert "rank 0 failed in epoch 1, step 5. Reproduced" in next(line for line in run.stderr if "Reproduced" in line)
    wait_for(lambda: space.incident()["failure"]["op"], "the first finding")
    run.send_signal(signal.SIGINT)
    rest = run.stderr.read()
    assert run.wait() == 1
    assert f"nll_loss at train.py:{line_of(script)}: 1 of 16 in target is 7" in rest
    assert "the rest: it was cancelled" in rest and space.incident()["final"]


def test_a_quick_diagnosis_prints_its_headline_once(space):
    errors = space.run(space.write(SCRIPT.format(before="", after=""))).stderr
    report = errors[errors.index("lastgood: rank 0 failed") :].splitlines()
    assert not report[1].startswith("lastgood: rank 0 failed") and report[-1].startswith("  next")
