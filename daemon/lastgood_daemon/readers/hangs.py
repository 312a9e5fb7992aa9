"""Joins what each node knows of a hang, so that it reads as it would on one node."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from lastgood.errors import LastgoodError
from lastgood.records.incidents import Incident
from lastgood.records.kinds import Family
from lastgood.records.positions import Position, departure
from lastgood.records.summaries import Node
from lastgood_daemon.readers.lookup import Reader
from lastgood_daemon.report.advice import advise

_HANGS = (Family.STALL, Family.COLLECTIVE_TIMEOUT)
_AT_ONCE = 16


def with_every_node(incident: Incident, nodes: list[Node], readers: list[Reader]) -> Incident:
    """Adds every readable node's positions to a hang. Any other incident comes back as it is."""
    by_address = {reader.address: reader for reader in readers}

    def positions_of(node: Node) -> list[Position]:
        with contextlib.suppress(LastgoodError, KeyError):
            other = by_address[node.daemon].open(node.id).incident
            return other.positions or [] if other.recovered == incident.recovered else []
        return []

    if not (incident.family in _HANGS or incident.positions):
        return incident
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        others = [
            each for some in threads.map(positions_of, (n for n in nodes if n.id != incident.id)) for each in some
        ]
    if not others:
        return incident
    by_rank = {each.rank: each for each in (*others, *(incident.positions or ()))}
    joined = replace(incident, positions=[by_rank[rank] for rank in sorted(by_rank)])
    short = left.ranks if (left := departure(list(by_rank.values()))) else []
    if joined.rank is None and len(short) == 1 and len(by_rank) == incident.world_size:
        joined.rank = short[0]
    return replace(joined, advice=list(dict.fromkeys([*incident.advice, *advise(joined)])))
