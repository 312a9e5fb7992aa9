import pytest

from lastgood import quarantine_file
from lastgood.errors import LastgoodError
from tests.support.scripts import listed_in

CELLS, WORDS = ("Cells", "16-ab"), ("Subset(list)", "9-cd")
TEXT = "# by hand\n[Cells 16-ab]\n4  # a.png\n\n7, 9\n[Subset(list) 9-cd]\n0"


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", " \r").encode(),
    ],
)
def test_an_edited_file_reads_the_same_and_can_be_added_to(tmp_path, data):
    path = tmp_path / "quarantine.txt"
    path.write_bytes(data)
    assert listed_in(path) == {CELLS: {4, 7, 9}, WORDS: {0}}
    quarantine_file.add(
        path, CELLS, [quarantine_file.ListedSample(4, "known"), quarantine_file.ListedSample(5, "a name\n6")]
    )
    assert path.read_bytes().startswith(data)
    assert listed_in(path) == {CELLS: {4, 5, 7, 9}, WORDS: {0}}


def test_a_wrong_line_is_named(tmp_path):
    (tmp_path / "q").write_text("[Cells 16-ab]\n4\nfive\n")
    with pytest.raises(LastgoodError, match=r"line 3: .* got 'five'"):
        listed_in(tmp_path / "q")
