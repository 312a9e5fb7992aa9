"""Hides one job's secrets in its command, its texts and its records."""

import dataclasses
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import Any

from lastgood.redaction import names, shapes
from lastgood.redaction.shapes import HIDDEN

FILLER = "*"  # in a batch, where lengths must stay

_ASSIGNMENT = re.compile(r"""(?<![\w.-])([\w.-]{1,80})(["']?(?:=|: ?| = )["']?)([^\s"',;&)]+)""")
_QUOTED = re.compile(
    r"""(?<![\w.-])([\w.-]{1,80})(["']?\]?(?:: \w+)?(?: {,40}= {,40}|: ?)(["']))([^\n"']{1,500})(?=\3)"""
)
_FLAG = re.compile(r"""(?<![\w-])(--[\w.-]{1,80})( +|["'], ["'])([^\s"'-][^\s"']*)""")
_URL_PASSWORD = re.compile(r"://[^\s:/@]{0,200}:([^\s/]{1,500})@")
_AFTER_HOST = re.compile(r"(?<=://)[^/]*/(.+)")
_SHORTEST = 6  # a shorter value would be found everywhere
_SHORTEST_PART = 8
# A record's fields that come from the code or the batch's layout. A replay compares them, and a key may equal one.
_IDENTIFIERS = frozenset({"file", "function", "package", "module", "op", "type", "kind", "field", "source", "loader"})


def _filled(secret: str) -> str:
    return FILLER * len(secret)


def _secret_arguments(command: Sequence[str]) -> dict[int, tuple[str, str]]:
    """The name and value of each, by its position."""
    found = {}
    for position, (before, argument) in enumerate(zip(["", *command], command, strict=False)):
        name, equals, value = argument.partition("=")
        is_flags_value = before.startswith("-") and "=" not in before and argument[:2] != "--"
        if is_flags_value and names.may_be_secret(before, argument):
            found[position] = before, argument
        elif equals and names.may_be_secret(name, value):
            found[position] = name, value
    return found


class Redactor:
    """Hides what looks like a secret, and the secrets of this job wherever else they turn up."""

    def __init__(self, command: Sequence[str], environ: Mapping[str, str], *, enabled: bool = True) -> None:
        self._enabled = enabled
        named = [pair for pair in environ.items() if names.may_be_secret(*pair)]
        named += _secret_arguments(command).values()
        known = [value for name, value in named if not names.reads_as_setting(name, value)]
        known += [path for name, url in named if names.is_hook(name, url) for path in _AFTER_HOST.findall(url)]
        known += [password for text in (*command, *environ.values()) for password in _URL_PASSWORD.findall(text)]
        # Errors quote values with repr(), and logs with JSON.
        forms = {form for value in known for form in (value, repr(value)[1:-1], json.dumps(value)[1:-1])}
        self._known = sorted((form for form in forms if len(form) >= _SHORTEST), key=len, reverse=True)

    def text(self, text: str) -> str:
        if not self._enabled:
            return text
        for secret in self._known:
            text = _hide_cut_ends(text.replace(secret, HIDDEN), secret)
        text = shapes.hide(text, lambda _: HIDDEN)
        for pattern in (_QUOTED, _ASSIGNMENT, _FLAG):
            text = pattern.sub(self._assignment, text)
        return text

    def _assignment(self, match: re.Match[str]) -> str:
        name, value = match[1], match.groups()[-1]
        is_setting = match.re is not _FLAG and names.reads_as_setting(name, re.split(r"[\[(]", value)[0])
        if names.may_be_secret(name, value) and not is_setting:
            return name + match[2] + HIDDEN
        return name + match[2] + (self.text(value) if "=" in value and len(value) < 200 else value)

    def data(self, data: bytes) -> bytes:
        """Hides only certain secrets, and keeps lengths. For a batch's pickle, or code that must still run."""
        if not self._enabled:
            return data
        for secret in map(os.fsencode, self._known):
            data = data.replace(secret, FILLER.encode() * len(secret))
        return shapes.hide(data.decode("latin-1"), _filled).encode("latin-1")

    def structure(self, tree: Any, is_key: bool = False) -> Any:
        """Hides secrets in a batch's JSON, as `data` does. The keys of its fields are not taken for secrets."""
        if isinstance(tree, str) and self._enabled:
            for secret in () if is_key else self._known:
                tree = tree.replace(secret, _filled(secret))
            return shapes.hide(tree, _filled)
        if isinstance(tree, list):
            return [self.structure(item) for item in tree]
        if not isinstance(tree, dict):
            return tree
        hidden = {kind: self.structure(tree[kind]) for kind in ("list", "tuple") if kind in tree}
        for kind in tree.keys() & {"dict", "parts"}:
            hidden[kind] = [[self.structure(key, is_key=True), self.structure(item)] for key, item in tree[kind]]
        return tree | hidden

    def command(self, command: Sequence[str], keeps: Callable[[str], bool] = lambda _: False) -> list[str]:
        """Hides a command's secrets. `keeps` is asked about each value with a secret's name that reads as a setting."""
        secrets = _secret_arguments(command) if self._enabled else {}
        shown = []
        for position, argument in enumerate(command):
            if position not in secrets:
                shown.append(self.text(argument))
            elif names.reads_as_setting(*secrets[position]) and keeps(secrets[position][1]):
                shown.append(argument)
            else:
                shown.append(argument.removesuffix(secrets[position][1]) + HIDDEN)
        return shown

    def document(self, value: Any) -> Any:
        """Hides the secrets in every text of a record or of JSON."""
        if isinstance(value, str) and not isinstance(value, Enum):
            return self.text(value)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            texts = {
                name: item for name, item in vars(value).items() if name not in _IDENTIFIERS or type(item) is not str
            }
            return dataclasses.replace(value, **self.document(texts))
        if isinstance(value, dict):
            return {key: self.document(item) for key, item in value.items()}
        return type(value)(map(self.document, value)) if type(value) in (list, tuple) else value


def _hide_cut_ends(text: str, secret: str) -> str:
    """Messages are shortened, and output is kept from some byte on, before either gets here."""
    if len(secret) < 2 * _SHORTEST_PART or "/" in secret[:_SHORTEST_PART]:  # a path begins like many others
        return text
    start = text.rfind(secret[:_SHORTEST_PART], -len(secret))
    if start >= 0 and secret.startswith(text[start:]):
        text = text[:start] + HIDDEN
    end = text.find(secret[-_SHORTEST_PART:], 0, len(secret)) + _SHORTEST_PART
    return HIDDEN + text[end:] if end >= _SHORTEST_PART and secret.endswith(text[:end]) else text
