"""How soon after a job's end its verdict and its whole diagnosis are there, on the demo's job."""

import json
import subprocess
import time

from benchmarks.harness import LASTGOOD, Row, processes_of, scratch


def measure(quick: bool = False) -> list[Row]:
    with scratch() as (folder, variables):
        started = time.monotonic()
        demo = subprocess.Popen(
            [*LASTGOOD, "demo"], env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        while not (launchers := processes_of(variables, "torch.distributed.run")):
            time.sleep(0.1)
        launchers[0].wait()
        ended, verdict = time.monotonic(), None
        while demo.poll() is None:
            records = [json.loads(path.read_text()) for path in folder.glob("state/incidents/*/record.json")]
            if verdict is None and any(record["summary"]["verdict"] == "reproduced" for record in records):
                verdict = time.monotonic() - ended
            time.sleep(0.02)
        finished = time.monotonic()
        if demo.returncode or verdict is None:
            raise RuntimeError("the demo's fault was not reproduced")
        (manifest,) = folder.glob("state/incidents/*/bundle-*/manifest.json")
        start_up = json.loads(manifest.read_text())["recording"]["startup_seconds"]
    return [
        ("Verdict, after the job's end", f"{verdict:.1f} s", f"{start_up:.1f} s of start-up + 5 s"),
        ("Whole diagnosis, after the job's end", f"{finished - ended:.1f} s", ""),
        ("lastgood demo, start to end", f"{finished - started:.0f} s", "60 s"),
    ]
