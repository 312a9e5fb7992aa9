import sys

import pytest

pytestmark = pytest.mark.whole_job
OFF = """
import sys, lastgood
batch = object()
assert lastgood.step(batch, indices=[1]) is batch
lastgood.name_samples(batch, str), lastgood.set_epoch(1), lastgood.track("x", None), lastgood.check(False, "no")
lastgood.limit("labels", 0, 1), lastgood.watch()
assert "torch" not in sys.modules
"""


def test_every_call_is_inert_when_lastgood_is_off(space):
    result = space.call(sys.executable, space.write(OFF), env={"LASTGOOD_DISABLE": "1"})
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    assert list(space.spools.iterdir()) == []
