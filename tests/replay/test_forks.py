"""A diagnosis imports the script's libraries once. Each start is counted by a server, so replays get the network."""

from collections import Counter

import pytest

from tests.support.scripts import summary

pytestmark = pytest.mark.whole_job

LIBRARY = """
import threading, time, urllib.request
def tell(what):
    urllib.request.urlopen("{url}/" + what).close()
tell("imported")
"""
SCRIPT = """
import torch
import library
from torch.utils.data import DataLoader, TensorDataset
library.tell("started")
torch.manual_seed(0)
features, labels = torch.rand(256, 4), torch.arange(256) % 3
{spoil}

class Net(torch.nn.Linear):
    def forward(self, rows):
        if rows.max() > 1:
            raise ValueError("out of range")
        return super().forward(rows)

model = Net(4, 3)
for rows, targets in DataLoader(TensorDataset(features, labels), 8):
    torch.nn.functional.cross_entropy(model(rows), targets).backward()
"""


def diagnose(space, server, spoil, command, library=""):
    folder = space.write(LIBRARY.format(url=server.url) + library, "../site-packages/library.py").parent
    space.env["PYTHONPATH"] = f"{folder.resolve()}:{space.env.get('PYTHONPATH', '')}"
    space.write(SCRIPT.format(spoil=spoil))
    space.run(*command, flags=["--replay-network"])
    incident = space.incident()
    assert summary(incident) == ("reproduced", "data", [41])
    return incident, Counter(path for _, path, _ in server.requests)


def test_trials_that_raise_in_the_model_share_one_fork(space, server):
    incident, counts = diagnose(space, server, "features[41] = 2", ["-m", "train"])
    assert incident["replay"]["trials"] > 5
    assert counts == {"/imported": 2, "/started": 3}  # the job, then the verdict and the trials


def test_a_library_that_starts_a_thread_is_imported_anew_each_time(space, server):
    thread = "threading.Thread(target=time.sleep, args=(600,), daemon=True).start()"
    incident, counts = diagnose(space, server, "labels[41] = 3", ["train.py"], thread)
    assert counts == {"/imported": 3, "/started": 3} and incident["replay"]["repro"] == "works"
