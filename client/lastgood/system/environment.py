"""The variables by which lastgood's own processes find each other. They are no public interface."""

import os
from collections.abc import Mapping
from pathlib import Path

RUN = "_LASTGOOD_RUN"  # the id of the enclosing `lastgood run`
PYTHON = "_LASTGOOD_PYTHON"  # an interpreter that has grpcio, for the relay
REPLAY = "_LASTGOOD_REPLAY"  # the exchange folder, inside a replay
REPLAY_STARTED = "_LASTGOOD_REPLAY_STARTED"  # set for the processes that a replayed script starts

PACKAGE_FOLDER = Path(os.path.abspath(__file__)).parents[1]  # every path into the package starts here
BOOT_FOLDER = str(PACKAGE_FOLDER / "boot")


def with_boot_folder(environ: Mapping[str, str]) -> dict[str, str]:
    """An environment in which every Python process runs lastgood's sitecustomize."""
    rest = [part for part in environ.get("PYTHONPATH", "").split(os.pathsep) if part != BOOT_FOLDER]
    return {**environ, "PYTHONPATH": os.pathsep.join([BOOT_FOLDER, *(rest if any(rest) else [])])}
