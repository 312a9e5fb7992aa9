"""Classify a crash log from any version of PyTorch."""

import argparse
import sys
import textwrap

from lastgood.faults.logs.scanner import Finding, scan_stream
from lastgood.records.kinds import Family
from lastgood.system import documents
from lastgood.system.text import printable

_WIDTH = 100
_TRACEBACK = {
    True: "can be trusted: it points at the failing call",
    False: "cannot be trusted: the error was reported after the fact",
    None: "may point at a later call, unless the job ran with CUDA_LAUNCH_BLOCKING=1",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "log", nargs="?", default="-", metavar="LOG", help="a plain, gzip or UTF-16 log (default: standard input)"
    )


def main(options: argparse.Namespace) -> int:
    """Returns 0 whenever the log could be read, whatever it shows."""
    if options.log != "-":
        with open(options.log, "rb") as stream:
            finding = scan_stream(stream)
    else:
        if sys.stdin.isatty():
            print("Paste the log, then press Ctrl-D.", file=sys.stderr)
        finding = scan_stream(sys.stdin.buffer)
    text = documents.encode(finding, indent=2) if options.json else render(finding)
    # A log can hold characters that the terminal's encoding lacks.
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    return 0


def render(finding: Finding) -> str:
    failed = finding.family != Family.NONE
    has_traceback = failed and finding.family not in (
        Family.KILLED,
        Family.CRASH,
        Family.SETUP,
        Family.OUT_OF_MEMORY,
        Family.WRITE_FAILED,
    )
    has_traceback &= "NVRM" not in (finding.error or "")
    rank = "not named in the log" + (f" ({finding.process})" if finding.process else "")
    place = ", ".join(part for part in (finding.kernel, finding.source_file) if part)
    rows = {
        "family": f"{finding.family} ({'a' if finding.is_assert else 'no'} device-side assert)",
        "rank": str(finding.rank) if finding.rank is not None else rank if failed or finding.process else None,
        "assert": finding.condition,
        "kernel": place,
        "op": " or ".join(finding.ops),
        "error": finding.error,
        "meaning": finding.meaning,
        "traceback": _TRACEBACK[finding.traceback_trusted] if has_traceback else None,
        "check": finding.check,
    }
    return "\n".join(
        textwrap.fill(
            printable(text), _WIDTH, initial_indent=f"{label:<11}", subsequent_indent=" " * 11, break_on_hyphens=False
        )
        for label, text in rows.items()
        if text
    )
