"""`lastgood list`."""

import argparse
import json

from lastgood_daemon.cli import options as flags
from lastgood_daemon.cli.sources import list_incidents, open_sources
from lastgood_daemon.cli.table import table

_COLUMNS = ("id", "job", "host", "rank", "family", "verdict", "origin")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_settings(parser, *flags.CLIENT, "job")


def main(options: argparse.Namespace) -> int:
    incidents = list_incidents(open_sources(flags.load_settings(options)), options.job or "")
    if options.json:
        print(json.dumps(incidents))
    elif not incidents:
        print("No incidents.")
    else:
        hosts = [
            entry["host"] + (f" +{len(entry['nodes']) - 1}" if len(entry["nodes"]) > 1 else "") for entry in incidents
        ]
        rows = (
            [{**entry, "host": host}[column] for column in _COLUMNS]
            for entry, host in zip(incidents, hosts, strict=True)
        )
        print(table([column.upper() for column in _COLUMNS], rows))
    return 0
