"""What a sample is called. Reports, scans, skip messages and quarantine files all ask here."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from lastgood.batches import datasets, opened_files, refetch, tokenizers
from lastgood.batches.datasets import length_of
from lastgood.batches.script_namers import ScriptNamers
from lastgood.batches.structure import ROOT, children, stored_entries
from lastgood.records.conclusions import DatasetLevel, SampleName
from lastgood.system.text import some

_ID_KEYS = ("id", "uid", "uuid", "guid", "doc_id", "sample_id", "image_id", "url", "__key__")
_FILES_SHOWN, _TEXT_SHOWN, _TOKENS_SHOWN = 3, 60, 16


def _files_read(dataset: Any, index: int, seed: int) -> list[str]:
    paths: list[str] = []
    with opened_files.seen(paths.append), contextlib.suppress(Exception):  # it may be the sample that cannot be loaded
        refetch.sample_under(dataset, index, seed)
    return list(dict.fromkeys(paths))


def own_files(dataset: Any, index: int) -> list[str]:
    """The files that this sample reads whatever it draws, and that its neighbour does not."""
    if not (paths := _files_read(dataset, index, 0)):
        return []
    again, size = _files_read(dataset, index, 1), length_of(dataset) or 1
    shared = _files_read(dataset, (index + size // 2) % size, 2) if size > 1 else []
    return [path for path in paths if path in again and path not in shared]


def _reads_another(listed: str, files: list[str]) -> bool:
    """Whether a sample reads a file of the listed one's type, but not that one. Its dataset has its own order."""
    entry, read = PurePath(listed), list(map(PurePath, files))
    end = entry.parts[-2:]
    return any(file.suffix == entry.suffix for file in read) and all(file.parts[-len(end) :] != end for file in read)


def _excerpt(text: str) -> str:
    words = " ".join(text[: 4 * _TEXT_SHOWN].split())
    return f'"{words[:_TEXT_SHOWN]}{"..." if len(words) > _TEXT_SHOWN else ""}"'


def carried_name(record: Any, may_quote: bool) -> str | None:
    """A name from what the sample itself holds: a path, an id, or the start of its text."""
    entries = stored_entries(record) or {}
    parts = [record, *(part for _, _, part in children(record, ROOT))]
    texts = [os.fsdecode(part) for part in parts if isinstance(part, str | os.PathLike)]
    if path := next((text for text in texts if len(text) <= datasets.MAX_NAME and os.path.isfile(text)), None):
        return path
    if not may_quote:
        return None
    if key := next((key for key in _ID_KEYS if isinstance(entries.get(key), str | int)), None):
        return f"{key} {entries[key]}"[: datasets.MAX_NAME]
    if texts:
        return texts[0] if len(texts[0]) <= _TEXT_SHOWN and len(texts[0].split()) == 1 else _excerpt(texts[0])
    text = tokenizers.decode(entries["input_ids"][:_TOKENS_SHOWN]) if "input_ids" in entries else None
    return text and _excerpt(text)


@dataclass
class Namer:
    namers: ScriptNamers
    may_quote: bool  # False under `--no-batch-contents`
    may_fetch: bool = True

    def name(self, dataset: Any, index: int) -> str | None:
        levels = datasets.resolve(dataset, index)
        for level, position in levels:
            if namer := self.namers.of(level):
                try:
                    return str(namer(position))[: datasets.MAX_NAME]
                except Exception as error:  # the script's own function
                    return f"(naming it raised {type(error).__name__})"
        listed = datasets.listed_name(*levels[-1])
        if not self.may_fetch or (listed and not PurePath(listed).suffix):
            return listed
        files = own_files(*levels[-1])
        if listed and not _reads_another(listed, files):
            return listed
        return some(files, _FILES_SHOWN) or self._by_contents(*levels[-1])

    def _by_contents(self, dataset: Any, index: int) -> str | None:
        try:
            is_table = hasattr(type(dataset), "with_format")  # Hugging Face's, whose format hides columns
            record = refetch.sample_under(dataset.with_format(None) if is_table else dataset, index, 0)
            return carried_name(record, self.may_quote)
        except Exception:  # the user's dataset decides what is raised
            return None

    def describe(self, dataset: Any, index: int) -> SampleName:
        inside = datasets.resolve(dataset, index)[1:]
        through = [DatasetLevel(dataset=type(level).__name__, index=at) for level, at in inside]
        return SampleName(index=index, dataset=type(dataset).__name__, through=through, name=self.name(dataset, index))
