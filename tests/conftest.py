import pytest

from tests.support.jobs import Workspace


@pytest.fixture
def space(tmp_path):
    workspace = Workspace(tmp_path)
    yield workspace
    workspace.close()
