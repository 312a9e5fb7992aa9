import contextlib
import shutil
from pathlib import Path

import pytest

from tests.hook.conftest import rig  # noqa: F401
from tests.support.held_device import HeldDevice


@pytest.fixture
def script(space):
    return Path(shutil.copy(Path(__file__).with_name("training.py"), space.cwd))


@pytest.fixture
def device(request):
    with contextlib.closing(HeldDevice(getattr(request, "param", True))) as held:
        yield held
