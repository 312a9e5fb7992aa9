"""Against moto's S3 server on loopback, with dummy keys."""

import contextlib
import os
import socket
import sys

import pytest

from lastgood.archive.sending import SMALL_BYTES
from lastgood.bundle.manifest import Bundle
from lastgood.records.kinds import Role
from lastgood.settings import Settings
from tests.archive import stored
from tests.archive.stored import BATCH, incident
from tests.faults.training import Training, warnings_in
from tests.support.jobs import free_port, wait_for

pytestmark = pytest.mark.faults

URL = "s3://faults/team"
SECRET = "dummy-secret-key"


@pytest.fixture
def port(space, monkeypatch):
    """Every process of the test talks to this port, and looks for no other credentials."""
    port = free_port()
    for name in [
        name for name in os.environ if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy")
    ]:
        monkeypatch.delenv(name)
        space.env.pop(name)
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "FSSPEC_S3_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    space.env |= variables
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return port


@contextlib.contextmanager
def s3_server(space, port):
    import boto3

    with open(space.root / "s3.log", "w") as log:
        server = space.start(sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port, stdout=log, stderr=log)
    try:
        wait_for(lambda: "Running on" in (space.root / "s3.log").read_text(), "the S3 server")
        client = boto3.session.Session().client("s3", endpoint_url=f"http://127.0.0.1:{port}")
        client.create_bucket(Bucket="faults")
        yield client
    finally:
        server.kill()
        server.wait()


def test_nodes_are_joined_and_large_files_come_back_whole(space, port):
    weights = os.urandom(2 * SMALL_BYTES + 5)
    nodes = [Settings(state_dir=space.root / f"node-{node}", archive=URL) for node in (0, 1)]
    stored.publish(nodes[0], incident(0, role=Role.VICTIM, rank=None))
    culprit = stored.publish(nodes[1], incident(1), {BATCH: b"a batch", "weights/step-5.safetensors": weights})
    with s3_server(space, port) as client:
        assert [stored.send_all(node) for node in nodes] == [[], []]
        shown = space.ask("show", "last", "--archive", URL)
        assert (shown["id"], shown["lacks"], len(shown["nodes"])) == (culprit.id, [], 2)
        pulled = Bundle.open(space.pull(culprit.id, "--archive", URL)).verify()
        assert pulled.path("weights/step-5.safetensors").read_bytes() == weights
        keys = [item["Key"] for item in client.list_objects_v2(Bucket="faults")["Contents"]]
        entries = [key for key in keys if "/index/" in key]
        assert len(entries) == 2
        grants = client.get_object_acl(Bucket="faults", Key=entries[0])["Grants"]  # moto has none for a large file
        assert [grant["Grantee"]["Type"] for grant in grants] == ["CanonicalUser"]
        assert "cannot use the archive s3://mistyped" in space.lastgood("list", "--archive", "s3://mistyped").stderr


def test_a_server_that_never_answers_holds_up_nothing_and_gets_it_later(space, port):
    with socket.create_server(("127.0.0.1", port)):
        job = Training(space, "nan=3", "pause=8", flags=["--no-replay", "--archive", URL]).wait_for_steps()
        wait_for(lambda: space.processes("courier"), "the first try")
        job.wait_for_steps(10)
        assert job.finish() == 0
    assert "stays in the state folder" in warnings_in(job.stderr)[-1] and SECRET not in job.stderr
    space.assert_nothing_left()
    with s3_server(space, port):
        assert space.lastgood("run", "--archive", URL, "--", "true").stderr == ""
        assert space.incident("--archive", URL)["id"] == space.incident()["id"]
