"""What lies where in the state folder, which may be shared by several hosts over a network file system."""

import socket
import tempfile
from pathlib import Path

from lastgood.errors import LastgoodError

# Beside a capture's manifest: its relay's lock, the incident that it belongs to, and how the job ended.
CAPTURE_LOCK, CAPTURE_CLAIM, CAPTURE_END = ".lock", ".claim", ".end"
CAPTURE_LEFT = ".left"  # its relay was killed with the job


def incidents(state_dir: Path) -> Path:
    return state_dir / "incidents"


def captures(state_dir: Path) -> Path:
    """The folder of single ranks' bundles, which are kept until a daemon has what it needs of them."""
    return state_dir / "captures"


def saved_states(state_dir: Path) -> Path:
    """What the gate writes, until the captures have linked to it."""
    return state_dir / "states" / socket.gethostname()[:40]


def sources(state_dir: Path) -> Path:
    """The source files of the jobs that have had a fault. They never leave this folder."""
    return state_dir / "sources"


def outboxes(state_dir: Path) -> Path:
    """What has yet to reach an archive or a webhook."""
    return state_dir / "outbox"


def sockets(state_dir: Path) -> Path:
    return state_dir / "sockets" / socket.gethostname()[:40]


def daemon_socket(state_dir: Path, run: str | None = None) -> Path:
    """The standing daemon's, or that of the one embedded in a run."""
    return sockets(state_dir) / (f"run-{run}.sock" if run else "daemon.sock")


def daemon_lock(socket: Path) -> Path:
    return socket.with_name(f"{socket.name}.lock")


def daemon_users(socket: Path) -> Path:
    """The runs that share an embedded daemon each hold a share of this lock."""
    return socket.with_name(f"{socket.name}.users")


def quarantine(state_dir: Path, job: str) -> Path:
    return state_dir / "quarantine" / f"{job}.txt"


def prepare(state_dir: Path) -> None:
    try:
        state_dir.mkdir(parents=True, exist_ok=True, mode=0o700)
        for folder in (incidents(state_dir), captures(state_dir), sockets(state_dir).parent, sockets(state_dir)):
            folder.mkdir(exist_ok=True, mode=0o700)
        with tempfile.TemporaryFile(dir=captures(state_dir), buffering=0) as probe:
            probe.write(b"\0")
    except OSError as error:
        raise LastgoodError(f"cannot write to the state folder {state_dir}: {error.strerror}") from None
