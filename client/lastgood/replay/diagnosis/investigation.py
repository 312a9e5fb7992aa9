"""The trials for the origin and the samples. A generator: it yields a trial, and is sent its outcome.

It decides nothing by chance, so a new process can resume it from the list of outcomes so far.
"""

import functools
import itertools
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from typing import Any

from lastgood.batches import rows
from lastgood.records.kinds import Claim, Origin, SourceKind
from lastgood.records.recording import RecordedBatch, RecordedStep
from lastgood.records.replays import TrialsResult
from lastgood.replay import claims
from lastgood.replay.diagnosis import batch_facts, search
from lastgood.replay.diagnosis.experiments import AS_RECORDED, Experiments, Outcome, Trial
from lastgood.replay.diagnosis.samples import SampleInquiry
from lastgood.replay.diagnosis.trial_batches import KeepRows, TrialBatches
from lastgood.replay.diagnosis.trial_weights import TrialWeights
from lastgood.replay.runtime.player import Player

TrialSequence = Generator[Trial, bool | None, None]
_STARTUP = Trial("trying the start-up weights", weights="startup")
_DONORS_FOR_MEMORY = 3  # most samples are short, and each trial that fails may cost a process
_STEP_IN = "look at the failing op's inputs with `lastgood replay --pdb`"


class Investigation:
    def __init__(self, player: Player, result: TrialsResult, failing: RecordedStep, weights: TrialWeights) -> None:
        self._player, self._failing, self._weights = player, failing, weights
        self._result = result
        self._found, self._lab = result.diagnosis, Experiments(result.first_trials)
        failure, self._by_error = self._found.failure, result.fails_by == "error"
        self._operand = failure.operand if failure and result.fails_by == "violation" else None

    def _loader(self, entry: RecordedBatch) -> Callable[[RecordedBatch], Any]:
        return functools.partial(self._player.batches.load, loader=self._player.loaders.get(entry.source))

    def _other_good_batches(self) -> dict[str, Callable[[], Any]]:
        batches, step = self._player.batches, self._failing.step
        return {
            entry.source: functools.partial(self._loader(entry), others[-1])
            for entry in self._failing.batches
            if (others := batches.all_good(entry.source, step)[1:])
        }

    def _good_batches(self) -> dict[str, Callable[[], Any]]:
        pairs = (
            (entry, self._player.batches.good(entry.source, self._failing.step)) for entry in self._failing.batches
        )
        return {entry.source: functools.partial(self._loader(entry), good) for entry, good in pairs if good}

    def _blame(self, origin: Origin, seen: str) -> None:
        claims.blame(self._found, origin, seen)
        self._player.save()

    def run(self) -> TrialSequence:
        """Yields the trials. If they say nothing of the origin, that is left to a rerun."""
        if (first := self._found.first_non_finite) and first.in_weights:
            return claims.withhold(self._found, Claim.ORIGIN, "the weights were not finite before the recorded steps")
        if claims.is_from_outside(self._found) and self._failing.batches[0].kind == SourceKind.INPUTS:
            return
        good = Trial("trying the last good batch", self._good_batches())
        # The first batch of a job may be too large too, and then its own samples are the control.
        needs_good_batch = self._by_error and bool(good.batches or not self._player.room)
        if needs_good_batch and not (yield from self._passes_in_its_place(good)):
            return
        if not (yield from self._lab.calibrate(good)):
            return
        if needs_good_batch:
            if not (yield from self._passes_in_its_place(good)):  # now in a step that is known to reach the error
                return
            claims.support(self._found, Claim.BATCH, "the last good batch passes in its place")
        self._found.period = self._lab.period if self._lab.period > 1 else None
        fails = yield from self._lab.fails(_STARTUP)
        if fails is None:
            claims.withhold(self._found, Claim.ORIGIN, "the trial with the start-up weights ended in some other error")
        elif fails and (yield from self._are_weights_innocent()):
            yield from self._blame_data()
        elif not fails and (yield from self._needs_recorded_weights()):
            self._blame(Origin.MODEL, "the batch passes with the start-up weights, and fails with the recorded ones")

    def _passes_in_its_place(self, good: Trial) -> Generator[Trial, bool | None, bool]:
        if (fails := (yield from self._lab.fails(good)) if good.batches else None) is not False:
            self._found.good_batch_fails, self._found.no_batch_fits = bool(fails), bool(fails and self._player.room)
            if fails and not self._player.room and (others := self._other_good_batches()):
                # The first may hold the bad sample too, from a step that did not take the failing branch.
                second = yield from self._lab.fails(Trial("trying another good batch", others))
                self._found.good_batch_fails = second is not False
            if not self._found.no_batch_fits:
                claims.withhold(self._found, Claim.BATCH, "no good batch was seen to pass in its place")
        return fails is False

    def _needs_recorded_weights(self) -> Generator[Trial, bool | None, bool]:
        """One pass with the start-up weights may have been luck."""
        return (yield from self._lab.fails(AS_RECORDED)) is True and (yield from self._lab.fails(_STARTUP)) is False

    def _are_weights_innocent(self) -> Generator[Trial, bool | None, bool]:
        """Whether the weights are ruled out. Start-up weights from a checkpoint may be all but those of the fault."""
        if any(batch_facts.offending_fields(self._loader(one)(one), self._operand) for one in self._failing.batches):
            return True  # no weights have put that value in the batch
        good = Trial("trying the last good batch with the start-up weights", self._good_batches(), "startup")
        if self._result.startup != "own" and (not good.batches or (yield from self._lab.fails(good)) is not False):
            seen = "the replay lacks the job's start-up weights, and no good batch passes with those that stand in"
            claims.withhold(self._found, Claim.ORIGIN, seen)
            return False
        if self._weights.are_loaded:
            seen = "it fails with the weights that the script loads, and not with untrained ones"
            if (yield from self._lab.fails(Trial("trying untrained weights", weights="unloaded"))):
                good = replace(good, purpose="trying the last good batch with untrained weights", weights="unloaded")
                if not self._weights.are_made_up or (good.batches and (yield from self._lab.fails(good)) is False):
                    return True
                seen = "it fails with the weights that the script loads, and no good batch passes with untrained ones"
        elif self._player.plan.sees_checkpoints:
            seen = "it fails with the start-up weights, but those may be from the job's own checkpoint"
        else:
            return True
        claims.withhold(self._found, Claim.ORIGIN, seen, "an earlier checkpoint would tell")
        return False

    def _blame_data(self) -> TrialSequence:
        player, problem = self._player, "no batch could be put together without one of its samples"
        for entry in self._failing.batches:
            loader, bad = player.loaders.get(entry.source), search.BadRows()
            loader = loader if loader and loader.dataset is not None else None
            batches = TrialBatches(player.recorded, entry, self._loader(entry), loader)
            if (yield from self._is_too_short(entry, batches)):
                return
            yield from self._search(entry, batches, bad)
            if batches.note:
                player.recorded.note(batches.note)
            if bad.rows:
                self._found.source = entry.source
                inquiry = SampleInquiry(self._found, player, batches, functools.partial(self._try, entry.source))
                yield from inquiry.run(bad, self._operand)
                return
            problem = bad.problem or problem
        yield from self._without_samples(problem)

    def _is_too_short(self, entry: RecordedBatch, batches: TrialBatches) -> Generator[Trial, bool | None, bool]:
        """Whether good samples fail as well, in a batch as short as this one."""
        good = self._player.batches.good(entry.source, self._failing.step)
        if good is None or (usual := batches.size_of(good)) <= batches.size:
            return False
        for first in (0, usual - batches.size):
            shortened = functools.partial(batches.part_of, good, first)
            if not (yield from self._try(entry.source, shortened, "trying as few good samples")):
                return False
        if (yield from self._lab.fails(Trial("trying the last good batch", self._good_batches()))) is not False:
            return False
        claims.blame_size(self._found, batches.size, usual, batches.loader)
        return True

    def _without_samples(self, problem: str) -> TrialSequence:
        found, good = self._found, self._good_batches()
        passes = found.origin == Origin.DATA
        if good and not passes:
            passes = (yield from self._lab.fails(Trial("trying the last good batch", good))) is False
        if not passes and self._player.room:
            found.no_batch_fits = True
        elif not passes:
            tried = "every batch that was tried fails" + (", the last good one too" if good else "")
            claims.withhold(found, Claim.ORIGIN, f"{tried}, so the cause may be in the code", _STEP_IN)
        elif (yield from self._lab.fails(AS_RECORDED)):
            self._blame(Origin.DATA, found.origin_reason or _reason("the last good batch passes"))
            claims.withhold(found, Claim.SAMPLE, problem)
        else:
            claims.withhold(found, Claim.ORIGIN, "the batch stopped failing during the trials", _STEP_IN)

    def _try(self, key: str, make: Callable[[], Any], purpose: str) -> Outcome:
        try:
            make()
        except rows.NotByRowsError:
            return None
        except Exception as error:  # the script's collate function
            self._player.recorded.note(f"collating a mix of samples raised {type(error).__name__}: {error}"[:300])
            return None
        return (yield from self._lab.fails(Trial(purpose, {key: make})))

    def _try_rows(self, key: str, keep: KeepRows, kept: Sequence[int]) -> Outcome:
        purpose = f"trying {len(kept)} of the batch's samples" if kept else "trying good samples only"
        return (yield from self._try(key, lambda: keep(kept), purpose))

    def _search(self, entry: RecordedBatch, batches: TrialBatches, bad: search.BadRows) -> TrialSequence:
        key, good = entry.source, self._player.batches.good(entry.source, self._failing.step)
        if batches.only_resembles_recording and (yield from self._try(key, batches.refetched, "fetching it again")):
            batches.use_fetched_samples()
        elif batches.moved and not batches.samples:
            batches.forget_indices()
        most = _DONORS_FOR_MEMORY if self._player.room else None
        for keep, passing in itertools.islice(batches.candidates(good), most):
            if (yield from self._try_rows(key, keep, [])) is False:
                self._blame(Origin.DATA, _reason(passing))
                test = functools.partial(self._try_rows, key, keep)
                yield from search.find_bad_rows(batches.size, test, bad)
                if not bad.rows and batches.may_depend_on_place:
                    at_the_end = functools.partial(self._try_rows, key, batches.at_the_end)
                    yield from search.try_each(batches.size, at_the_end, test, bad)
                return


def _reason(passing: str) -> str:
    return f"it fails with the start-up weights too, and {passing}"
