"""Confirms a recorded fault, then has it diagnosed. Runs in a relay or in `lastgood replay`, and needs no torch."""

import os
import statistics
import time
from collections.abc import Mapping
from dataclasses import replace

from lastgood.bundle.manifest import Bundle
from lastgood.faults.logs.scanner import LogScanner
from lastgood.records.captures import ErrorReport
from lastgood.records.codec import fields_of
from lastgood.records.conclusions import Diagnosis, ReplayResult
from lastgood.records.kinds import Claim, Family, Method, NonFinite, Origin, Pool, Verdict
from lastgood.records.memory import Shortage
from lastgood.records.recording import Launch, Recording
from lastgood.records.replays import ConfirmPlan, ConfirmResult, Plan, TrialsPlan, TrialsResult
from lastgood.replay import claims, exchange, shard_files, verdict
from lastgood.replay.launch import Launcher, Result, death_of
from lastgood.replay.spikes.evidence import gather
from lastgood.system import documents
from lastgood.system.text import plural, some

_METHODS = (Method.BY_PASSES, Method.DIRECT)
_NOT_WORTH_A_RERUN = (Family.HOST_ERROR, Family.STALL, Family.OUT_OF_MEMORY, Family.LOSS_SPIKE)
_MAX_TRIAL_PROCESSES = 40
_MAX_REAL_SECONDS = 10.0  # of steps that only move the script along
_COASTING_SECONDS = 0.003  # a step
_BEST_LAST = (Verdict.NOT_REPLAYED, Verdict.DIFFERENT_FAILURE, Verdict.NOT_REPRODUCED, Verdict.REPRODUCED)


def _seconds_before(recording: Recording) -> float:
    """The time that the job took for the steps before the recorded ones, roughly."""
    steps = recording.steps
    return steps[0].step * statistics.median(step.seconds or 0 for step in steps) if steps else 0.0


def must_coast(recording: Recording, method: Method | None) -> bool:
    """Whether the steps before the recorded ones would take too long with the model's work in them."""
    return method == Method.BY_STEPS and _seconds_before(recording) > _MAX_REAL_SECONDS


def _merit(found: ReplayResult) -> tuple[int, bool, bool]:
    """The verdict, then equal losses, then whether the script was in the job's epoch, as its dataset may need."""
    is_sound = found.verdict == Verdict.DIFFERENT_FAILURE and not found.differences  # as telling as a pass
    rank = _BEST_LAST.index(Verdict.NOT_REPRODUCED if is_sound else found.verdict)
    return rank, not found.differences, found.method in (Method.BY_PASSES, Method.BY_STEPS)


def _is_failed_command(error: ErrorReport | None) -> bool:
    return error is not None and error.type == "CalledProcessError"


def rank_variables(rank: Launch, started_with: Mapping[str, str]) -> dict[str, str]:
    """The launcher's variables that a rank lacks. Lightning's first process would else start its peers again."""
    if rank.world_size == 1 or rank.spawned or "LOCAL_RANK" in started_with:
        return {}
    local = started_with.get("SLURM_LOCALID") or started_with.get("OMPI_COMM_WORLD_LOCAL_RANK") or "0"
    known = {"RANK": str(rank.rank), "WORLD_SIZE": str(rank.world_size)}
    return {**known, "LOCAL_RANK": local, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}


class Driver:
    def __init__(self, bundle: Bundle, launcher: Launcher, plan: ConfirmPlan) -> None:
        """`plan` has the job's family and the user's options. The rest is filled in here."""
        self._bundle, self._launcher = bundle, launcher
        self._lacks: str | None = None  # what the newest process had only stand-ins for
        self._recording = bundle.recording or Recording()
        self._steps = [step.step for step in self._recording.steps]
        overflows = self._recording.non_finite == NonFinite.OVERFLOW
        self._shortage = self._recording.memory if plan.family == Family.OUT_OF_MEMORY else None
        self._plan = replace(plan, bundle=str(bundle.folder.absolute()), counts_overflow=overflows)
        self._plan = replace(self._plan, limits_room=self._shortage is not None)
        self._notes: list[str] = []
        self._started = time.monotonic()
        self._is_unreachable = False  # no other way of reaching the steps could do better
        if edited := sorted(map(os.path.basename, launcher.surroundings.sources)):
            self._note(f"the replay ran the job's own copy of {some(edited, 3)}, which has changed since")

    @property
    def time_limit(self) -> float:
        """The user's limit for the whole replay, or else one for a process, in which each pass costs a step."""
        recording = self._recording
        steps = len(self._steps) + sum(source.passes for source in recording.sources.values())
        step_seconds = max((step.seconds or 0 for step in recording.steps), default=0)
        counting = _COASTING_SECONDS * max(self._steps, default=0) if self._plan.coasts else 0
        usual = 60 + 4 * recording.startup_seconds + min(1800, 10 * steps * step_seconds + counting)
        return self._launcher.settings.replay_time_limit or usual

    def _seconds_left(self, usual: float) -> float:
        limit = self._launcher.settings.replay_time_limit
        return self._started + limit - time.monotonic() if limit else usual

    def _note(self, *notes: str) -> None:
        self._notes += [note for note in dict.fromkeys(notes) if note not in self._notes]

    def _run(self, plan: Plan, so_far: Result, time_limit: float) -> Result:
        if (time_limit := self._seconds_left(time_limit)) <= 0 and not self._plan.pdb:
            return replace(so_far, ended_by="time")
        result = self._launcher.run(plan, so_far, None if self._plan.pdb else time_limit)
        assert self._launcher.outcome
        self._note(*result.notes, *self._launcher.outcome.notes)
        return result

    def _family_in_output(self) -> Family:
        scanner = LogScanner()
        scanner.feed(self._launcher.output())
        return scanner.finding().family

    def _confirm_once(self, method: Method, steps: list[int]) -> ConfirmResult:
        self._plan = replace(self._plan, method=method, steps=steps, coasts=must_coast(self._recording, method))
        result = self._run(self._plan, ConfirmResult(), self.time_limit)
        if result.lacks and method != Method.RERUN:
            self._lacks = result.lacks
            self._note(f"the replay lacks {result.lacks}, so it claims only what does not depend on that")
        if (died := death_of(result)) and result.running:
            result.error = ErrorReport(type=verdict.DEATH, message=died, family=Family.CRASH, on_device=True)
            result.error_step = result.running
        if result.error and result.error.on_device and (named := self._family_in_output()) != Family.NONE:
            result.error.family = named  # the exception does not say which assert it was; its line on stderr does
        return result

    def _is_stuck(self, result: ConfirmResult) -> bool:
        may_go_on = result.ended_by in ("exit", "time") and not result.problem and self._seconds_left(1) > 0
        return not result.started and result.error_step is None and may_go_on

    def _confirm_with_fallbacks(self, method: Method, steps: list[int]) -> ConfirmResult:
        """A script that does not get to its first step is given what it may lack, one thing after the other."""
        result, plan = self._confirm_once(method, steps), self._plan
        surroundings = self._launcher.surroundings
        if _is_failed_command(result.error) and not (_is_failed_command(plan.error) or surroundings.forgives_commands):
            surroundings.forgives_commands = True  # the job got past it, with its network and its right to write
            self._note("a program that the script runs failed in isolation, and the replay went on without it")
            result = self._confirm_once(method, steps)
        if self._is_stuck(result) and result.script_ended and surroundings.hidden and not plan.is_jobs_code:
            surroundings.hidden = surroundings.hidden[0], time.time()  # the job may have been started again since
            result = self._confirm_once(method, steps)
        if self._is_stuck(result) and not plan.sees_checkpoints and (hidden := self._launcher.hidden_files()):
            self._plan = replace(self._plan, sees_checkpoints=True)
            result = self._confirm_once(method, steps)
            if result.started:
                self._note(f"the script needs {os.path.basename(hidden[-1])}, which was written while the job ran")
        if self._is_stuck(result) and self._recording.rank != 0 and not plan.as_rank_zero and not plan.pdb:
            self._plan = replace(self._plan, as_rank_zero=True)
            self._note("the script did not start as its own rank alone, so it ran as rank 0 of 1")
            result = self._confirm_once(method, steps)
        is_early = result.started and not result.ran and result.error_step is None and not plan.doubts_good_batch
        if is_early and result.error and plan.family and plan.family.is_assert and result.error.family == plan.family:
            self._plan = replace(self._plan, doubts_good_batch=True)
            result = self._confirm_once(method, steps)
        return result

    def confirm(self, *, rerun: bool = True, until: int | None = None, method: Method | None = None) -> ReplayResult:
        """Feed the recorded steps up to `until`; if none fails and `rerun` is set, run the script from its start.

        `method` is the one by which an earlier replay has found the fault.
        """
        began, started, launcher = time.time(), time.monotonic(), self._launcher
        steps = [step for step in self._steps if until is None or step <= until]
        rerun &= self._plan.family not in _NOT_WORTH_A_RERUN
        self._fetch_shards()
        try:
            if self._shortage:
                found: ReplayResult | None = self._confirm_shortage(self._shortage, steps, method)
            elif self._plan.family == Family.LOSS_SPIKE:
                found = self._compare_losses()
            else:
                found = None if method == Method.RERUN else self._feed(steps, method, is_last_rank=rerun)
            if found is None or (rerun and self._needs_rerun(found)):
                found = self._rerun(found)
        except OSError as error:
            reason = f"the command was not started: {error.strerror or error}"
            found = ReplayResult(verdict=Verdict.NOT_REPLAYED, reason=reason)
        if found.verdict == Verdict.NOT_REPRODUCED and self._lacks and self._may_depend_on_weights():
            found.verdict = Verdict.NOT_REPLAYED
            found.reason = f"{found.reason}, which shows nothing, since the replay lacks {self._lacks}"
        found.seconds, found.device, found.gpu = time.monotonic() - started, launcher.device, launcher.gpu
        found.isolation, found.notes = launcher.outcome.mode if launcher.outcome else None, self._notes
        return replace(found, time=began)

    def _confirm_shortage(self, shortage: Shortage, steps: list[int], method: Method | None) -> ReplayResult:
        """Tries the batch in the room that it would have had without any growth, and else looks for a leak."""
        if shortage.workers:
            return ReplayResult(verdict=Verdict.NOT_REPLAYED, reason="one step cannot show growth in loader workers")
        lacks_gpu = shortage.pool == Pool.GPU and self._launcher.device != "cuda"
        found = ReplayResult(verdict=Verdict.NOT_REPLAYED, reason="only a GPU can show what fits in a GPU")
        if not (lacks_gpu or shortage.is_eaten_by_growth) or not steps:
            found = self._feed(steps, method, is_last_rank=False)
        is_open = shortage.growth and steps and found.verdict != Verdict.REPRODUCED
        return self._seek_leak(shortage) if is_open else found

    def _seek_leak(self, shortage: Shortage) -> ReplayResult:
        self._plan = replace(self._plan, seeks_leak=True, limits_room=False, pdb=None)
        found = ReplayResult(verdict=Verdict.NOT_REPLAYED, reason="no step was recorded")
        # An evaluation may take the last of the room that the training has eaten, so both are tried.
        newest = {bool(step.training): step.step for step in self._recording.steps if step.begun and step.batches}
        for step in sorted(newest.values(), reverse=True):
            found = self._repeat(step, shortage)
            if found.verdict != Verdict.NOT_REPRODUCED:
                break
        return found

    def _repeat(self, step: int, shortage: Shortage) -> ReplayResult:
        for method in (Method.BY_PASSES, Method.BY_STEPS):
            result = self._confirm_with_fallbacks(method, [step])
            if result.done or result.leak:
                return verdict.of_leak(result.leak, shortage, method)
            if not result.started or result.problem or result.ended_by != "exit":
                break
        return self._not_replayed(result)

    def _compare_losses(self) -> ReplayResult:
        """Runs a spike's trials in the job's epoch, and then at its step count, which the loss may depend on."""
        evidence = gather(self._recording) if self._recording.spike else "the bundle holds none of its batches"
        if isinstance(evidence, str):
            return ReplayResult(verdict=Verdict.NOT_REPLAYED, reason=evidence)
        found = self._compare_by(Method.BY_PASSES, evidence.later[-1].step)
        if found.verdict != Verdict.REPRODUCED and not self._is_unreachable:
            counted = self._compare_by(Method.BY_STEPS, evidence.later[-1].step)
            found = max(found, counted, key=lambda each: _BEST_LAST.index(each.verdict))
        return found

    def _compare_by(self, method: Method, step: int) -> ReplayResult:
        result = ConfirmResult()
        for _ in range(_MAX_TRIAL_PROCESSES):
            self._plan = replace(self._plan, measured=(before := result.measured), pdb=None)
            result = self._confirm_with_fallbacks(method, [step])
            if result.of_spike:
                if result.of_spike.diagnosis:
                    result.of_spike.diagnosis.trials = len(result.measured)
                return replace(result.of_spike, method=method)
            if len(result.measured) <= len(before) or result.ended_by != "exit" or result.problem:
                break
        self._is_unreachable = bool(result.problem) or result.ended_by != "exit" or not result.started
        return self._not_replayed(result)

    def _needs_rerun(self, fed: ReplayResult) -> bool:
        """Whether the script may not train on the batches as they were recorded, so that only its own can show more."""
        is_out_of_step = fed.verdict == Verdict.DIFFERENT_FAILURE and fed.family == self._plan.family
        return fed.verdict == Verdict.NOT_REPRODUCED or fed.stray or (is_out_of_step and bool(fed.differences))

    def _fetch_shards(self) -> None:
        launcher, shards = self._launcher, self._recording.weights.shards
        if shards and shards.missing:
            launcher.on_progress("looking for the other nodes' shards")
            wait = self.time_limit / 4 if self._plan.is_jobs_code else 0
            self._note(
                *filter(None, [shard_files.fetch_missing(self._bundle, launcher.settings, launcher.folder, wait)])
            )

    def _may_depend_on_weights(self) -> bool:
        """Whether a pass on other weights could be taken for a fix."""
        return not self._plan.is_jobs_code and self._bundle.incident.origin != Origin.DATA

    def _feed(self, steps: list[int], known: Method | None, is_last_rank: bool) -> ReplayResult:
        if not steps:
            return ReplayResult(verdict=Verdict.NOT_REPLAYED, reason="no step was recorded")
        if known == Method.BY_STEPS:
            return self._try_methods((known,), steps)
        found = self._try_methods(_METHODS, steps)
        if known or not self._may_depend_on_count(found, is_last_rank):
            return found
        plan, notes = self._plan, list(self._notes)
        self._launcher.on_progress("running through the loop to the job's step count")
        counted = self._try_methods((Method.BY_STEPS,), steps)
        if _merit(counted) > _merit(found) or (_merit(counted) == _merit(found) and counted.step != found.step):
            return counted
        self._plan, self._notes = plan, notes
        return found

    def _may_depend_on_count(self, found: ReplayResult, is_last_rank: bool) -> bool:
        """Whether to run through the loop to the job's step count. A long run needs a reason."""
        first = self._recording.steps[0]
        is_from_start = first.step <= 1 and not any(batch.position for batch in first.batches)
        if is_from_start or self._is_unreachable or self._plan.pdb:
            return False
        is_cheap = not must_coast(self._recording, Method.BY_STEPS)
        if found.verdict == Verdict.REPRODUCED:
            # An error that came late may be a later step's, whose branch the script takes by its step count.
            begun = [step.step for step in self._recording.steps if step.begun and not step.good]
            is_open = self._plan.family != Family.NON_FINITE and begun[-1:] != [found.last_step] and not found.losses
            return is_cheap and (bool(found.differences) or found.method != Method.BY_PASSES or is_open)
        error = self._plan.error if self._plan.family == Family.HOST_ERROR and self._plan.is_jobs_code else None
        if error and error.after_backward and not found.differences:  # as in a line that logs: seldom the batch's fault
            return _seconds_before(self._recording) < self._recording.startup_seconds / 4
        return is_cheap or is_last_rank or bool(found.differences) or not self._plan.is_jobs_code

    def _try_methods(self, methods: tuple[Method, ...], steps: list[int]) -> ReplayResult:
        remaining, different = list(steps), []
        for method in methods:
            result = self._confirm_with_fallbacks(method, remaining)
            different += verdict.differences(result)
            if found := verdict.judge(result, self._plan, self._recording):
                return replace(found, method=method, differences=different, losses=result.losses)
            remaining = [step for step in remaining if step not in result.ran]
            self._is_unreachable = bool(result.problem) or result.ended_by == "cancelled"
            if not remaining or not result.started or self._is_unreachable:
                self._is_unreachable |= not result.started and not result.script_ended
                break
        # A batch that was fetched but never trained on need not run for the steps before it to count.
        needed = (step for step in self._recording.steps if step.begun or any(one.unbuilt for one in step.batches))
        begun = [step.step for step in needed if step.step in steps]
        if (begun or steps)[-1] in remaining:
            return self._not_replayed(result)
        if remaining:
            self._note(f"the replay did not reach step {some(list(map(str, remaining)), 4)}")
        return ReplayResult(
            verdict=Verdict.NOT_REPRODUCED,
            method=methods[0],
            reason=f"{plural(len(steps) - len(remaining), 'recorded step')} ran and passed",
            differences=different,
            losses=result.losses,
            stray=result.stray is not None,
            controls=[verdict.faithfulness(result)],
        )

    def _rerun(self, fed: ReplayResult | None) -> ReplayResult:
        self._launcher.on_progress("rerunning the script from its start")
        plan, result = self._plan, self._confirm_with_fallbacks(Method.RERUN, self._steps)
        found = verdict.judge(result, self._plan, self._recording)
        if found and (found.family or not fed):
            self._note("the recorded batches alone do not fail, so the script was rerun from its start")
            return replace(found, method=Method.RERUN)
        self._plan = plan
        if result.done or (result.script_ended and result.started):
            passed = ReplayResult(verdict=Verdict.NOT_REPRODUCED, method=Method.RERUN)
            passed.reason = "a rerun from the start passed"
            return replace(fed, reason=f"{fed.reason}, and {passed.reason}") if fed else passed
        stuck = self._not_replayed(result)
        if fed:
            return replace(fed, reason=f"{fed.reason}; a rerun from the start did not get there: {stuck.reason}")
        return stuck

    def _not_replayed(self, result: ConfirmResult) -> ReplayResult:
        reason = self._launcher.why_not(result, self.time_limit, "the recorded step")
        output = self._launcher.output()[-4000:].decode(errors="replace")
        hosts = self._launcher.lacked_network(result)
        return ReplayResult(verdict=Verdict.NOT_REPLAYED, reason=reason, output=output, lacked_network=hosts)

    def diagnose(self, found: ReplayResult, *, keeps_repro: bool = True) -> Diagnosis:
        """Diagnoses the failure that `confirm` has just `found`. What cannot be finished is listed under `unknown`."""
        if (self._plan.seeks_leak or self._plan.family == Family.LOSS_SPIKE) and found.diagnosis:
            return found.diagnosis
        assert found.step is not None and found.last_step is not None
        # In compiled code the error's line is not the op's.
        place = found.error.place if found.error and not found.error.compiled else None
        steps = [step for step in self._plan.steps if step <= found.last_step or found.method == Method.RERUN]
        plan = TrialsPlan(
            **fields_of(replace(self._plan, steps=steps), Plan),
            failing_step=found.step,
            last_step=found.last_step,
            by_non_finite=found.by_non_finite,
            error_line=(place.file, place.line) if place and place.file else None,
            error_type=found.error.type if found.error and not found.error.on_device else None,
        )
        limit = self._launcher.settings.replay_time_limit or 3 * self.time_limit
        deadline, result = time.monotonic() + limit, TrialsResult()
        for _ in range(_MAX_TRIAL_PROCESSES):
            before = replace(result, started=None, ran=[], script_ended=False, error=None)
            before.first_trials = [*before.first_trials, len(before.outcomes)] if before.fails_by else []
            result = self._run(replace(plan, resume=before), before, max(1, deadline - time.monotonic()))
            stuck = (before.outcomes, before.fails_by) == (result.outcomes, result.fails_by)
            if result.done or stuck or result.ended_by != "exit" or result.problem:
                break
        diagnosis = result.diagnosis
        if not result.done:
            reason = self._launcher.why_not(result, limit, "they were done")
            diagnosis.unknown.append(f"the rest: the trials stopped because {reason}")
        elif diagnosis.no_violation and result.fails_by != "error":
            diagnosis.unknown.append("the op and its values: no op that lastgood checks was given a bad value")
        is_open = not any(each.claim == Claim.ORIGIN for each in diagnosis.controls)
        if result.done and is_open and result.fails_by not in (None, "error"):
            self._rerun_without_training(found, diagnosis)
        claims.without_stand_ins(diagnosis, result.lacks, result.startup)
        trials, diagnosis.is_complete = len(result.outcomes) + bool(result.fails_by), result.done
        repro = self._check_repro(diagnosis) if keeps_repro else None
        return replace(claims.admitted(diagnosis), trials=trials, repro=repro, notes=self._notes)

    def diagnosis_so_far(self) -> Diagnosis | None:
        """The findings whose controls are in, while `diagnose` runs."""
        result = documents.load(TrialsResult, self._launcher.folder / exchange.RESULT)
        if result is None or result.fails_by is None:
            return None
        claims.without_stand_ins(result.diagnosis, result.lacks, result.startup)
        return replace(claims.admitted(result.diagnosis), notes=self._notes)

    def _rerun_without_training(self, found: ReplayResult, diagnosis: Diagnosis) -> None:
        """The control for a fault that is not in the recorded batch, so that no trial can vary it."""
        self._launcher.on_progress("rerunning the script with its start-up weights")
        plan, self._plan = self._plan, replace(self._plan, holds_weights=True)
        result = self._confirm_once(Method.RERUN, self._steps)
        again = verdict.judge(result, self._plan, self._recording)
        self._plan = plan
        fails = None  # it failed elsewhere, or did not get there
        if again and again.last_step == found.last_step:
            fails = True
        elif not again and (result.done or result.script_ended):
            fails = False
        claims.origin_from_rerun(diagnosis, None if result.have_weights_moved else fails, self._recording)

    def _check_repro(self, diagnosis: Diagnosis) -> str | None:
        script = self._launcher.folder / exchange.ATTACHMENTS / "repro.py"
        operand = diagnosis.failure.operand if diagnosis.failure else None
        if not operand or not script.exists() or not self._launcher.goes_on():
            return None
        self._launcher.on_progress("checking repro.py")
        for afresh in (False, True):  # a fork has the replay's stand-ins, which may be in its way
            if (seconds := self._seconds_left(self.time_limit)) <= 0:
                return None
            outcome = self._launcher.run_script(script, seconds, afresh=afresh)
            if outcome and outcome.ended_by != "exit":
                return None
            if outcome and outcome.exit_code and verdict.is_same_family(operand.family, self._family_in_output()):
                return "works"
        return "did not raise the error when it was tried"
