"""The comparison must not let a real change through."""

import pytest

from tests.goldens.compare import check, differences
from tests.goldens.steady import page


def test_keys_may_be_added_and_not_lost():
    check({"a": [{"b": 1}]}, {"a": [{"b": 1, "c": 2}]})
    with pytest.raises(AssertionError, match=r"\.a\[0\]\.c: missing"):
        check({"a": [{"b": 1, "c": 2}]}, {"a": [{"b": 1}]})


@pytest.mark.parametrize(
    ("golden", "found"),
    [({"a": None}, {}), ([1], [1, 2]), (1, True), (1, 1.0), (0.5, 0.501), ("step 3", "step 4"), ("at 1.25", "at 1.27")],
)
def test_a_change_is_found(golden, found):
    assert list(differences(golden, found, rounding=True))


def test_last_digits_differ_only_with_rounding():
    golden, found = [0.5, "at 1.25"], [0.5000001, "at 1.26"]
    assert not list(differences(golden, found, rounding=True))
    assert len(list(differences(golden, found))) == 2


def test_a_page_is_compared_by_its_tree():
    html = '<style>p { top: 0; }</style><p id="a" class="b">it&#x27;s<br></p><pre> x</pre>'
    golden = page(html)
    assert page("<style>p{top:0}</style>\n<p class=b id=a>\n  it&#39;s <br/>\n</p>\n<pre> x</pre>") == golden
    for old, new in (('"b"', '"b" hidden'), ("<br>", "<br><br>"), ("it", "he"), (" x", "x")):
        assert list(differences(golden, page(html.replace(old, new))))
