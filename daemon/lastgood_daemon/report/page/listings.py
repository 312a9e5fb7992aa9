"""The page's sections of plain text: source lines, stacks, commands and the job's output."""

import os
import re
import shlex
from collections.abc import Iterator

from lastgood.bundle.manifest import Bundle
from lastgood.records.kinds import Family, Origin, Verdict
from lastgood.records.places import Excerpt
from lastgood_daemon.report import words

_OUTPUT_BYTES = 32 << 10
_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_MAX_LINE = 500


def _last_lines(text: str, count: int) -> list[str]:
    """The last lines as a terminal would have left them: a progress bar shows its final state."""
    lines = (line.rstrip("\r").rpartition("\r")[2] for line in text.rstrip().split("\n")[-count:])
    return [_COLOURS.sub("", line).expandtabs()[:_MAX_LINE] for line in lines]


def source(bundle: Bundle) -> list[tuple[str, Excerpt, int | None]]:
    """The excerpts, each with its title and the line to mark in it."""
    incident, excerpts = bundle.incident, {}
    places = {"Made": incident.made_by, "First not finite": incident.first_non_finite, "Failed": incident.failure}
    if (leak := incident.leak) and leak.place and leak.source:
        excerpts[leak.place.file, leak.place.line] = f"Kept{words.at(leak.place)}", leak.source, leak.place.line
    for title, place in places.items():
        if place and place.file and (place.source or (place.code and (place.file, place.line) not in excerpts)):
            title += words.at(place) + (f", in {place.function}" if place.function else "")
            excerpt = place.source or Excerpt(first_line=place.line or 0, lines=[place.code or ""])
            excerpts[place.file, place.line] = title, excerpt, place.line
    return list(excerpts.values())


def stacks(bundle: Bundle) -> dict[str, list[str]]:
    """Lines by title. Ranks that wait at the same place share one listing, and the culprit's comes first."""
    ranks: dict[str, list[int]] = {}
    for rank, stack in (bundle.incident.stacks or {}).items():
        ranks.setdefault(stack, []).append(int(rank))
    ordered = sorted(ranks.items(), key=lambda item: bundle.incident.rank not in item[1])
    titled = {words.ranks(same).capitalize(): stack for stack, same in ordered}
    if (ending := bundle.incident.ending) and ending.stack:
        titled["As the rank died"] = ending.stack
    return {title: _last_lines(stack, 400) for title, stack in titled.items()}


def output(bundle: Bundle) -> list[str]:
    if "output.log" not in bundle.files:
        return []
    with open(bundle.path("output.log"), "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - _OUTPUT_BYTES))
        return _last_lines(file.read().decode(errors="replace"), 60)


def commands(bundle: Bundle) -> Iterator[tuple[str, str]]:
    incident, name = bundle.incident, shlex.quote(bundle.id)
    if incident.batch and incident.family is Family.LOSS_SPIKE:
        yield "Compare the losses again", f"lastgood replay {name}"
    elif incident.batch and incident.origin is not Origin.HARDWARE:
        if incident.verdict is Verdict.REPRODUCED:
            yield "Stop in the debugger", f"lastgood replay {name} --pdb"
            # A lower learning rate would never have led to those weights, but it cannot make them pass.
            on_weights = ", on the recorded weights" * (incident.origin is Origin.MODEL)
            yield f"Test a fix to the code{on_weights}", f"lastgood replay {name}"
        else:
            yield "Replay and diagnose", f"lastgood replay {name} --diagnose"
        if any(sample.index is not None for sample in incident.samples):
            yield "Test a fix to the dataset", f"lastgood replay {name} --refetch"
            yield "Find every such sample", f"lastgood scan {name}"
    if "repro.py" in bundle.files and incident.replay and incident.replay.repro == "works":
        yield "Run the op alone, in the bundle", "python repro.py"
    yield "Copy the bundle", f"lastgood pull {name}"
