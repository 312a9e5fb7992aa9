"""Switches this process over to the merged tree."""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from lastgood.isolation.patching import replace_functions
from lastgood.isolation.redirect.calls import FileCalls
from lastgood.isolation.redirect.libraries import redirect_libraries
from lastgood.isolation.redirect.tree import Tree
from lastgood.system.imports import when_imported


def install(scratch: str, direct: list[str], users_tmpdir: str | None) -> None:
    calls = FileCalls(Tree(os.path.join(scratch, "upper"), direct))
    replace_functions(calls.replacements())
    redirect_libraries(calls)
    _redirect_imports(calls)
    _split_tmpdir(os.path.join(scratch, "tmp"), users_tmpdir)
    when_imported("torch._inductor.runtime.cache_dir_utils", lambda module: _move_headers(module, calls, scratch))


def _move_headers(module: Any, calls: FileCalls, scratch: str) -> None:
    """Moves Inductor's precompiled headers, which go to its default cache whichever cache is set."""
    if hasattr(module, "default_cache_dir") and not calls.find(module.default_cache_dir()).direct:
        module.default_cache_dir = lambda: os.path.join(scratch, "torchinductor")


def _split_tmpdir(real: str, users: str | None) -> None:
    """Gives Python the user's TMPDIR, where data may be staged, and sockets and compilers a real one."""
    if users is None:
        os.environ.pop("TMPDIR", None)
    else:
        os.environ["TMPDIR"] = users
    os.putenv("TMPDIR", real)  # seen by native code and child programs only

    def patch(tempfile: Any) -> None:
        choose = tempfile._sanitize_params

        def choose_real_folder(prefix: Any, suffix: Any, dir: Any) -> tuple[Any, ...]:
            prefix, suffix, folder, kind = choose(prefix, suffix, dir)
            return prefix, suffix, real if folder == tempfile.gettempdir() else folder, kind

        tempfile._sanitize_params = choose_real_folder

    when_imported("tempfile", patch)


def _redirect_imports(calls: FileCalls) -> None:
    """The import system bypasses `os`, and would miss the modules that are generated or changed in scratch."""
    get_data = SourceFileLoader.get_data

    def merged(path: str) -> str:
        try:
            node = calls.find(path)
        except OSError:
            return path
        return calls.tree.readable(node) if node.copied else path

    def path_stats(_loader: SourceFileLoader, path: str) -> dict[str, float]:
        status = os.stat(path)
        return {"mtime": status.st_mtime, "size": status.st_size}

    SourceFileLoader.get_data = lambda loader, path: get_data(loader, merged(path))  # type: ignore[method-assign,assignment]
    SourceFileLoader.path_stats = path_stats  # type: ignore[method-assign,assignment]
    sys.meta_path.append(_GeneratedModules(calls))


class _GeneratedModules:
    def __init__(self, calls: FileCalls) -> None:
        self._calls = calls

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        folders = []
        for folder in sys.path if path is None else path:
            try:
                node = self._calls.find(folder or ".")
            except OSError:
                continue
            if node.copied:
                folders.append(self._calls.tree.writable(node))
        spec = PathFinder.find_spec(name, folders, target)
        return spec if spec is not None and spec.origin is not None else None
