"""What `--on-fault skip` or `stop` protects with this torch and in this job, and what it has left out, in words."""

from typing import NamedTuple

import torch

from lastgood.guards import kernels
from lastgood.guards.agreement import Peers, place_in_job
from lastgood.system.text import plural

_NO_GUARDS = f"device-side asserts beyond the limits of a batch, since torch {torch.__version__} has no get_kernel"


def missing_with_this_torch() -> str | None:
    return None if kernels.are_available() else _NO_GUARDS


def describe(policy: str, peers: Peers | None, *, has_loader: bool, has_optimizer: bool, sees_model: bool) -> str:
    """Says what the policy covers in this job. `peers` is None if no optimizer step has come to the gate."""
    covered, missing = [], list(filter(None, [missing_with_this_torch()]))
    if kernels.are_available():
        covered.append("device-side asserts")
    if peers is None:
        missing.append("the weights, since no optimizer step was seen")
    else:
        covered.append("NaN in the loss or gradients")
    if peers and not has_optimizer:
        missing.append("an update that is compiled or made by hand: it only gets zeros for gradients")
    if peers and policy == "skip" and place_in_job()[1] > (peers.size if peers.can_be_asked else 1):
        missing.append("ranks outside DDP and FSDP, so a fault that they cannot see stops the job")
    if not sees_model:
        missing.append("buffers such as BatchNorm's, since the model is called inside compiled code")
    if policy == "skip" and has_loader:
        covered.append("samples that do not load")
    elif policy == "skip":
        missing.append("errors while loading, since no DataLoader with indices is used")
    text = f"--on-fault {policy} covers {', '.join(covered) or 'nothing'}"
    return f"{text}. It does not cover {'; '.join(missing)}" if missing else text


def bypassed(policy: str, how: str) -> str:
    return (
        f"--on-fault {policy} cannot hold back an update, since {how}. "
        "It does not cover device-side asserts or NaN: the job meets them as it would without lastgood"
    )


class Counts(NamedTuple):
    samples: int  # different ones
    skips: int
    quarantined: int
    updates: int


def summary(counts: Counts, rank: int, world_size: int) -> str:
    again = f" ({counts.skips} times in all)" if counts.skips > counts.samples else ""
    parts = {
        f"skipped {plural(counts.samples, 'sample')}{again}": counts.samples,
        f"left out {plural(counts.quarantined, 'quarantined sample')}": counts.quarantined,
        f"dropped {plural(counts.updates, 'update')}": counts.updates,
    }
    return f"{'this run' if world_size == 1 else f'rank {rank}'} {', '.join(filter(parts.get, parts))}"
