import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lastgood.bundle.manifest import checksum, new_id
from lastgood.relay import channel
from lastgood_protos import v1
from tests.daemon.certificates import make_access
from tests.daemon.fakes import Node, capture, error, incident, listed, report, stub_for
from tests.support.jobs import free_port

# Passes connections on, so that the daemon sees them come from another user.
FORWARDER = """
import encodings.idna, os, socket, sys, threading
uid, own, target = sys.argv[1:]
listener = socket.create_server(own, family=socket.AF_UNIX)
os.setuid(int(uid))
print(flush=True)
def pump(source, sink):
    while data := source.recv(65536):
        sink.sendall(data)
while client := listener.accept()[0]:
    server = socket.socket(socket.AF_UNIX if target.startswith("unix:") else socket.AF_INET)
    server.connect(target[5:] if target.startswith("unix:") else ("127.0.0.1", int(target.split(":")[1])))
    for ends in ((client, server), (server, client)):
        threading.Thread(target=pump, args=ends).start()
"""


def refusal(call):
    with pytest.raises(grpc.RpcError) as caught:
        call()
    return caught.value.code().name


@contextlib.contextmanager
def as_user(uid, address, folder):
    command = [sys.executable, "-c", FORWARDER, str(uid), f"{folder}/{uid}", address]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as forwarder:
        try:
            forwarder.stdout.readline()
            yield stub_for(f"unix:{folder}/{uid}")
        finally:
            forwarder.kill()


@pytest.mark.skipif(os.getuid() != 0, reason="only root can be other users")
@pytest.mark.parametrize("way", ["shared socket", "loopback"])
def test_one_user_cannot_read_forge_or_end_anothers_incident(tmp_path, way):
    with tempfile.TemporaryDirectory() as name, Node(tmp_path, listen=("127.0.0.1:0",), shared_dir=Path(name)) as node:
        os.chmod(name, 0o755)
        address = node.daemon.addresses[way == "shared socket"]
        alice, bob = (node.enter_context(as_user(uid, address, name)) for uid in (60001, 60002))
        job = node.job(stub=alice)
        job.ranks[0].fault()
        name = job.until(lambda: listed(alice))[0]["id"]

        assert listed(bob) == []
        assert json.loads(bob.GetStatus(v1.GetStatusRequest()).status_json)["ranks"] == []
        assert refusal(lambda: incident(bob, name)) == "NOT_FOUND"
        assert refusal(lambda: list(bob.Pull(v1.PullRequest(id=name, path="gpu.json")))) == "NOT_FOUND"
        forged = capture(tmp_path / "forged", {**incident(alice, name), "family": "hardware"})
        assert refusal(lambda: channel.upload(bob, forged, "CAPTURE", name)) == "NOT_FOUND"
        assert refusal(lambda: channel.upload(bob, forged, "ORPHAN", name)) == "INVALID_ARGUMENT"
        assert list(bob.EndJob(v1.EndJobRequest(run=job.run, cancelled=True)))[-1].incident_ids == []
        fault = v1.Fault(id=name, incident_id=name, report_json=json.dumps(report(id=name, captured=False)))
        list(bob.Watch(iter([v1.RankReport(identity=job.ranks[0].identity, faults=[fault])])))
        assert job.until(lambda: listed(bob))[0]["id"] != name

        job.die({"how": "exited"})
        assert [(found["id"], found["family"], found["verdict"]) for found in job.end()] == [
            (name, "non_finite", "reproduced")
        ]
        assert (node.daemon.store.owner_of(name), len(listed(node.stub))) == ("uid:60001", 2)


def test_tls_needs_the_right_token_and_certificate(space, cli):
    access, other = make_access(space.root / "ours"), make_access(space.root / "other")
    ca, token = access.client.values()
    (space.root / "wrong").write_text("wrong")
    with space.daemon("--listen", "127.0.0.1:0", *access.daemon) as daemon:
        ask = ("list", "--daemon", daemon.address)
        assert cli(*ask, "--tls-ca", ca, "--token-file", token).stdout == "No incidents.\n"
        for flags, words in [
            (("--tls-ca", ca), "the token is missing or wrong"),
            (("--tls-ca", ca, "--token-file", space.root / "wrong"), "the token is missing or wrong"),
            (("--tls-ca", other.client["LASTGOOD_TLS_CA"], "--token-file", token), "the TLS handshake failed"),
            ((), "no daemon at"),
        ]:
            result = cli(*ask, *flags)
            assert (result.returncode, words in result.stderr) == (1, True), result.stderr


def test_a_plain_loopback_daemon_is_reached_without_sending_it_the_token(tmp_path):
    seen = []
    answer = lambda _request, context: seen.extend(context.invocation_metadata()) or v1.Status()  # noqa: E731
    methods = ("Watch", "Upload", "EndJob", "ListIncidents", "GetIncident", "Pull", "GetStatus")
    server = grpc.server(ThreadPoolExecutor(1), [v1.handler(dict.fromkeys(methods, answer))])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    (tmp_path / "token").write_text("correct-horse")
    stub_for(f"127.0.0.1:{port}", token_file=tmp_path / "token").GetStatus(v1.GetStatusRequest(), timeout=30)
    server.stop(0)
    assert [key for key, _ in seen] == ["user-agent"]


def test_the_daemon_refuses_open_addresses_and_a_socket_in_use(space, node):
    for flags, words in [
        # Any name but "localhost" counts as open. It is refused before it is looked up.
        (("--listen", f"node.invalid:{free_port()}"), "needs all of --tls-cert, --tls-key and --token-file"),
        (("--listen", node.address), "another daemon is listening"),
    ]:
        result = space.lastgood("daemon", "--metrics", "off", *flags)
        assert (result.returncode, words in result.stderr, result.stderr.count("\n")) == (1, True, 1), result.stderr
    assert listed(stub_for(node.address)) == []


def test_a_daemon_that_was_frozen_stops_and_frees_its_socket(space):
    with space.daemon() as daemon:
        daemon.send_signal(signal.SIGSTOP)
        os.waitpid(daemon.pid, os.WUNTRACED)
        daemon.terminate()
    assert (daemon.returncode, os.path.exists(daemon.address.removeprefix("unix:"))) == (0, False)


def send_orphan(stub, manifest, *files):
    first = v1.UploadChunk(purpose="ORPHAN", manifest_json=json.dumps({**manifest, "checksum": checksum(manifest)}))
    rest = (v1.UploadChunk(file=v1.FileChunk(path=path, data=data)) for path, data in files)
    return stub.Upload(iter([first, *rest]), timeout=30)


def test_no_path_leaves_a_bundle_and_no_file_outgrows_its_manifest(node, tmp_path):
    found = node.failed_job()
    manifest = capture(tmp_path / "made", {**found, "id": new_id(0)}, b"data").manifest
    ((path, entry),) = manifest["files"].items()
    (tmp_path / "secret").write_text("secret")
    for bad in ("../../../escaped", str(tmp_path / "escaped"), "a/../../escaped", "manifest.json", ".lock", "a\0"):
        assert (
            refusal(lambda b=bad: send_orphan(node.stub, {**manifest, "files": {b: entry}}, (b, b"data")))
            == "INVALID_ARGUMENT"
        )
        assert refusal(lambda b=bad: send_orphan(node.stub, manifest, (b, b"data"))) == "INVALID_ARGUMENT"
    for data in (b"data and more", b"dat", b"date"):
        assert refusal(lambda d=data: send_orphan(node.stub, manifest, (path, d))) == "INVALID_ARGUMENT"
    assert refusal(lambda: send_orphan(node.stub, manifest, (path, bytes(17 << 20)))) != "OK"
    assert (
        refusal(lambda: send_orphan(node.stub, {**manifest, "files": {path: {**entry, "size": 1 << 60}}}))
        == "INVALID_ARGUMENT"
    )
    for bad in ("../record.json", str(tmp_path / "secret")):
        assert refusal(lambda b=bad: list(node.stub.Pull(v1.PullRequest(id=found["id"], path=b)))) == "INVALID_ARGUMENT"
    assert refusal(lambda: incident(node.stub, f"../incidents/{found['id']}")) == "NOT_FOUND"
    assert (list(tmp_path.rglob("escaped")), len(listed(node.stub))) == ([], 1)
    send_orphan(node.stub, manifest, (path, b"data"))
    assert len(listed(node.stub)) == 2


JUNK = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=5)
    | st.sampled_from(["x" * 70_000, 10**400]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["how", "error", "family"]), inner),
    max_leaves=4,
)


def test_nonsense_is_refused_or_contained_and_spoils_nobody_elses_incident(node, cli, tmp_path):
    found = node.failed_job(name="before")
    manifest = {**capture(tmp_path / "made", found, b"").manifest, "files": {}}

    def spoil(data, document):
        return {**document, data.draw(st.sampled_from(sorted(document))): data.draw(JUNK)}

    def attempt(call):
        try:
            call()
        except grpc.RpcError as refused:
            assert refused.code().name in ("INVALID_ARGUMENT", "NOT_FOUND"), refused

    @settings(max_examples=50, derandomize=True, database=None, deadline=None)
    @given(st.data())
    def fuzz(data):
        name = new_id(0)
        sound = {**manifest, "incident": {**found, "id": name}}
        attempt(lambda: send_orphan(node.stub, spoil(data, sound)))
        attempt(lambda: send_orphan(node.stub, {**sound, "incident": spoil(data, sound["incident"])}))
        made = spoil(data, report(0, data.draw(st.sampled_from([None, error("class_target")])), captured=False))
        message = v1.RankReport(
            identity=v1.RankIdentity(session=name, attempt=name, world_size=1),
            state=v1.RankState(job_over=True, limits_json=json.dumps({"limits": data.draw(JUNK)})),
            faults=[v1.Fault(id=name, report_json=json.dumps(made))],
        )
        attempt(lambda: list(node.stub.Watch(iter([message]), timeout=30)))

    fuzz()
    assert node.failed_job(name="after")["verdict"] == "reproduced"
    assert [cli(command, "--daemon", node.address).returncode for command in ("list", "status")] == [0, 0]
    assert {role for *_, role in node.metric("incident_timestamp_seconds")} <= {"culprit", "suspect", "victim"}
