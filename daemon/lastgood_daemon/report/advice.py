"""What to change, for the causes that the evidence shows. Each rule answers only if its own evidence is there."""

from lastgood.records.conclusions import BadOperand, FirstNonFinite
from lastgood.records.incidents import Incident
from lastgood.records.kinds import Cause, Exit, Family, Origin, Phase
from lastgood.records.positions import departure
from lastgood.records.steps import is_non_finite
from lastgood.system.text import plural, some
from lastgood_daemon.report import memory, spikes, words

_IGNORE_MARKERS = (255, -1, -100)


def _operand(incident: Incident, family: Family) -> BadOperand | None:
    operand = incident.failure.operand if incident.failure else None
    return operand if operand and operand.family == family else None


def _surveyed(incident: Incident, labels: BadOperand) -> tuple[list[float], str]:
    if not (survey := incident.evidence and incident.evidence.survey):
        return [], ""
    values = [value for value in survey.values if value != labels.ignore]
    return values, "the dataset" if survey.is_whole else f"the {survey.dataset} that holds the sample"


def _class_lists(incident: Incident, _labels: BadOperand, size: int) -> str | None:
    lists = incident.evidence.class_lists if incident.evidence else []
    own = next((entry for entry in lists if entry.failing), None)
    if own is None or len(own.classes) <= size:
        return None
    where = f" in {own.root}" if own.root else ""
    others = [entry.classes for entry in lists if entry.classes != own.classes]
    if hidden := [name for name in own.classes if name.startswith((".", "__"))]:
        why = "the other split lacks it" if others and hidden[0] not in others[0] else "it is no real class"
        return f"Remove the class folder {some(hidden, 5)}{where}: {why}, and it shifts the class numbers."
    extra = [name for name in own.classes if others and name not in others[0]]
    only_here = f" The other split lacks {some(extra, 5)}." if extra else ""
    return f"The dataset{where} has {len(own.classes)} classes, and the model predicts {size}.{only_here}"


def _interpolated(incident: Incident, _labels: BadOperand, _size: int) -> str | None:
    if (made_by := incident.made_by) and made_by.interpolation not in (None, "nearest"):
        where = words.at(made_by) or f" in {made_by.transform}"
        return f"Resize masks with nearest-neighbour interpolation: {made_by.interpolation}{where} blends their labels."
    return None


def _unignored(_incident: Incident, labels: BadOperand, size: int) -> str | None:
    if len(labels.values) != 1 or (value := labels.values[0]) not in _IGNORE_MARKERS or value == size:
        return None
    can_ignore = labels.ignore is not None
    how = f"pass ignore_index={value} (it is {labels.ignore} now)" if can_ignore else "mask those elements first"
    return f'If {value} means "no label", {how}; otherwise correct the label.'


def _one_based(incident: Incident, labels: BadOperand, size: int) -> str | None:
    values, owner = _surveyed(incident, labels)
    if len(values) > 1 and (values[0], values[-1]) == (1, size) and 2 * len(values) > size:
        return f"The labels of {owner} run from 1 to {size}. Subtract 1: the loss wants 0 to {size - 1}."
    return None


def _not_remapped(incident: Incident, labels: BadOperand, size: int) -> str | None:
    values, owner = _surveyed(incident, labels)
    if 1 < len(values) <= size and sum(value >= size for value in values) > 1:
        shown = words.ranges(values) if values[0] >= 0 else words.numbers(values)
        return f"The labels of {owner} are {shown}, and the head has {size} outputs. Map them to 0 to {size - 1}."
    return None


def _bad_labels(incident: Incident) -> str | None:
    """The first rule that answers is the most specific, and the others would mislead."""
    is_by_hand = incident.failure and incident.failure.op == "one_hot"  # a hand-written loss shows a bad index
    labels = _operand(incident, Family.INDEX_RANGE if is_by_hand else Family.CLASS_TARGET)
    if not labels or not labels.size:
        return None
    rules = (_class_lists, _interpolated, _one_based, _not_remapped, _unignored)
    return next(filter(None, (rule(incident, labels, labels.size) for rule in rules)), None)


def _small_table(incident: Incident) -> str | None:
    failure, ids = incident.failure, _operand(incident, Family.INDEX_RANGE)
    if not (failure and str(failure.op).startswith("embedding") and ids and ids.size) or min(ids.values or [-1]) < 0:
        return None
    table, size, largest = failure.module or "The embedding", ids.size, max(ids.values)
    if ids.counts_up:
        return f"{table} has {size} positions, and the input needs {largest + 1}. Truncate it, or enlarge the table."
    if not ids.is_from_batch:
        return (
            f"{table} has {size} rows, and the script computes the index {largest}. If that is a position, the table "
            "must hold the whole sequence, with all that is generated."
        )
    holds_tokens = table.endswith(("wte", "embed_tokens", "word_embeddings"))
    hint = " (after adding tokens, call resize_token_embeddings)" if holds_tokens else ""
    return f"{table} has {size} rows, and id {largest} needs {largest + 1}. Enlarge it{hint}, or map such ids into it."


def _probabilities(incident: Incident) -> str | None:
    if not (operand := _operand(incident, Family.PROBABILITY_RANGE)):
        return None
    if any(map(is_non_finite, operand.values)):
        return "The probabilities are NaN, which neither sigmoid nor clamp removes. Fix the first NaN."
    if operand.argument == "target":
        return "The targets must lie in [0, 1]. Scale or correct them; this loss ignores no value."
    return "The inputs leave [0, 1]. Bound them, or pass logits to binary_cross_entropy_with_logits."


def _zero_divisor(first: FirstNonFinite) -> str | None:
    op, at = str(first.op), words.at(first)
    if first.phase == Phase.BACKWARD:
        return (
            f"The gradient of sqrt is infinite at 0. Add a small epsilon under the root{at}." if op == "sqrt" else None
        )
    if first.phase == Phase.OPTIMIZER:
        remedy = (
            "Raise eps to 1e-4, or keep the trained weights in float32" if first.dtype == "float16" else "Raise eps"
        )
        return f"The optimizer{at} divides by zero: no eps that {first.dtype} can hold is in its divisor. {remedy}."
    if first.value == "nan":
        return f"{op}{at} divides 0 by 0, as when a mask selects nothing. Clamp the divisor, or leave out such samples."
    return f"{op}{at} divides by zero. Add a small epsilon to the divisor, or leave out such values."


def _first_non_finite(incident: Incident) -> str | None:
    if not (first := incident.first_non_finite):
        return None
    op, at, is_nan = str(first.op), words.at(first), first.value == "nan"
    match first.cause:
        case Cause.ZERO_DIVISOR:
            return _zero_divisor(first)
        case Cause.OVERFLOW:
            return f"{op}{at} overflows float16, which ends at 65504. Use bfloat16 or float32, or scale down."
        case Cause.ALL_IGNORED:
            return "Every target of the batch is ignored, so the mean loss is 0/0. Drop such samples."
        case Cause.ZERO_WEIGHTS:
            return "Every class in the batch has a weight of 0, so the mean loss is 0/0. Give them a small weight."
        case Cause.EMPTY_MEAN:
            return f"{op}{at} takes a mean over no elements, which is NaN. Skip this term when its selection is empty."
        case Cause.TOO_FEW_FRAMES:
            return (
                f"The CTC loss{at} has fewer frames than a sample's labels need: one each, and one between repeats. "
                "Drop such samples, downsample less, or pass zero_infinity=True."
            )
    if first.masked_at and first.phase in (Phase.BATCH, Phase.DATASET):
        return (
            f"The NaN in {first.field} is masked too late: it is multiplied by 0{words.at(first.masked_at)}, which "
            "gives NaN. Select the valid elements before the loss, or call nan_to_num on it first."
        )
    if first.from_infinite_mask and "softmax" in op:
        return f"Every entry of a row is masked with -inf before the softmax{at}. Leave one entry unmasked."
    lowest = incident.made_by.before.min if incident.made_by else None
    if lowest is None:
        lowest = first.inputs[0][0] if first.inputs and first.inputs[0] else 0
    if op in ("pow", "pow_", "power", "sqrt", "log") and is_nan and first.phase != Phase.BACKWARD and lowest < 0:
        return f"{op}{at} gets a negative value ({words.number(lowest)}). Clamp it, or change the order."
    return None


def _spread(incident: Incident) -> str | None:
    operand = _operand(incident, Family.SAMPLING_PROBABILITY)
    if operand and operand.argument in ("scale", "std") and operand.values and operand.values[0] <= 0:
        lowest = words.number(operand.values[0])
        return f"A standard deviation is {lowest}. Learn its logarithm, or pass it through softplus and add a floor."
    return None


def _short_batch(incident: Incident) -> str | None:
    if not (short := incident.short_batch):
        return None
    size = plural(short.size, "sample")
    if short.is_remainder:
        return f"The loader's last batch has only {size}. Pass drop_last=True to the DataLoader."
    return f"This batch has only {size}. Leave out such batches, or make the code handle them."


def _lack_of_memory(incident: Incident) -> str | None:
    if known := memory.advice(incident):
        return known
    if incident.ending and incident.ending.how == Exit.OUT_OF_MEMORY and incident.origin != Origin.DATA:
        return "The kernel killed the rank for want of host memory. Use fewer loader workers, or ask for more memory."
    return None


def _left_the_pattern(incident: Incident) -> str | None:
    if incident.recovered or not (left := departure(incident.positions or [])):
        return None
    who, has = words.ranks(left.ranks).capitalize(), "has" if len(left.ranks) == 1 else "have"
    return {
        "fewer_batches": (
            f"The ranks have different numbers of batches: {left.own} against {left.others}. Give each the same "
            "number, for example by stopping all at the smallest, or run DDP's loop under `model.join()`."
        ),
        "fewer_backwards": (
            f"{who} {has} left out a backward pass: {left.own} against {left.others}, for no fewer batches. Skip a "
            "batch on all ranks or on none, or run backward on a loss that is multiplied by 0."
        ),
        "lone_forward": (
            f"{who} {has} called the DDP wrapper without the others, and its forward pass broadcasts the model's "
            "buffers. Call `model.module` there, or make that call on all ranks."
        ),
        "lone_collective": f"{who} {has} begun a collective that the others have not. Call it on all ranks.",
    }[left.how]


def _unused_parameters(incident: Incident) -> str | None:
    if incident.family != Family.UNUSED_PARAMETERS:
        return None
    return (
        "If a step may leave parameters out, pass find_unused_parameters=True to DDP. If they are never trained, set "
        "requires_grad=False on them before wrapping the model."
    )


def advise(incident: Incident) -> list[str]:
    if incident.origin == Origin.HARDWARE:
        return [f"Drain {incident.host} and have its GPU checked; then restart the job elsewhere."]
    of_data = (_bad_labels, _small_table, _first_non_finite, _probabilities, _spread, _short_batch)
    return [
        text
        for rule in (*of_data, _lack_of_memory, _left_the_pattern, _unused_parameters, spikes.advice)
        if (text := rule(incident))
    ]
