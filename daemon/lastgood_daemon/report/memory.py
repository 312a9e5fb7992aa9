"""A report's lines and advice for a job that ran out of memory."""

from collections.abc import Iterator

from lastgood.records.incidents import Incident
from lastgood.records.kinds import Origin, Pool, Verdict
from lastgood.records.memory import Growth, Leak, LongSample, Shortage
from lastgood.system.text import plural, size_text, some
from lastgood_daemon.report import words

_SHOWN = 4


def _rate(growth: Growth) -> str:
    return f"{size_text(growth.per_step)} a step"


def _growth(growth: Growth) -> str:
    after = f" after optimizer step {growth.updates}" * bool(growth.updates)
    return (
        f"{f'in the evaluation{after}, ' * growth.in_evaluation}the use between steps rose by {_rate(growth)}, from "
        f"{size_text(growth.first)} at step {growth.from_step} to {size_text(growth.last)} at step {growth.to_step}"
    )


def _leak(leak: Leak) -> str:
    kept = [size_text(leak.size)] * bool(leak.size) + [plural(leak.nodes, "autograd node")] * bool(leak.nodes)
    code = f": {leak.place.code}" if leak.place and leak.place.code and not leak.place.inner else ""
    return f"{leak.holder} keeps {' and '.join(kept)} more after each step{words.at_and_inside(leak.place)}{code}"


def _length(long: LongSample) -> str:
    size = f"{long.length} characters" if long.is_text else f"length {long.length} in dimension {long.side}"
    fits = f"; the batch fits with it cut to {long.fits}" if long.fits else ""
    return f"{long.path} has {size}, where {long.usual} is usual{fits}"


def _never_fitted(incident: Incident, memory: Shortage) -> bool:
    return incident.no_batch_fits and memory.is_early and not (memory.others or memory.unused or memory.growth)


def rows(incident: Incident) -> Iterator[tuple[str, str]]:
    if not (memory := incident.memory):
        return
    asked = f"; it then asked for {size_text(memory.requested)} at once" if memory.requested else ""
    used = f"{size_text(memory.level)} of {size_text(memory.limit)}"
    if not memory.workers:
        yield "memory", f"{memory.pool.noun}: the rank used {used} as the step began{asked}"
    if memory.growth:
        yield "growth", _growth(memory.growth)
    if incident.leak:
        yield "leak", _leak(incident.leak)
    if memory.workers:
        rises = [f"worker {each.worker} by {_rate(each.growth)}" for each in memory.workers]
        total = size_text(sum(each.growth.total for each in memory.workers))
        yield "workers", f"the loader's workers grew by {total}: {some(rises, _SHOWN)}"
    if memory.others:
        holders = [f"process {other.pid} holds {size_text(other.used)}" for other in memory.others]
        yield "others", f"{some(holders, _SHOWN)} of this GPU"
    if memory.unused:
        yield "fragments", f"torch had {size_text(memory.unused)} reserved and free, but not in one piece"
    if (model := memory.model) and _never_fitted(incident, memory):
        rest = size_text(max(0, memory.limit - model.weights - model.gradients - model.optimizer))
        parts = f"weights {size_text(model.weights)}, gradients {size_text(model.gradients)}"
        left = "activations" if memory.pool == Pool.GPU else "activations and the rest of the process"
        yield "parts", f"{parts}, optimizer state {size_text(model.optimizer)} so far; {left} need over {rest}"
    elif incident.no_batch_fits:
        yield "batch", f"a good batch does not fit either, in the {size_text(memory.room)} that this step had"
    if memory.spool:
        yield "spool", f"lastgood's own files took {size_text(memory.spool)} of that memory; --spool-budget limits them"


def length_rows(incident: Incident) -> Iterator[tuple[str, str]]:
    if incident.long_sample:
        yield "size", _length(incident.long_sample)


def _against_leak(leak: Leak, growth: Growth) -> str:
    if leak.nodes:
        evaluation = ", and evaluate under torch.no_grad()" * growth.in_evaluation
        return f"{leak.holder} holds tensors with their autograd graphs. Keep their .item() or .detach(){evaluation}."
    if growth.in_evaluation and leak.place and leak.place.inner and leak.place.inner.package == "transformers":
        return "The Trainer joins all logits for compute_metrics. Reduce them with preprocess_logits_for_metrics."
    return f"{leak.holder} holds a result of every step. Reduce each to the numbers that you need before you keep it."


def advice(incident: Incident) -> str | None:
    if not (memory := incident.memory):
        return None
    if incident.leak and memory.growth:
        return _against_leak(incident.leak, memory.growth)
    if incident.origin == Origin.DATA:
        long = incident.long_sample
        return f"Truncate samples to {long.fits}, or leave out the longer ones." if long and long.fits else None
    if memory.workers:
        return (
            "Look for a cache in the dataset, of which each worker fills its own. Python lists and dicts are also "
            "copied into each worker as it reads them: keep such data in arrays. Fewer workers buy time."
        )
    if memory.others:
        return "Stop the other process, or give this rank a GPU of its own."
    if memory.unused and incident.verdict != Verdict.PENDING:
        return "Enough was free, but it was fragmented. Try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
    if _never_fitted(incident, memory):
        if memory.model and 2 * sum(vars(memory.model).values()) > memory.room:
            return "The model's own state takes most of the memory. Shard it, or use a smaller model or optimizer."
        return "No batch that was tried fits. Use a smaller one with gradient accumulation, or checkpoint activations."
    return None
