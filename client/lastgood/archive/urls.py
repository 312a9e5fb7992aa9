"""Keeps the credentials in an archive's URL out of what is printed and stored."""

import re
import shlex
from urllib.parse import unquote

from lastgood.redaction.shapes import HIDDEN

# Up to the last @, since people paste passwords without escaping them.
_CREDENTIALS = re.compile(r"(?<=://)(?:[^:/@]*:(?P<password>.*)@|(?P<user>[^:/@]*)@)|\?(?P<query>.*)", re.DOTALL)
_NAMES_ITS_USER = ("abfs", "adl", "az", "hdfs", "sftp", "ssh", "wasb")  # elsewhere a lone name is a token
_SHORTEST = 4


def is_folder(url: str) -> bool:
    return "://" not in url


def _secret_parts(url: str) -> list[re.Match[str]]:
    found = [] if is_folder(url) else _CREDENTIALS.finditer(url)
    return [part for part in found if not (part["user"] and url.startswith(_NAMES_ITS_USER))]


def without_credentials(url: str) -> str:
    """The URL as it is shown in messages and commands. Whoever runs one brings their own credentials."""
    for part in reversed(_secret_parts(url)):
        url = url[: part.start()] + url[part.end() :]
    return url


def hide_credentials(url: str, text: str) -> str:
    """Hides them in a library's error, which may quote the URL whole, unescaped or cut at a slash."""
    secrets = [part["password"] or part["user"] or part["query"] or "" for part in _secret_parts(url)]
    pieces = {piece for secret in secrets for piece in re.split("[/&@]", secret) if len(piece) >= _SHORTEST}
    for piece in sorted({*filter(None, secrets), *pieces, *map(unquote, pieces)}, key=len, reverse=True):
        text = text.replace(piece, HIDDEN)
    return text


def pull_command(incident_id: str, url: str) -> str:
    """What on-call runs, on any machine that reaches the archive."""
    return shlex.join(["lastgood", "pull", incident_id, "--archive", without_credentials(url)])
