"""Settings: a flag beats a LASTGOOD_* variable, which beats the TOML file, which beats the default."""

import dataclasses
import json
import math
import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lastgood.errors import LastgoodError

PREFIX = "LASTGOOD_"
LOCAL = "local"  # in place of an address: the state folder. An embedded daemon is gone before anyone can call it.
NETWORK_RISK = "the script's uploads will then carry untrained weights, and its other requests are repeated"
_MAX_FILE_BYTES = 1 << 20
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}


def _path(value: Any) -> Path:
    return Path(_text(value)).expanduser().absolute()


def _text(value: Any) -> str:
    if not isinstance(value, str | Path):
        raise ValueError("expected text")
    return str(value)


def _switch(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("expected true or false")
    return word in ("1", "true", "yes", "on")


def _amount(value: Any) -> float:
    if not re.fullmatch(r"(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?", str(value).strip()) or math.isinf(float(value)):
        raise ValueError("expected a number, zero or more")
    return float(value)


def _size(value: Any) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt]?)(?:i?b)?", str(value).strip().lower())
    if not match:
        raise ValueError("expected a size such as 512M or 4G")
    return int(float(match[1]) * _UNITS[match[2]])


def _addresses(value: Any) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple) else _text(value).split(",")
    return tuple(_text(item).strip() for item in items if item)


def _folder_or_url(value: Any) -> str:
    text = _text(value).strip().removeprefix("file://")
    if not text or text.endswith("://"):
        raise ValueError("expected a folder, or a URL such as s3://bucket/lastgood")
    return text.rstrip("/") if "://" in text else str(_path(text))


def _web_address(value: Any) -> str:
    if not re.fullmatch(r"https?://(?![/?#])[!-~]+", text := _text(value).strip()):
        raise ValueError("expected a URL that starts with https:// or http://")
    return text


def _one_of(*choices: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if (word := str(value).strip().lower()) not in choices:
            raise ValueError(f"expected {', '.join(choices[:-1])} or {choices[-1]}")
        return word

    return parse


def _limits(value: Any) -> tuple[dict[str, Any], ...]:
    entries = json.loads(value) if isinstance(value, str) else value
    if not isinstance(entries, list | tuple) or not all(isinstance(entry, dict) for entry in entries):
        raise ValueError("expected [[limits]] tables")
    for entry in entries:
        for key, item in entry.items():
            if key not in ("field", "low", "high", "ignore"):
                raise ValueError(f"unknown key {key!r}; a limit has field, low, high and ignore")
            if key != "field" and not isinstance(item, int | float):
                raise ValueError(f"{key} must be a number")
        if not isinstance(entry.get("field"), str | int):
            raise ValueError("every limit needs a field")
    return tuple(entries)


def _home(variable: str, fallback: str) -> Path:
    return Path(os.environ.get(variable) or os.path.expanduser(fallback)) / "lastgood"


def _setting(parse: Callable[[Any], Any], default: Any = None) -> Any:
    return field(default=default, metadata={"parse": parse})


_PATH = {"parse": _path}
_SECRET = ("archive", "notify")  # their URLs may be, or hold, a password


@dataclass(frozen=True)
class Settings:
    """All settings. Each is described in docs/reference/settings.md."""

    state_dir: Path = field(default_factory=lambda: _home("XDG_STATE_HOME", "~/.local/state"), metadata=_PATH)
    disable: bool = _setting(_switch, False)
    daemon: tuple[str, ...] = _setting(_addresses, ())
    job: str | None = _setting(_text)
    spool_dir: Path | None = field(default=None, metadata=_PATH)
    spool_budget: int = _setting(_size, 16 << 30)
    batch_contents: bool = _setting(_switch, True)
    keep_sources: bool = _setting(_switch, True)
    keep_secrets: bool = _setting(_switch, False)
    stall_seconds: float = _setting(_amount, 300.0)
    tap: bool = _setting(_switch, True)
    on_fault: str = _setting(_one_of("record", "stop", "skip"), "record")
    skip_budget: float = _setting(_amount, 100)
    quarantine: Path | None = field(default=None, metadata=_PATH)
    learn_limits: bool = _setting(_switch, True)
    limits: tuple[dict[str, Any], ...] = _setting(_limits, ())
    replay: bool = _setting(_switch, True)
    replay_beside_job: bool = _setting(_switch, True)
    replay_time_limit: float | None = _setting(_amount)
    replay_memory_limit: int | None = _setting(_size)
    replay_network: bool = _setting(_switch, False)
    isolation: str = _setting(_one_of("auto", "overlay", "redirect"), "auto")
    listen: tuple[str, ...] = _setting(_addresses, ())
    shared_dir: Path | None = field(default=None, metadata=_PATH)
    metrics: str | None = _setting(_text)
    advertise: str | None = _setting(_text)
    tls_cert: Path | None = field(default=None, metadata=_PATH)
    tls_key: Path | None = field(default=None, metadata=_PATH)
    tls_ca: Path | None = field(default=None, metadata=_PATH)
    token_file: Path | None = field(default=None, metadata=_PATH)
    store_limit: int = _setting(_size, 50 << 30)
    store_days: float = _setting(_amount, 30.0)
    archive: str | None = field(default=None, repr=False, metadata={"parse": _folder_or_url})
    archive_wait_seconds: float = _setting(_amount, 60.0)
    notify: str | None = field(default=None, repr=False, metadata={"parse": _web_address})
    termination_log: Path = field(default=Path("/dev/termination-log"), metadata=_PATH)

    def as_environment(self) -> dict[str, str]:
        """The variables that give a child process these settings, whatever its working folder."""
        # The file has been read. Read again, it would beat a flag that asked for the default.
        defaults, variables = Settings(), {PREFIX + "CONFIG": os.devnull}
        for name in NAMES:
            value = getattr(self, name)
            if value != getattr(defaults, name) or name == "state_dir" or PREFIX + name.upper() in os.environ:
                if isinstance(value, tuple):
                    value = json.dumps(value) if name == "limits" else ",".join(value)
                variables[PREFIX + name.upper()] = "" if value is None else str(value)
        return variables


_PARSERS = {item.name: item.metadata["parse"] for item in dataclasses.fields(Settings)}
NAMES = tuple(_PARSERS)


def _unknown(what: str, key: str) -> str:
    import difflib

    near = difflib.get_close_matches(key.lower(), NAMES, n=1)
    return f"unknown setting {what}" + (f"; did you mean {near[0]}?" if near else "")


def _read_file(path: Path) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise ValueError("it is over the limit of 1 MiB")
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors="replace")
        table = tomllib.loads(re.sub(r"\r\n?", "\n", text))
        if garbled := [key for key, value in table.items() if "\ufffd" in str(value)]:  # a comment may be
            raise ValueError(f"the value of {garbled[0]} is not UTF-8")
        return table
    except (OSError, ValueError, RecursionError) as error:
        raise LastgoodError(f"cannot read the settings in {path}: {error}") from None


def unknown_variables(environ: Mapping[str, str]) -> list[str]:
    """One line for each LASTGOOD_* variable that is no setting."""
    keys = [name.removeprefix(PREFIX) for name in environ if name.startswith(PREFIX)]
    return [_unknown(PREFIX + key, key) for key in keys if key.lower() not in (*NAMES, "config")]


def unknown_keys(given: Mapping[str, object]) -> list[str]:
    """The same for the arguments of `watch`."""
    return [_unknown(f"{key!r} in lastgood.watch()", key) for key in given if key not in (*NAMES, "config")]


def load(flags: Mapping[str, Any] | None = None, environ: Mapping[str, str] = os.environ) -> Settings:
    """Reads the settings. Raises LastgoodError, naming the key and its place, for an unknown key or a bad value."""
    flags = flags or {}
    named = flags.get("config") or environ.get(PREFIX + "CONFIG")
    path = Path(named) if named else _home("XDG_CONFIG_HOME", "~/.config") / "config.toml"
    given: dict[str, tuple[Any, str]] = {}
    if named or os.path.isfile(path):
        for key, value in _read_file(path).items():
            name = key.replace("-", "_")
            if name not in _PARSERS:
                raise LastgoodError(_unknown(f"{key!r} in {path}", name))
            if _PARSERS[name] in (_path, _folder_or_url) and isinstance(value, str) and "://" not in value:
                value = path.parent / os.path.expanduser(value)
            given[name] = value, f"{key} in {path}"
    for name in NAMES:
        if environ.get(PREFIX + name.upper()):
            given[name] = environ[PREFIX + name.upper()], PREFIX + name.upper()
        if flags.get(name) is not None:
            given[name] = flags[name], "--" + name.replace("_", "-")
    values = {}
    for name, (value, source) in given.items():
        try:
            values[name] = _PARSERS[name](value)
        except (ValueError, OverflowError, RuntimeError) as error:
            quoted = "" if name in _SECRET else f" {str(value)[:80]!r}"
            raise LastgoodError(f"wrong value{quoted} for {source}: {error}") from None
    return Settings(**values)
