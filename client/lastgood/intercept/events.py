"""What a script does, as its listener hears of it. Most events have no answer; the others say what theirs is.

The public API sends some, so this module imports nothing heavy.
"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module
    from torch.optim import Optimizer

    from lastgood.batches.sources import Envelope, Pass

Start = Callable[[], Iterator[Any]]  # starts a loader's real iterator


class Listener(Protocol):
    def handle(self, event: "Event") -> Any: ...

    def broke(self, error: Exception) -> None:
        """`handle` raised this, and will hear of nothing more but how the process ends."""


class Replacement(NamedTuple):
    """An answer: the script is to get this instead."""

    value: Any


class Opened(NamedTuple):
    """The answer to PassOpening."""

    pass_: "Pass"
    in_workers: Listener | None = None  # it is pickled for workers that are spawned
    supply: Callable[[Start], Iterator[tuple[Any, Any]]] | None = None  # batches and payloads, in place of the loader's


class PassOpening(NamedTuple):
    loader: Any
    held: bool  # by a wrapper that fetches ahead, and will send HandedOver


class PassStarted(NamedTuple):
    pass_: "Pass"
    iterator: Any


class IndicesDrawn(NamedTuple):
    """Only for a pass that `edits_indices`. It may be answered with a Replacement."""

    pass_: "Pass"
    indices: Any


class FetchStarting(NamedTuple):
    pass_: "Pass"


class Fetched(NamedTuple):
    """It may be answered with a Replacement."""

    pass_: "Pass"
    batch: Any
    indices: Any
    envelope: "Envelope | None" = None


class FetchFailed(NamedTuple):
    """In place of Fetched. The script may yet catch the error. It may be answered with a Replacement."""

    pass_: "Pass"
    error: Exception
    indices: Any
    envelope: "Envelope | None" = None


class Supplied(NamedTuple):
    """In place of Fetched, for a pass that the listener supplies."""

    pass_: "Pass"
    batch: Any
    payload: Any


class HandedOver(NamedTuple):
    pass_: "Pass"
    batch: Any


class PassEnded(NamedTuple):
    pass_: "Pass"


class WorkerFetching(NamedTuple):
    """In a loader worker, before the batch is put in the envelope, and after."""

    envelope: "Envelope"
    is_done: bool


class ForwardStarting(NamedTuple):
    """Of a module that the script calls itself. It may be answered with a Replacement: {"args": ..., "kwargs": ...}."""

    module: "Module"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class ForwardDone(NamedTuple):
    """Only where the output may be or hold a loss."""

    module: "Module"
    output: Any


class ForwardFailed(NamedTuple):
    """It may be answered with a Replacement: the arguments and keyword arguments to call the module with instead."""

    module: "Module"
    error: Exception
    is_inside_ddp: bool


class DistributionRefused(NamedTuple):
    """Its parameters. Any Replacement lets the script have it all the same."""

    distribution: Any


class LossScaled(NamedTuple):
    scaler: Any
    loss: Any


class BackwardStarting(NamedTuple):
    root: Any
    gradients: Any = None  # of the root, where it is no loss


class BackwardDone(NamedTuple):
    pass


class OptimizerCreated(NamedTuple):
    optimizer: "Optimizer"


class OptimizerStepping(NamedTuple):
    """With a closure the gradients are yet to come, and it may be answered with a Replacement for the closure."""

    optimizer: "Optimizer"
    closure: Callable[[], Any] | None = None


class ScalerStepping(NamedTuple):
    """Any Replacement leaves the step out."""

    scaler: Any
    optimizer: "Optimizer"


class ScalerUpdating(NamedTuple):
    """It may be answered with a Replacement: the new scale."""

    scaler: Any


class OptimizerStepped(NamedTuple):
    optimizer: "Optimizer"


class OptimizerInBackward(NamedTuple):
    """An optimizer steps from a hook of the backward pass."""


StepPart = Literal["forward", "backward", "update"]


class GraphCapturing(NamedTuple):
    """In place of that part's own events, since it is being captured and does not run."""

    part: StepPart


class GraphCaptured(NamedTuple):
    pass


class ThreadChanged(NamedTuple):
    pass


class OtherThreadTrains(NamedTuple):
    """Sent on that thread, before its first backward pass."""

    watched: str


class GivingUp(NamedTuple):
    """The script has raised, or asks for a failing exit."""

    error: BaseException | None


class Failed(NamedTuple):
    """This exception ends the script. It may be sent twice."""

    error: BaseException


class Exiting(NamedTuple):
    pass


class CellEnded(NamedTuple):
    """In IPython, which catches a cell's error and goes on. Each cell is watched like a script of its own."""

    error: BaseException | None


class StepMarked(NamedTuple):
    """It may be answered with a Replacement."""

    batch: Any
    indices: Any


class SamplesNamed(NamedTuple):
    dataset: object
    namer: Callable[[int], str]


class EpochSet(NamedTuple):
    epoch: int


class Tracked(NamedTuple):
    name: str
    tensor: "Tensor"


class Checked(NamedTuple):
    condition: "Tensor | bool"
    message: str


class LimitDeclared(NamedTuple):
    field: str | int
    low: float | None
    high: float | None
    ignore: float | None


FetchEvent = IndicesDrawn | FetchStarting | Fetched | FetchFailed | Supplied | HandedOver
LoaderEvent = PassOpening | PassStarted | FetchEvent | PassEnded
ForwardEvent = ForwardStarting | ForwardDone | ForwardFailed | DistributionRefused
ModelEvent = ForwardEvent | LossScaled | BackwardStarting | BackwardDone | GraphCapturing | GraphCaptured
OptimizerEvent = OptimizerCreated | OptimizerStepping | OptimizerStepped | OptimizerInBackward
UpdateEvent = OptimizerEvent | ScalerStepping | ScalerUpdating
ExitEvent = GivingUp | Failed | Exiting | CellEnded
ScriptCall = StepMarked | SamplesNamed | EpochSet | Tracked | Checked | LimitDeclared
OtherEvent = ThreadChanged | OtherThreadTrains | WorkerFetching
Event = LoaderEvent | ModelEvent | UpdateEvent | ExitEvent | ScriptCall | OtherEvent


def _ignore(_call: ScriptCall) -> Replacement | None:
    return None


send_script_call: Callable[[ScriptCall], Replacement | None] = _ignore  # until the patches are installed
