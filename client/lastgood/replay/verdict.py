"""What the confirming processes showed, as a verdict with its controls. Pure functions of their results."""

import re
from dataclasses import replace

from lastgood.records.captures import ErrorReport
from lastgood.records.conclusions import Control, Diagnosis, ReplayResult
from lastgood.records.kinds import Claim, Family, Method, Verdict
from lastgood.records.memory import Leak, Shortage
from lastgood.records.recording import Recording
from lastgood.records.replays import ConfirmPlan, ConfirmResult
from lastgood.replay import claims

# The job's own error does not say which fault it was.
_UNNAMED = (Family.UNKNOWN_ASSERT, Family.DEVICE_ERROR, Family.CRASH, Family.HARDWARE)
DEATH = "Signal"  # the type of the error that stands for a replay's fatal signal
AVERTED = "Violation"  # the same for an op that the debugger has stopped before
_NUMBER = re.compile(r"-?\d+")


def is_same_family(jobs: Family | None, replays: Family | None) -> bool:
    if replays is None:
        return False
    if jobs is None or jobs in _UNNAMED:
        return replays != Family.NON_FINITE and (jobs != Family.UNKNOWN_ASSERT or replays.is_assert)
    return jobs == replays or (replays == Family.UNKNOWN_ASSERT and jobs.is_assert)


def _line(error: ErrorReport) -> str | None:
    return error.place.short if error.place else None


def _other_error(plan: ConfirmPlan, error: ErrorReport) -> str | None:
    """How the replay's error is not the job's."""
    if not is_same_family(plan.family, error.family):
        return f"the replay's error is {error.family or error.type}, and the job's was {plan.family}"
    if plan.family == Family.CRASH and plan.signal:
        # NCCL's watchdog aborts a rank whose kernel has asserted.
        is_assert = plan.signal.startswith("Abort") and error.family and error.family.is_assert
        is_same = is_assert or error.type == DEATH
        return None if is_same else f"the job died of a signal ({plan.signal}), and the replay did not"
    jobs = None if plan.family == Family.OUT_OF_MEMORY else plan.error  # which allocation fails is a matter of chance
    if jobs is None or any(each.on_device or each.by_policy or each.compiled for each in (jobs, error)):
        return None  # such an error gives no value, and its line may be a later one
    if error.type not in (jobs.type, AVERTED):
        return f"the replay raised {error.type}, and the job {jobs.type}"
    values = [_NUMBER.findall(each.message.partition("\n")[0])[:1] for each in (error, jobs)]
    if jobs.family and jobs.family.is_assert and error.type != AVERTED and all(values) and values[0] != values[1]:
        return f"the replay failed on the value {values[0][0]}, and the job on {values[1][0]}"
    if plan.is_jobs_code and _line(error) and _line(jobs) and _line(error) != _line(jobs):
        return f"the replay failed at {_line(error)}, and the job at {_line(jobs)}"
    return None


def _other_step(found: ReplayResult, plan: ConfirmPlan, recording: Recording) -> str | None:
    """Whether another step failed than in the job. Code after a step's end counts as that step's."""
    assert found.step is not None and found.last_step is not None
    if plan.method == Method.RERUN and recording.steps:
        first, last = recording.steps[0].step, recording.steps[-1].step
        if not first <= found.last_step <= last:
            return f"the rerun failed in step {found.last_step}, and the job between steps {first} and {last}"
    # Only an error on the host, or a device that was followed, tells which steps were really finished.
    is_vouched = recording.device.type != "cpu" or not (plan.error and plan.error.on_device)
    good = [step.step for step in recording.steps if step.good and step.step > found.last_step]
    if found.error and good and is_vouched:
        return f"the replay failed in step {found.last_step}, and the job went on to finish step {good[-1]}"
    return None


def _first_failure(result: ConfirmResult, jobs_family: Family | None) -> ReplayResult | None:
    error, step = None if result.error_step is None else result.error, result.non_finite_step
    found = ReplayResult(verdict=Verdict.DIFFERENT_FAILURE)
    if step is not None and (jobs_family == Family.NON_FINITE or error is None or not error.family):
        return replace(found, family=Family.NON_FINITE, step=step, last_step=step, by_non_finite=True)
    if error is None:
        return None
    found.step, found.last_step = result.error_step if step is None else step, result.error_step
    return replace(found, family=error.family, by_non_finite=step not in (None, result.error_step), error=error)


def judge(result: ConfirmResult, plan: ConfirmPlan, recording: Recording) -> ReplayResult | None:
    """The verdict, family and steps of a failure in a recorded step; None if there was none."""
    if (found := _first_failure(result, plan.family)) is None:
        return None
    if found.error:
        other = _other_error(plan, found.error)
    else:
        other = None if plan.family == Family.NON_FINITE else "the replay went non-finite, and raised no error"
    found.stray = result.stray is not None
    found.reason = _stray(result) or other or _other_step(found, plan, recording)
    found.verdict = Verdict.DIFFERENT_FAILURE if found.reason else Verdict.REPRODUCED
    seen = found.reason or f"step {found.last_step} fails in the job's way"
    found.controls = [faithfulness(result), Control(claim=Claim.REPRODUCED, holds=not found.reason, seen=seen)]
    return found


def of_leak(leak: Leak | None, shortage: Shortage, method: Method) -> ReplayResult:
    """The verdict of a replay that has repeated a good batch. Its own growth is the fault that it reproduces."""
    if leak is None:
        reason = "a good batch was repeated, and no variable of the script grew as the job's memory did"
        return ReplayResult(verdict=Verdict.NOT_REPRODUCED, method=method, reason=reason)
    control = Control(claim=Claim.LEAK, holds=True, seen=f"{leak.holder} keeps more after each step on a good batch")
    found = Diagnosis(leak=leak, controls=[control], is_complete=True)
    found.unknown = [] if leak.place else ["the line that keeps it"]
    step, family, found = shortage.step, Family.OUT_OF_MEMORY, claims.admitted(found)
    return ReplayResult(
        verdict=Verdict.REPRODUCED, method=method, family=family, step=step, last_step=step, diagnosis=found
    )


def is_jobs_fault(found: ReplayResult) -> bool:
    """Whether findings about this failure are about the job. A NaN is only reported from a step that it had too."""
    is_its_nan = found.family == Family.NON_FINITE and not found.stray and found.method != Method.RERUN
    return found.verdict == Verdict.REPRODUCED or is_its_nan


def _stray(result: ConfirmResult) -> str | None:
    if not result.stray:
        return None
    return f"step {result.stray[0]} was finite in the job, but its {result.stray[1]} is not in the replay"


def differences(result: ConfirmResult) -> list[str]:
    found = [
        f"the loss of step {loss.step} was {loss.recorded:.6g} in the job and {loss.replayed:.6g} in the replay"
        for loss in result.losses
        if not loss.same
    ][-1:]
    return [*found, *filter(None, [_stray(result)])]


def faithfulness(result: ConfirmResult) -> Control:
    different = differences(result)
    same = f"no step that was good in the job fails, and {len(result.losses)} losses could be compared and are equal"
    return Control(claim=Claim.FAITHFUL, holds=not different, seen="; ".join(different) or same)
