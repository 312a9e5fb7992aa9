"""Places in the user's code."""

import os
from dataclasses import dataclass

from lastgood.records.codec import omitted
from lastgood.records.kinds import Phase


@dataclass(kw_only=True)
class Excerpt:
    first_line: int
    lines: list[str]


@dataclass(kw_only=True)
class LibraryPlace:
    package: str
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        marks = (f"-packages/{self.package}", f"/{self.package}/", f"/{self.package}.")
        start = next((at for mark in marks if (at := self.file.rfind(mark)) >= 0), 0)
        return f"{self.file[self.file.find('/', start) + 1 :]}:{self.line}"


@dataclass(kw_only=True)
class Place:
    """The innermost frame of the user's own code. Without one, only `inner` may be known."""

    file: str | None = None
    line: int | None = None
    function: str | None = omitted()
    code: str | None = omitted()
    inner: LibraryPlace | None = omitted()  # the innermost frame outside torch, where that is a library's

    @property
    def short(self) -> str | None:
        """The user's line, or else the library's."""
        return f"{os.path.basename(self.file)}:{self.line}" if self.file else str(self.inner) if self.inner else None


@dataclass(kw_only=True)
class OpPlace(Place):
    op: str | None = None


@dataclass(kw_only=True)
class Site(OpPlace):
    """An op as it ran in a step. A backward op has the place and name of the forward op that it differentiates."""

    phase: Phase | None = omitted()
    module: str | None = None
