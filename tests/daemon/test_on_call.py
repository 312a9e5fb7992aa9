import json
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import grpc
import pytest

from lastgood.bundle.manifest import Bundle, checksum, new_id
from lastgood.errors import LastgoodError
from lastgood.records.incidents import Incident
from lastgood.settings import Settings
from lastgood_daemon.readers.download import pull
from lastgood_daemon.readers.remote import RemoteReader
from lastgood_daemon.store.assembly import BundleParts
from lastgood_daemon.store.store import Store
from lastgood_protos import v1
from tests.daemon.fakes import BLOB, Node, capture, error
from tests.support.jobs import LASTGOOD
from tests.support.nvml import FakeNvml

BATCH = "batches/step-5/batch-0.safetensors"


def assert_one_line(result, words, status=1):
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (status, "", 1), result
    assert words in result.stderr


class Flaky(RemoteReader):
    """Its first transfer of the batch breaks off after one chunk."""

    def __init__(self, address):
        super().__init__(address, Settings())
        self.offsets = []

    def read(self, incident_id, path, offset):
        self.offsets += [offset] if path == BATCH else []
        for data in super().read(incident_id, path, offset):
            yield data
            if self.offsets == [0]:
                raise LastgoodError("the connection broke")


@pytest.mark.parametrize("spoilt", [False, True])
def test_a_broken_pull_leaves_no_bundle_and_the_next_goes_on_from_there(node, tmp_path, spoilt):
    name, source, target = node.failed_job()["id"], Flaky(node.address), tmp_path / "out/bundle"
    with pytest.raises(LastgoodError, match="broke"):
        pull(source, name, target)
    assert (target.exists(), list(target.parent.rglob("manifest.json"))) == (False, [])
    (part,) = target.parent.rglob("*.safetensors")
    kept = part.stat().st_size
    assert 0 < kept < len(BLOB)
    if spoilt:
        part.write_bytes(bytes(kept))
    assert pull(source, name, target).verify().path(BATCH).read_bytes() == BLOB
    assert source.offsets == [0, kept, *[0] * spoilt]
    assert list(target.parent.iterdir()) == [target]


def test_pull_imports_no_torch(node, space):
    name = node.failed_job()["id"]
    code = "import sys; from lastgood_daemon.cli.main import main; sys.exit(main() or 'torch' in sys.modules)"
    result = space.call(sys.executable, "-c", code, "pull", name[-6:], "--daemon", node.address)
    assert result.returncode == 0, result.stderr
    assert Bundle.open(space.cwd / f"lastgood-{name}").verify().id == name


@pytest.mark.parametrize("remote", [False, True])
def test_unknown_damaged_and_newer_bundles_give_one_line(node, cli, tmp_path, remote):
    where = ("--daemon", node.address) * remote
    name = node.failed_job()["id"]
    bundle = node.daemon.store.open(name, None)
    for command in ("show", "pull"):
        for unknown in (new_id(0), "nonsense"):
            assert_one_line(cli(command, unknown, *where), f"no incident {unknown}")
    batch = bundle.path(BATCH)
    for data in (BLOB[:-1], BLOB[::-1], BLOB + b"!"):
        batch.write_bytes(data)
        if len(data) <= len(BLOB):
            assert_one_line(cli("pull", name, *where), "is damaged")
        assert f"changed   {BATCH}" in cli("show", bundle.folder).stdout
        assert_one_line(cli("replay", bundle.folder), "is damaged", status=125)
    assert not (tmp_path / f"lastgood-{name}").exists()
    newer = {**bundle.manifest, "format": 99}
    for text, words in [
        (json.dumps({**newer, "checksum": checksum(newer)}), "upgrade lastgood"),
        ("{", "not valid JSON"),
    ]:
        (bundle.folder / "manifest.json").write_text(text)
        assert_one_line(cli("show", name, *where), words)
    (bundle.folder.parent / "record.json").write_text("{")
    assert_one_line(cli("show", name, *where), "is damaged")


@pytest.mark.parametrize("remote", [False, True])
def test_show_gives_the_same_nodes_by_id_as_by_last(node, cli, monkeypatch, remote):
    def nodes(name):
        return json.loads(cli("show", name, "--json", *("--daemon", node.address) * remote).stdout)["nodes"]

    found, peer = node.failed_job(), new_id(0)
    node.daemon.store.publish(
        "uid:1", Incident(id=peer, job="train", host="b", restart=0, time=time.time()), BundleParts()
    )
    assert [entry["id"] for entry in nodes("last")] == [found["id"], peer]
    assert nodes(found["id"]) == nodes(peer) == nodes("last")
    for listing in (Mock(return_value=[]), Mock(side_effect=PermissionError("it is not readable"))):
        monkeypatch.setattr(Store, "records", listing)
        assert nodes(found["id"]) == []


@pytest.mark.parametrize("remote", [False, True])
def test_a_later_releases_keys_are_shown_and_pulled_and_a_bad_record_spoils_no_list(node, cli, remote):
    where = ("--daemon", node.address) * remote
    bundle, damaged = (node.daemon.store.open(node.failed_job(name=name)["id"], None) for name in "ab")
    later = {**bundle.manifest, "incident": {**bundle.manifest["incident"], "new": [1], "verdict": "undecided"}}
    (bundle.folder / "manifest.json").write_text(json.dumps({**later, "checksum": checksum(later)}))
    record = damaged.folder.parent / "record.json"
    record.write_text(record.read_text().replace('"rank": 0', '"rank": []'))
    assert [entry["id"] for entry in json.loads(cli("list", "--json", *where).stdout)] == [bundle.id]
    assert json.loads(cli("show", bundle.id, "--json", *where).stdout).items() >= later["incident"].items()
    assert Bundle.open(Path(cli("pull", bundle.id, *where).stdout.strip())).manifest["incident"] == later["incident"]


def test_a_daemon_that_is_down_does_not_hide_the_others(node, cli, tmp_path):
    name, down = node.failed_job()["id"], f"unix:{tmp_path}/down.sock"
    result = cli("list", "--daemon", down, "--daemon", node.address)
    assert result.stdout.splitlines()[1].split() == [
        name,
        "train",
        "node",
        "0",
        "class_target",
        "reproduced",
        "unknown",
    ]
    assert result.stderr == f"lastgood: no daemon at {down} (it does not answer)\n"
    assert_one_line(cli("list", "--daemon", down), "no daemon at")
    assert_one_line(cli("list", "--daemon", "node"), "is not an address")


def test_status_shows_ranks_asserts_and_gpus_and_watch_follows_them(tmp_path, cli, space):
    with FakeNvml(tmp_path / "nvml").loaded() as nvml, Node(tmp_path) as node:
        rank = node.job(gpus=nvml.uuids).ranks[0]
        rank.steps(12, epoch=3, gradient_norm=1.5, step_seconds=0.2, data_wait_seconds=0.01)
        rank.send(asserts=[v1.Assert(number=1, kind="check", step=9, message="too\x1bdark", samples=[41])])
        node.job("other")
        screen = " ".join(cli("status", "--job", "train", "--daemon", node.address).stdout.split())
        assert "0 running 3 12 0.25 1.5 200 ms 10 ms" in screen
        assert "train 0 9 too\\x1bdark 41" in screen
        assert "1 NVIDIA H100 80GB HBM3 ok 93% 60 GiB 61 C 412.5 W" in screen
        assert "other" not in screen

        watch = space.start(*LASTGOOD, "status", "--watch", "--json")
        steps = (json.loads(line)[0]["ranks"][0]["step"] for line in watch.stdout)
        assert next(steps) == 12
        rank.steps(1)
        assert 13 in steps


def test_doctor_tries_each_thing_and_fails_for_a_daemon_that_is_down(cli, tmp_path):
    result = cli("doctor", "--json", "--daemon", f"unix:{tmp_path}/down.sock")
    found = {check["check"]: check["status"] for check in json.loads(result.stdout)}
    assert (result.returncode, found["torch"], found["state folder"], found["daemon"]) == (1, "ok", "ok", "broken")
    assert [name for name, status in found.items() if status == "broken"] == ["daemon"]


def test_doctor_lists_the_patches_and_names_one_whose_target_is_gone(cli, space):
    found = {patch["target"]: patch for patch in json.loads(cli("doctor", "--patches", "--json").stdout)}
    assert found["torch.autograd.backward"]["state"] == "ok"
    assert "torch.nn.Module.__call__ ok begins a step" in " ".join(cli("doctor", "--patches").stdout.split())
    assert {check["check"]: check["status"] for check in json.loads(cli("doctor", "--json").stdout)}["patches"] == "ok"

    hide = "import sys\nif sys.argv[0] == '-c':\n    import torch\n    del torch.compile\n"
    space.write(hide, "sitecustomize.py")
    space.env["PYTHONPATH"] = f"{space.cwd}:{space.env['PYTHONPATH']}"
    (row,) = (check for check in space.ask("doctor") if check["check"] == "patches")
    assert (row["status"], row["detail"]) == ("limited", "their targets are missing: torch.compile")


def fill(store, folder, owners):
    names = [new_id(time.time()) for _ in owners]
    for name, owner in zip(names, owners, strict=True):
        incident = Incident(id=name, step=5)
        store.publish(owner, incident, BundleParts(capture(folder / "made", incident)))
    return names


def test_over_the_size_limit_the_oldest_of_the_biggest_owner_goes(tmp_path):
    store = Store(Settings(state_dir=tmp_path, store_limit=int(3.5 * len(BLOB))))
    names = fill(store, tmp_path, ["alice", "bob", "bob", "bob", "bob"])
    store.prune()
    assert {path.name for path in store.folder.iterdir()} == {names[0], *names[3:]}
    assert (store.count, store.bytes // len(BLOB)) == (3, 3)


@pytest.mark.parametrize(("days", "kept"), [(30, slice(1, 2)), (0, slice(2))])
def test_old_incidents_go(tmp_path, days, kept):
    store = Store(Settings(state_dir=tmp_path, store_days=days))
    names = fill(store, tmp_path, ["alice", "alice"])
    record = store.folder / names[0] / "record.json"
    record.write_text(json.dumps({**json.loads(record.read_text()), "stored": time.time() - 31 * 86400}))
    store.prune()
    assert {entry.id for entry in store.summaries(None)} == set(names[kept])


def test_the_index_never_changes_what_is_listed(tmp_path):
    store, index = Store(Settings(state_dir=tmp_path)), tmp_path / "index.jsonl"

    def put(name, final):
        (store.folder / name).mkdir(parents=True, exist_ok=True)
        record = {"owner": "alice", "size": 1, "summary": {"id": name, "final": final}}
        (store.folder / name / "record.json").write_text(json.dumps(record))

    names = [f"20260101-000000-{number:04}" for number in range(103)]
    for number, name in enumerate(names[:-1]):
        put(name, final=number > 0)
    store.prune()
    assert len(index.read_text().splitlines()) == 101
    put(names[0], final=True)
    put(names[-1], final=True)
    store.remove(names.pop(1))
    for text in (index.read_text(), index.read_text()[:-9], "[]\n"):
        index.write_text(text)
        assert sorted(entry.id for entry in store.summaries(None) if entry.final) == names


def test_a_capture_over_the_size_limit_still_gives_an_incident(tmp_path):
    with Node(tmp_path, store_limit=1 << 20) as node:
        job = node.job()
        job.die(error("class_target"))
        with pytest.raises(grpc.RpcError, match="size limit"):
            job.until(lambda: False)
        (found,) = job.end()
    assert found["lacks"] == ["the batches and weights: they are over the store's size limit"]
