"""What the hook keeps or writes twice is never mixed with what was there before."""

from collections.abc import MutableMapping

import torch

from lastgood.batches import rows
from lastgood.guards.spares import Spares
from lastgood.hook.rank.ending import EndingWriter
from lastgood.records.captures import ErrorReport
from lastgood.records.spool import EndingNotes
from lastgood.spool import layout
from lastgood.system import documents


class Fields(MutableMapping):
    def __init__(self, **entries):
        self._entries = entries

    def __getitem__(self, key):
        return self._entries[key]

    def __setitem__(self, key, value):
        self._entries[key] = value

    def __delitem__(self, key):
        del self._entries[key]

    def __iter__(self):
        return iter(self._entries)

    def __len__(self):
        return len(self._entries)


def test_mixing_rows_leaves_a_scripts_own_mapping_as_it_was():
    batch = Fields(labels=torch.tensor([0, 1, 2]))
    mixed = rows.mix(batch, 3, batch, {2: 0})
    assert (batch["labels"].tolist(), mixed["labels"].tolist()) == ([0, 1, 2], [0, 1, 0])


def test_an_input_that_failed_leaves_its_room_to_a_good_one():
    spares, model = Spares(bytes_per_model=16), torch.nn.Identity()
    spares.keep(model, ((torch.zeros(4),), {}))
    spares.forget_failed(model)
    spares.keep(model, ((torch.ones(4),), {}))
    assert spares.take(model, is_inside_ddp=False)[0][0].tolist() == [1, 1, 1, 1]


def test_a_short_error_replaces_a_long_one(tmp_path):
    writer = EndingWriter(tmp_path)
    try:
        writer.note(ErrorReport(message="long " * 100, family=None))
        writer.note(ErrorReport(message="short", family=None))
    finally:
        writer.close()
    assert documents.load(EndingNotes, tmp_path / layout.ENDING).error.message == "short"
