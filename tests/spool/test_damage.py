"""Whatever a spool holds, its readers give whole records or none, and a batch is sealed whole or left out."""

import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open

from lastgood.bundle.writer import BundleWriter
from lastgood.records.codec import to_json
from lastgood.records.spool import FetchRecord
from lastgood.records.steps import FieldStatistics
from lastgood.redaction.redactor import Redactor
from lastgood.relay.batch_sealing import add_batch
from lastgood.relay.tail import Tail
from lastgood.spool import layout
from lastgood.spool.packing import pack, unpack
from lastgood.spool.reader import SpoolReader
from lastgood.spool.ring import RingWriter
from tests.spool.fuzzing import damaged, damaged_bytes, seeded

FIELD = {"name": "batch[0]", "dtype": "float32", "shape": [2], "min": 1.0, "max": 2.0, "non_finite": 0}
FETCH = FetchRecord(source="train", file="one", wait=0.25, fields=[FieldStatistics(**FIELD)])
RECORDS = {
    "fetches": to_json(FETCH),
    "steps": {"fetches": [1], "rng": None, "time": 5.0, "epoch": 1, "training": True, "rates": 1, "first_rate": 0.1},
    "ends": {"seconds": 0.5, "forward": 0.1, "hook": 0.0, "values": {"loss": 1.5, "min:x": 0}, "on_device": ["scale"]},
    "events": {"kind": "limit", "time": 5.0, "step": 1, "message": "m", "field": "f", "values": [9], "samples": [3]},
}
TENSORS = [{"name": "batch[0]", "dtype": "float32", "shape": [2], "offset": 8, "size": 8}]
HEADER = {"tensors": pack(TENSORS), "indices": [4, 5], "rng": {"torch": b"1"}}
BODY = struct.pack("<Q2f", 16, 1, 2)
REDACTOR = Redactor([], {})


def batch_file(header):
    return BODY + pack(header)


@pytest.fixture(scope="module")
def read_back(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spool")
    writers = {name: RingWriter(folder, name) for name in RECORDS}

    def read(**replaced):
        for name, writer in writers.items():
            writer.put(1, replaced.get(name, pack(RECORDS[name])))
        tail = Tail(SpoolReader(folder), REDACTOR)
        return tail.steps(rank_is_dead=True), tail.asserts(), tail.dropped

    return read


@pytest.fixture(scope="module")
def seal(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spool")
    (folder / layout.BATCHES).mkdir()

    def sealed(data):
        (folder / layout.BATCHES / "one").write_bytes(data)
        with BundleWriter(folder) as writer:
            entry = add_batch(writer, folder, FETCH, "batches/one", REDACTOR)
            if entry.path is None:
                assert "damaged" in entry.lacks[0] and not [name for name in writer.files if "batches/" in name]
                return None
            with safe_open(writer.folder / "batches/one.safetensors", "numpy") as file:
                return [file.get_tensor(name).tolist() for name in file.keys()]  # noqa: SIM118

    return sealed


def test_the_undamaged_spool(read_back, seal):
    (step,), (event,), dropped = read_back()
    assert (step.loss, step.data_wait_seconds, step.fields[0].max, event.samples, dropped) == (1.5, 0.25, 2, [3], 0)
    assert seal(batch_file(HEADER)) == [[1, 2]]


@pytest.mark.parametrize("ring", RECORDS)
@seeded
@given(st.data())
def test_damaged_records(read_back, ring, data):
    record = data.draw(damaged(RECORDS[ring]).map(pack) | damaged_bytes(pack(RECORDS[ring])))
    steps, _, dropped = read_back(**{ring: record})
    assert len(steps) + dropped == 1


@seeded
@given(
    (damaged(HEADER) | damaged(TENSORS).map(lambda tensors: HEADER | {"tensors": pack(tensors)})).map(batch_file)
    | damaged_bytes(batch_file(HEADER))
)
def test_damaged_batch_files(seal, data):
    seal(data)


def test_one_flipped_bit_anywhere_voids_a_record():
    whole = pack(to_json(FETCH))
    flipped = (
        whole[:at] + bytes([whole[at] ^ 1 << bit]) + whole[at + 1 :] for at in range(len(whole)) for bit in range(8)
    )
    assert unpack(FetchRecord, whole) == FETCH and not any(unpack(FetchRecord, data) for data in flipped)


def test_a_batch_file_cut_anywhere_is_left_out(seal):
    whole = batch_file(HEADER)
    assert {seal(whole[:end]) for end in range(len(whole))} == {None}
