"""What a failing job prints and stores, against snapshots. With RENEW_SNAPSHOTS=1 they are written anew."""

import json
import os

import pytest

from tests.goldens import steady
from tests.goldens.compare import check
from tests.goldens.observe import GOLDENS, Observer
from tests.goldens.scenarios import LOGS, SCENARIOS


def check_snapshot(name, seen):
    path = GOLDENS / "snapshots" / f"{name}.json"
    if os.environ.get("RENEW_SNAPSHOTS"):
        path.write_text(json.dumps(seen, indent=1) + "\n")
    check(json.loads(path.read_bytes()), seen, rounding=True)


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.name)
def test_a_job_leaves_what_it_did(space, scenario):
    observer = Observer(space)
    seen = {"run": observer.run(scenario), "list": observer.answer("list")}
    scraped = steady.metrics(seen["run"].pop("metrics", []))
    (incident_id,) = (entry["id"] for entry in seen["list"]["json"])
    folder = space.pull(incident_id)
    seen |= {"show": observer.shown(incident_id), "bundle": observer.bundle(folder)}
    page = observer.page(folder)
    if scenario.ranks > 1:
        # Whether a victim sees its peer go before torchrun ends it is chance, and so is the order of their output.
        seen["bundle"]["files"]["statistics/rank-0.json"] = "present"
        page = steady.without_plots_and_output(page)
    check_snapshot(scenario.name, {**steady.steady(seen), "metrics": scraped, "page": steady.page(page)})


def test_logs_are_explained_as_they_were(space):
    check_snapshot("explain", {name: Observer(space).explain(name) for name in LOGS})
