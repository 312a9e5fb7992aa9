"""The text around a match in a log, and what its line's prefixes say about the writer."""

import html
import re
from dataclasses import dataclass

from lastgood.faults.matching import normalize

_LINE_LIMIT = 400
_PREFIX = re.compile(
    r"\[(?:rank|default)\d{1,7}\]: ?"
    r"|\[\d{1,7},\d{1,7}\]<std(?:err|out)>:"
    r"|\(\w{1,60} pid=\d{1,10}(?:, ip=[\w.:]{1,45})?\) ?"
    r"| ?\[repeated \d{1,9}x across cluster\]"
    r"|\d{4}-\d\d-\d\dT[\d:.]{8,18}(?:Z|[+-]\d\d:\d\d) (?:std(?:err|out) [FP] )?"
    r"|^ {0,6}\d{1,6}: ",
    re.MULTILINE,
)
_JSON_ESCAPE = re.compile(r"\\u00([2-7][0-9a-fA-F])")
_ENTITY = re.compile(r"&(?:amp;)*(?:[gl]t|amp|quot|apos|nbsp|#\d{2,4}|#x[0-9a-fA-F]{2,4});")
_RANK = re.compile(rb"\[rank(\d{1,7})\]:")
# What stands between a prefix and the message in its line, should a wrap have parted the two.
_LINE_HEAD = re.compile(rb"(?:\[[^\[\]]{1,80}\]){0,3}[A-Za-z.:]{0,90}(?:\[Rank\d{1,7}\])?")
# In any group but the default one, the number counts within that group.
_GROUP_RANK = re.compile(rb"\[(?:PG(?:ID)?0(?:PGGUID0)?(?:\(default_pg\))?)?Rank(\d{1,7})\]")
_LAUNCHER_TAGS = (
    (re.compile(r"\[default(\d{1,7})\]:"), "local rank"),
    (re.compile(r"\[\d{1,7},(\d{1,7})\]<std"), "MPI process"),
    (re.compile(r"\(\w{1,60} pid=(\d{1,10})"), "Ray worker with pid"),
    (re.compile(r"^ {0,6}(\d{1,6}): "), "srun task"),
)
_EXCEPTION = re.compile(r"\b[\w.]{0,60}(?:Error|Exception):")


@dataclass(frozen=True)
class Passage:
    """The text around a match. `position` orders a log's passages, and `after` begins with the match."""

    position: int
    before: str
    after: str

    @property
    def line_start(self) -> str:
        return re.split(r"[\r\n]", self.before[-_LINE_LIMIT:])[-1]

    @property
    def message(self) -> str:
        """The line without its prefixes, and without whatever it was glued to."""
        start = undamaged(self.line_start)
        line = start + undamaged(re.split(r"[\r\n]", self.after[:_LINE_LIMIT])[0])
        heads = [match.start() for match in _EXCEPTION.finditer(line) if match.start() <= len(start)]
        return line[heads[-1] if heads else 0 :].strip()[:_LINE_LIMIT]

    @property
    def message_with_end(self) -> str:
        """The line, cut at its start if it is long: a launcher prints the whole command before the exit code."""
        line = undamaged(self.line_start + re.split(r"[\r\n]", self.after[: _LINE_LIMIT // 2])[0]).strip()
        return line if len(line) < _LINE_LIMIT else f"...{line[3 - _LINE_LIMIT :]}"

    @property
    def rank(self) -> int | None:
        """The global rank that wrote the line, if the line says."""
        head = normalize(self.before[-_LINE_LIMIT:])
        line_begins = len(head) - len(normalize(self.line_start))
        for pattern in (_RANK, _GROUP_RANK):
            for match in list(pattern.finditer(head))[-1:]:
                if match.end() > line_begins or _LINE_HEAD.fullmatch(head, match.end()):
                    return int(match[1])
        return None

    @property
    def process(self) -> str | None:
        """The launcher's name for the writer, which need not be its rank."""
        for pattern, name in _LAUNCHER_TAGS:
            if numbers := pattern.findall(self.line_start):
                return f"{name} {numbers[-1]}"
        return None


def undamaged(text: str) -> str:
    """Removes launchers' prefixes wherever they landed, and undoes HTML and JSON escapes."""
    text = _JSON_ESCAPE.sub(lambda match: chr(int(match[1], 16)), _PREFIX.sub("", text.replace("\u00a0", " ")))
    return _ENTITY.sub(lambda match: html.unescape(re.sub("&(?:amp;)+(?=.)", "&", match[0])), text)
