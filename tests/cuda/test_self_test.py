import json

import pytest
import torch

from tests.support.jobs import LASTGOOD

pytestmark = pytest.mark.gpu


@pytest.mark.whole_job
@pytest.mark.timeout(1500)
def test_the_self_test_holds_on_these_gpus(space):
    test = space.start(*LASTGOOD, "doctor", "--self-test", "--json")
    output, errors = test.communicate()
    print(output, errors)
    rows = {row["check"]: row for row in json.loads(output)}
    assert test.returncode == 0
    assert {rows[name]["status"] for name in ("device", "healthy run", "assert", "NaN", "overhead")} == {"ok"}
    assert "device-side assert" in rows["assert"]["detail"]
    assert rows["tap"]["status"] == ("ok" if torch.cuda.device_count() > 1 else "limited")
    space.assert_nothing_left()
