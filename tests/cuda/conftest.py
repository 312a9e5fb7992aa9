import shutil
from pathlib import Path

import pytest


@pytest.fixture
def script(space):
    return Path(shutil.copy(Path(__file__).with_name("training.py"), space.cwd))
