"""The process between the caller and the command: it enforces the limits and always cleans up."""

import _socket
import contextlib
import functools
import json
import os
import select
import signal
import sys
import time
from types import SimpleNamespace
from typing import Any

from lastgood.isolation import descendants, launch, linux
from lastgood.isolation.disk import DiskShare
from lastgood.isolation.log import BoundedLog

POLL_SECONDS = 0.05


def main() -> None:
    channel = int(sys.argv[2])
    os.set_inheritable(channel, False)
    try:
        if request := _receive(channel):
            _send(channel, _run(request, channel))
    except OSError as error:
        text = f"{error.strerror}: {error.filename}" if error.filename else error.strerror or str(error)
        _send(channel, {"errno": error.errno, "error": text})


def _receive(channel: int) -> SimpleNamespace | None:
    """The caller's next request. It sends one only after the answer to the last."""
    with open(channel, "rb", closefd=False) as reader:
        return SimpleNamespace(**json.loads(line)) if (line := reader.readline()) else None


def _send(channel: int, reply: dict[str, Any]) -> None:
    with contextlib.suppress(OSError), open(channel, "wb", closefd=False) as writer:
        writer.write(json.dumps(reply).encode() + b"\n")


def _run(request: SimpleNamespace, channel: int) -> dict[str, Any]:
    """Returns the last answer, once all is cleaned up."""
    linux.adopt_orphans()
    signals = _signal_pipe()
    request.terminal_group = None
    if request.log is None:
        # Leave the caller's process group, so that a signal to all of it still leaves someone to clean up.
        request.terminal_group = os.getpgrp()
        os.setpgid(0, 0)
    control, theirs = (each.detach() for each in _socket.socketpair())
    request.control = theirs if request.may_fork else None
    with contextlib.ExitStack() as cleanup:
        log = None if request.log is None else cleanup.enter_context(contextlib.closing(BoundedLog(request.log)))
        os.mkdir(request.scratch, 0o700)
        cleanup.callback(_remove_tree, request.scratch)
        cleanup.callback(descendants.end_all)
        disk = DiskShare(request.scratch, request.exchange)
        pid, mode, notes = launch.start(request, None if log is None else log.inlet, disk)
        watch = functools.partial(_watch, request, pid, (channel, control, signals), log, disk)
        reply = {"mode": mode, "notes": notes}
        while (ending := watch())[0] == "fork":
            assert log
            log.drain()
            _send(channel, {**reply, "ended_by": "exit", "exit_code": ending[1], "stays": True})
            request.time_limit = None
            if (ending := watch())[0] != "cancelled" or not select.select([channel], [], [], 0)[0]:
                break
            if (again := _receive(channel)) is None:
                break
            request.time_limit = again.time_limit
            log.clear()
            os.write(control, b"\n")
    return {**reply, "ended_by": ending[0], "exit_code": ending[1], "stays": False}


def _signal_pipe() -> int:
    """A pipe that receives the number of each signal, so that none can interrupt the clean-up."""
    outlet, inlet = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(inlet, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    return outlet


def _watch(
    request: SimpleNamespace, pid: int, sources: tuple[int, int, int], log: BoundedLog | None, disk: DiskShare
) -> tuple[str, int | None]:
    """Waits for the end of the command or of its "fork", or for a word from the caller, which cancels a run."""
    started = measured = time.monotonic()
    channel, control, signals = sources
    while True:
        if (exit_code := descendants.reap().get(pid)) is not None:
            return "exit", exit_code
        ready = select.select([*sources, *([log.outlet] if log else [])], [], [], POLL_SECONDS)[0]
        if log is not None and log.outlet in ready:
            log.pump()
        if control in ready:
            return "fork", int(os.read(control, 64))
        told_to_stop = signals in ready and set(os.read(signals, 4096)) != {signal.SIGCHLD}
        # A fork of the caller can keep the channel open after the caller's death.
        if told_to_stop or channel in ready or os.getppid() != request.caller:
            return "cancelled", None
        now = time.monotonic()
        if request.time_limit is not None and now - started > request.time_limit:
            return "time", None
        if now - measured >= POLL_SECONDS:
            if disk.is_used_up():
                return "disk", None
            if request.memory_limit is not None and descendants.use_more_memory_than(request.memory_limit):
                return "memory", None
            measured = time.monotonic()


def _remove_tree(folder: str) -> None:
    """Removes a tree, also through the folders without permissions that overlayfs leaves."""
    with contextlib.suppress(OSError):
        os.chmod(folder, 0o700)
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                _remove_tree(entry.path)
            else:
                os.unlink(entry.path)
        os.rmdir(folder)
