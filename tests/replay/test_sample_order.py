"""Collate functions that sort or drop samples, and datasets that go through their files in an order of their own."""

import json
import sys

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate

from lastgood.batches.naming import Namer
from lastgood.batches.refetch import rows_in
from lastgood.batches.script_namers import ScriptNamers
from lastgood.batches.structure import take_apart
from lastgood.guards import limits
from lastgood.guards.repair import Repair, rows_of
from lastgood.intercept.loaders.torch_data import TorchLoader
from tests.support.scripts import listed_in

SCRIPT = """
    import os, sys, torch
    from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence

    class Sequences(torch.utils.data.Dataset):
        def __len__(self):
            return 64

        def __getitem__(self, index):
            if "drops" in sys.argv and index % 5 == 0:
                return None
            noise = int.from_bytes(os.urandom(2), "big") / 1e6 if "draws" in sys.argv else 0
            return torch.full((2 + index % 8, 4), index / 64 + noise), 30 if index in (41, 59) else index % 3

    def collate(samples):
        samples = sorted(filter(None, samples), key=lambda sample: -len(sample[0]))
        sequences, labels = zip(*samples)
        return pad_sequence(sequences, batch_first=True), torch.tensor(labels), torch.tensor(list(map(len, sequences)))

    model = torch.nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for padded, labels, lengths in torch.utils.data.DataLoader(Sequences(), batch_size=8, collate_fn=collate):
        pack_padded_sequence(padded, lengths, batch_first=True)  # it insists on the order
        torch.nn.functional.cross_entropy(model(padded.mean(1)), labels).backward()
        optimizer.step()
"""


@pytest.mark.parametrize("trait", ["plain", "draws", "drops"])
def test_every_command_names_the_sample_and_not_the_one_whose_row_it_took(space, trait):
    script = space.write(SCRIPT)
    result = space.run(script, trait)
    assert "samples [46]:" not in result.stderr
    (sample,) = space.incident()["samples"]
    assert (sample["index"], sample["row"], sample["field"]) == (41, 5 if trait == "drops" else 6, "batch[1]")

    found = json.loads(space.lastgood("scan", "last", "--json").stdout)
    assert [sample["index"] for sample in found["samples"]] == [41, 59]

    listed = space.cwd / "bad.txt"
    result = space.run(script, trait, flags=["--on-fault", "skip", "--no-replay", "--quarantine", listed])
    assert (result.returncode, list(listed_in(listed).values())) == (0, [{41, 59}]), result.stderr


WHOLE_BATCHES = """
    import torch

    features, labels = torch.rand(32, 4), torch.arange(32) % 3
    labels[21] = 30

    class Table(torch.utils.data.Dataset):
        def __len__(self):
            return 32

        def __getitem__(self, indices):
            return features[sorted(indices)], labels[sorted(indices)]

    model, batches = torch.nn.Linear(4, 3), [list(range(first + 7, first - 1, -1)) for first in range(0, 32, 8)]
    for x, y in torch.utils.data.DataLoader(Table(), batch_size=None, sampler=batches):
        torch.nn.functional.cross_entropy(model(x), y).backward()
"""


def test_a_dataset_that_sorts_its_indices(space):
    space.run(space.write(WHOLE_BATCHES))
    assert [(sample["index"], sample["row"]) for sample in space.incident()["samples"]] == [(21, 5)]


BUCKETS = """
    import torch

    data = [(torch.ones(2 + index % 2, 4), 30 if index in (21, 26) else index % 3) for index in range(32)]
    model, buckets = torch.nn.Linear(4, 3), [range(first, first + 8, 2) for first in (0, 1, 8, 9, 16, 17, 24, 25)]
    for x, y in torch.utils.data.DataLoader(data, batch_sampler=buckets):
        torch.nn.functional.cross_entropy(model(x.mean(1)), y).backward()
"""


def test_a_scan_does_not_blame_samples_that_their_sampler_keeps_apart(space):
    found = space.ask("scan", "--", sys.executable, space.write(BUCKETS))
    assert ([sample["index"] for sample in found["samples"]], found["complete"]) == ([21, 26], True)


def by_length(samples):
    sequences, labels = zip(*sorted(filter(None, samples), key=lambda sample: -len(sample[0])), strict=True)
    return pad_sequence(sequences, batch_first=True), torch.tensor(labels)


SAMPLES = [None, *((torch.full((length,), float(length)), 9 if length == 1 else 0) for length in (1, 2, 3))]


def time_major(samples):
    padded, labels = by_length(samples)
    return padded.T, labels


def packed(samples):
    return torch.cat([sequence for sequence, _ in samples])[None]


@pytest.mark.parametrize(
    ("collate", "indices", "rows"),
    [
        (by_length, [0, 1, 2, 3], {1: 2, 2: 1, 3: 0}),
        (by_length, [1, 3, 1, 3], {0: 2, 1: 1, 2: 3, 3: 0}),
        (time_major, [1, 3], {0: 1, 1: 0}),
        (default_collate, [2, 2, 2], {0: 0, 1: 1, 2: 2}),
        (packed, [2, 2, 3], {0: 0}),
        (lambda samples: torch.full((len(samples), 2), len(samples)), [1, 2], {}),
    ],
)
def test_a_samples_row_is_found_by_its_values(collate, indices, rows):
    samples = [SAMPLES[index] for index in indices]
    assert rows_in(collate(samples), [sample and collate([sample]) for sample in samples]) == rows


@pytest.mark.parametrize("indices", [[1, 2, 3], [0, 1, 2, 3]])
def test_a_repaired_batch_lacks_the_bad_sample_and_is_still_sorted(indices):
    def check(batch, size):
        return limits.screen(take_apart(batch).leaves, [limits.declared(1, 0, 2)], (), size)

    loader = TorchLoader(DataLoader(SAMPLES, batch_size=4, collate_fn=by_length))
    batch, repair = by_length([SAMPLES[index] for index in indices]), Repair(loader, indices, check)
    bad_rows = rows_of(check(batch, len(indices)))
    assert repair.bad_samples(bad_rows) == [1]
    (padded, labels), kept = repair.replace(batch, bad_rows, [1], None)
    assert (set(kept), labels.max()) == (set(indices) - {1}, 0)
    assert padded[:, 0].tolist() == sorted(padded[:, 0].tolist(), reverse=True)


def test_a_listed_name_gives_way_to_the_file_that_is_read(tmp_path):
    class Files:
        def __init__(self, order):
            self.order, self.files = order, [str(tmp_path / f"{number}.txt") for number in (1, 41, 2, 3)]

        def __len__(self):
            return 4

        def __getitem__(self, index):
            with open(self.files[self.order[index]]) as file:
                return file.read()

    for number in (1, 41, 2, 3):
        (tmp_path / f"{number}.txt").touch()
    names = [Namer(ScriptNamers(), may_quote=True).name(Files(order), 0) for order in ([0, 1, 2, 3], [1, 0, 3, 2])]
    assert names == [str(tmp_path / "1.txt"), str(tmp_path / "41.txt")]
