"""Incidents in brief, as the store keeps them and `lastgood list` prints them."""

from dataclasses import dataclass

from lastgood.records.codec import inline, omitted
from lastgood.records.kinds import Role


@dataclass(kw_only=True)
class Summary:
    """An incident in a list. Its family, verdict and origin are plain text, so a later release's are listed too."""

    id: str
    job: str = ""
    host: str = ""
    family: str = ""
    verdict: str = ""
    origin: str = ""
    restart: int | None = None
    rank: int | None = None
    epoch: int | None = None
    step: int | None = None
    time: float = 0
    role: Role = Role.SUSPECT
    first_rank: int | None = omitted()  # of its node: nodes may share a host name
    # Only once it is stored.
    final: bool | None = omitted()
    has_batches: bool | None = omitted()


@dataclass(kw_only=True)
class StoreRecord:
    """An incident's record.json."""

    format: int = 1
    owner: str
    bundle: str = ""  # the name of the current one
    size: int
    stored: float | None = None
    summary: Summary


@dataclass(kw_only=True)
class ArchiveRecord:
    """One version of an incident in an archive's index."""

    format: int = 1
    manifest: str  # the file's name
    size: int
    summary: Summary


@dataclass(kw_only=True)
class Node:
    """One node's incident in a job's failure."""

    id: str
    host: str
    daemon: str | None  # None for the state folder
    role: Role


@dataclass(kw_only=True)
class ListEntry:
    """One failure of a job, as the node with the culprit saw it."""

    summary: Summary = inline()
    daemon: str | None
    nodes: list[Node]
