"""`lastgood replay ID|PATH`: exit 0 if the recorded step passes, 1 if it fails, 125 if that cannot be told."""

import argparse
import contextlib
import sys
import time
from dataclasses import replace

from lastgood.bundle.manifest import Bundle
from lastgood.errors import LastgoodError
from lastgood.records.codec import to_json
from lastgood.records.conclusions import Control, ReplayResult
from lastgood.records.incidents import ReplaySummary
from lastgood.records.kinds import Claim, Family, Method, Verdict
from lastgood.records.replays import Breakpoint
from lastgood.replay.driver import Driver
from lastgood.replay.launch import Launcher
from lastgood.system import documents
from lastgood.system.text import printable
from lastgood_daemon.cli import options as flags
from lastgood_daemon.cli import rerun
from lastgood_daemon.cli.main import CANNOT_TELL
from lastgood_daemon.report import text
from lastgood_daemon.terminal import screen_size

_EXIT_CODES = {
    Verdict.NOT_REPRODUCED: 0,
    Verdict.REPRODUCED: 1,
    Verdict.DIFFERENT_FAILURE: 1,
    Verdict.NOT_REPLAYED: CANNOT_TELL,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "lastgood replay [options] ID|PATH [-- COMMAND]"
    parser.add_argument("incident", nargs="?", metavar="ID|PATH", help="an id, its end, `last`, or a bundle's folder")
    parser.add_argument("--pdb", action="store_true", help="stop in the debugger at the failure")
    parser.add_argument(
        "--refetch", action="store_true", help="build the batch again from the dataset, to test a fix there"
    )
    parser.add_argument("--diagnose", action="store_true", help="also run the trials that name the op and the sample")
    rerun.add_arguments(parser)


def _replay(bundle: Bundle, launcher: Launcher, options: argparse.Namespace) -> ReplayResult:
    incident = bundle.incident
    before, known = incident.replay or ReplaySummary(), incident.verdict == Verdict.REPRODUCED
    plan = replace(rerun.plan_for(incident), refetch=options.refetch)
    if options.pdb and incident.family == Family.LOSS_SPIKE:
        raise LastgoodError("no op fails in a loss spike, so there is no place for --pdb to stop at")
    if options.pdb:
        stop_at = Breakpoint(step=before.step or 0, first=incident.first_non_finite, tolerated=before.tolerated)
        plan = replace(plan, pdb=stop_at)
    driver = Driver(bundle, launcher, plan)
    # Steps after the fault may hold other bad samples, or weights that it had already spoilt.
    until = before.last_step if known and before.method != Method.RERUN else None
    result = driver.confirm(rerun=False, until=until, method=before.method if known else None)
    if result.stray:
        result.verdict, result.reason = Verdict.DIFFERENT_FAILURE, "an earlier step is no longer finite"
    if options.diagnose and result.family and not options.pdb:
        result.diagnosis = driver.diagnose(result, keeps_repro=False)  # it would go with the scratch folder
    return result


def _control_of_pass(bundle: Bundle, launcher: Launcher, refetch: bool) -> Control:
    """A pass shows a fix only if the same replay can fail."""
    incident, before = bundle.incident, bundle.incident.replay or ReplaySummary()
    if refetch and incident.refetch_fails is False:
        seen = "the batch also passed when it was fetched again right after the fault"
        return Control(claim=Claim.FIXED, holds=False, seen=seen, settle="try `lastgood scan --draws N`")
    if incident.verdict == Verdict.REPRODUCED and before.device == launcher.device:
        return Control(claim=Claim.FIXED, holds=True, seen="the incident's own replay failed")
    if incident.verdict == Verdict.NOT_REPRODUCED:
        return Control(claim=Claim.FIXED, holds=False, seen="the incident's own replay passed too")
    try:
        as_it_was = rerun.with_jobs_code(bundle, launcher)
    except LastgoodError as error:
        return Control(claim=Claim.FIXED, holds=False, seen=str(error), settle="replay it there, or before the change")
    if as_it_was.surroundings.sources or as_it_was.command != launcher.command or refetch:
        launcher.on_progress("checking that the job's own code and batches fail")
        launcher.close()
        with contextlib.closing(as_it_was):
            found = Driver(bundle, as_it_was, rerun.plan_for(incident)).confirm(rerun=False)
        if found.verdict == Verdict.REPRODUCED:
            return Control(claim=Claim.FIXED, holds=True, seen="the job's own code and batches fail")
    seen = f"no replay of this incident has failed on {'a GPU' if launcher.device == 'cuda' else 'the CPU'}"
    return Control(claim=Claim.FIXED, holds=False, seen=seen)


def _passing(result: ReplayResult, control: Control) -> list[str]:
    notes = [f"  {note}" for note in (*result.notes, *result.differences)]
    if control.holds:
        return [f"lastgood: it passes now: {result.reason}.", *notes]
    settle = f"; {control.settle}" if control.settle else ""
    return [f"lastgood: could not tell: {result.reason}, but that shows nothing, since {control.seen}{settle}.", *notes]


def main(options: argparse.Namespace) -> int:
    if options.incident is None and len(options.command) != 1:
        raise LastgoodError("give an incident's id, as in `lastgood replay last`")
    if options.incident is None:  # as in `lastgood replay -- -odd-folder`
        options.incident, options.command = options.command[0], []
    with rerun.prepared(options.incident, options, flags.load_settings(options)) as (bundle, launcher):
        started = time.monotonic()
        result, control = rerun.without_secrets(_replay(bundle, launcher, options), launcher), None
        if result.verdict == Verdict.NOT_REPRODUCED:
            result.controls.append(control := _control_of_pass(bundle, launcher, options.refetch))
    incident = rerun.with_result(bundle, result)
    assert incident.replay
    incident.replay.total_seconds = time.monotonic() - started
    if options.json:
        stored = {**bundle.manifest["incident"], "trend": None, "evidence": None}
        print(documents.encode({**stored, **to_json(incident)}, indent=1))
    elif control:
        print(*map(printable, _passing(result, control)), sep="\n")
    else:
        if result.output is not None:
            print(*map(printable, result.output.splitlines()[-12:]), sep="\n", file=sys.stderr)
        if result.verdict == Verdict.NOT_REPLAYED:
            incident.error = None  # the job's, which would read as this run's
        print(text.render(replace(incident, victims=[]), [], screen_size(1)[0]))
    return CANNOT_TELL if control and not control.holds else _EXIT_CODES[result.verdict]
