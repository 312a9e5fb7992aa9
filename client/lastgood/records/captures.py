"""What a relay reports of one rank's fault, and what `lastgood run` knows of the job's end."""

from dataclasses import dataclass
from typing import Literal

from lastgood.records.codec import omitted
from lastgood.records.drops import Drop
from lastgood.records.kinds import CameFrom, Exit, Family, NonFinite, Pool
from lastgood.records.memory import ModelBytes
from lastgood.records.places import Place
from lastgood.records.positions import Position
from lastgood.records.spikes import Spike


@dataclass(frozen=True)
class Abort:
    """A rank that torch's NCCL watchdog has ended, for a reason that may lie with another rank."""

    rank: int | None
    why: Literal["lost_peer", "timeout", "peer_memory"]


@dataclass(frozen=True)
class Finding:
    """What a log says about a failure.

    `is_assert` is true only for an assert on a device: its CPU twin has the family alone.
    `rank` is the global rank, and None unless the log names it; `process` is then the launcher's name
    for the writer, such as "local rank 1". `ops` are the ops that print this text, likeliest first.
    `traceback_trusted` is None where the log does not tell. `condition`, `kernel`, `source_file` and
    `error` come from the log, so pass them through `lastgood.system.text.printable` before showing them.
    """

    is_assert: bool = False
    family: Family = Family.NONE
    rank: int | None = None
    process: str | None = None
    condition: str | None = None
    kernel: str | None = None
    source_file: str | None = None
    ops: tuple[str, ...] = ()
    error: str | None = None
    traceback_trusted: bool | None = None
    meaning: str = ""
    check: str = ""
    memory: str | None = None  # which ran out: "gpu", "tpu", "host" or "shared"
    aborts: tuple[Abort, ...] = omitted(())
    was_cancelled: bool = omitted(False)  # the launcher or the scheduler tells of a signal from outside


@dataclass(kw_only=True)
class UnusedParameters:
    """The parameters that DDP waited for in vain."""

    names: list[str]
    are_all: bool
    step: int  # in which they got no gradient


@dataclass(kw_only=True)
class ErrorReport:
    """The exception that ended a script."""

    type: str = ""
    message: str = ""
    family: Family | None
    on_device: bool = False  # so the device may be unreadable, and the traceback late
    peer_lost: bool = False
    interrupted: bool = False
    compiled: bool = False
    by_policy: bool = False  # lastgood's own BadBatchError
    at_gate: bool = omitted(False)  # raised on all ranks, after the step's evidence was set aside
    before_forward: bool = False  # it came between a fetch and that batch's forward pass
    after_backward: bool = omitted(False)  # its step had been through a backward pass
    in_loader: bool = omitted(False)  # the dataset or the collate function raised it
    unused: UnusedParameters | None = omitted()
    pool: Pool | None = omitted()  # that ran out
    model: ModelBytes | None = omitted()  # in that pool
    place: Place | None = None
    traceback: str = ""


@dataclass(kw_only=True)
class Ending:
    how: Exit
    error: ErrorReport | None = omitted()
    signal: str | None = omitted()
    stack: str | None = omitted()
    time: float | None = omitted()
    out_of: Pool | None = omitted()  # the memory for want of which it crashed, or lost a loader worker


@dataclass(kw_only=True)
class Reporter:
    """The rank that a fault struck, and the fault's id."""

    id: str
    rank: int
    world_size: int
    local_ranks: int | None
    job: str
    attempt: str
    gpu_uuid: str | None
    run: str | None = None
    host: str | None = None
    restart: int | None = None
    replays: bool = True
    replays_beside_job: bool = omitted(False)
    other_gpus: list[str] | None = omitted()  # that it can see
    quarantine: str | None = omitted()  # the file that its blamed samples go to, if nothing keeps them out of a restart
    in_pool: bool = omitted(False)  # a process pool's worker, whose errors the script may catch


@dataclass(kw_only=True)
class _Report(Reporter):
    time: float
    step: int
    epoch: int | None
    captured: bool
    problem: str | None = omitted()  # why it was not captured
    samples: list[int] | None = omitted()  # the indices in the batches that it may have failed on


@dataclass(kw_only=True)
class NonFiniteReport(_Report):
    """The report of a step that was not finite, or that a guard has kept from asserting."""

    kind: Literal["non_finite"] = "non_finite"
    what: NonFinite | None
    bad_input: bool
    episode: int | None = None
    drop: Drop | None = omitted()
    error: ErrorReport | None = omitted()  # that the script was spared
    came_from: CameFrom | None = omitted()
    updates: int = omitted(0)  # optimizer steps before it, which a pipeline's stages count alike


@dataclass(kw_only=True)
class EndingReport(_Report):
    kind: Literal["ending"] = "ending"
    ending: Ending
    continues: str | None  # the non-finite fault that it follows from
    steps_begun: int
    position: Position | None = omitted()
    # From the rank's stderr, where that is a file and no `lastgood run` reads it.
    finding: Finding | None = omitted()
    output: str | None = omitted()


@dataclass(kw_only=True)
class StallReport(_Report):
    """The report of a rank that hangs in its data loader. Its step is the one that the batch was for."""

    kind: Literal["stall"] = "stall"


@dataclass(kw_only=True)
class SpikeReport(_Report):
    """The report of a loss that has stayed up. Its step is the onset."""

    kind: Literal["spike"] = "spike"
    spike: Spike


FaultReport = NonFiniteReport | EndingReport | StallReport | SpikeReport


@dataclass(kw_only=True)
class Capture:
    """What stands in a capture's manifest in place of an incident."""

    id: str
    report: FaultReport


@dataclass(kw_only=True)
class JobEnd:
    exit_code: int | None = None
    cancelled: bool = False
    finding: Finding | None = None  # what the job's output says
    output: str = ""
    restarted: bool = omitted(False)  # a later attempt followed, so the exit code and the cancellation are that one's
