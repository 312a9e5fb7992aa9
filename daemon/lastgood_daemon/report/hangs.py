"""Says in words where each rank of a hung job stands."""

from lastgood.records.positions import Position
from lastgood.system.text import plural
from lastgood_daemon.report import words

_GROUPS_SHOWN = 4
_WAITS = {
    "barrier": "in a barrier",
    "backward": "in backward",
    "collective": "in a collective",
    "device": "for the GPU",
}


def _clause(position: Position, ranks: list[int]) -> str:
    who, is_one = words.ranks(ranks), len(ranks) == 1
    waits, stands = ("waits", "is") if is_one else ("wait", "are")
    if (fetching := position.fetching) and fetching.worker is not None:
        doing = f"{waits} for worker {fetching.worker} of the data loader, which hangs{words.at(fetching.place)}"
    elif fetching:
        doing = f"{'hangs' if is_one else 'hang'} in the data loader{words.at(fetching.place)}"
    elif position.waits_in:
        doing = f"{waits} {_WAITS.get(position.waits_in, f'in {position.waits_in}')}{words.at(position.place)}"
    else:
        doing = f"{stands}{at}" if (at := words.at(position.place)) else ""
    if position.loader_ended and position.batches and not fetching:
        loaders = f"{who}'s loader" if is_one else f"the loaders of {who}"
        ended = f"{loaders} ended after {plural(position.batches, 'batch')}"
        return f"{ended} and {'it' if is_one else 'they'} {doing}" if doing else ended
    done = (
        f"fetched {plural(position.batches, 'batch')}" if position.batches else f"begun {plural(position.step, 'step')}"
    )
    return f"{who} {'has' if is_one else 'have'} {done}" + (f" and {doing}" if doing else "")


def describe(positions: list[Position], first: int | None) -> str:
    """Says where the ranks stand, with a clause for each place. Rank `first` leads, then the smallest groups."""
    groups: dict[object, list[Position]] = {}
    for each in positions:
        groups.setdefault(
            (each.step, each.batches, each.loader_ended, each.waits_in, words.place(each.place), repr(each.fetching)),
            [],
        ).append(each)
    ordered = sorted(groups.values(), key=lambda group: (all(each.rank != first for each in group), len(group)))
    clauses = [_clause(group[0], [each.rank for each in group]) for group in ordered[:_GROUPS_SHOWN]]
    if rest := [each.rank for group in ordered[_GROUPS_SHOWN:] for each in group]:
        clauses.append(f"{words.ranks(rest)} stood elsewhere")
    return "; ".join(clauses)
