"""An incident as a few labelled lines."""

import shlex
import textwrap
from collections.abc import Iterator

from lastgood.bundle import saved_state
from lastgood.faults.suspects import describe_suspects
from lastgood.records.captures import ErrorReport, UnusedParameters
from lastgood.records.conclusions import (
    Diagnosis,
    Failure,
    FirstNonFinite,
    MadeBy,
    ReplayResult,
    Sample,
    Token,
    ValueSummary,
)
from lastgood.records.drops import Drop
from lastgood.records.incidents import Incident, ReplaySummary, Restarts
from lastgood.records.kinds import (
    CameFrom,
    Claim,
    Exit,
    Family,
    NonFinite,
    Origin,
    Phase,
    Pool,
    Role,
    SourceKind,
    Verdict,
)
from lastgood.records.places import Site
from lastgood.system.text import plural, printable, some
from lastgood_daemon.report import hangs, memory, spikes, words

Row = tuple[str, str]

_LABEL_WIDTH = 12
_SAMPLES_SHOWN, _NAMES_SHOWN, _HOPS_SHOWN, _INDICES_SHOWN = 2, 6, 4, 16
_MAX_TEXT = 600
_INTO_TORCH = ("_to_copy", "lift_fresh", "clone")
# Dropped in this order to fit a screen.
_OPTIONAL = ("took", "note", "resume", "differs", "weights", "lacks", "trend", "path", "victims")
_ENDINGS = {Exit.OUT_OF_MEMORY: "the kernel's out-of-memory killer ended it", Exit.KILLED: "it was killed with SIGKILL"}
_PHASES = {Phase.BACKWARD: " in the backward pass", Phase.OPTIMIZER: " in the optimizer"}


def headline(incident: Incident) -> str:
    who = "the job" if incident.rank is None else f"rank {incident.rank}"
    did = {Family.NON_FINITE: "went non-finite", Family.STALL: "stalled"}.get(incident.family, "failed")
    did = "met a bad batch" if incident.is_survived else did
    did = "had a loss spike" if incident.family == Family.LOSS_SPIKE else did
    epoch = "" if incident.epoch is None else f"epoch {incident.epoch}, "
    when = f" in {epoch}step {incident.step}" if incident.step else ""
    if when and incident.optimizer_step not in (None, incident.step):
        when += f" (optimizer step {incident.optimizer_step})"
    if incident.recovered and not incident.spike:
        return f"{who} paused{when}, and then went on."
    if incident.role == Role.VICTIM:
        return f"{who} {did}{when}. This node's ranks are victims: the cause lies on another node."
    replay = incident.replay or ReplaySummary()
    where = f"on {'one GPU' if replay.device == 'cuda' else 'the CPU'}"
    outcome = {
        Verdict.PENDING: "A replay is running." if replay.is_running else "The replay waits for the job to end.",
        Verdict.REPRODUCED: f"Reproduced {where}.",
        Verdict.NOT_REPRODUCED: "Not reproduced.",
        Verdict.DIFFERENT_FAILURE: "The replay failed in another way.",
        Verdict.NOT_REPLAYED: "Not replayed.",
    }[incident.verdict]
    return f"{who} {did}{when}. {outcome}"


def ordinary_bug(error: ErrorReport | None, result: ReplayResult) -> str:
    """The last word on an exception that makes no incident."""
    found = result.diagnosis or Diagnosis()
    if result.verdict == Verdict.REPRODUCED and found.good_batch_fails:
        return "the data is not the cause: a good batch fails in the same way."
    if result.verdict == Verdict.NOT_REPRODUCED and error and error.after_backward:
        return "the data is not the cause, as far as a replay shows: the same batch passes there."
    seen = next((control.seen for control in found.controls if control.claim == Claim.BATCH), None)
    why = seen or result.reason or next(iter(found.unknown), "the replay did not show it")
    return f"could not tell whether the data is the cause: {why.removeprefix('the rest: ')}."


def _site(site: Site) -> str:
    module = f" in {site.module}" if "." in (site.module or "") else ""
    return f"{site.op}{words.at_and_inside(site)}{module}"


def _failure(failure: Failure) -> str:
    if not (bad := failure.operand):
        return next(iter((failure.message or "").splitlines()), "") + words.at_and_inside(failure)
    what = f"{bad.count} of {bad.total} in {bad.argument} {'is' if bad.count == 1 else 'are'}"
    values = words.numbers(bad.values) + " and others" * bad.has_other_values
    return f"{_site(failure)}: {what} {values}; allowed {bad.allowed}"


def _first_non_finite(first: FirstNonFinite, is_made: bool, has_loader: bool) -> Iterator[Row]:
    label = f"first {'NaN' if first.value == 'nan' else 'inf'}"
    amount = f"{first.count} of {first.total} {first.dtype} values"
    if first.phase == Phase.BATCH:
        yield (
            label,
            f"already in {first.field} as it {'left the loader' if has_loader else 'reached the model'}: {amount}",
        )
    elif first.phase == Phase.DATASET:
        yield label, f"{'in' if is_made else 'read by'} dataset code{words.at(first)}: {amount} of {first.field}"
    elif first.op is None and first.before in _INTO_TORCH and not first.in_weights:
        yield label, f"already there as it reached torch{words.at(first)}: {amount}"
    elif first.op is None:
        yield (
            label,
            f"already in {'a weight' if first.in_weights else 'an input'} of {first.before}{words.at(first)}: {amount}",
        )
    else:
        yield label, f"{_site(first)}{_PHASES.get(first.phase or Phase.FORWARD, '')}: {amount}"
    if first.numpy:
        events = some([f"{event.what}{words.at(event)}" for event in first.numpy], _HOPS_SHOWN, ", then ")
        yield "numpy", f"just before, NumPy met {events}; it met none there in earlier steps"
    if first.path:
        yield "path", some([f"{hop.op} {words.place(hop)}" for hop in first.path], _HOPS_SHOWN, " > ")


def _sample(sample: Sample) -> str:
    names, field = [], (sample.field or "the batch").replace("._store._mapping", "")  # PyG's, which users never type
    if sample.index is not None:
        inner = "".join(f" = {level.dataset}[{level.index}]" for level in sample.through)
        names.append(f"{sample.dataset or 'index '}[{sample.index}]{inner}")
    else:
        names += [f"{level.dataset}[{level.index}]" for level in sample.through]
    if sample.name:
        names.append(f"({sample.name})" if names else sample.name)
    elif shown := {k: v for k, v in sample.fields.items() if isinstance(v, str) or sample.index is None}:
        names.append("(" + ", ".join(f"{key} = {value}" for key, value in shown.items()) + ")")
    if sample.mixed_into is not None:
        names[-1] += f", which the dataset mixed into its sample {sample.mixed_into}"
    draw = (
        "; it passes when fetched again, so it depends on the draw or the moment" if sample.fails_again is False else ""
    )
    return f"{' '.join(names)}{', ' if names else ''}row {sample.row} of {field}{draw}"


def _token(token: Token) -> str:
    text = f" ({token.text!r})" if token.text else ""
    around = " ".join(map(str, (*token.before, f"[{token.value}]", *token.after)))
    context = f", in the text {token.context!r}" if token.context else ""
    stored = f"; at offset {token.offset} of {token.file}, counted in ids" if token.file else ""
    return f"{token.value}{text} at position {token.position} of the row: {around}{context}{stored}"


def _samples(samples: list[Sample]) -> Iterator[Row]:
    shown = samples if len(samples) <= _SAMPLES_SHOWN + 1 else samples[:_SAMPLES_SHOWN]
    for sample in shown:
        yield "sample", _sample(sample)
        if sample.bad_file:
            yield "file", f"{sample.bad_file}: the sample passes with a good sample's file in its place"
        if sample.token:
            yield "token", _token(sample.token)
    if rest := samples[len(shown) :]:
        key = "row" if rest[0].index is None else "index"
        listed = (sample.row if sample.index is None else sample.index for sample in rest)
        yield "sample", f"and {len(rest)} more, by {key}: {words.numbers(listed, _INDICES_SHOWN)}"


def _made_by(made_by: MadeBy) -> str:
    if made_by.by_draw:
        return f"{made_by.transform}{words.at(made_by)}: the sample passes when this step alone draws other numbers"
    op = " ".join(filter(None, (made_by.interpolation, made_by.op))) or made_by.code or "it"
    change = "gave" if made_by.before == ValueSummary() else f"turned {words.values_of(made_by.before)} into"
    return f"{made_by.transform or 'the dataset'}{words.at(made_by)}: {op} {change} {words.values_of(made_by.after)}"


def _job_error(incident: Incident) -> Iterator[Row]:
    ending, error = incident.ending, incident.error
    if ending and incident.family == Family.OUT_OF_MEMORY and (ending.signal or ending.out_of == Pool.PROCESS):
        yield "error", f"it crashed at its memory limit{words.at(error.place if error else None)}"
    elif ending and ending.out_of:
        yield "error", "the kernel's out-of-memory killer ended a loader worker"
    elif error and not error.at_gate:
        doubt = " (raised late, so maybe not its line)" if error.on_device else ""
        said = error.message.partition(". " if error.family == Family.UNUSED_PARAMETERS else "\n")[0]
        said = "an allocation did not fit" if error.pool and incident.memory else said  # its figures have their row
        yield "error", f"{error.type}: {said}{words.at(error.place)}{doubt}"
    elif ending and (ending.signal or ending.how in _ENDINGS):
        yield "error", _ENDINGS.get(ending.how) or f"it died of a signal: {ending.signal}"
    elif incident.non_finite and not (incident.first_non_finite or incident.drop):
        overflow = incident.non_finite == NonFinite.OVERFLOW
        yield "error", "GradScaler skips every step" if overflow else f"the {incident.non_finite} is not finite"
    if incident.family not in (Family.NON_FINITE, Family.LOSS_SPIKE) and not (incident.recovered or incident.memory):
        yield "family", f"{incident.family}: {incident.family.meaning}"


def _drop(drop: Drop, error: ErrorReport | None) -> Row:
    if drop.outcome == "stopped":
        told = error.message.removeprefix("lastgood stopped the run ") if error and error.at_gate else None
        return "stopped", told or f"before the update: {drop.cause}"
    steps, cause = plural(drop.count, "step"), f"{'in each, ' * (drop.count > 1)}{drop.cause}"
    if drop.outcome == "evaluation":
        return "guarded", f"{steps} outside training, so a metric is off: {cause}"
    return "dropped", f"the update of {steps}: {cause}"


def _restarts(restarts: Restarts) -> str:
    count = f"this fault has ended {restarts.count} attempts of the job"
    if restarts.quarantine is None:
        return count
    way_past = f"LASTGOOD_QUARANTINE={shlex.quote(restarts.quarantine)}"
    return f"{count}. A restart cannot help, since the same sample comes again. Start the job with {way_past}"


def _unused(unused: UnusedParameters, rank: int | None) -> str:
    names = ", ".join(unused.names[:_NAMES_SHOWN])
    rest = len(unused.names) - _NAMES_SHOWN
    more = " and more" if not unused.are_all else f" and {rest} more" if rest > 0 else ""
    return f"{names}{more} got no gradient on rank {rank} in step {unused.step}"


def rows(incident: Incident) -> Iterator[Row]:
    replay, is_reproduced = incident.replay or ReplaySummary(), incident.verdict == Verdict.REPRODUCED
    if model := incident.model:
        yield "model", f"number {model.number} of this process ({model.kind}), which trains from step {model.since} on"
    if incident.drop:
        yield _drop(incident.drop, incident.error)
    if incident.positions:
        yield "hang", hangs.describe(incident.positions, incident.rank)
    if incident.error and incident.error.unused:
        yield "unused", _unused(incident.error.unused, incident.rank)
    elif incident.failure and incident.memory and is_reproduced:
        yield "failure", f"an allocation did not fit{words.at_and_inside(incident.failure)}"
    elif incident.failure:
        is_other = incident.verdict == Verdict.DIFFERENT_FAILURE and not incident.failure.operand
        yield "in replay" if is_other else "failure", _failure(incident.failure)
    if not incident.failure or not is_reproduced or (incident.memory and not incident.error):
        yield from _job_error(incident)
    if incident.first_non_finite:
        has_loader = not incident.batch or incident.batch.kind == SourceKind.LOADER
        yield from _first_non_finite(incident.first_non_finite, incident.made_by is not None, has_loader)
    yield from memory.rows(incident)
    yield from spikes.rows(incident)
    yield from _samples(incident.samples)
    yield from spikes.closing_rows(incident)
    yield from memory.length_rows(incident)
    for suspects in incident.drop.suspects or () if incident.drop and not incident.samples else ():
        yield "suspect", f"{describe_suspects(suspects)}. No replay has tested that"
    if incident.made_by:
        yield "made by", _made_by(incident.made_by)
    if incident.origin != Origin.UNKNOWN:
        yield "origin", f"{incident.origin}: {incident.origin_reason}"
    elif incident.hardware:
        yield "hardware", "; ".join(incident.hardware.reasons) or "a second GPU gave the same result"
    if trend := incident.trend:
        moves = (f"{name.replace('_', ' ')} from {move.first:.3g} to {move.last:.3g}" for name, move in trend.items())
        first = next(iter(trend.values()))
        yield "trend", f"steps {first.from_step}-{first.to_step}: {', '.join(moves)}"
    if incident.came_from == CameFrom.OWN and incident.rank is not None and not is_reproduced:
        yield "source", f"rank {incident.rank} had the NaN before it got any value from another rank"
    for rank, stack in ({} if incident.positions else incident.stacks or {}).items():
        if str(incident.rank) in (rank, "None"):
            frames = [line.strip() for line in stack.splitlines() if not line.startswith("Stack")]
            yield f"rank {rank}", frames[0] if frames else "no stack"
    yield from (("advice", text) for text in incident.advice)
    if incident.restarts:
        yield "restarts", _restarts(incident.restarts)
    if replay.reason and not is_reproduced:
        tried = f" (ranks tried: {words.ranges(replay.tried_ranks)})" if len(replay.tried_ranks) > 1 else ""
        yield "replay", replay.reason + tried
    if replay.lacked_network is not None:
        yield "network", words.lacked_network(replay.lacked_network, f"lastgood replay {incident.id} --diagnose")
    if (
        incident.role != Role.VICTIM
        and incident.rank is None
        and (incident.world_size or 1) > len(incident.local_ranks) > 0
    ):
        yield "culprit", "unknown: it may be on another node"
    yield from (("unknown", text) for text in incident.unknown)
    if (weights := incident.weights) and weights.state != "exact":
        stale = weights.stale_steps
        yield "weights", f"{plural(stale, 'step')} stale" if stale else f"absent: {weights.note}"
    if incident.has_state and not incident.is_survived:
        doubt = (
            ", but it leads to this fault, so prefer an earlier checkpoint" if incident.origin == Origin.MODEL else ""
        )
        yield "resume", f"the bundle holds the state from before this step{doubt}; see its {saved_state.NOTE}"
    yield from (("lacks", text) for text in incident.lacks)
    yield from (("differs", text) for text in replay.differences)
    yield from (("note", text) for text in replay.notes)
    if others := [rank for rank in incident.failed_ranks if rank != incident.rank]:
        yield "also failed", words.ranks(others)
    if incident.victims:
        yield "victims", words.ranks(incident.victims)
    if replay.total_seconds and replay.trials:
        yield "took", f"{replay.total_seconds:.0f} s to reproduce and diagnose"


def next_step(incident: Incident, daemon: str | None, name: str | None = None, where: str = "--daemon") -> Row:
    target = shlex.quote(name or incident.id) + (f" {where} {shlex.quote(daemon)}" if daemon else "")
    if incident.long_sample or incident.leak:
        return "next", f"lastgood {'scan' if incident.long_sample else 'replay'} {target}"
    is_told = incident.memory is not None and bool(incident.memory.workers or incident.verdict != Verdict.NOT_REPLAYED)
    is_told |= incident.family == Family.LOSS_SPIKE
    if incident.positions and incident.verdict == Verdict.NOT_REPLAYED:
        is_told |= not any(each.fetching for each in incident.positions)  # a replay can show only a loader's hang
    if incident.batch and incident.origin != Origin.HARDWARE and not is_told:
        flag = {Verdict.REPRODUCED: " --pdb", Verdict.NOT_REPLAYED: " --diagnose"}.get(incident.verdict, "")
        flag += " --replay-network" if incident.replay and incident.replay.lacked_network else ""
        return "next", f"lastgood replay {target}{flag}"
    return "next", f"lastgood pull {target}"


def _lines(label: str, text: str, width: int) -> list[str]:
    first = f"  {label}".ljust(_LABEL_WIDTH - 1) + " " if label else ""
    wrapped = textwrap.wrap(
        printable(text[:_MAX_TEXT] + "..." * (len(text) > _MAX_TEXT)),
        max(40, width),
        initial_indent=first,
        subsequent_indent=" " * _LABEL_WIDTH,
        break_on_hyphens=False,
    )
    return wrapped or [first]


def head(line: str, width: int) -> list[str]:
    return _lines("", f"lastgood: {line}", width)


def render(incident: Incident, last_rows: list[Row], width: int = 10_000, height: int | None = None) -> str:
    """The report as text. With `height`, the least important rows give way until it fits."""
    body = list(rows(incident))
    first = head(headline(incident), width)
    tail = [f"  {label}".ljust(_LABEL_WIDTH) + printable(text) for label, text in last_rows]  # commands stay whole
    for dropped in range(len(_OPTIONAL) + 1):
        lines = [
            line for label, text in body if label not in _OPTIONAL[:dropped] for line in _lines(label, text, width)
        ]
        room = (height or 10_000) - len(first) - sum(-(-len(line) // width) for line in tail) - 1
        if len(lines) <= room:
            break
    if len(lines) > max(room, 3):
        lines[max(room, 3) - 1 :] = ["  ...".ljust(_LABEL_WIDTH) + "`lastgood show` has the rest"]
    return "\n".join([*first, *lines, *tail])
