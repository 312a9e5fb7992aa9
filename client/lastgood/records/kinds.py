"""The fixed vocabularies. Each member is also its own text, in JSON, labels and reports."""

from enum import Enum


class Word(str, Enum):
    def __str__(self) -> str:
        return self.value


class Family(Word):
    """The kinds of failure that lastgood tells apart."""

    meaning: str
    is_assert: bool  # a kernel rejects its inputs
    is_replayed: bool  # running one step again can show it

    def __new__(cls, name: str, meaning: str = "", traits: str = "") -> "Family":
        family = str.__new__(cls, name)
        family._value_, family.meaning = name, meaning
        family.is_assert, family.is_replayed = traits == "assert", traits in ("assert", "replayed")
        return family

    CLASS_TARGET = "class_target", "A class label lies outside the classes that the model predicts.", "assert"
    PROBABILITY_RANGE = "probability_range", "A value used as a probability is NaN or outside [0, 1].", "assert"
    INDEX_RANGE = "index_range", "An index lies outside the table or dimension that it indexes.", "assert"
    SAMPLING_PROBABILITY = (
        "sampling_probability",
        "A distribution to sample from has NaN, infinite or negative parameters, or no mass.",
        "assert",
    )
    OTHER_ASSERT = "other_assert", "A kernel rejected its inputs.", "assert"
    UNKNOWN_ASSERT = "unknown_assert", "A kernel rejected its inputs, and its condition was not printed.", "assert"
    NON_FINITE = "non_finite", "A loss, gradient or weight became NaN or infinite, and no op objected.", "replayed"
    LOSS_SPIKE = "loss_spike", "A finite loss rose and stayed up.", "replayed"
    ILLEGAL_ACCESS = (
        "illegal_access",
        "A kernel used an address that it does not own or that is misaligned.",
        "replayed",
    )
    OUT_OF_MEMORY = "out_of_memory", "An allocation did not fit in memory.", "replayed"
    COLLECTIVE_TIMEOUT = "collective_timeout", "A rank gave up waiting for its peers in a collective."
    HARDWARE = "hardware", "The GPU or its interconnect reported a fault.", "replayed"
    DEVICE_ERROR = "device_error", "A kernel failed to run, met an illegal instruction or ran out of time.", "replayed"
    STALL = "stall", "A rank is alive but has stopped finishing steps."
    KILLED = "killed", "A rank was killed from outside, for example by the kernel's out-of-memory killer."
    CRASH = "crash", "A rank ended abnormally, for example with a segmentation fault.", "replayed"
    HOST_ERROR = "host_error", "The dataset, the collate function or the model raised an exception.", "replayed"
    PEER_LOST = "peer_lost", "These ranks lost their connection to a peer that had ended."
    UNUSED_PARAMETERS = "unused_parameters", "DDP waits for a gradient of every parameter, and some got none."
    SETUP = "setup", "The installed PyTorch, its libraries and the GPU's driver do not fit together."  # only in logs
    WRITE_FAILED = "write_failed", "A checkpoint or another file could not be written."  # only in logs
    NONE = "none", "The log shows no device-side assert and no other failure that lastgood knows."

    @classmethod
    def _missing_(cls, value: object) -> "Family":
        """A later release's family keeps its name, so that its bundles and reports still open. It is no member."""
        family = str.__new__(cls, value)
        family._name_ = family._value_ = str(value)
        family.meaning, family.is_assert, family.is_replayed = "", False, False
        return family


FAULT_FAMILIES = tuple(family for family in Family if family not in (Family.SETUP, Family.WRITE_FAILED, Family.NONE))


class Verdict(Word):
    PENDING = "pending"
    REPRODUCED = "reproduced"
    NOT_REPRODUCED = "not_reproduced"
    DIFFERENT_FAILURE = "different_failure"
    NOT_REPLAYED = "not_replayed"


class Origin(Word):
    DATA = "data"
    MODEL = "model"
    HARDWARE = "hardware"
    UNKNOWN = "unknown"


class Role(Word):
    """A node's part in a job's failure, the gravest first."""

    CULPRIT = "culprit"
    SUSPECT = "suspect"
    VICTIM = "victim"


class Exit(Word):
    """How a rank ended."""

    ERROR = "error"
    FATAL_SIGNAL = "fatal_signal"
    KILLED = "killed"
    OUT_OF_MEMORY = "out_of_memory"
    TERMINATED = "terminated"
    INTERRUPTED = "interrupted"
    EXITED = "exited"


class Pool(Word):
    """A memory that can run out."""

    GPU = "gpu"  # as torch's allocator counts it
    PROCESS = "process"  # on the host, under the rank's own limit, such as `ulimit -v`
    HOST = "host"  # the rank's, against what its node or container can still give
    WORKERS = "workers"  # its loader workers', likewise
    CONTAINER = "container"  # all that its cgroup holds, without cached files

    @property
    def noun(self) -> str:
        others = {"workers": "host memory through its loader workers", "container": "its container's memory"}
        return "GPU memory" if self is Pool.GPU else others.get(self, "host memory")


class NonFinite(Word):
    """What shows that a step is not finite."""

    LOSS = "loss"
    GRADIENT = "gradient"
    OVERFLOW = "overflow"  # GradScaler skips every step
    WEIGHTS = "weights"  # only a replay looks at them
    OUTPUT = "output"  # and at what a rank sends to another


class CameFrom(Word):
    """Whose a rank's first non-finite value was, by what it sent and received."""

    OWN = "own"  # it was there before any value from another rank
    PEER = "peer"  # it arrived from another rank
    MIXED = "mixed"  # the rank had computed with other ranks' values, so it may be either


class Phase(Word):
    """Where in a step a value arose."""

    BATCH = "batch"  # it was there as the batch left its loader
    DATASET = "dataset"
    FORWARD = "forward"
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"


class SourceKind(Word):
    """Where batches come from."""

    LOADER = "loader"
    INPUTS = "inputs"  # the model's own arguments
    MARKED = "marked"  # `lastgood.step`


class Method(Word):
    """How a replay gets to the recorded steps."""

    BY_PASSES = "passes"  # each earlier pass yields one good batch
    DIRECT = "direct"  # the recorded steps come in their loader's first pass
    FULL = "full"  # only in the bundles of earlier releases
    BY_STEPS = "steps"  # earlier passes run to their full length, so that step counters come out right
    RERUN = "rerun"  # nothing is fed: the script runs from its start


class Claim(Word):
    """A kind of statement that a report makes only with a control."""

    FAITHFUL = "faithful"
    REPRODUCED = "reproduced"
    BATCH = "batch"  # an exception comes with this batch, and not with a good one
    ORIGIN = "origin"
    SAMPLE = "sample"
    BLAME = "blame"  # the sample is bad in itself, and not through what was drawn with it
    NAME = "name"  # which file or record a sample's index stands for
    MADE_BY = "made_by"
    LEAK = "leak"  # a good batch, repeated, leaves more alive each time
    FIXED = "fixed"


class Cause(Word):
    """Why an op made a NaN or an infinity of finite values, where its operands show it."""

    ZERO_DIVISOR = "zero_divisor"
    OVERFLOW = "overflow"  # the result is finite in a wider type
    ALL_IGNORED = "all_ignored"  # a mean over no targets
    ZERO_WEIGHTS = "zero_weights"  # a mean over targets whose classes all weigh nothing
    EMPTY_MEAN = "empty_mean"  # a mean over no elements
    TOO_FEW_FRAMES = "too_few_frames"  # for CTC to spell out its labels
