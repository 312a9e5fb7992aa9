import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from lastgood.records.conclusions import Sample
from lastgood.records.kinds import Family, Role, Verdict
from lastgood.settings import Settings
from lastgood_daemon.store import outbox
from lastgood_daemon.store.store import Store
from tests.archive import stored
from tests.archive.stored import incident
from tests.support.monitoring import webhook


@pytest.fixture
def hook():
    with webhook() as hook:
        yield hook


@pytest.fixture
def settings(tmp_path, hook):
    return Settings(state_dir=tmp_path / "state", notify=f"{hook.url}T0/B0/s3cretpath")


def test_one_message_has_the_headline_the_sample_and_the_command_as_plain_text(settings, hook):
    name = "<!channel> @here\n<http://x|y> & hf_" + "a" * 20
    found = stored.publish(settings, incident(final=False, verdict=Verdict.PENDING))
    final = replace(found, final=True, verdict=Verdict.REPRODUCED, samples=[Sample(index=41, row=1, name=name)])
    for _ in range(2):
        stored.publish(settings, final)
        assert stored.send_all(settings) == []
    (message,) = hook.received
    assert message["mrkdwn"] is False
    assert message["text"].splitlines() == [
        "lastgood: rank 0 failed in step 5. Reproduced on the CPU.",
        "job train on node-0",
        "sample: index [41] (&lt;!channel&gt; @\u200bhere\\n&lt;http://x|y&gt; &amp; [hidden]), row 1 of the batch",
        f"On node-0: lastgood pull {found.id} --state-dir {settings.state_dir}",
    ]
    assert not any(b"s3cretpath" in path.read_bytes() for path in settings.state_dir.rglob("*") if path.is_file())


def test_victims_and_what_may_be_no_incident_post_nothing(settings, hook):
    stored.publish(settings, incident(role=Role.VICTIM))
    stored.publish(settings, incident(family=Family.CRASH, final=False))
    stored.publish(settings, replace(stored.publish(settings, incident(family=Family.STALL)), recovered=True))
    Store(settings).remove(stored.publish(settings, incident(final=False)).id)
    assert (stored.send_all(settings), hook.received) == ([], [])


def test_a_replay_sends_nothing(settings, monkeypatch):
    assert outbox.outboxes(settings)
    monkeypatch.setenv("_LASTGOOD_REPLAY", "/somewhere")
    assert outbox.outboxes(settings) == []


def test_with_an_archive_only_the_leading_node_posts(settings, hook, tmp_path):
    settings = replace(settings, archive=str(tmp_path / "archive"))
    first = stored.archive(settings.archive, tmp_path, incident(1, ago=5, world_size=4))
    stored.publish(settings, incident(0, world_size=4))
    assert (stored.send_all(settings), hook.received) == ([], [])
    stored.publish(settings, first)
    assert stored.send_all(settings) == []
    assert [message["text"].splitlines()[-1] for message in hook.received] == [
        f"lastgood pull {first.id} --archive {settings.archive}"
    ]


def test_a_refused_message_is_kept_and_the_error_hides_the_url(tmp_path):
    answers = [500, 302, 429, 200]

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(answers.pop(0))
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        settings = Settings(state_dir=tmp_path, notify=f"http://127.0.0.1:{server.server_port}/s3cretpath")
        stored.publish(settings, incident())
        (problem,) = stored.send_all(settings)
        assert "HTTP 429" in problem and "s3cretpath" not in problem
        assert (stored.send_all(settings), answers) == ([], [])
        server.shutdown()
