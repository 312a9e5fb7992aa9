"""A courier whose bundle moves or breaks while it is being sent."""

import shutil

import pytest

from lastgood.settings import Settings
from lastgood_daemon.courier.archiving import Archiver
from lastgood_daemon.readers.archive import ArchiveReader
from lastgood_daemon.readers.local import LocalReader
from lastgood_daemon.server.dispatch import Dispatcher
from lastgood_daemon.store.outbox import outboxes
from lastgood_daemon.store.store import Store
from tests.archive import stored
from tests.archive.stored import BATCH, incident
from tests.support.jobs import wait_for


@pytest.fixture
def settings(tmp_path):
    return Settings(state_dir=tmp_path / "state", archive=str(tmp_path / "archive"))


def test_a_bundle_that_moves_unchanged_is_archived(settings, monkeypatch):
    """So it is when a daemon adopts the capture that a courier is sending."""
    found, opened = stored.publish(settings, incident()), []
    without_outbox = Settings(state_dir=settings.state_dir)

    def open_then_move(reader, name, real=LocalReader.open):
        opened.append(real(reader, name))
        if len(opened) == 1:
            stored.publish(without_outbox, found)
        return opened[-1]

    monkeypatch.setattr(LocalReader, "open", open_then_move)
    problems = Archiver(settings, *outboxes(settings)).run()
    assert opened[0].manifest == opened[1].manifest and not opened[0].folder.exists()
    assert problems == []
    archive = ArchiveReader(settings.archive)
    assert b"".join(archive.read(archive.open(found.id).id, BATCH, 0)) == b"a batch"


@pytest.fixture
def damaged(settings):
    found = stored.publish(settings, incident())
    shutil.rmtree(Store(settings).open(found.id, None).path(BATCH).parent)
    return found


def test_the_end_of_a_run_tells_of_a_bundle_that_it_gave_up(settings, damaged):
    sound = stored.publish(settings, incident(1, job="other"))
    (problem,) = stored.send_all(settings)
    assert BATCH in problem and problem.endswith(f"so incident {damaged.id} is not archived")
    assert [summary.id for summary in ArchiveReader(settings.archive).summaries()] == [sound.id]


def test_a_bundle_that_was_given_up_is_told_at_once_and_again_at_the_end(settings, damaged):
    warnings = []
    dispatcher = Dispatcher(settings, warnings.append, lambda: False)
    wait_for(lambda: warnings, "the warning")
    assert dispatcher.finish(lambda: True) == warnings
    (warning,) = warnings
    assert warning.endswith(f"so incident {damaged.id} is not archived")
