import functools
import sys

import pytest

from tests.faults.staged.rounds import bare_digests
from tests.faults.training import SCRIPT
from tests.support.jobs import Workspace


@pytest.fixture(scope="session")
def unwatched(tmp_path_factory, warm_environment):
    """What the script prints without lastgood: a digest of its weights."""
    space = Workspace(tmp_path_factory.mktemp("unwatched"), env=warm_environment)

    @functools.cache
    def weights(*options):
        result = space.call(sys.executable, space.write(SCRIPT), *options)
        assert result.returncode == 0 and len(result.stdout) == 41, result.stderr
        return result.stdout

    return weights


@pytest.fixture(scope="session")
def bare(tmp_path_factory):
    return bare_digests(Workspace(tmp_path_factory.mktemp("bare")))
