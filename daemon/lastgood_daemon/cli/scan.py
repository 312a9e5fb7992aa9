"""`lastgood scan ID` and `lastgood scan -- COMMAND`: exit 0 if all is well, 1 on findings, 125 if it cannot tell."""

import argparse
import contextlib
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from lastgood import quarantine_file
from lastgood.bundle.manifest import Bundle
from lastgood.errors import LastgoodError
from lastgood.records.kinds import Family, Origin, SourceKind, Verdict
from lastgood.records.replays import ScanPlan
from lastgood.records.scans import FailingSample, ScanReport
from lastgood.replay.driver import Driver
from lastgood.replay.launch import Launcher
from lastgood.replay.scan import driver
from lastgood.system import documents
from lastgood.system.text import plural, printable
from lastgood_daemon.cli import options as flags
from lastgood_daemon.cli import rerun
from lastgood_daemon.cli.main import CANNOT_TELL
from lastgood_daemon.report import words
from lastgood_daemon.terminal import ProgressLine

_LISTED_PER_CAUSE = 20


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("expected a whole number, 1 or more")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "lastgood scan [options] ID|PATH\n       lastgood scan [options] -- COMMAND"
    parser.add_argument(
        "incident", nargs="?", metavar="ID|PATH", help="find the samples that fail as this incident's did"
    )
    parser.add_argument(
        "--draws", type=_positive, default=1, metavar="N", help="fetch each sample N times, for random augmentations"
    )
    parser.add_argument("--forward", action="store_true", help="step on every batch, even where limits are known")
    parser.add_argument("--quarantine", type=Path, metavar="FILE", help="add the findings to this quarantine file")
    rerun.add_arguments(parser, "batch_contents")


def _scan_for(bundle: Bundle, launcher: Launcher, plan: ScanPlan) -> ScanReport:
    """A scan looks for what a diagnosis has found, so an incident that has none gets one first."""
    incident = bundle.incident
    if incident.family == Family.LOSS_SPIKE:
        return driver.refusal("a scan looks for samples that fail, and a high loss is no failure")
    if incident.verdict != Verdict.REPRODUCED:
        replay = Driver(bundle, launcher, rerun.plan_for(incident))
        result = replay.confirm(rerun=False)
        if result.verdict != Verdict.REPRODUCED:
            refusal = driver.refusal(f"the incident's own batch is not seen to fail as it did: {result.reason}")
            return replace(refusal, lacked_network=result.lacked_network)
        incident = rerun.with_result(bundle, replace(result, diagnosis=replay.diagnose(result, keeps_repro=False)))
    if incident.origin in (Origin.MODEL, Origin.HARDWARE):
        return driver.refusal(f"the incident's origin is the {incident.origin}, so no sample is to blame")
    if incident.leak or incident.no_batch_fits:
        return driver.refusal("the job's memory would run out with good samples too, so none is to blame")
    if short := incident.short_batch:
        return driver.refusal(f"the incident's batch of {short.size} fails with any samples, so none is to blame")
    return driver.scan(launcher, driver.for_incident(plan, bundle, incident))


def _scan(options: argparse.Namespace) -> ScanReport:
    settings = flags.load_settings(options)
    marks = options.quarantine is not None
    plan = ScanPlan(draws=options.draws, forward=options.forward, contents=settings.batch_contents, marks=marks)
    if bool(options.command) == bool(options.incident):
        raise LastgoodError("give an incident's id, or a command after --")
    if options.incident:
        with rerun.prepared(options.incident, options, settings) as (bundle, launcher):
            if not bundle.incident.batch or bundle.incident.batch.kind != SourceKind.LOADER:
                raise LastgoodError("the incident's batch came from no DataLoader, so there is no dataset to scan")
            return rerun.without_secrets(_scan_for(bundle, launcher, plan), launcher)
    device, gpu = rerun.choose_device(options.device, None)
    with tempfile.TemporaryDirectory(prefix="lastgood-replay-") as folder, ProgressLine() as progress:
        cwd = (options.cwd or Path()).absolute()
        launcher = Launcher(options.command, cwd, os.environ, settings, Path(folder).resolve(), device, gpu, progress)
        with contextlib.closing(launcher):
            return rerun.without_secrets(driver.scan(launcher, plan), launcher)


def _line(sample: FailingSample) -> str:
    label = f"{sample.located.dataset}[{sample.index}]" if sample.located else f"number {sample.position}"
    texts = [value for value in (sample.fields or {}).values() if isinstance(value, str)]
    name = (sample.located and sample.located.name) or ", ".join(texts)
    draw = f"(draw {sample.draw + 1})" if sample.draw else ""
    return "  " + "  ".join(filter(None, (label, name, sample.error or words.numbers(sample.values or []), draw)))


def _lines(report: ScanReport) -> list[str]:
    lines = []
    for cause, count in sorted(report.counts.items(), key=lambda item: -item[1]):
        lines.append(f"{plural(count, 'sample')}: {cause}")
        lines += map(_line, [sample for sample in report.samples if sample.cause == cause][:_LISTED_PER_CAUSE])
        if count > _LISTED_PER_CAUSE:
            lines.append(f"  and {count - _LISTED_PER_CAUSE} more; --json lists them")
    for loader in report.loaders:
        method = {"limits": "by limits", "steps": "by guarded steps", "lengths": "by length"}.get(
            loader.method or "", "not at all"
        )
        method = "by loading each sample" if loader.method == "limits" and loader.limits is None else method
        lines.append(f"Scanned {loader.loader.partition('/')[0]} {method}.")
    lines += [f"Not covered: {gap}" for gap in report.unknown]
    if report.lacked_network is not None:
        lines.append(f"Network: {words.lacked_network(report.lacked_network, 'lastgood scan')}")
    if report.samples:
        return lines
    return [*lines, "No sample fails." if report.complete else "Could not tell whether a sample fails."]


def main(options: argparse.Namespace) -> int:
    report = _scan(options)
    for loader in report.loaders if options.quarantine else ():
        if loader.dataset:
            lines = [
                quarantine_file.ListedSample(
                    one.position, ": ".join(filter(None, (one.located.name, one.cause))), one.mark
                )
                for one in report.samples
                if one.loader == loader.loader and one.located
            ]
            quarantine_file.add(options.quarantine, loader.dataset, lines)
    failed_to_run = not report.complete and not report.samples
    if options.json:
        print(documents.encode(report))
    else:
        print(*map(printable, _lines(report)), sep="\n", file=sys.stderr if failed_to_run else sys.stdout)
    return CANNOT_TELL if failed_to_run else int(bool(report.samples))
