"""The recipe of docs/contributing.md for a loader that is no DataLoader."""

from tests.support.scripts import run

LIBRARY = """
class ShardLoader:
    def __init__(self, *columns):
        self.columns = columns
    def __iter__(self):
        return zip(*(column.split(8) for column in self.columns))
"""


def test_one_patch_is_enough_to_name_the_row(space):
    space.write(LIBRARY, "shards.py")
    source = """
    from lastgood.intercept.loaders import passes
    from lastgood.intercept.patch import Patch
    Patch("shards:ShardLoader.__iter__", passes.yields_batches, "sees each batch", is_optional=True).apply()
    from shards import ShardLoader
    labels[43] = 3
    for rows, targets in ShardLoader(features, labels):
        update(F.cross_entropy(model(rows), targets))
    """
    _, report = run(space, source)
    incident = space.incident()
    assert (incident["origin"], incident["step"], incident["batch"]["source"]) == ("data", 6, "ShardLoader")
    assert "row 3 of batch[1]" in report
