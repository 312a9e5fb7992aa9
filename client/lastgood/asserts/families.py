"""The kinds of failure that lastgood tells apart."""

CLASS_TARGET = "class_target"
PROBABILITY_RANGE = "probability_range"
INDEX_RANGE = "index_range"
SAMPLING_PROBABILITY = "sampling_probability"
OTHER_ASSERT = "other_assert"
UNKNOWN_ASSERT = "unknown_assert"
NON_FINITE = "non_finite"
ILLEGAL_ACCESS = "illegal_access"
OUT_OF_MEMORY = "out_of_memory"
COLLECTIVE_TIMEOUT = "collective_timeout"
HARDWARE = "hardware"
DEVICE_ERROR = "device_error"
STALL = "stall"
KILLED = "killed"
CRASH = "crash"
PEER_LOST = "peer_lost"
NONE = "none"

ASSERT_FAMILIES = frozenset(
    {CLASS_TARGET, PROBABILITY_RANGE, INDEX_RANGE, SAMPLING_PROBABILITY, OTHER_ASSERT, UNKNOWN_ASSERT}
)

MEANING: dict[str, str] = {
    CLASS_TARGET: "A class label lies outside the classes that the model predicts.",
    PROBABILITY_RANGE: "A value used as a probability is NaN or outside [0, 1].",
    INDEX_RANGE: "An index lies outside the table or dimension that it indexes.",
    SAMPLING_PROBABILITY: "A distribution to sample from has NaN, infinite or negative parameters, or no mass.",
    OTHER_ASSERT: "A kernel rejected its inputs.",
    UNKNOWN_ASSERT: "A kernel rejected its inputs, and its condition was not printed.",
    NON_FINITE: "A loss, gradient or weight became NaN or infinite, and no op objected.",
    ILLEGAL_ACCESS: "A kernel used an address that it does not own or that is misaligned.",
    OUT_OF_MEMORY: "An allocation did not fit in memory.",
    COLLECTIVE_TIMEOUT: "A rank gave up waiting for its peers in a collective.",
    HARDWARE: "The GPU or its interconnect reported a fault.",
    DEVICE_ERROR: "A kernel failed to run, met an illegal instruction or ran out of time.",
    STALL: "A rank is alive but has stopped finishing steps.",
    KILLED: "A rank was killed from outside, for example by the kernel's out-of-memory killer.",
    CRASH: "A rank ended abnormally, for example with a segmentation fault.",
    PEER_LOST: "The ranks on this node lost a peer on another.",
    NONE: "The log shows no device-side assert and no other failure that lastgood knows.",
}

ALL_FAMILIES = tuple(family for family in MEANING if family != NONE)
