"""`lastgood show ID`."""

import argparse
from collections import Counter

from lastgood.bundle.manifest import Bundle
from lastgood.errors import LastgoodError
from lastgood.records.incidents import Incident
from lastgood.records.kinds import Role
from lastgood.records.summaries import Node
from lastgood.system import documents
from lastgood.system.text import printable, some
from lastgood_daemon.cli import options as flags
from lastgood_daemon.readers import hangs, lookup
from lastgood_daemon.readers.archive import ArchiveReader
from lastgood_daemon.report import text
from lastgood_daemon.terminal import screen_size

_FILES_SHOWN, _NODES_SHOWN = 4, 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("incident", nargs="?", metavar="ID|PATH", help="an id, its end, `last`, or a bundle's folder")
    flags.add_settings(parser, *flags.READING, "job")


def _nodes(nodes: list[Node]) -> str:
    nodes = sorted(nodes, key=lambda node: list(Role).index(node.role))
    rest = Counter(node.role for node in nodes[_NODES_SHOWN:])
    named = [f"{node.host} ({node.role})" for node in nodes[:_NODES_SHOWN]]
    return ", ".join([*named, *(f"{count} more ({role})" for role, count in rest.items())])


def _joined(bundle: Bundle, nodes: list[Node], readers: list[lookup.Reader]) -> Incident | None:
    """The incident with what the other nodes know. None if they add nothing."""
    try:
        joined = hangs.with_every_node(bundle.incident, nodes, readers)
    except LastgoodError:  # a later release's incident is still shown as JSON
        return None
    return None if joined is bundle.incident else joined


def main(options: argparse.Namespace) -> int:
    name, address, nodes, damage = None, None, list[Node](), {}
    flag, joined = "--daemon", None
    if bundle := lookup.bundle_at(options.incident):
        name, damage = options.incident, bundle.damage()
    else:
        settings = flags.load_settings(options)
        reader, incident_id, nodes = lookup.find(settings, options.incident, options.job)
        bundle, address = reader.open(incident_id), reader.address
        flag = "--archive" if isinstance(reader, ArchiveReader) else flag
        nodes = nodes or lookup.nodes_of(reader, incident_id)
        if len(nodes) > 1:
            joined = _joined(bundle, nodes, [*lookup.open_readers(settings), reader])
    if options.json:
        added = {"nodes": nodes, **({"damaged": damage} if damage else {})}
        added |= {key: getattr(joined, key) for key in ("rank", "positions", "advice")} if joined else {}
        print(documents.encode({**bundle.manifest["incident"], **added}, indent=1))  # with keys unknown here
        return 0
    incident = joined or bundle.incident
    about = [("incident", f"{incident.id}, job {incident.job} on {incident.host}")]
    if others := [node for node in nodes if node.id != incident.id]:
        about.append(("nodes", _nodes(others)))
    if incident.role != Role.CULPRIT and (culprit := next((n for n in others if n.role == Role.CULPRIT), None)):
        about.append(("see", f"incident {culprit.id} on {culprit.host}, where the culprit is"))
    for how in sorted(set(damage.values())):
        names = [name for name in damage if damage[name] == how]
        about.append((how, some(names, _FILES_SHOWN)))
    print(text.render(incident, [*about, text.next_step(incident, address, name, flag)], screen_size(1)[0]))
    for rank, stack in (incident.stacks or {}).items():
        print(f"\nrank {printable(rank)}:", *map(printable, stack.splitlines()), sep="\n")
    return 0
