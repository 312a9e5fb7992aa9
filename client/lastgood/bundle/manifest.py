"""Opens and verifies bundles."""

import functools
import hashlib
import json
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from lastgood.bundle.tensors import CHUNK
from lastgood.errors import LastgoodError
from lastgood.records.captures import Capture, FaultReport
from lastgood.records.codec import Record, from_json
from lastgood.records.incidents import Incident
from lastgood.records.recording import Recording
from lastgood.records.start import Start
from lastgood.system import documents
from lastgood.system.documents import Json

FORMAT = 1
MANIFEST = "manifest.json"
START = "start.json"
MEMORY_HISTORY = "statistics/memory.json"
FAILING, LAST_GOOD = "batches/failing", "batches/last_good"
MAX_FILES = 10_000
MAX_DEPTH = 100

ID_PATTERN = re.compile(r"\d{8}-\d{6}-[0-9a-f]{4,12}", re.ASCII)
_PATH_PATTERN = re.compile(r"(?:\w[\w.-]{0,99}/){0,4}\w[\w.-]{0,99}", re.ASCII)


def new_id(when: float) -> str:
    return time.strftime("%Y%m%d-%H%M%S-", time.gmtime(when)) + os.urandom(3).hex()


def checksum(manifest: Json) -> str:
    body = {key: value for key, value in manifest.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(body, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(CHUNK):
            digest.update(chunk)
    return digest.hexdigest()


def is_replayed(name: str) -> bool:
    """Whether a replay may load this file. People edit and delete the others."""
    return name == START or name.startswith(("batches/", "weights/", "shards/", "rng/"))


def check_path(path: str) -> str:
    if not _PATH_PATTERN.fullmatch(path) or path.partition("/")[0] == MANIFEST:
        raise LastgoodError(f"{path[:200]!r} is not a path that a bundle may hold")
    return path


def validate(manifest: Json, what: str) -> Json:
    version = manifest.get("format")
    if isinstance(version, int) and version > FORMAT:
        raise LastgoodError(f"{what} has format {version}, and this lastgood reads up to {FORMAT}: upgrade lastgood")
    if documents.is_deeper_than(manifest, MAX_DEPTH):
        raise LastgoodError(f"{what} is damaged: its manifest is nested more than {MAX_DEPTH} deep")
    if version != FORMAT or manifest.get("checksum") != checksum(manifest):
        raise LastgoodError(f"{what} is damaged: its manifest does not match its checksum")
    files, incident = manifest.get("files"), manifest.get("incident")
    if not isinstance(files, dict) or not isinstance(incident, dict) or not isinstance(manifest.get("recording"), dict):
        raise LastgoodError(f"{what} is damaged: its manifest lacks the files, the incident or the recording")
    if not ID_PATTERN.fullmatch(str(incident.get("id"))):
        raise LastgoodError(f"{what} is damaged: its id is malformed")
    if len(files) > MAX_FILES:
        raise LastgoodError(f"{what} lists more than {MAX_FILES} files")
    for path, entry in files.items():
        if any(str(folder) in files for folder in PurePosixPath(check_path(path)).parents):
            raise LastgoodError(f"{what} is damaged: {path} lies inside another file")
        well_formed = isinstance(entry, dict) and isinstance(entry.get("sha256"), str)
        if not well_formed or not isinstance(entry.get("size"), int) or entry["size"] < 0:
            raise LastgoodError(f"{what} is damaged: {path} has no size or checksum")
    return manifest


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Json

    @classmethod
    def open(cls, folder: Path) -> "Bundle":
        """Checks the manifest only; `verify` reads every file."""
        try:
            manifest = documents.read(folder / MANIFEST)
        except OSError as error:
            raise LastgoodError(f"{folder} is not a bundle: {MANIFEST}: {error.strerror}") from None
        return cls(folder, validate(manifest, f"the bundle {folder}"))

    @property
    def id(self) -> str:
        return self.manifest["incident"]["id"]

    @functools.cached_property
    def incident(self) -> Incident:
        return from_json(Incident, self.manifest["incident"], f"incident {self.id}")

    @functools.cached_property
    def report(self) -> FaultReport:
        """A capture's report, which it has in place of an incident."""
        return from_json(Capture, self.manifest["incident"], f"capture {self.id}").report

    @functools.cached_property
    def recording(self) -> Recording | None:
        """The recorded steps, or None if the bundle has no rank's."""
        recording = self.manifest["recording"]
        return from_json(Recording, recording, f"the recording of incident {self.id}") if recording else None

    @functools.cached_property
    def start(self) -> Start | None:
        """The first release did not record it."""
        return self.load(Start, START) if START in self.files else None

    @property
    def files(self) -> dict[str, Json]:
        return self.manifest["files"]

    @property
    def size(self) -> int:
        return sum(entry["size"] for entry in self.files.values())

    def path(self, name: str) -> Path:
        """Where a listed file lies. Unlisted names and links that lead outside are refused."""
        path = self.folder / name
        inside = os.path.join(os.path.realpath(self.folder), name)
        if name not in self.files or os.path.realpath(path) != inside or not os.path.isfile(path):
            raise LastgoodError(f"the bundle {self.folder} is damaged: {name[:200]} is missing or not a plain file")
        return path

    def document(self, name: str) -> Json:
        return documents.read(self.path(name))

    def load(self, kind: type[Record], name: str) -> Record:
        return from_json(kind, self.document(name), f"{name} of incident {self.id}")

    def _is_unchanged(self, name: str) -> bool:
        path, entry = self.path(name), self.files[name]
        return path.stat().st_size == entry["size"] and file_digest(path) == entry["sha256"]

    def verify(self, matters: Callable[[str], bool] = lambda _: True) -> "Bundle":
        for name in filter(matters, self.files):
            if not self._is_unchanged(name):
                raise LastgoodError(f"the bundle {self.folder} is damaged: {name} does not match its checksum")
        return self

    def damage(self) -> dict[str, str]:
        """The files that are "missing" or "changed"."""
        found: dict[str, str] = {}
        for name in self.files:
            try:
                found |= {} if self._is_unchanged(name) else {name: "changed"}
            except LastgoodError:
                found[name] = "missing"
        return found
