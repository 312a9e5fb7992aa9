"""`lastgood status`."""

import argparse
import os
import time
from dataclasses import replace

from lastgood import state
from lastgood.errors import LastgoodError
from lastgood.records.gpus import GpuStatus
from lastgood.records.status import NodeStatus, RankStatus
from lastgood.settings import LOCAL, Settings
from lastgood.system import documents, locks
from lastgood.system.text import printable
from lastgood_daemon.cli import options as flags
from lastgood_daemon.readers.lookup import ask_all
from lastgood_daemon.readers.remote import RemoteReader
from lastgood_daemon.report import words
from lastgood_daemon.terminal import table

_REFRESH_SECONDS = 1.0
_LIMIT_KEYS = ("source", "field", "allowed", "why")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--watch", action="store_true", help="redraw every second")
    flags.add_settings(parser, *flags.CLIENT, "job")


def _addresses(settings: Settings) -> list[str]:
    """The daemons to ask. Without --daemon, this user's standing daemon and the embedded ones."""
    local = [
        path for path in state.sockets(settings.state_dir).glob("*.sock") if locks.is_held(state.daemon_lock(path))
    ]
    named = [address for address in settings.daemon if address != LOCAL]
    return named + [f"unix:{path}" for path in sorted(local) if LOCAL in settings.daemon or not named]


def _figure(value: float | None, scale: float = 1, unit: str = "") -> str | None:
    return None if value is None else f"{value * scale:.4g}{unit}"


def _rank_row(host: str, rank: RankStatus) -> list[object]:
    figures = [rank.epoch, rank.step, _figure(rank.loss), _figure(rank.gradient_norm)]
    times = [_figure(seconds, 1000, " ms") for seconds in (rank.step_seconds, rank.data_wait_seconds)]
    return [rank.job, host, rank.rank, rank.state, *figures, *times]


def _gpu_row(host: str, gpu: GpuStatus) -> list[object]:
    used = [_figure(gpu.utilization, 1, "%"), _figure(gpu.memory_used, 2**-30, " GiB")]
    heat = [_figure(gpu.temperature, 1, " C"), _figure(gpu.power, 1, " W")]
    return [host, gpu.index, gpu.name, gpu.health, *used, *heat, "; ".join(gpu.reasons)]


def render(nodes: list[NodeStatus]) -> str:
    ranks = sorted(((node.host, r) for node in nodes for r in node.ranks), key=lambda pair: (pair[1].job, pair[1].rank))
    header = ("JOB", "HOST", "RANK", "STATE", "EPOCH", "STEP", "LOSS", "GRAD NORM", "STEP TIME", "DATA WAIT")
    parts = [table(header, (_rank_row(*pair) for pair in ranks)) if ranks else "No ranks."]
    if limits := [(r.job, *(str(limit.get(key)) for key in _LIMIT_KEYS)) for _, r in ranks for limit in r.limits]:
        parts.append(table(("JOB", "LOADER", "FIELD", "LIMIT", "FROM"), dict.fromkeys(limits)))
    asserts = [(r.job, r.rank, a.step, a.message, words.numbers(a.samples)) for _, r in ranks for a in r.asserts[-3:]]
    if asserts:
        parts.append(table(("JOB", "RANK", "STEP", "ASSERT", "SAMPLES"), asserts))
    if gpus := {gpu.uuid or (node.host, gpu.index): _gpu_row(node.host, gpu) for node in nodes for gpu in node.gpus}:
        parts.append(table(("HOST", "GPU", "NAME", "HEALTH", "BUSY", "MEMORY", "TEMP", "POWER", ""), gpus.values()))
    parts += dict.fromkeys(printable(f"{node.host}: {node.gpu_watch}") for node in nodes if not node.gpus)
    return "\n\n".join(parts)


def _show(settings: Settings, options: argparse.Namespace, known: dict[str, RemoteReader]) -> str:
    readers = [known.get(name) or known.setdefault(name, RemoteReader(name, settings)) for name in _addresses(settings)]
    nodes = [
        replace(status, daemon=reader.address, ranks=[r for r in status.ranks if options.job in (None, r.job)])
        for reader, status in ask_all(readers, RemoteReader.status)
    ]
    if options.json:
        return documents.encode(nodes)
    return render(nodes) if nodes else "No daemon and no `lastgood run` is running here."


def main(options: argparse.Namespace) -> int:
    settings = flags.load_settings(options)
    known: dict[str, RemoteReader] = {}
    if not options.watch:
        print(_show(settings, options, known))
        return 0
    while True:
        try:
            screen = _show(settings, options, known)
        except LastgoodError as error:
            screen = printable(str(error))
            known.clear()
        print(("\x1b[H\x1b[2J" if os.isatty(1) and not options.json else "") + screen, flush=True)
        time.sleep(_REFRESH_SECONDS)
