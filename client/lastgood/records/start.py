"""How a rank's process started, so that a replay can start the same way."""

from dataclasses import dataclass, field
from typing import Any

from lastgood.records.codec import omitted


@dataclass(kw_only=True)
class SourceFile:
    sha256: str
    text: str | None = omitted()


@dataclass(kw_only=True)
class Start:
    """A bundle's start.json has no `text`, `cells` or `command`: see `bundle.private_start`."""

    first_step: float = 0.0  # the time; files that were written later are the job's own output
    by_watch: bool = False  # the seeds are from the script's call of `lastgood.watch()` on
    seeds: dict[str, list[Any]] = field(default_factory=dict)  # by generator and asking module, in order
    sources: dict[str, SourceFile] = field(default_factory=dict)  # by path
    cells: list[str] | None = omitted()  # a notebook's, as they ran
    command: list[str] | None = omitted()  # with the settings that a bundle hides for their names alone


@dataclass(kw_only=True)
class Surroundings:
    """What one replay process is to find as it starts."""

    by_watch: bool = False
    seeds: dict[str, list[Any]] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)  # the job's text of each file that has changed since
    cells: list[str] | None = None
    hidden: tuple[float, float] | None = None  # files that were last written between these times
    shown: list[str] = field(default_factory=list)  # but none in these folders
    task: str | None = None  # of a process pool, that is to be replayed
    forgives_commands: bool = False  # a program that the script runs may fail without an exception
