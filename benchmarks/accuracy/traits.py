"""The ways in which the jobs differ, and a seeded choice of jobs in which every two traits meet."""

import itertools
import random
from collections.abc import Iterator

Traits = dict[str, str]
Pair = tuple[tuple[str, str], tuple[str, str]]

HANGS = ("skipped_backward", "lone_validation", "uneven_ranks")
AXES = {
    "fault": (
        *("none", "label", "shifted_label", "mosaic_label", "token", "probability", "stored_nan", "transform_nan"),
        *("negative_log", "sqrt_gradient", "divergence", "optimizer", "every_batch"),
        *(
            "unreadable",
            "odd_shape",
            "host_check",
            "negative_scale",
            "short_batch",
            "ordinary_bug",
            "endless_sample",
            *HANGS,
        ),
    ),
    "data": ("indexed", "stream", "boxes", "zipped", "rebatched"),
    "order": ("seeded", "unseeded"),
    "augment": ("none", "global", "own"),
    "workers": ("0", "2"),
    "branch": ("always", "warmup", "third"),
    "resume": ("never", "epoch", "batch"),
    "accumulate": ("1", "3"),
    "precision": ("float32", "bfloat16", "scaler"),
    "optimizers": ("1", "2"),
    "ema": ("no", "yes"),
    "large": ("no", "yes"),
    "forbidden": ("no", "yes"),
    "edited": ("no", "yes"),
    "skipped_nan": ("no", "yes"),
    "sweep": ("no", "yes"),
    "peek": ("no", "yes"),
    "ranks": ("1", "2"),
    "pool": ("no", "yes"),
    "device": ("native", "late", "abort"),
}
_NEVER_TOGETHER = {
    (("fault", "none"), ("skipped_nan", "yes")),  # a NaN loss is an incident
    (("fault", "sqrt_gradient"), ("precision", "scaler")),  # the scaler skips the step, so nothing goes wrong
    (("ranks", "2"), ("pool", "yes")),
    *((("fault", hang), alone) for hang in HANGS for alone in (("ranks", "1"), ("pool", "yes"))),
}
_CANDIDATES = 30


def pairs_of(traits: Traits) -> set[Pair]:
    return set(itertools.combinations(traits.items(), 2))


def all_pairs() -> set[Pair]:
    settings = [(axis, value) for axis, values in AXES.items() for value in values]
    return {pair for pair in itertools.combinations(settings, 2) if pair[0][0] != pair[1][0]} - _NEVER_TOGETHER


def choose(seed: int) -> Iterator[Traits]:
    """The faults take turns. Of some random jobs with that fault, the one that adds most new pairs is taken."""
    draw, unmet = random.Random(seed), all_pairs()
    while True:
        for fault in draw.sample(AXES["fault"], len(AXES["fault"])):
            jobs = (
                {axis: draw.choice(values) for axis, values in AXES.items()} | {"fault": fault}
                for _ in itertools.count()
            )
            possible = itertools.islice((job for job in jobs if not pairs_of(job) & _NEVER_TOGETHER), _CANDIDATES)
            best = max(possible, key=lambda job: len(pairs_of(job) & unmet))
            unmet -= pairs_of(best)
            yield best
