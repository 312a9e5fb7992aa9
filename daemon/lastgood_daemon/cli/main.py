"""The `lastgood` command."""

import argparse
import importlib
import os
import sys

from lastgood.errors import LastgoodError
from lastgood.version import VERSION
from lastgood_daemon.terminal import say, start_logging

COMMANDS = {  # name: module, help, whether it takes --json
    "run": ("run", "watch a training command, and report on any fault", False),
    "demo": ("demo", "run a small failing job under lastgood", False),
    "daemon": ("daemon", "be the node's standing daemon", False),
    "list": ("listing", "list incidents", True),
    "show": ("show", "show one incident", True),
    "pull": ("pull", "copy an incident's bundle to a folder", True),
    "replay": ("replay", "run the recorded step on today's code", True),
    "scan": ("scan", "list every sample of a dataset that would fail", True),
    "explain": ("explain", "classify a crash log", True),
    "status": ("status", "show live ranks and GPUs", True),
    "doctor": ("doctor", "say what works on this machine", True),
}
CANNOT_TELL = 125  # for `replay` and `scan`, whose 1 is a result


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments[:1] not in (["run"], ["demo"]):  # a job inherits the environment
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    parser = argparse.ArgumentParser(prog="lastgood", description="A watchdog for PyTorch training.")
    parser.add_argument("--version", action="version", version=f"lastgood {VERSION}")
    commands = parser.add_subparsers(dest="name", metavar="COMMAND", required=True)
    for name, (module_name, summary, reports) in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", allow_abbrev=False
        )
        if arguments[:1] == [name]:  # the others would only slow the start of a job
            module = importlib.import_module(f"lastgood_daemon.cli.{module_name}")
            module.add_arguments(command)
            if reports:
                command.add_argument("--json", action="store_true", help="print JSON")
    if arguments[:1] in (["scan"], ["replay"]):  # they take an id and a command, which argparse cannot tell apart
        split = arguments.index("--") if "--" in arguments else len(arguments)
        options = parser.parse_args(arguments[:split], argparse.Namespace(command=arguments[split + 1 :]))
    else:
        options = parser.parse_args(arguments)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    if options.name not in ("run", "demo", "daemon"):  # they choose when and how
        start_logging("WARNING")
    try:
        status: int = module.main(options)
        print(end="", flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141
    except (LastgoodError, OSError, ValueError) as error:
        say(str(error))
        return CANNOT_TELL if options.name in ("replay", "scan") else 1
    except KeyboardInterrupt:
        return 130
    return status
