"""Puts a replay's surroundings in place, once it is isolated and before any of the user's code runs."""

import functools
import os
import subprocess
import sys
from pathlib import Path

from lastgood.intercept import seeds, sources
from lastgood.isolation.environment import SETTINGS
from lastgood.records.codec import from_json
from lastgood.records.start import Surroundings
from lastgood.replay import exchange
from lastgood.replay.surroundings import later_files
from lastgood.system import documents, environment

# The interpreter reads its script by itself, which redirect mode cannot follow.
_RUN_SCRIPT = """import os, sys
del sys.argv[0]
__file__ = os.path.abspath(sys.argv[0])
sys.path[0] = os.path.dirname(os.path.realpath(__file__))
with open(__file__, "rb") as _script:
    _code = compile(_script.read(), __file__, "exec")
exec(_code)"""


@functools.cache
def surroundings() -> Surroundings:
    if environment.REPLAY_STARTED in os.environ or SETTINGS not in os.environ:  # never without isolation
        return Surroundings()
    path = Path(os.environ[environment.REPLAY], exchange.SURROUNDINGS)
    return from_json(Surroundings, documents.read_if_there(path), "the replay's surroundings")


@functools.cache
def _give_seeds() -> None:
    seeds.install(surroundings().seeds)


def _forgive_commands() -> None:
    run = subprocess.run
    subprocess.run = lambda *args, **kwargs: run(*args, **kwargs | {"check": False})
    subprocess.check_call = subprocess.call  # type: ignore[assignment]


def restore_sources() -> None:
    """Puts the job's own copies of edited files in their place. Only the isolated view of the files changes."""
    for path, text in surroundings().sources.items():
        os.makedirs(os.path.dirname(path), exist_ok=True)
        Path(path).write_bytes(text.encode(errors="surrogateescape"))


def enter() -> None:
    wanted = surroundings()
    restore_sources()
    if os.path.abspath(sys.argv[0]) in wanted.sources:
        options = sys.orig_argv[1 : -len(sys.argv)]
        os.execv(sys.executable, [sys.executable, *options, "-c", _RUN_SCRIPT, *sys.argv])
    sources.pin()
    if wanted.hidden:
        later_files.hide(*wanted.hidden, wanted.shown, Path(os.environ[environment.REPLAY], exchange.HIDDEN))
    if wanted.forgives_commands:
        _forgive_commands()
    if wanted.seeds and not wanted.by_watch:
        _give_seeds()


def watch_called() -> None:
    if surroundings().by_watch:
        _give_seeds()
