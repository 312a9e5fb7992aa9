import contextlib
import os
import re
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from lastgood.system import warnings
from tests import simulated_gpu, warm
from tests.support.counting_server import counting_server
from tests.support.jobs import Workspace, environment

_OWN_ERROR = re.compile(
    r"(?:stopped recording; training goes on|the job runs unwatched|lastgood's own error|it has met an error).*"
)


def pytest_addoption(parser):
    parser.addoption("--whole-jobs", action="store_true", help="start every process afresh, and none from a warm fork")


def pytest_configure():
    """Under `nohup` or `&` these are ignored, which the tests' jobs would inherit. A handler they do not."""
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("simulated") and not simulated_gpu.is_active():
        pytest.skip("steers the simulated GPU")
    if (needs := item.get_closest_marker("not_simulated")) and simulated_gpu.is_active():
        pytest.skip(f"the simulated GPU lacks {needs.args[0]}")


@pytest.fixture(autouse=True)
def no_swallowed_error(request, monkeypatch):
    """The hook fails open, so a bug in it would pass any test that only asks whether the job was unharmed."""
    said, communicate, write_line = [], subprocess.Popen.communicate, warnings.write_line

    def listen(*args, **kwargs):
        said.extend(streams := communicate(*args, **kwargs))
        return streams

    monkeypatch.setattr(subprocess.Popen, "communicate", listen)
    monkeypatch.setattr(warnings, "write_line", lambda *lines: (said.extend(lines), write_line(*lines))[1])
    monkeypatch.setattr(warnings, "_warned", {})
    yield
    if not request.node.get_closest_marker("own_error"):
        assert not _OWN_ERROR.findall("\n".join(text for text in said if isinstance(text, str)))


@pytest.fixture(scope="session")
def warm_environment():
    env = environment()
    env["PYTHONPATH"] += os.pathsep + warm.SITE
    with warm.servers(env) as address:
        yield env | address


@pytest.fixture
def space(tmp_path, request):
    is_whole = request.node.get_closest_marker("whole_job") or request.config.getoption("--whole-jobs")
    env = None if is_whole else request.getfixturevalue("warm_environment")
    on_gpu = request.node.get_closest_marker("gpu")  # which copies straight into shared memory, as a real job's does
    with tempfile.TemporaryDirectory(dir="/dev/shm") if on_gpu else contextlib.nullcontext() as spools:
        workspace = Workspace(tmp_path, spools and Path(spools), env)
        yield workspace
        workspace.close()


@pytest.fixture
def server():
    with counting_server() as running:
        yield running
