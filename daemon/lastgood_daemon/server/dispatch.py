"""Starts a courier whenever an outbox holds something, and again after a failure.

A courier is a process, so an archive that hangs holds up nothing, and a cloud's libraries stay out of the daemon.
"""

import contextlib
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable

from lastgood.archive import urls
from lastgood.archive.storage import preflight_problem
from lastgood.settings import Settings
from lastgood.system import locks
from lastgood_daemon.store.outbox import GAVE_UP, Outbox, Parcel, outboxes

GRACE_SECONDS = 25  # of the 30 that Kubernetes and Slurm leave between SIGTERM and SIGKILL
_COURIER = "import sys; del sys.path[0]; from lastgood_daemon.courier.main import main; main(*sys.argv[1:])"
_POLL_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 120
_HUNG_SECONDS = 600
_SILENCE_SECONDS = 15  # while somebody waits
_LAST_TRIES = 3

log = logging.getLogger(__name__)


class _Route:
    """One outbox and its courier."""

    def __init__(self, box: Outbox, settings: Settings) -> None:
        self.box, self._settings = box, settings
        self.failures = 0
        self.problem: str | None = None
        self.losses: list[str] = []  # what couriers gave up
        self.retry_at = 0.0
        self._process: subprocess.Popen[bytes] | None = None
        self._heartbeat: tuple[int, float] = 0, time.monotonic()

    @property
    def silent_seconds(self) -> float:
        return time.monotonic() - self._heartbeat[1]

    @property
    def destination(self) -> str:
        is_archive = self.box.kind == "archive"
        return f"the archive {urls.without_credentials(self._settings.archive or '')}" if is_archive else "the webhook"

    @property
    def has_courier(self) -> bool:
        return self._process is not None

    def preflight(self) -> str | None:
        """Looks for a problem at the start, while somebody may still be watching."""
        with contextlib.suppress(OSError):
            self.problem = preflight_problem(self._settings.archive or "") if self.box.kind == "archive" else None
        return self.problem

    def look(self, is_due: Callable[[Parcel], bool], longest_pause: float) -> bool:
        """Starts a courier if one is due. Returns False once there is nothing to send."""
        if self._process and self._process.poll() is not None:
            self._collect(self._process, longest_pause)
        waiting = self.box.waiting().values()
        ids = [parcel.id for parcel in waiting if self.box.kind == "archive" or parcel.final or is_due(parcel)]
        if self._process or (ids and locks.is_held(self.box.lock)):  # then another process has sent one
            self._check_heartbeat()
        else:
            self._heartbeat = 0, time.monotonic()
            if ids and time.monotonic() >= self.retry_at:
                self._start(ids[:100] if self.box.kind == "notify" else [])
        return bool(ids or self._process)

    def _check_heartbeat(self) -> None:
        with contextlib.suppress(OSError):
            if (beat := self.box.lock.stat().st_mtime_ns) != self._heartbeat[0]:
                self._heartbeat = beat, time.monotonic()
        if self._process and self.silent_seconds > _HUNG_SECONDS:
            self._process.kill()

    def _start(self, ids: list[str]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-c", _COURIER, self.box.kind, *ids],
            env={**os.environ, **self._settings.as_environment(), "GRPC_VERBOSITY": "NONE"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def _collect(self, process: "subprocess.Popen[bytes]", longest_pause: float) -> None:
        assert process.stdout and process.stdin
        with process.stdin, process.stdout:
            os.set_blocking(process.stdout.fileno(), False)  # a credential helper may have inherited it
            said = (process.stdout.read() or b"").decode(errors="replace").strip()
        if process.returncode == GAVE_UP:
            self.losses.append(said)
        has_failed = process.returncode not in (0, GAVE_UP)
        self._process, self.failures = None, self.failures + 1 if has_failed else 0
        self.problem = (said or f"{self.destination} does not answer") if has_failed else None
        self.retry_at = time.monotonic() + (min(2 ** min(self.failures, 10), longest_pause) if self.failures else 0)

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # it is stuck in a mount
                self._process.communicate(timeout=0.5)
            self._process = None


class Dispatcher:
    """Starts couriers for the archive and the webhook, if there are any. `warn` hears of each outage once."""

    def __init__(self, settings: Settings, warn: Callable[[str], None], is_replaying: Callable[[], bool]) -> None:
        self._routes = [_Route(box, settings) for box in outboxes(settings)]
        self._warn, self._is_replaying = warn, is_replaying
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        if self._routes:
            self._thread.start()

    def _is_due(self, parcel: Parcel) -> bool:
        return time.time() >= parcel.due and not self._is_replaying()

    def _run(self) -> None:
        for route in self._routes:
            if problem := route.preflight():
                self._warn(problem)
        while not self._stopped.wait(_POLL_SECONDS):
            for route in self._routes:
                before, told = route.problem, len(route.losses)
                try:
                    route.look(self._is_due, _LONGEST_PAUSE_SECONDS)
                except OSError as error:
                    log.debug("cannot start a courier: %s", error)
                if route.problem and not before:
                    self._warn(f"{route.problem}; lastgood will try again")
                for loss in route.losses[told:]:
                    self._warn(loss)

    def finish(
        self, goes_on: Callable[[], bool], show: Callable[[str], None] = lambda _: None, own: set[str] | None = None
    ) -> list[str]:
        """Sends what is left, for as long as that makes progress. Returns a line for each loss and unemptied outbox.

        `own` names the caller's incidents, if other jobs share the outboxes. It waits for no courier of theirs.
        """

        def is_own(parcel: Parcel) -> bool:
            return own is None or parcel.id in own

        def is_awaited(route: _Route) -> bool:
            has_work = route.look(is_own, longest_pause=0.5)
            is_anothers = has_work and not route.has_courier and locks.is_held(route.box.lock)
            return any(map(is_own, route.box.waiting().values())) if is_anothers else has_work

        self._stopped.set()
        if self._routes:
            self._thread.join(5)
        for route in self._routes:
            route.retry_at, route.failures = 0, 0
        left, started = self._routes, time.monotonic()
        try:
            while left := list(filter(is_awaited, left)):
                waited = time.monotonic() - started
                hopeful = [r for r in left if r.failures < _LAST_TRIES and r.silent_seconds < _SILENCE_SECONDS]
                if not hopeful or not goes_on():
                    break
                show(f"sending to {hopeful[0].destination}" if waited > 2 else "")
                time.sleep(0.02)
        finally:
            for route in self._routes:
                route.stop()
        return [*(loss for route in self._routes for loss in route.losses), *map(_unsent_warning, left)]


def _unsent_warning(route: _Route) -> str:
    problem = route.problem or f"{route.destination} is slow or does not answer"
    stays = "what it lacks stays in the state folder" if route.box.kind == "archive" else "the message is kept"
    return f"{problem}; {stays}, and the next `lastgood run` or daemon with the same --{route.box.kind} sends it"
