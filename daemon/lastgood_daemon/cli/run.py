"""`lastgood run -- COMMAND`."""

import argparse
import os

from lastgood import quarantine_file, state
from lastgood.errors import LastgoodError
from lastgood_daemon.cli import options as flags
from lastgood_daemon.supervisor.launch import run_unwatched, run_watched
from lastgood_daemon.terminal import say

_SETTINGS = (
    *("job", "metrics", "on_fault", "skip_budget", "quarantine", "learn_limits", "batch_contents", "keep_secrets"),
    *("keep_sources", "tap", "archive", "archive_wait_seconds", "notify"),
    *("spool_budget", "stall_seconds", "replay", "replay_beside_job", "replay_time_limit", "replay_network"),
    "isolation",
)


def add_watch_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_settings(parser, *flags.CLIENT, *_SETTINGS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_watch_arguments(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND")


def main(options: argparse.Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        say("nothing to run: give the command after --, as in `lastgood run -- python train.py`")
        return 2
    policy = options.on_fault or os.environ.get("LASTGOOD_ON_FAULT")
    quarantine = options.quarantine or os.environ.get("LASTGOOD_QUARANTINE")
    try:
        settings = flags.load_settings(options)
        policy, quarantine = settings.on_fault, settings.quarantine
        if not settings.disable:
            state.prepare(settings.state_dir)
            if settings.quarantine:
                quarantine_file.read(settings.quarantine)
    except LastgoodError as error:
        if policy not in (None, "", "record") or quarantine:
            raise  # running without the policy that was asked for would change the job
        say(f"{error}; the job runs unwatched")
        return run_unwatched(command)
    return run_unwatched(command) if settings.disable else run_watched(command, settings)
