"""`python -m benchmarks.curves FOLDER` prints the alarms that the spike detector raises on recorded training curves.

Each CSV file has the columns run, step (or tokens), loss, and maybe grad_norm.
"""

import csv
import itertools
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

from lastgood.faults.spikes import LASTING, Curve, Rise

_LASTING_IF_SAMPLED = 3  # rows, which span at least as many steps as a job's spike must last


def onsets(rows: list[dict[str, str]]) -> Iterator[int]:
    steps = [int(float(row.get("step") or row["tokens"])) for row in rows]
    is_sampled = statistics.median(after - before for before, after in itertools.pairwise(steps)) >= LASTING / 2
    curve = Curve(lasting=_LASTING_IF_SAMPLED if is_sampled else LASTING)
    reported: Rise | None = None
    for step, row in zip(steps, rows, strict=True):
        curve.add(step, loss := float(row["loss"]), float(row.get("grad_norm") or 0))
        if reported:
            reported.add(loss)
            reported = None if reported.is_over else reported
        if (rise := curve.rise) and rise.lasts:
            curve.start_over()
            if reported is None:
                reported = rise
                yield rise.onset


if __name__ == "__main__":
    print("| File | Run | Rows | Onsets |\n|---|---|---|---|")
    for path in sorted(Path(sys.argv[1]).glob("*.csv")):
        with path.open(newline="", encoding="utf-8-sig") as file:
            for run, group in itertools.groupby(csv.DictReader(file), lambda row: row["run"]):
                found = ", ".join(map(str, onsets(rows := list(group)))) or "none"
                print(f"| {path.name} | {run} | {len(rows)} | {found} |")
