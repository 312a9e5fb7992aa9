"""Starts a job, watched or not, and returns its exit status."""

import os
import signal
import sys
from dataclasses import replace

from lastgood.settings import Settings
from lastgood.system import environment, processes
from lastgood_daemon.supervisor.job import Job, exit_like
from lastgood_daemon.terminal import say, start_logging


def _cannot_start(command: list[str], error: OSError) -> int:
    say(f"cannot run {command[0]}: {error.strerror}")
    return 127 if isinstance(error, FileNotFoundError) else 126


def run_unwatched(command: list[str]) -> int:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the job would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, {**os.environ, "LASTGOOD_DISABLE": "1"})
    except OSError as error:
        return _cannot_start(command, error)


def run_watched(command: list[str], settings: Settings) -> int:
    run = processes.new_run_id()
    for_job = replace(settings, notify=None).as_environment()  # scripts log their environment
    variables = {**os.environ, **for_job, environment.RUN: run, environment.PYTHON: sys.executable}
    try:
        job = Job(command, environment.with_boot_folder(variables))
    except OSError as error:
        return _cannot_start(command, error)
    try:
        from lastgood_daemon.supervisor.watcher import Watcher  # only now: the job should not wait for these imports

        start_logging("WARNING")
        watcher = Watcher(settings, run, command, job)
    except Exception as error:
        say(f"cannot watch the job, which goes on: {error!r}")
        return exit_like(job.wait(lambda _: None, lambda: None))
    status = job.wait(watcher.read_output, watcher.poll_helpers)
    watcher.finish(status)
    return exit_like(status)
