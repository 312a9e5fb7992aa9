"""Collate functions that sort or drop samples, and datasets that go through their files in an order of their own."""

import json

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from lastgood import quarantine_file
from lastgood.batches.naming import Namer
from lastgood.batches.refetch import row_of
from lastgood.batches.structure import take_apart
from lastgood.guards import limits
from lastgood.guards.repair import Repair, rows_of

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


@pytest.mark.answers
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
    assert (result.returncode, list(quarantine_file.read(listed).values())) == (0, [{41, 59}]), result.stderr


def by_length(samples):
    sequences, labels = zip(*sorted(filter(None, samples), key=lambda sample: -len(sample[0])), strict=True)
    return pad_sequence(sequences, batch_first=True), torch.tensor(labels)


SAMPLES = [None, *((torch.full((length,), float(length)), 9 if length == 1 else 0) for length in (1, 2, 3))]


def test_a_samples_row_is_found_by_its_values():
    batch = by_length(SAMPLES)
    assert [row_of(by_length([SAMPLES[at]]), batch, at) for at in (1, 2, 3)] == [2, 1, 0]
    assert row_of((torch.tensor([[7.0]]), torch.tensor([0])), batch, 1) == 1
    assert row_of(torch.ones(1, 2), torch.ones(4, 2), 3) == 3


@pytest.mark.parametrize("indices", [[1, 2, 3], [0, 1, 2, 3]])
def test_a_repaired_batch_lacks_the_bad_sample_and_is_still_sorted(indices):
    def check(batch, size):
        return limits.screen(take_apart(batch).leaves, [limits.declared(1, 0, 2)], (), size)

    loader = DataLoader(SAMPLES, batch_size=4, collate_fn=by_length)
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
    names = [Namer({}, may_quote=True).name(Files(order), 0) for order in ([0, 1, 2, 3], [1, 0, 3, 2])]
    assert names == [str(tmp_path / "1.txt"), str(tmp_path / "41.txt")]
