"""Starts a command in isolation and waits for it."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from lastgood.system.environment import PACKAGE_FOLDER

MODES = ("overlay", "redirect")
TICK_SECONDS = 0.1

# With -I -S, and without the package's own imports, the supervisor starts quickly and runs no sitecustomize.
_BOOTSTRAP = """import sys
package = sys.modules["lastgood"] = type(sys)("lastgood")
package.__path__ = [sys.argv[1]]
from lastgood.isolation.supervisor import main
main()"""


@dataclass(frozen=True)
class Outcome:
    exit_code: int | None
    """Negative for a signal, and None unless the command ended by itself."""
    ended_by: Literal["exit", "time", "memory", "disk", "cancelled"]
    mode: str
    notes: list[str] = field(default_factory=list)
    """Where the isolation was weaker than usual, in words for the user."""


class Sandbox:
    """Runs a command so that only its writes to the folder `exchange` last.

    Its Python processes must call `inside.enter()` as they start, or redirect mode refuses their writes.
    """

    def __init__(
        self,
        command: Sequence[str],
        *,
        cwd: Path,
        env: Mapping[str, str],
        exchange: Path,
        log: Path | None,
        memory_limit: int | None = None,
        network: bool = False,
        mode: str = "auto",
        may_fork: bool = False,
        gives_way: bool = False,
        idles: bool = False,
    ) -> None:
        """The end of its output goes to `log`; without one it shares the caller's terminal and gets Ctrl-C.

        `memory_limit` is in bytes, for all its processes together. With `may_fork` it may call `forks.serve`.
        One that `gives_way` is the first to be killed. One that `idles` gets only idle processor and disk time.
        """
        if mode != "auto" and mode not in MODES:
            raise ValueError(f"unknown isolation mode {mode!r}: choose auto, {' or '.join(MODES)}")
        if not command:
            raise ValueError("the command is empty")
        if sys.platform != "linux":
            raise OSError("a replay can be isolated on Linux only")
        for purpose, folder in (("working", cwd), ("exchange", exchange)):
            if not folder.is_dir():
                raise FileNotFoundError(f"the {purpose} folder {folder} does not exist")
        self._request: dict[str, Any] = {
            "command": list(command),
            "cwd": str(cwd.resolve()),
            "env": dict(env),
            "exchange": str(exchange.resolve()),
            "log": None if log is None else str(log.absolute()),
            "memory_limit": memory_limit,
            "network": network,
            "mode": mode,
            "may_fork": may_fork,
            "gives_way": gives_way,
            "idles": idles,
            "caller": os.getpid(),
            "scratch": os.path.join(os.path.realpath(tempfile.gettempdir()), f"lastgood-{os.urandom(6).hex()}"),
        }
        stream = None if log is None else subprocess.DEVNULL
        self._channel, theirs = socket.socketpair()
        with theirs:
            self._supervisor = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _BOOTSTRAP, str(PACKAGE_FOLDER), str(theirs.fileno())],
                stdin=stream,
                stdout=stream,
                pass_fds=[theirs.fileno()],
                start_new_session=log is not None,
            )
        self.can_run_again = False

    def run(self, time_limit: float | None, on_tick: Callable[[], bool] | None = None) -> Outcome:
        """Runs the command, or its next fork. `on_tick` cancels by returning False.

        Raises OSError if the command cannot be started, or if in mode "auto" the kernel cannot protect the files.
        """
        with _leaving_ctrl_c_to_the_command() if self._request["log"] is None else contextlib.nullcontext():
            self._channel.settimeout(None)
            self._channel.sendall(json.dumps({**self._request, "time_limit": time_limit}).encode() + b"\n")
            reply = _await_reply(self._channel, on_tick)
        if not reply:
            shutil.rmtree(self._request["scratch"], ignore_errors=True)
            raise OSError(f"the replay's supervisor ended unexpectedly with code {self._supervisor.wait()}")
        if "error" in (answer := json.loads(reply)):
            raise OSError(answer["errno"], answer["error"])
        self.can_run_again = answer.pop("stays")
        return Outcome(**answer)

    def close(self) -> None:
        with self._channel:
            _cancel(self._channel)
            self._supervisor.wait()


def run_isolated(
    command: Sequence[str], *, time_limit: float | None, on_tick: Callable[[], bool] | None = None, **how: Any
) -> Outcome:
    """Runs a command once, in a `Sandbox` with these arguments."""
    with contextlib.closing(Sandbox(command, **how)) as sandbox:
        return sandbox.run(time_limit, on_tick)


def probe(mode: str) -> Outcome:
    """Runs an empty command in this mode. Raises OSError, which says why, if that cannot be done here."""
    with tempfile.TemporaryDirectory() as name:
        folder, command = Path(name), ["/bin/sh", "-c", ":"]
        return run_isolated(command, cwd=folder, env={}, exchange=folder, time_limit=10, log=folder / "log", mode=mode)


def _await_reply(channel: socket.socket, on_tick: Callable[[], bool] | None) -> bytes:
    channel.settimeout(TICK_SECONDS)
    reply = b""
    while not reply.endswith(b"\n"):
        try:
            if not (data := channel.recv(65536)):
                return b""
            reply += data
        except TimeoutError:
            if on_tick is not None and on_tick() is False:
                on_tick = None
                _cancel(channel)
    return reply


def _cancel(channel: socket.socket) -> None:
    """Ends the command. To the supervisor this looks the same as the caller's death."""
    with contextlib.suppress(OSError):
        channel.shutdown(socket.SHUT_WR)


@contextlib.contextmanager
def _leaving_ctrl_c_to_the_command() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
