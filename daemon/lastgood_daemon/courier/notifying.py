"""Posts a message for each incident to a webhook, in Slack's form, and a second if its diagnosis comes later."""

import contextlib
import html
import json
import os
import queue
import re
import shlex
import threading
import time
import urllib.error
import urllib.request
from dataclasses import replace

from lastgood.archive import urls
from lastgood.errors import LastgoodError
from lastgood.records.incidents import Incident
from lastgood.records.kinds import Origin, Role
from lastgood.records.summaries import Summary
from lastgood.redaction.redactor import Redactor
from lastgood.settings import LOCAL, Settings
from lastgood_daemon.incidents import joining
from lastgood_daemon.readers.archive import ArchiveReader
from lastgood_daemon.readers.lookup import open_reader
from lastgood_daemon.report import brief
from lastgood_daemon.store.outbox import Outbox, Parcel, is_worth_a_message
from lastgood_daemon.store.store import UnknownIncidentError, summarise

_TIMEOUT_SECONDS = 10
_ARCHIVE_SECONDS = 5
_SAME_FAILURE_SECONDS = 600
_STALE_SECONDS = 86400  # nobody wants to be told of last week's
_MENTION = re.compile(r"@(?=(?:all|channel|everyone|here)\b)")


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Refuses redirects. urllib would follow with a GET, and lose the message without a word."""

    def redirect_request(self, *_arguments: object, **_options: object) -> None:
        return None


def _post(url: str, text: str) -> None:
    """Posts a message. No error quotes the URL, which is the secret."""
    plain = _MENTION.sub("@\u200b", html.escape(text, quote=False))  # Mattermost and others ping on the bare word
    body = json.dumps({"text": plain, "mrkdwn": False, "unfurl_links": False, "unfurl_media": False})
    request = urllib.request.Request(url, body.encode(), {"Content-Type": "application/json", "User-Agent": "lastgood"})
    try:
        urllib.request.build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_SECONDS).close()
    except urllib.error.HTTPError as error:
        raise LastgoodError(f"the webhook refused the message with HTTP {error.code}") from None
    except TimeoutError:
        pass  # it has the message and only its answer is late, so another try would post it twice
    except Exception as error:
        reason = getattr(error, "reason", error)
        why = getattr(reason, "strerror", None) or type(reason).__name__
        raise LastgoodError(f"cannot reach the webhook: {why}") from None


def _others(url: str, incident: Incident) -> list[Summary]:
    """The job's incidents in the archive. None if that is slow: two messages are better than a late one."""
    answers: queue.SimpleQueue[list[Summary]] = queue.SimpleQueue()

    def ask() -> None:
        try:
            answers.put(ArchiveReader(url).around(incident.time or 0, str(incident.job), _SAME_FAILURE_SECONDS))
        except LastgoodError:
            answers.put([])

    threading.Thread(target=ask, daemon=True).start()
    try:
        return answers.get(timeout=_ARCHIVE_SECONDS)
    except queue.Empty:
        return []


def _is_told_by_another_node(incident: Incident, archive: str | None) -> bool:
    """Whether another node leads the job's entry, and so posts. One that may yet be a victim does not count."""
    if not archive or (incident.world_size or 1) <= len(incident.local_ranks):
        return False
    sure = [s for s in _others(archive, incident) if s.role == Role.CULPRIT or (s.final and s.role != Role.VICTIM)]
    entries = joining.join_nodes((summary, None) for summary in (*sure, replace(summarise(incident), final=True)))
    return any(entry.summary.id != incident.id for _, entry in joining.named(entries, incident.id))


def _command(incident: Incident, parcel: Parcel, settings: Settings) -> str:
    if settings.archive:
        return urls.pull_command(incident.id, settings.archive)
    daemon = parcel.daemon or (settings.advertise if settings.advertise != LOCAL else None)
    where = ("--daemon", daemon) if daemon else ("--state-dir", str(settings.state_dir))
    command = shlex.join(["lastgood", "pull", incident.id, *where])
    return command if daemon and not daemon.startswith("unix:") else f"On {incident.host}: {command}"


def _tell(settings: Settings, box: Outbox, parcel: Parcel) -> None:
    first, with_cause = (box.folder / f"told-{parcel.id}{ending}" for ending in ("", "-cause"))
    if with_cause.exists():
        return
    incident = open_reader(parcel.daemon or LOCAL, settings).open(parcel.id).incident
    told = with_cause if incident.is_answered and incident.origin != Origin.UNKNOWN else first
    if told.exists():
        return
    is_news = is_worth_a_message(incident) and time.time() - (incident.time or 0) < _STALE_SECONDS
    if is_news and not _is_told_by_another_node(incident, settings.archive):
        hide = Redactor([], {**os.environ, "WEBHOOK_SECRET": settings.notify or ""})  # even with --keep-secrets
        _post(settings.notify or "", brief.compose(hide.document(incident), _command(incident, parcel, settings)))
        told.touch()


def notify(settings: Settings, box: Outbox, ids: tuple[str, ...]) -> list[str]:
    """Returns the problems. A message that has one stays in the outbox."""
    problems = []
    for path, parcel in reversed(box.waiting().items()):
        try:
            if parcel.id in ids:
                with contextlib.suppress(UnknownIncidentError):
                    _tell(settings, box, parcel)
                path.unlink(missing_ok=True)
                os.utime(box.lock)
        except LastgoodError as error:
            problems.append(str(error))
    for told in box.folder.glob("told-*"):
        with contextlib.suppress(OSError):
            if time.time() - told.stat().st_mtime > 2 * _STALE_SECONDS:
                told.unlink()
    return problems
