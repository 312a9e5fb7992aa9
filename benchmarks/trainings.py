"""How many alarms healthy trainings raise."""

import subprocess
import sys
from collections.abc import Iterator

from benchmarks.harness import LASTGOOD, ROOT, Row, scratch


def measure(_quick: bool = False) -> Iterator[Row]:
    for name in ("cnn", "lm", "gan", "diffusion", "ppo"):
        with scratch() as (_, variables):
            command = [*LASTGOOD, "run", "--", sys.executable, "-m", "benchmarks.trainings_job", name]
            said = subprocess.run(command, env=variables, cwd=ROOT, capture_output=True, text=True, check=True).stderr
        yield f"Lines from lastgood in 2,000 healthy updates: {name}", str(said.count("lastgood:")), "0"
