import sys

import pytest

from tests.preconditions.calls import INDEXED, VALUED
from tests.support.jobs import ROOT, SEARCH_PATH

pytestmark = pytest.mark.gpu


def test_a_precondition_fails_exactly_when_cuda_does_and_the_assert_is_read_as_its_family(space):
    result = space.call(sys.executable, "-m", "tests.cuda.op_probe", env={"PYTHONPATH": f"{SEARCH_PATH}:{ROOT}"})
    print(result.stdout, result.stderr[-3000:])
    assert result.stdout == f"{2 * len(INDEXED | VALUED)} probed\n"
