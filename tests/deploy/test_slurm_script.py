"""The batch script's arithmetic, with Slurm's commands and the clock replaced by one-line scripts."""

import os
import subprocess

import pytest

from tests.support.monitoring import DEPLOY, program


@pytest.fixture
def submit(tmp_path):
    def submit(end):
        scripts = {"date": "echo 1000", "squeue": f"echo {end}", "scontrol": "echo a; echo b", "srun": 'echo "$@"'}
        for name, body in scripts.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / name).chmod(0o755)
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "77", "SLURM_JOB_NODELIST": "a,b"}
        command = [program("bash"), DEPLOY / "slurm/train.sbatch", "train.py", "--epochs=3"]
        return subprocess.run(command, env=env, capture_output=True, text=True)

    return submit


@pytest.mark.parametrize(("end", "seconds"), [(1000 + 3600, 3600 - 600 - 180), ("NONE", 0)])
def test_training_stops_in_time_for_the_replay(submit, end, seconds):
    command = submit(end).stdout.strip()
    assert "lastgood run --daemon unix:/run/lastgood/daemon.sock --job 77 -- timeout" in command
    assert f"--kill-after=60 {seconds} torchrun --nnodes 2 " in command
    assert command.endswith("--rdzv-endpoint a:29400 train.py --epochs=3")


def test_an_allocation_with_no_room_to_train_is_refused(submit):
    result = submit(1000 + 600 + 180)
    assert (result.returncode, result.stdout) == (2, "")
    assert "raise --time" in result.stderr
