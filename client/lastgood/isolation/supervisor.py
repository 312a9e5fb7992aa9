"""The process between the caller and the command: it enforces the limits and always cleans up."""

import contextlib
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
    with open(channel, "rb", closefd=False) as reader:
        request = SimpleNamespace(**json.loads(reader.readline()))
    try:
        reply = _run(request, channel)
    except OSError as error:
        text = f"{error.strerror}: {error.filename}" if error.filename else error.strerror or str(error)
        reply = {"errno": error.errno, "error": text}
    with contextlib.suppress(OSError), open(channel, "wb") as writer:
        writer.write(json.dumps(reply).encode())


def _run(request: SimpleNamespace, channel: int) -> dict[str, Any]:
    linux.adopt_orphans()
    signals = _signal_pipe()
    request.terminal_group = None
    if request.log is None:
        # Leave the caller's process group, so that a signal to all of it still leaves someone to clean up.
        request.terminal_group = os.getpgrp()
        os.setpgid(0, 0)
    with contextlib.ExitStack() as cleanup:
        log = None if request.log is None else cleanup.enter_context(contextlib.closing(BoundedLog(request.log)))
        os.mkdir(request.scratch, 0o700)
        cleanup.callback(_remove_tree, request.scratch)
        cleanup.callback(descendants.end_all)
        disk = DiskShare(request.scratch, request.exchange)
        pid, mode, notes = launch.start(request, None if log is None else log.inlet, disk)
        ended_by, exit_code = _watch(request, pid, channel, signals, log, disk)
    return {"exit_code": exit_code, "ended_by": ended_by, "mode": mode, "notes": notes}


def _signal_pipe() -> int:
    """A pipe that receives the number of each signal, so that none can interrupt the clean-up."""
    outlet, inlet = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(inlet, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    return outlet


def _watch(
    request: SimpleNamespace, pid: int, channel: int, signals: int, log: BoundedLog | None, disk: DiskShare
) -> tuple[str, int | None]:
    started = measured = time.monotonic()
    sources = [channel, signals] if log is None else [channel, signals, log.outlet]
    while True:
        if (exit_code := descendants.reap().get(pid)) is not None:
            return "exit", exit_code
        ready = select.select(sources, [], [], POLL_SECONDS)[0]
        if log is not None and log.outlet in ready:
            log.pump()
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
    """Like `shutil.rmtree`, but also through folders without permissions, which overlayfs leaves."""
    with contextlib.suppress(OSError):
        os.chmod(folder, 0o700)
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                _remove_tree(entry.path)
            else:
                os.unlink(entry.path)
        os.rmdir(folder)
