"""Sorts a spike's recorded steps and weights into those from before its onset and those from after."""

from dataclasses import dataclass

from lastgood.records.recording import RecordedStep, Recording, Snapshot
from lastgood.records.spikes import Spike

_MOST = 3  # steps of a kind, whose median counts


@dataclass(frozen=True)
class Evidence:
    spike: Spike
    good: list[RecordedStep]
    onset: RecordedStep
    later: list[RecordedStep]  # whose loss was high. Trials run in the place of the last
    earlier_weights: Snapshot
    onset_weights: Snapshot | None
    later_weights: Snapshot | None


def gather(recording: Recording) -> Evidence | str:
    """The evidence, or what it lacks."""
    spike, snapshots = recording.spike, recording.weights.snapshots
    assert spike
    steps = [step for step in recording.steps if step.training and step.batches and step.loss is not None]
    steps = [step for step in steps if all(batch.path for batch in step.batches)]
    if (onset := next((step for step in steps if step.step == spike.onset), None)) is None:
        return "the onset's batch was not kept"
    steps = [step for step in steps if step.batches[0].source == onset.batches[0].source and step.good]
    good = [step for step in steps if step.step < spike.onset and (step.loss or 0) <= spike.limit][-_MOST:]
    later = [step for step in steps if spike.onset < step.step <= spike.until and (step.loss or 0) > spike.limit]
    if not (good and later):
        return f"no batch from {'after' if good else 'before'} the onset was kept"
    if not snapshots or snapshots[0].step > spike.onset:
        return f"there are no weights from before the onset: {recording.weights.absent or 'no copy had been taken'}"
    at_onset = next((each for each in snapshots[1:] if each.step == spike.onset), None)
    newest = snapshots[-1] if snapshots[-1].step > spike.onset else None
    return Evidence(spike, good, onset, later[-_MOST:], snapshots[0], at_onset, newest)
