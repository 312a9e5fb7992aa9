"""The words for samples that dropped updates point at, in a rank's log and in a report."""

from lastgood.records.drops import Suspects
from lastgood.system.text import some


def describe_suspects(suspects: Suspects) -> str:
    which = "sample" if len(suspects.indices) == 1 else "one of the samples"
    listed = some(list(map(str, suspects.indices)), 8) + (suspects.names and f" ({suspects.names})")
    return f"{which} {listed}, in {suspects.count} dropped updates and in no good one between them"
