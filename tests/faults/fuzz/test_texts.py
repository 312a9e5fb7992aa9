"""Logs and quarantine files: any bytes get an answer or a clear error, in bounded time and memory."""

import gzip
import io
import resource
import signal
from pathlib import Path

import pytest
from hypothesis import strategies as st

from lastgood import quarantine_file
from lastgood.errors import LastgoodError
from lastgood.faults import error_texts
from lastgood.faults.logs.scanner import scan_stream
from lastgood.faults.table import OPS
from lastgood.system import documents
from lastgood_daemon.cli import explain
from tests.spool.fuzzing import damaged_bytes, floods
from tests.support.scripts import listed_in

LOG = [
    *("Assertion `", "` failed.\n", "Assertion failed: ", "ATen/Loss.cu:1: f: block: [0,0,0], thread: [1,0,0] "),
    *("RuntimeError: ", "Exception: ", "[rank1]: ", "[default0]:", "(Worker pid=1) ", "&amp;", "amp;", "\\u0026"),
    *("Root Cause (first observed failure):", "rank : 1 (local_rank: 1)", "exitcode : -9", "NVRM: Xid (PCI:0): 79, "),
    *("srun: error: node: task 3: Killed", "Traceback (", "\x1b[", "\x1b]", "\r", "\n", " ", "1", "\u0663", "a.", "\0"),
    *(text for op in OPS[:6] for text in (*op.conditions, *op.cpu_errors)),
    *(known.texts[0] for known in error_texts.KNOWN_ERRORS),
]
CELLS = ("Cells", "16-ab")
QUARANTINE = [
    "[Cells 16-ab]\n",
    "[Words 9-cd]\n",
    "[",
    "]",
    "7",
    "8\n",
    "9, ",
    "#",
    "# \x0c",
    " ",
    "\n",
    "\r",
    "\ufeff",
]


def test_logs(fuzz):
    @fuzz
    def check(draw):
        log = draw(floods([text.encode() for text in LOG], 300_000))
        log = draw(
            st.sampled_from([log, log, log.decode(errors="replace").encode("utf-16"), gzip.compress(log, 1, mtime=0)])
        )
        log = draw(st.just(log) | damaged_bytes(log or b" "))
        try:
            finding = scan_stream(io.BytesIO(log))
        except ValueError as error:
            assert str(error).startswith("the log is ")
        else:
            assert "\x1b" not in explain.render(finding) and len(documents.encode(finding)) < 50_000


def test_what_is_added_to_a_quarantine_file_is_read_back_beside_the_rest(fuzz, tmp_path):
    @fuzz
    def check(draw):
        text = b"[Words 9-cd]\n" + draw(floods([text.encode() for text in QUARANTINE], 20_000))
        data = text.decode(errors="replace").encode(draw(st.sampled_from(["utf-8", "utf-16"])))
        (path := tmp_path / "quarantine.txt").write_bytes(data[: len(data) - draw(st.integers(0, 1))])
        try:
            before = listed_in(path)
        except LastgoodError as error:
            assert f"{path}, line" in str(error)
            return
        quarantine_file.add(path, CELLS, [quarantine_file.ListedSample(5, draw(st.text(max_size=8)))])
        assert listed_in(path) == before | {CELLS: before.get(CELLS, set()) | {5}}


@pytest.mark.parametrize("ending", ["# \x0c[Cells 16-ab]\n".encode("utf-16-le"), "# cut".encode("utf-16-le")[:-1]])
def test_a_quarantine_file_that_ends_oddly(tmp_path, ending):
    (path := tmp_path / "quarantine.txt").write_bytes("[Words 9-cd]\n".encode("utf-16") + ending)
    quarantine_file.add(path, CELLS, [quarantine_file.ListedSample(5, "")])
    assert listed_in(path) == {("Words", "9-cd"): set(), CELLS: {5}}


@pytest.mark.faults
@pytest.mark.parametrize(("unit", "listed"), [(b"1 ", {1}), (b"\n", set()), (b"#\n", set())])
def test_a_quarantine_file_of_tiny_entries(capped, tmp_path, unit, listed):
    (path := tmp_path / "quarantine.txt").write_bytes(b"[Cells 16-ab]\n" + unit * ((16 << 20) // len(unit)))
    with capped():
        assert listed_in(path) == {CELLS: listed}


def test_a_quarantine_file_that_never_ends(capped):
    with capped(), pytest.raises(LastgoodError, match="over the limit of 64 MiB"):
        listed_in(Path("/dev/zero"))


def test_a_quarantine_file_is_left_whole_when_the_disk_fills(tmp_path):
    (path := tmp_path / "quarantine.txt").write_text("[Words 9-cd]\n1\n")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 5, limits[1]))
    try:
        with pytest.raises(OSError, match="File too large"):
            quarantine_file.add(path, CELLS, [quarantine_file.ListedSample(123, "")])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_text() == "[Words 9-cd]\n1\n"
