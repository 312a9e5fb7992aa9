"""The lines of a report on a loss spike."""

from collections.abc import Iterator

from lastgood.records.incidents import Incident
from lastgood.records.kinds import Family
from lastgood.records.spikes import Spike, SpikeTrials
from lastgood.system.text import some

Row = tuple[str, str]

_OUTCOMES = {
    "open": "it was still up in step {}",
    "lasting": "it was still up in step {}",
    "recovered": "it had come back by step {}",
    "left": "it was still up in step {}, and then the job went on to another model or task",
    "ended": "it was still up as the job finished, in step {}",
}


def another_loss(spike: Spike) -> str:
    return f"the rise from step {spike.onset} on is no fault: the script now computes another loss for the same batch."


def _tried(tried: SpikeTrials) -> str:
    text = f"on the weights of step {tried.earlier_step}, a good batch's loss is {tried.good_on_earlier:.3g}"
    if tried.onset_on_earlier is not None and tried.later_on_earlier is not None:
        text += f", the onset's {tried.onset_on_earlier:.3g} and a later one's {tried.later_on_earlier:.3g}"
    if tried.good_on_later is None:
        return text
    return f"{text}; on those of step {tried.later_step}, the good batch's is {tried.good_on_later:.3g}"


def rows(incident: Incident) -> Iterator[Row]:
    if (spike := incident.spike) is None:
        return
    rise = f"{'crept' if spike.is_slow else 'rose'} from {spike.usual:.3g} to {spike.peak:.3g}"
    if incident.family == Family.LOSS_SPIKE:
        yield "loss", f"{rise}; {_OUTCOMES[spike.outcome].format(spike.until)}"
    else:
        yield "loss", f"before that it {rise}, from step {spike.onset} on"
    if change := spike.rate:
        how = "went below zero" if change.after < 0 else f"jumped from {change.before:.3g} to {change.after:.3g}"
        yield "rate", f"the learning rate {how} in step {change.step}"
    if tried := incident.spike_trials:
        yield "tried", _tried(tried)
        if tried.grown:
            layers = ", ".join(f"{name} ({factor:.3g}x)" for name, factor in tried.grown.items())
            yield "layers", f"by step {tried.grown_by}, a good batch's gradient had grown most in {layers}"
        if where := tried.indices:
            yield "order", f"the loader reads in order, and the loss rises between samples {where[0]} and {where[1]}"


def closing_rows(incident: Incident) -> Iterator[Row]:
    if (tried := incident.spike_trials) and incident.samples and tried.without_samples is not None:
        each = some([f"{loss:.3g}" for loss in tried.with_each_sample], 8)
        whose = "it" if len(incident.samples) == 1 else "each"
        yield "effect", f"among good samples, {whose} takes the batch's loss from {tried.without_samples:.3g} to {each}"
    if spike := incident.spike:
        yield "last good", f"step {spike.last_good}"


def advice(incident: Incident) -> str | None:
    spike, tried = incident.spike, incident.spike_trials
    if spike and spike.rate and spike.rate.after < 0:
        return "A negative learning rate climbs the loss. Clamp the schedule at zero, or size it for the whole run."
    if spike and spike.rate and tried and tried.cause == "model":
        return f"Check why the learning rate jumps in step {spike.rate.step}."
    if tried and tried.indices:
        return "If the dataset's parts are meant to be mixed, shuffle it."
    return None
