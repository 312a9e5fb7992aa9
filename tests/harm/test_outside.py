"""A replay changes nothing on a server, and still finds the sample of a script that sends to one."""

import textwrap

import pytest

from tests.support.jobs import LASTGOOD, launcher
from tests.support.old_kernel import lacking
from tests.support.scripts import START, run, summary

HTTP = """
    import socket, subprocess, sys, urllib.request
    def http(method, path, data=None):
        return urllib.request.urlopen(urllib.request.Request(sys.argv[1] + path, data, method=method)).read()
"""
UPLOADS = f"""{HTTP}
    steps, fault = 0, sys.argv[2]
    for epoch in range(1, 5):
        labels[50] += 9 * (epoch == 4 and fault == "label")
        for x, y in DataLoader(Files(), 8):
            loss = F.cross_entropy(model(x), y) / (steps != 55 or fault != "nan")
            steps += 1
            if steps == 55 and fault == "typo":
                print({{"loss": loss}}["los"])
            if loss.isfinite():
                update(loss)
        http("PUT", "/last.pt", b"%d steps" % steps)
"""


@pytest.mark.parametrize(
    ("fault", "isolation", "epochs"),
    [("label", "auto", 3), ("label", "redirect", 3), ("typo", "auto", 3), ("nan", "auto", 4)],
)
def test_uploaded_checkpoints_stay(space, server, fault, isolation, epochs):
    _, report = run(space, UPLOADS, server.url, fault, flags=["--isolation", isolation])
    assert (server.connections, server.store) == (epochs, {"/last.pt": b"%d steps" % (16 * epochs)})
    assert "network" not in report
    if fault == "label":
        assert summary(space.incident()) == ("reproduced", "data", [50])


def test_a_script_that_reports_in_every_way_is_diagnosed(space, server):
    source = f"""{HTTP}
    port = int(sys.argv[1].rpartition(":")[2])
    http("POST", "/chat", b"started")
    subprocess.run(["bash", "-c", f"echo started > /dev/tcp/127.0.0.1/{{port}}"], check=True)
    labels[50] = 9
    for x, y in DataLoader(Files(), 8):
        update(F.cross_entropy(model(x), y))
        http("POST", "/metrics", b"loss")
        with socket.create_connection(("127.0.0.1", port)) as graphite:
            graphite.sendall(b"loss\\n")
    """
    _, report = run(space, source, server.url)
    assert (summary(space.incident()), server.connections) == (("reproduced", "data", [50]), 2 + 2 * 6)
    assert "a program that the script runs failed in isolation" in report


def test_a_queue_worker_takes_one_task_and_is_told_how_to_allow_the_network(space, server):
    source = f"""{HTTP}
    task = http("GET", "/pop")
    http("DELETE", "/run")
    labels[50] = 9
    try:
        for x, y in DataLoader(Files(), 8):
            update(F.cross_entropy(model(x), y))
    except Exception:
        http("PUT", "/run/emergency.pt", b"weights")
        raise
    """
    _, report = run(space, source, server.url)
    assert [request[:2] for request in server.requests] == [
        ("GET", "/pop"),
        ("DELETE", "/run"),
        ("PUT", "/run/emergency.pt"),
    ]
    incident = space.incident()
    assert (incident["verdict"], incident["family"], incident["step"]) == ("not_replayed", "class_target", 7)
    assert f"the script asked for 127.0.0.1:{server.port}, and a replay has no network" in report
    assert report.endswith(f"next lastgood replay {incident['id']} --diagnose --replay-network")
    assert "the script needs" not in report

    allowed = space.lastgood(*report.split()[-4:])
    assert "uploads will then carry untrained weights" in allowed.stderr.splitlines()[0]
    assert "Files[50]" in allowed.stdout and len(server.requests) > 3


def test_samples_that_come_over_the_network_are_not_blamed_for_its_absence(space, server):
    source = f"""{HTTP}
    class Remote(Files):
        def __getitem__(self, index):
            http("GET", "/image")
            if index == 50:
                raise urllib.error.URLError("connection reset")
            return super().__getitem__(index)
    for x, y in DataLoader(Remote(), 8):
        update(F.cross_entropy(model(x), y))
    """
    script, report = run(space, source, server.url)
    assert "Reproduced" not in report and "Remote[" not in report
    scan = space.lastgood("scan", "--quarantine", "bad.txt", "--", *launcher(), script, server.url)
    assert (scan.returncode, scan.stdout, server.connections) == (125, "", 51), scan.stderr
    assert "--replay-network" in scan.stderr
    assert not any(line[:1].isdigit() for path in space.cwd.glob("bad.txt") for line in path.read_text().splitlines())


def test_no_replay_starts_where_the_kernel_cannot_protect_files(space):
    source = """
        os.system("echo started >> starts.txt")
        labels[50] = 9
        for x, y in DataLoader(Files(), 8):
            update(F.cross_entropy(model(x), y))
    """
    script, in_pod = space.write(START + textwrap.dedent(source)), [*lacking("landlock", "namespaces"), *LASTGOOD]
    report = " ".join(space.call(*in_pod, "run", "--", *launcher(), script).stderr.split())
    assert (space.incident()["verdict"], (space.cwd / "starts.txt").read_text()) == ("not_replayed", "started\n")
    assert "`--isolation redirect` accepts that risk" in report
    assert "no replay starts" in space.call(*in_pod, "doctor").stdout
    chosen = space.call(*in_pod, "replay", "last", "--isolation", "redirect")
    assert chosen.returncode == 1 and "can change your files" in chosen.stdout
