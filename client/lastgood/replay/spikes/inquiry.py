"""The trials that tell a spike's causes apart. Each asks for the loss of one batch under one copy of the weights."""

import functools
import itertools
from collections.abc import Callable, Generator
from dataclasses import dataclass
from math import hypot, inf, isfinite
from statistics import median
from typing import Any, TypeVar

from lastgood.batches import rows
from lastgood.faults.spikes import EXTREME, NORM_FACTOR
from lastgood.records.batches import as_list
from lastgood.records.conclusions import Diagnosis, ReplayResult
from lastgood.records.kinds import Claim, Family, Origin, SourceKind, Verdict
from lastgood.records.recording import RecordedStep, Snapshot
from lastgood.records.spikes import Measured, SpikeTrials
from lastgood.replay import claims
from lastgood.replay.diagnosis.sample_names import SampleNames
from lastgood.replay.diagnosis.trial_batches import KeepRows, TrialBatches
from lastgood.replay.runtime.player import Player
from lastgood.replay.spikes.evidence import Evidence

_MAX_SAMPLES, _MAX_LAYERS, _MAX_DONORS = 8, 3, 3
_LEAST_SHARE = 1 / 32  # of the batch's excess loss, for which rows are looked into
_TOLERANCE = 1e-2


@dataclass(eq=False)
class LossTrial:
    step: RecordedStep  # whose batches it gets
    weights: Snapshot
    make: Callable[[], Any] | None = None  # in place of the first of them
    reads_gradients: bool = False
    is_live: bool = False  # it takes the batch that the script has made itself


Answer = TypeVar("Answer")
Asking = Generator[LossTrial, Measured, Answer]


def _loss(steps: list[RecordedStep], weights: Snapshot, make: Callable[[], Any] | None = None) -> Asking[float]:
    losses = []
    for step in steps:
        loss = (yield LossTrial(step, weights, make)).loss
        losses.append(loss if isfinite(loss) else inf)
    return median(losses)


def _norms(step: RecordedStep, weights: Snapshot) -> Asking[dict[str, float]]:
    return (yield LossTrial(step, weights, reads_gradients=True)).norms


class SpikeInquiry:
    def __init__(self, player: Player, evidence: Evidence) -> None:
        self._player, self._evidence, self._spike = player, evidence, evidence.spike
        self._found = Diagnosis(is_complete=True, source=evidence.onset.batches[0].source)

    def _is_high(self, loss: float | None, of_rise: float = 0.0) -> bool:
        """Whether a loss is above the limit, and has at least half of the rise to that level."""
        return loss is not None and loss > max(self._spike.limit, (self._spike.usual + of_rise) / 2)

    def _is_extreme(self, loss: float | None) -> bool:
        return loss is not None and loss - self._spike.usual > EXTREME * (self._spike.limit - self._spike.usual)

    def run(self) -> Asking[ReplayResult]:
        evidence, spike, found = self._evidence, self._spike, self._found
        earlier, later = evidence.earlier_weights, evidence.later_weights
        tried = found.spike_trials = SpikeTrials(
            earlier_step=earlier.step,
            later_step=later.step if later else None,
            good_on_earlier=(yield from _loss(evidence.good, earlier)),
            onset_on_earlier=(yield from _loss([evidence.onset], earlier)),
            later_on_earlier=(yield from _loss(evidence.later, earlier)),
            good_on_later=(yield from _loss(evidence.good, later)) if later else None,
        )
        jobs = median(step.loss or 0 for step in evidence.good)
        if abs(tried.good_on_earlier - jobs) > spike.limit - spike.usual or self._is_high(tried.good_on_earlier):
            seen = f"a good batch's loss is {tried.good_on_earlier:.3g} on the earlier weights, and was {jobs:.3g}"
            if evidence.onset.batches[0].kind == SourceKind.INPUTS:
                seen += "; if the labels do not pass through the model, give the whole batch to `lastgood.step`"
                yield from self._try_live_batches(tried)
            elif (yield from self._is_another_loss(tried)):
                tried.cause = "loss"
            if not tried.cause:
                return ReplayResult(verdict=Verdict.NOT_REPLAYED, reason=f"it is not like the job: {seen}")
        else:
            claims.support(found, Claim.FAITHFUL, "a good batch has its usual loss on the earlier weights")
            yield from self._find_cause(tried)
        if not (tried.cause or (later and self._is_high((yield from _loss(evidence.later, later))))):
            why = "on earlier and later weights" if later else "on the earlier weights, and there are no later ones"
            verdict = Verdict.NOT_REPRODUCED if later else Verdict.NOT_REPLAYED
            return ReplayResult(verdict=verdict, reason=f"the recorded batches have their usual loss {why}")
        if not tried.cause:
            claims.withhold(found, Claim.ORIGIN, "neither the batches nor the weights alone give the high loss")
        return ReplayResult(
            verdict=Verdict.REPRODUCED,
            family=Family.LOSS_SPIKE,
            step=spike.onset,
            last_step=spike.onset,
            diagnosis=claims.admitted(found),
        )

    def _try_live_batches(self, tried: SpikeTrials) -> Asking[None]:
        """Compares the weights on the script's first batches. That can only show a rise that they account for."""
        evidence, spike, levels = self._evidence, self._spike, []
        if evidence.later_weights is None or spike.first > 2 * spike.level:  # the onset's batch may have done it
            return
        for weights in (evidence.earlier_weights, evidence.later_weights):
            losses = []
            for step in evidence.later:
                losses.append((yield LossTrial(step, weights, is_live=True)).loss)
            levels.append(median(losses))
        if levels[0] <= spike.limit and self._is_high(levels[1], spike.level):
            tried.good_on_earlier, tried.good_on_later = levels
            tried.onset_on_earlier = tried.later_on_earlier = None
            self._blame_model(tried)

    def _blame_model(self, tried: SpikeTrials) -> None:
        tried.cause = "model"
        claims.blame(self._found, Origin.MODEL, "a good batch has a high loss on the later weights")
        if self._spike.is_sudden and self._player.recording.world_size > 1 and not self._spike.rate:
            seen = "the weights got worse at once, which another rank's batch may have done"
            claims.withhold(self._found, Claim.ORIGIN, seen)

    def _is_another_loss(self, tried: SpikeTrials) -> Asking[bool]:
        """Whether the replay has the job's later loss exactly, and yet not its earlier one on the very same weights."""
        evidence, last, weights = self._evidence, self._evidence.later[-1], self._evidence.later_weights
        is_exact = weights and weights.step == last.step and evidence.earlier_weights.step >= evidence.good[0].step
        if not (weights and is_exact and self._is_high(tried.good_on_earlier, self._spike.level)):
            return False
        return abs((yield from _loss([last], weights)) - (last.loss or 0)) <= _TOLERANCE * (last.loss or 0)

    def _find_cause(self, tried: SpikeTrials) -> Asking[None]:
        spike, found = self._spike, self._found
        are_weights_worse = self._is_high(tried.good_on_later)
        if self._have_batches_changed(tried):
            tried.cause = "data"
            self._place_change(tried)
            claims.blame(found, Origin.DATA, "the batches have changed: their loss is high on the earlier weights too")
        elif self._is_extreme(tried.onset_on_earlier) and self._is_high(tried.onset_on_earlier, spike.first):
            tried.cause = "batch"
            claims.blame(found, Origin.DATA, "the onset's batch has a high loss on the earlier weights too")
            yield from self._find_samples(tried)
        elif not spike.rate and (yield from self._is_pair()):
            tried.cause = "pair"
            claims.withhold(found, Claim.ORIGIN, "only the onset's batch on that step's weights has the high loss")
        elif are_weights_worse:
            usual_norms = yield from _norms(self._evidence.good[-1], self._evidence.earlier_weights)
            yield from self._find_layers(tried, usual_norms)
            self._blame_model(tried)
            if not spike.rate and (yield from self._has_steep_batch(usual_norms)):
                seen = "the weights got worse, which a batch with a far larger gradient than a good one's may have done"
                claims.withhold(found, Claim.ORIGIN, seen)

    def _have_batches_changed(self, tried: SpikeTrials) -> bool:
        """The earlier weights may be part of the way up a climb, and the later batches were picked for a high loss.

        So only what they add to a good batch's loss counts. That must be huge, or half of their rise in the job.
        """
        assert tried.later_on_earlier is not None
        own = tried.later_on_earlier - max(0.0, tried.good_on_earlier - self._spike.usual)
        return self._is_extreme(own) or self._is_high(own, median(step.loss or 0 for step in self._evidence.later))

    def _has_steep_batch(self, usual_norms: dict[str, float]) -> Asking[bool]:
        """Whether the onset's batch or a later one has an outlier's gradient on the earlier weights."""
        evidence = self._evidence
        for step in (evidence.onset, evidence.later[-1]):
            norms = yield from _norms(step, evidence.earlier_weights)
            if hypot(*norms.values()) > NORM_FACTOR * hypot(*usual_norms.values()):
                return True
        return False

    def _is_pair(self) -> Asking[bool]:
        evidence, weights = self._evidence, self._evidence.onset_weights
        if weights is None or not self._is_extreme(self._spike.first):
            return False
        if self._is_high((yield from _loss(evidence.good, weights))):
            return False
        return self._is_high((yield from _loss([evidence.onset], weights)), self._spike.first)

    def _place_change(self, tried: SpikeTrials) -> None:
        evidence = self._evidence
        drawn = [self._player.recorded.header(step.batches[0]).indices for step in (evidence.onset, *evidence.later)]
        listed = [as_list(each) for each in drawn]
        if all(listed):
            joined = list(itertools.chain(*listed))
            is_in_order = all(one < other for one, other in itertools.pairwise(joined))
            is_in_onset = self._is_high(tried.onset_on_earlier, self._spike.level)
            tried.indices = (listed[0][0], listed[0 if is_in_onset else 1][-1]) if is_in_order else None

    def _find_layers(self, tried: SpikeTrials, before: dict[str, float]) -> Asking[None]:
        """Compares each layer's gradient for one good batch, on the first weights under which any has doubled."""
        evidence = self._evidence
        for weights in filter(None, (evidence.onset_weights, evidence.later_weights)):
            after = yield from _norms(evidence.good[-1], weights)
            factors = {name: norm / before[name] for name, norm in after.items() if before.get(name)}
            if grown := sorted((name for name in factors if 2 <= factors[name] < inf), key=lambda name: -factors[name]):
                tried.grown, tried.grown_by = {name: factors[name] for name in grown[:_MAX_LAYERS]}, weights.step
                return

    def _with_rows(self, keep: KeepRows, kept: list[int]) -> Asking[float]:
        return _loss([self._evidence.onset], self._evidence.earlier_weights, functools.partial(keep, kept))

    def _find_samples(self, tried: SpikeTrials) -> Asking[None]:
        player, entry, found = self._player, self._evidence.onset.batches[0], self._found
        loader = player.loaders.get(entry.source)
        batches = TrialBatches(player.recorded, entry, lambda batch: player.batches.load(batch, loader), loader)
        for keep, _ in itertools.islice(batches.candidates(self._evidence.good[-1].batches[0]), _MAX_DONORS):
            try:
                keep([0])
            except rows.NotByRowsError:
                continue
            if not self._is_high(base := (yield from self._with_rows(keep, []))):
                break
        else:
            return claims.withhold(found, Claim.SAMPLE, "its samples could not be put among good ones")
        least = base + max(self._spike.limit - self._spike.usual, _LEAST_SHARE * min(tried.onset_on_earlier or 0, 1e30))
        alone = yield from self._search(keep, batches.size, least)
        others = [row for row in range(batches.size) if row not in alone]
        is_few = 0 < len(alone) <= min(_MAX_SAMPLES, max(1, batches.size // 2))
        if not is_few or self._is_high(without := (yield from self._with_rows(keep, others))):
            return claims.withhold(found, Claim.SAMPLE, "the high loss is not that of a few samples")
        tried.cause, tried.without_samples = "samples", without
        tried.with_each_sample = [alone[row] for row in sorted(alone, key=lambda row: batches.moved.get(row, row))]
        SampleNames(found, player, batches).add(sorted(alone))
        found.dataset = None  # so nothing quarantines them: a hard sample need not be a bad one
        claims.support(found, Claim.SAMPLE, "the loss is high with each of them alone, and usual without them")

    def _search(self, keep: KeepRows, size: int, least: float) -> Asking[dict[int, float]]:
        """The rows that alone take the loss above `least`, with that loss. It stops once they are too many."""
        alone: dict[int, float] = {}
        groups = [list(range(size))]
        while groups and len(alone) <= _MAX_SAMPLES:
            if (loss := (yield from self._with_rows(keep, group := groups.pop()))) <= least:
                continue
            if len(group) == 1:
                alone[group[0]] = loss
            else:
                groups += [group[len(group) // 2 :], group[: len(group) // 2]]
        return alone
