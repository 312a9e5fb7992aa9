import multiprocessing
import os
import subprocess
import sys
import textwrap
import traceback

import pytest

from tests.support.jobs import SEARCH_PATH


@pytest.fixture
def alone(tmp_path):
    """Runs a function in a fork, because the patches cannot be undone and a fresh torch takes seconds."""
    import torch._dynamo  # optimizers and dispatch modes would import it in every fork

    def child(function, failure):
        try:
            os.chdir(tmp_path)
            os.environ.update(RANK="1", WORLD_SIZE="2")
            torch.set_num_threads(1)
            function()
        except BaseException:
            failure.write_text(traceback.format_exc())

    def run(function):
        failure = tmp_path / "failure"
        process = multiprocessing.get_context("fork").Process(target=child, args=(function, failure))
        process.start()
        process.join(60)
        process.kill()
        assert not failure.exists(), failure.read_text()
        assert process.exitcode == 0

    return run


@pytest.fixture
def script(tmp_path):
    """Runs source text in a new interpreter, as rank 1 of 2."""

    def run(source, check=True, **variables):
        (tmp_path / "train.py").write_text(textwrap.dedent(source))
        launcher = {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
        env = os.environ | launcher | address | {"PYTHONPATH": SEARCH_PATH} | variables
        result = subprocess.run(
            [sys.executable, "train.py"],
            cwd=tmp_path,
            env=env,
            capture_output=True,
            text=True,
            timeout=200,
            check=False,
        )
        assert not check or result.returncode == 0, result.stderr
        return result

    return run
