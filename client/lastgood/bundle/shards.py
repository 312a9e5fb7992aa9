"""Where each rank's shards lie: in the state folder as the gate writes them, and in a bundle."""

import hashlib
from pathlib import Path

from lastgood import state

FOLDER = "shards"


def path_of(rank: int) -> str:
    """The path of a rank's shards in a bundle, without the files' endings."""
    return f"{FOLDER}/rank-{rank}"


def files_of(rank: int) -> list[str]:
    return [f"{path_of(rank)}.safetensors", f"{path_of(rank)}.json"]


def node_folder(state_dir: Path, attempt: str, updates: int) -> Path:
    """The folder into which each of the node's ranks writes a bundle, named by `rank_folder`."""
    return state.saved_states(state_dir) / hashlib.sha256(f"{FOLDER}/{attempt}/{updates}".encode()).hexdigest()[:16]


def rank_folder(node: Path, rank: int) -> Path:
    return node / f"rank-{rank}"


def lock_of(node: Path, rank: int) -> Path:
    """The lock that a rank holds while it writes its shards."""
    return node / f"rank-{rank}.lock"
