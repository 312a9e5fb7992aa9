"""A launcher restarts a job that fails in the same way each time."""

import re

import pytest

from tests.daemon.fakes import scrape
from tests.running.jobs import ON_CPU, Running, on
from tests.support.jobs import launcher, wait_for
from tests.support.monitoring import webhook
from tests.support.scripts import START, summary

pytestmark = pytest.mark.whole_job
# In torchrun's store, a restarted rank may read its dead peer's address.
STORE_FILE = 'f"store-{os.getppid()}-" + os.environ["TORCHELASTIC_RESTART_COUNT"]'
OWN_STORE = f'"file://" + os.path.abspath({STORE_FILE}), rank=RANK, world_size=WORLD'


@pytest.mark.parametrize("machine", [*ON_CPU, on(1, 1)])
def test_one_bad_label_is_one_incident_with_the_way_past_it(space, machine):
    with webhook() as hook:
        how = {"machine": machine, "launch": ["--max-restarts=2"], "flags": ["--notify", hook.url]}
        job = Running(space, "label=1", "epochs=2", edit=('else "gloo")', f'else "gloo", {OWN_STORE})'), **how)
        assert job.finish() == 1
    incident = space.incident()
    assert (summary(incident), incident["restarts"]["count"]) == (("reproduced", "data", [41]), 3)
    assert len(hook.received) == 1 and "A restart cannot help" in job.log
    (path,) = re.findall(r"past it +LASTGOOD_QUARANTINE=(\S+) lastgood run --notify .* -- .*train.py", job.log)
    space.assert_nothing_left()
    assert space.lastgood("run", "--", *job.command, env={"LASTGOOD_QUARANTINE": path}).returncode == 0


def test_another_sample_in_the_next_attempt_is_another_incident(space):
    source = """
labels[(41, 77)[int(os.environ["TORCHELASTIC_RESTART_COUNT"])]] = 3
for rows, targets in DataLoader(Files(), 8):
    update(F.cross_entropy(model(rows), targets))
"""
    space.lastgood("run", "--", *launcher(1, "--max-restarts=1"), space.write(START + source))
    found = [space.ask("show", entry["id"]) for entry in space.ask("list")]
    assert sorted((summary(each)[2], each.get("restarts")) for each in found) == [([41], None), ([77], None)]


SLOW_SEALING = """
import os, sys, time

def hold(event, arguments):
    while event == "os.mkdir" and "captures" in str(arguments[0]) and os.path.exists({held!r}):
        time.sleep(0.05)

if "lastgood.relay.main" in " ".join(sys.orig_argv):
    sys.addaudithook(hold)
"""


def test_a_rank_is_known_to_be_dead_while_its_evidence_is_still_being_sealed(space):
    """Else it would keep an earlier attempt's replay off the GPU."""
    held = space.write("", "held")
    site = space.write(SLOW_SEALING.format(held=str(held)), "site/sitecustomize.py").parent
    source = """
import lastgood
lastgood.watch()
labels[41] = 3
for rows, targets in DataLoader(Files(), 8):
    update(F.cross_entropy(model(rows), targets))
"""
    with space.daemon() as daemon:
        env = {"LASTGOOD_DAEMON": daemon.address, "PYTHONPATH": f"{site}:{space.env['PYTHONPATH']}"}
        assert space.call(*launcher(), space.write(START + source), env=env).returncode == 1
        address = daemon.metrics.split("/")[2]
        wait_for(lambda: re.search(r"^lastgood_rank_running{.*} 0", scrape(address), re.M), "the rank's death", 20)
        assert space.ask("list") == []
        held.unlink()
        wait_for(lambda: any(entry["final"] for entry in space.ask("list")), "the incident")
        assert summary(space.incident()) == ("reproduced", "data", [41])
