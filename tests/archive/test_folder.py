import json
import os
import stat
import sys
import tempfile
import time
from dataclasses import replace

import pytest

from lastgood.archive import urls
from lastgood.archive.sending import SMALL_BYTES, DamagedError, Sender
from lastgood.archive.shards import fetch_shards
from lastgood.bundle.manifest import Bundle
from lastgood.errors import LastgoodError
from lastgood.records.kinds import Family, Role, Verdict
from lastgood.records.positions import Counts, Position
from lastgood.settings import Settings
from lastgood_daemon.readers.archive import ArchiveReader
from lastgood_daemon.store import outbox
from lastgood_daemon.store.store import Store, summarise
from tests.archive import stored
from tests.archive.stored import BATCH, OWNER, incident


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "archive"


@pytest.fixture
def settings(tmp_path, folder):
    return Settings(state_dir=tmp_path / "state", archive=str(folder))


def test_a_jobs_nodes_are_one_incident_led_by_the_culprit(cli, tmp_path, folder):
    older = stored.archive(folder, tmp_path, incident(ago=3 * 86400))
    victims = [stored.archive(folder, tmp_path, incident(n, role=Role.VICTIM, rank=None)) for n in range(7)]
    culprit = stored.archive(folder, tmp_path, incident(7, ago=20))
    listed = json.loads(cli("list", "--archive", folder, "--json").stdout)
    assert [(entry["id"], len(entry["nodes"])) for entry in listed] == [(culprit.id, 8), (older.id, 1)]
    shown = cli("show", "last", "--archive", folder).stdout
    assert "rank 14 failed" in shown and "3 more (victim)" in shown and f"{culprit.id} --archive {folder}" in shown
    assert f"incident {culprit.id} on node-7" in cli("show", victims[2].id, "--archive", folder).stdout
    assert json.loads(cli("show", older.id[-6:], "--archive", folder, "--json").stdout)["id"] == older.id
    assert cli("pull", "--job", "train", "--archive", f"file://{folder}", "-o", "out").returncode == 0
    assert Bundle.open(tmp_path / "out").verify().id == culprit.id


def test_a_hang_reads_as_it_would_on_one_node(cli, tmp_path, folder):
    ahead, short = {"step": 7, "batches": 7, "waits_in": "backward"}, {"step": 6, "batches": 6, "loader_ended": True}
    ahead["counts"], short["counts"] = Counts(fetches=7, backwards=7), Counts(fetches=6, backwards=6)
    for node, second in enumerate((ahead, {**short, "waits_in": "barrier"})):
        positions = [Position(rank=2 * node, **ahead), Position(rank=2 * node + 1, **second)]
        hung = {"family": Family.STALL, "role": Role.VICTIM, "rank": None, "world_size": 4, "positions": positions}
        stored.archive(folder, tmp_path, incident(node, **hung))
    shown = cli("show", "last", "--archive", folder).stdout
    assert "rank 3's loader ended after 6 batches and it waits in a barrier; ranks 0-2 have fetched 7" in shown
    assert "different numbers of batches" in shown
    assert json.loads(cli("show", "last", "--archive", folder, "--json").stdout)["rank"] == 3


def test_a_reader_sees_a_whole_bundle_at_every_moment(tmp_path, folder, monkeypatch):
    files = {"weights/step-5.safetensors": os.urandom(SMALL_BYTES + 1), BATCH: b"a batch"}
    first, seen, rename = incident(final=False, verdict=Verdict.PENDING), [], os.replace

    def look(source, target):
        rename(source, target)
        reader = ArchiveReader(str(folder))
        for summary in reader.summaries() if str(target).startswith(str(folder)) else ():
            found = reader.open(summary.id)
            assert {name: b"".join(reader.read(found.id, name, 0)) for name in found.files}.items() <= files.items()
            seen.append((len(found.files), found.incident.lacks, found.incident.final))

    monkeypatch.setattr(os, "replace", look)
    stored.archive(folder, tmp_path, first, files, limit=SMALL_BYTES)
    stored.archive(folder, tmp_path, replace(first, final=True), files)
    assert seen[0] == (1, ["the weights: they have not reached the archive"], False)
    assert seen[-1] == (2, [], True)
    assert len(list(folder.glob("*/*/index/*"))) == len(list(folder.glob("*/*/*/manifest-*"))) == 1


def test_a_file_that_differs_from_its_manifest_is_never_listed(tmp_path, folder):
    made = stored.bundle(tmp_path, incident())
    with pytest.raises(DamagedError):
        Sender(str(folder), OWNER).send(made, summarise(made.incident), lambda _: [b"another"], 1, SMALL_BYTES)
    assert [path for path in folder.rglob("*") if path.is_file()] == []


def test_an_archive_that_is_emptied_during_a_copy_lists_nothing(tmp_path, folder, monkeypatch):
    def rename_and_empty(source, target, rename=os.replace):
        rename(source, target)
        if str(target).startswith(str(folder)) and len(target.name) == 64:
            os.unlink(target)

    monkeypatch.setattr(os, "replace", rename_and_empty)
    with pytest.raises(LastgoodError, match="have gone"):
        stored.archive(folder, tmp_path, incident())
    assert ArchiveReader(str(folder)).summaries() == []


def test_what_a_daemon_stored_just_before_it_died_is_sent_by_the_next(settings, folder, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(outbox, "post", lambda *_: sys.exit())
        stored.publish(settings, incident())
    Store(settings).remove_abandoned()
    (box,) = outbox.outboxes(settings)
    (box.folder / "20260101-000000-abcd.1.json").write_text('{"id": "../x", "owner": "uid:0", "withdrawn": true}')
    assert len(box.waiting()) == 1 and stored.send_all(settings) == []
    assert len(ArchiveReader(str(folder)).summaries()) == 1


def test_what_an_archive_cannot_take_stays_and_is_sent_later_in_private(cli, settings, folder):
    folder.write_text("in the way")
    weights = os.urandom(SMALL_BYTES + 1)
    found = stored.publish(settings, incident(), {BATCH: b"a batch", "weights/step-5.safetensors": weights})
    (problem,) = stored.send_all(settings)
    assert f"cannot use the archive {folder}" in problem and "stays in the state folder" in problem
    Store(replace(settings, store_days=1e-9)).prune()
    assert found.id in cli("show", found.id, "--archive", folder).stdout

    folder.unlink()
    assert stored.send_all(settings) == []
    Store(replace(settings, store_days=1e-9)).prune()
    assert cli("list").stdout == "No incidents.\n"
    pulled = Bundle.open(settings.state_dir.parent / cli("pull", found.id, "--archive", folder).stdout.strip())
    assert pulled.verify().path("weights/step-5.safetensors").read_bytes() == weights
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.rglob("*"))} == {0o600, 0o700}


def test_an_archive_that_cannot_work_is_named_when_the_job_starts(space):
    (space.root / "file").touch()
    for url, why in ((space.root / "file/archive", "is not a folder"), ("nosuch://me:hunter2@host/x", "no protocol")):
        result = space.lastgood("run", "--archive", url, "--", "true")
        assert result.returncode == 0 and why in result.stderr and "hunter2" not in result.stderr


@pytest.mark.skipif(os.getuid() != 0, reason="it acts as other users")
def test_what_a_shared_daemon_archives_is_read_by_its_owner_alone(tmp_path):
    def listed_by(uid):
        os.seteuid(uid)
        try:
            return [summary.id for summary in ArchiveReader(f"{shared}/archive").summaries()]
        finally:
            os.seteuid(0)

    with tempfile.TemporaryDirectory() as shared:
        os.chmod(shared, 0o755)
        found = stored.archive(f"{shared}/archive", tmp_path, incident(), owner="uid:61001")
        if not os.listxattr(f"{shared}/archive/uid-61001-by-0"):
            pytest.skip("this file system has no ACLs")
        assert [listed_by(uid) for uid in (0, 61001, 61002)] == [[found.id], [found.id], []]


def test_a_withdrawn_incident_leaves_the_archive(settings, folder):
    found = stored.publish(settings, incident(final=False))
    assert stored.send_all(settings) == [] and len(ArchiveReader(str(folder)).summaries()) == 1
    Store(settings).remove(found.id)
    assert stored.send_all(settings) == []
    assert [path for path in folder.rglob("*") if path.is_file()] == []


def test_damage_is_named_and_hides_nothing_else(cli, tmp_path, folder):
    good, bad = (stored.archive(folder, tmp_path, incident(job=job, ago=ago)) for job, ago in (("a", 9), ("b", 0)))
    next(folder.glob(f"*/*/index/{bad.id}*")).write_text("{")
    assert json.loads(cli("show", "last", "--archive", folder, "--json").stdout)["id"] == good.id
    assert "not valid JSON" in cli("show", bad.id, "--archive", folder).stderr
    next(folder.glob(f"*/*/{good.id}/[0-9a-f]*")).write_text("changed")
    assert f"{BATCH} does not match its checksum" in cli("pull", good.id, "--archive", folder).stderr
    assert "No such file or directory" in cli("list", "--archive", tmp_path / "mistyped").stderr
    assert "Protocol not known" in cli("list", "--archive", "nosuch://bucket").stderr


def test_shards_come_from_this_failure_and_not_from_an_earlier_one(tmp_path, folder):
    def shards(rank, data):
        return {f"shards/rank-{rank}.safetensors": data, f"shards/rank-{rank}.json": b"{}"}

    stored.archive(folder, tmp_path, incident(1, ago=1000), shards(2, b"old") | shards(3, b"old"))
    stored.archive(folder, tmp_path, incident(1, step=6), shards(2, b"new"))
    stored.archive(folder, tmp_path, incident(1, job="other"), shards(3, b"other"))
    assert fetch_shards(str(folder), "train", 0, {2, 3}, tmp_path / "got", 0, time.time()) == {2}
    assert {p.name: p.read_bytes() for p in (tmp_path / "got").iterdir()} == {
        "rank-2.safetensors": b"new",
        "rank-2.json": b"{}",
    }
    assert fetch_shards(str(tmp_path / "absent"), "train", 0, {2}, tmp_path / "none", 0, time.time()) == set()


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("sftp://me:p@ss/word@host/runs", "sftp://host/runs"),
        ("abfs://container@account/runs?sig=abcdef", "abfs://container@account/runs"),
        ("/data/my runs", "'/data/my runs'"),
    ],
)
def test_the_command_for_on_call_holds_no_credentials(url, shown):
    assert urls.pull_command("ID", url) == f"lastgood pull ID --archive {shown}"
