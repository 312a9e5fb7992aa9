"""The archive's files, through fsspec. Whatever a back end raises becomes one error that shows no credentials."""

import contextlib
import importlib.util
import os
import posixpath
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from lastgood.archive import urls
from lastgood.bundle.tensors import CHUNK
from lastgood.errors import LastgoodError
from lastgood.system import documents

_EXTRAS = {"s3": "s3", "gs": "gcs", "gcs": "gcs", "abfs": "azure", "az": "azure"}
_PART_BYTES, _MAX_PARTS = 8 << 20, 9000  # S3 takes 10,000


class ArchiveError(LastgoodError):
    """The archive cannot be reached, read or written."""


class NotThereError(ArchiveError):
    pass


class NotPermittedError(ArchiveError):
    pass


_KINDS: dict[type, type[ArchiveError]] = {
    FileNotFoundError: NotThereError,
    PermissionError: NotPermittedError,
}


def _connect(url: str) -> tuple[Any, str]:
    import fsspec  # only now: most runs never get here

    if urls.is_folder(url):
        return fsspec.filesystem("file"), url
    scheme = url.partition("://")[0]
    try:
        files, root = fsspec.core.url_to_fs(url, use_listings_cache=False, skip_instance_cache=True)
    except ImportError as error:
        raise ValueError(f"run `pip install 'lastgood[{_EXTRAS[scheme]}]'`" if scheme in _EXTRAS else error) from None
    if scheme in _EXTRAS and urls.without_credentials(url) != url and "@" in root:
        raise ValueError(f"{scheme}:// takes its credentials from the environment, not from the URL")
    return files, root.rstrip("/")


def preflight_problem(url: str) -> str | None:
    """What can be told before a fault, without a request and without loading a back end."""
    if urls.is_folder(url):
        nearest = next(path for path in (Path(url), *Path(url).parents) if os.path.exists(path))
        is_usable = nearest.is_dir() and (os.access(nearest, os.W_OK) or (nearest / f"uid-{os.getuid()}").exists())
        return (
            None if is_usable else f"cannot use the archive {url}: {nearest} is not a folder that this user can write"
        )
    from fsspec.registry import known_implementations

    scheme = url.partition("://")[0].rpartition("::")[2]
    known = known_implementations.get(scheme)
    if known and importlib.util.find_spec(package := known["class"].partition(".")[0]):
        return None
    install = f"'lastgood[{_EXTRAS[scheme]}]'" if scheme in _EXTRAS else known and package
    why = f"run `pip install {install}`" if known else f"fsspec has no protocol {scheme}"
    return f"cannot use the archive {urls.without_credentials(url)}: {why}"


def _let_read(path: Path, uid: int) -> None:
    """Lets that user read the path, by a POSIX ACL. Without ACLs the file stays private to its writer."""
    own, theirs, nobody = (7, 5, 0xFFFFFFFF) if path.is_dir() else (6, 4, 0xFFFFFFFF)
    # The owner, that user, the group, the mask, and everyone else.
    entries = ((1, own, nobody), (2, theirs, uid), (4, 0, nobody), (0x10, theirs, nobody), (0x20, 0, nobody))
    with contextlib.suppress(OSError):
        acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
        os.setxattr(path, "system.posix_acl_access", acl)


class Storage:
    """Paths are relative to the archive's root. In a folder, only this user and `reader` can read what it writes."""

    def __init__(self, url: str, reader: int | None = None) -> None:
        self.name = urls.without_credentials(url)
        self._url, self._reader = url, reader
        with self._call():
            self._files, self._root = _connect(url)
        self._is_local = "file" in self._files.protocol[:1]

    @contextlib.contextmanager
    def _call(self) -> Iterator[None]:
        try:
            yield
        except LastgoodError:
            raise
        except Exception as error:  # each back end has its own
            why = urls.hide_credentials(self._url, str(getattr(error, "strerror", None) or error) or repr(error))
            kind = _KINDS.get(type(error), ArchiveError)
            raise kind(f"cannot use the archive {self.name}: {why[:300]}") from None

    def sizes(self, folder: str) -> dict[str, int]:
        with self._call():
            path = f"{self._root}/{folder}".rstrip("/")
            entries = [(entry["name"].rstrip("/"), entry) for entry in self._files.ls(path, detail=True)]
        return {posixpath.basename(name): entry.get("size") or 0 for name, entry in entries if name != path}

    def names(self, folder: str) -> list[str]:
        if not self._is_local:
            return list(self.sizes(folder))
        with self._call():
            return os.listdir(f"{self._root}/{folder}")  # fsspec would also ask for each file's size

    @contextlib.contextmanager
    def _open(self, path: str) -> Iterator[Any]:
        with self._call():
            if self._is_local and not os.path.isfile(f"{self._root}/{path}"):  # a pipe would never end
                raise NotThereError(f"the archive {self.name} has no file {path}")
            with self._files.open(f"{self._root}/{path}", "rb", block_size=_PART_BYTES) as file:
                yield file

    def read(self, path: str, offset: int = 0) -> Iterator[bytes]:
        with self._open(path) as file:
            file.seek(offset)
            while data := file.read(CHUNK):
                yield data

    def read_small(self, path: str, limit: int) -> bytes:
        """Reads at most `limit` bytes of a file."""
        with self._open(path) as file:
            return file.read(min(limit, file.size))

    def write(self, path: str, chunks: Iterable[bytes], size: int = 0) -> None:
        """Writes a file. If `chunks` raises, the file is not made."""
        with self._call():
            if self._is_local:
                return self._write_local(path, chunks)
            target = self._make_room(path)
            if size <= _PART_BYTES:
                return self._files.pipe_file(target, b"".join(chunks))
            file = self._files.open(target, "wb", block_size=max(_PART_BYTES, size // _MAX_PARTS))
            try:
                for chunk in chunks:
                    file.write(chunk)
            except BaseException:
                with contextlib.suppress(Exception):  # a short file that stays is never taken for the whole one
                    file.discard()
                raise
            file.close()

    def remove(self, path: str) -> None:
        """Where that is allowed: no reader depends on it."""
        with contextlib.suppress(Exception):
            self._files.rm_file(f"{self._root}/{path}")

    def _make_room(self, path: str) -> str:
        target = f"{self._root}/{path}"
        if not self._files.async_impl:  # those are object stores: they have no folders, and would make the bucket
            self._files.makedirs(posixpath.dirname(target), exist_ok=True)
        return target

    def _make_folders(self, path: str) -> Path:
        folder = Path(self._root)
        try:
            folder.mkdir(parents=True, mode=0o700)
            if self._reader is not None:  # a shared daemon's, in which each user looks for their own folder
                folder.chmod(0o755)
        except FileExistsError:
            if not folder.is_dir():
                raise NotADirectoryError("it is not a folder") from None
        for depth, name in enumerate(path.split("/")[:-1]):
            folder /= name
            with contextlib.suppress(FileExistsError):
                folder.mkdir(mode=0o700)
                if self._reader is not None:
                    _let_read(folder, self._reader)
            if depth == 0 and not self._is_ours(folder):
                raise PermissionError(f"its folder {name} belongs to another user")
        return folder / posixpath.basename(path)

    @staticmethod
    def _is_ours(folder: Path) -> bool:
        """Whether we made this folder of a shared archive. NFS and FUSE may give our own files another uid."""
        if (uid := folder.lstat().st_uid) == os.getuid():
            return True
        probe = folder / f".{os.urandom(4).hex()}"
        probe.touch(0o600, exist_ok=False)
        try:
            return probe.stat().st_uid == uid
        finally:
            probe.unlink()

    def _write_local(self, path: str, chunks: Iterable[bytes]) -> None:
        target = self._make_folders(path)
        partial = target.with_name(f".partial-{os.urandom(4).hex()}")
        try:
            with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
            if self._reader is not None:
                _let_read(partial, self._reader)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # some FUSE file systems cannot
            documents.sync(target.parent)
