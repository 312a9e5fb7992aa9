"""The one way by which a diagnosis makes a claim: with a control that holds.

Trials propose findings and note their controls. `admitted` then takes out every finding that lacks one, and turns each
control that failed into a line for the reader.
"""

from dataclasses import replace
from typing import Any

from lastgood.records.conclusions import Control, Diagnosis, ShortBatch
from lastgood.records.kinds import Claim, Origin, SourceKind
from lastgood.records.recording import Recording
from lastgood.records.replays import Startup

_SUBJECTS = {
    Claim.BATCH: "whether the batch is at fault",
    Claim.ORIGIN: "the origin",
    Claim.SAMPLE: "the sample",
    Claim.BLAME: "whether the sample is bad in itself",
    Claim.NAME: "which file or record it is",
    Claim.MADE_BY: "the transform",
    Claim.LEAK: "what keeps the memory",
}


def _note(found: Diagnosis, control: Control) -> None:
    """The newest control of a claim stands: a later trial may take back what an earlier one suggested."""
    found.controls = [*(other for other in found.controls if other.claim != control.claim), control]


def support(found: Diagnosis, claim: Claim, seen: str) -> None:
    _note(found, Control(claim=claim, holds=True, seen=seen))


def withhold(found: Diagnosis, claim: Claim, seen: str, settle: str | None = None) -> None:
    _note(found, Control(claim=claim, holds=False, seen=seen[:300], settle=settle))


def blame(found: Diagnosis, origin: Origin, seen: str) -> None:
    found.origin, found.origin_reason = origin, seen
    support(found, Claim.ORIGIN, seen)


def blame_size(found: Diagnosis, size: int, usual: int, loader: Any) -> None:
    is_remainder = not getattr(loader, "drop_last", True) and size < (getattr(loader, "batch_size", None) or 0)
    found.short_batch = ShortBatch(size=size, usual=usual, is_remainder=is_remainder)
    blame(found, Origin.DATA, f"no sample is bad: those that pass in a batch of {usual} fail in one of {size}")


def is_from_outside(found: Diagnosis) -> bool:
    """The first NaN came into a step neither with its recorded batch nor from an op."""
    first = found.first_non_finite
    return first is not None and first.op is None and first.field is None and not first.in_weights


def origin_from_rerun(found: Diagnosis, fails: bool | None, recording: Recording) -> None:
    """Decides the origin. `fails` says whether a rerun that never trains fails in the same step."""
    # Without a loader the data may depend on the weights, as a policy's do.
    same_batches = all(batch.kind == SourceKind.LOADER for step in recording.steps for batch in step.batches)
    if fails and is_from_outside(found) and any(step.good and step.training for step in recording.steps):
        blame(found, Origin.DATA, "the value comes from outside the model, also in a rerun with the start-up weights")
    elif fails is False and same_batches:
        blame(found, Origin.MODEL, "a rerun fails in this step if it trains, and passes if it keeps its first weights")
    else:
        settle = "look at the failing op's inputs with `lastgood replay --pdb`"
        withhold(found, Claim.ORIGIN, "no trial could tell the data from the weights", settle)
    if found.origin != Origin.MODEL:
        remedy = "if the step trains on other data, pass all of that to `lastgood.step`"
        withhold(found, Claim.SAMPLE, "the recorded batch does not fail again at will", remedy)


def without_stand_ins(found: Diagnosis, lacks: str | None, startup: Startup) -> None:
    """Takes back what rests on values that were not the job's. A batch that fails where good ones pass does not."""
    is_model = found.origin == Origin.MODEL
    if lacks and found.origin != Origin.DATA:
        if is_model:
            withhold(found, Claim.ORIGIN, f"it depends on the weights, and the replay lacks {lacks}")
        if (first := found.first_non_finite) and first.field is None:
            found.first_non_finite = None
            found.unknown.append(f"where the first NaN arose: the replay lacks {lacks}, so its own may be another")
    elif is_model and startup == "unsound":
        withhold(found, Claim.ORIGIN, "it passes with other weights, but the replay lacks the job's start-up weights")


def admitted(found: Diagnosis) -> Diagnosis:
    held = {control.claim for control in found.controls if control.holds}
    failed = [control for control in found.controls if not control.holds]
    lines = [f"{_SUBJECTS[each.claim]}: {each.seen}" + (f"; {each.settle}" if each.settle else "") for each in failed]
    found = replace(found, unknown=[*lines, *found.unknown])
    if Claim.ORIGIN not in held:
        found.origin, found.origin_reason, found.short_batch = Origin.UNKNOWN, None, None
    if Claim.SAMPLE not in held:
        found.samples, found.long_sample = [], None
    if Claim.LEAK not in held:
        found.leak = None
    if Claim.NAME not in held or not found.samples:
        found.samples = [replace(sample, name=None, through=[], bad_file=None) for sample in found.samples]
        found.dataset = found.evidence = None  # nor may a quarantine file list them
    if Claim.MADE_BY not in held or not found.samples:
        found.made_by, found.traced = None, None if found.traced is None else False
    return found
