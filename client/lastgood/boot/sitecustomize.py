"""Attaches lastgood to a Python process under `lastgood run`, then runs the sitecustomize that this one hides.

Every interpreter in the job loads this file, so it keeps to syntax that old ones can parse.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _attach() -> None:
    if "lastgood" not in sys.modules:
        # By path: the job's environment need not have lastgood installed.
        from importlib.util import module_from_spec, spec_from_file_location

        spec = spec_from_file_location("lastgood", os.path.join(os.path.dirname(_HERE), "__init__.py"))
        assert spec and spec.loader
        sys.modules["lastgood"] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules["lastgood"])
    from lastgood.attach import attach_at_startup

    attach_at_startup()


def _chain() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


try:
    if sys.version_info >= (3, 10):  # noqa: UP036
        _attach()
except Exception as problem:
    sys.stderr.write("lastgood: cannot attach, the job runs unwatched: " + repr(problem) + "\n")
    if "_LASTGOOD_REPLAY" in os.environ:
        os._exit(125)  # a replay must not run without its isolation
_chain()
