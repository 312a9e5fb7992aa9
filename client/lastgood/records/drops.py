"""A step that `--on-fault skip` or `stop` kept from doing harm."""

from dataclasses import dataclass
from typing import Literal

from lastgood.records.codec import omitted
from lastgood.records.kinds import Family


@dataclass(kw_only=True)
class Suspects:
    """The samples that were in each of several dropped updates, and in no good one between."""

    indices: list[int]
    names: str  # of the first few
    count: int  # of those updates


@dataclass(kw_only=True)
class Drop:
    family: Family
    cause: str
    outcome: Literal["dropped", "evaluation", "stopped"] = "dropped"
    count: int = 1  # of the job's steps with this cause, where a daemon has counted them
    healed: int = omitted(0)  # blamed samples that the job had left out by then, so this is none of theirs
    suspects: list[Suspects] | None = omitted()

    @property
    def key(self) -> str:
        """The same for repeats of one fault."""
        return f"{'evaluation' if self.outcome == 'evaluation' else f'update {self.healed}'}: {self.cause}"
