"""Error texts that belong to no single op."""

from dataclasses import dataclass

from lastgood.records.kinds import Family


@dataclass(frozen=True)
class KnownError:
    """The literal texts, any of which shows one kind of failure."""

    family: Family | None
    on_device: bool
    texts: tuple[str, ...]
    check: str
    meaning: str = ""
    anchor: str | None = None  # found near each text; a search for it spares one for each
    memory: str | None = None  # which has run out


_RERUN = "Run the job under `lastgood run`, or again with CUDA_LAUNCH_BLOCKING=1, to see the op."
_LESS_MEMORY = (
    "Lower the batch size or sequence length, and look for other processes and for tensors kept across steps."
)

_LESS_HOST_MEMORY = (
    "Use fewer loader workers or a smaller prefetch, look for lists that grow with each step, or ask for more memory."
)

# Hints after other CUDA errors speak of "device-side assertions" too, so the last word matters.
ASSERT = KnownError(
    Family.UNKNOWN_ASSERT,
    True,
    ("device-side assert triggered", "cudaErrorAssert", "hipErrorAssert"),
    f"Look for lines with `Assertion` in the job's stderr, which notebooks hide. {_RERUN}",
)
HARDWARE = KnownError(
    Family.HARDWARE,
    True,
    ("uncorrectable ECC error encountered", "uncorrectable NVLink error detected"),
    "Look for Xid messages in the kernel log and for error counts in `nvidia-smi -q`, and move the job off this GPU.",
)
PEER_ACCESS = KnownError(
    Family.HARDWARE,
    True,
    ("Invalid access of peer GPU memory over nvlink",),
    "Look for Xid messages in the kernel log, and for a peer rank that died first.",
    "A kernel made an invalid access to another GPU's memory, or the hardware failed: CUDA does not say which.",
)
ILLEGAL_ACCESS = KnownError(
    Family.ILLEGAL_ACCESS,
    True,
    ("an illegal memory access was encountered", ": misaligned address", "Memory access fault by GPU"),
    f"Suspect custom kernels, tensors of over 2**31 elements, and labels of ctc_loss. {_RERUN}",
)
ROCM_ABORT = KnownError(
    Family.DEVICE_ERROR,
    True,
    ("HSA_STATUS_ERROR_EXCEPTION", "HIP error: unspecified launch failure"),
    "Check labels and indices first. Run again with AMD_SERIALIZE_KERNEL=3, or on the CPU, to see the op.",
    "A ROCm kernel aborted. This may be an assert, which ROCm does not print; it does not prove bad hardware.",
)
DEVICE_ERROR = KnownError(
    Family.DEVICE_ERROR,
    True,
    (
        "unspecified launch failure",
        "an illegal instruction was encountered",
        "the launch timed out and was terminated",
    ),
    f"Look for Xid messages in the kernel log. {_RERUN}",
)
DRIVER_MEMORY = KnownError(
    Family.OUT_OF_MEMORY,
    True,
    ("CUDA error: out of memory", "HIP error: out of memory", "(2) : out of memory", "[CUDA]: out of memory"),
    _LESS_MEMORY,
    "The GPU ran out of memory.",
    memory="gpu",
)
ALLOCATOR_MEMORY = KnownError(
    Family.OUT_OF_MEMORY,
    False,
    (
        "out of memory. Tried to allocate",
        "Error: CUDA out of memory",
        "MPS backend out of memory",
        "Cuda failure 'out of memory'",
        "Cuda failure 2 'out of memory'",
        "cudaErrorMemoryAllocation",
        "CUDA_ERROR_OUT_OF_MEMORY",
        "cuda.memory.OutOfMemoryError",
        "Error: Allocation on device",
    ),
    _LESS_MEMORY,
    "The GPU ran out of memory.",
    memory="gpu",
)
TPU_MEMORY = KnownError(
    Family.OUT_OF_MEMORY,
    False,
    ("out of memory in memory space",),
    _LESS_MEMORY,
    "The TPU ran out of memory.",
    memory="tpu",
)
SOME_MEMORY = KnownError(Family.OUT_OF_MEMORY, False, ("OutOfMemoryError:",), _LESS_MEMORY)
HOST_ALLOCATOR = KnownError(
    Family.OUT_OF_MEMORY,
    False,
    (
        "MemoryError:",
        "Caught MemoryError in",
        "DefaultCPUAllocator: can't allocate memory",
        "DefaultCPUAllocator: not enough memory",
        "std::bad_alloc",
        "Error: [Errno 12] Cannot allocate memory",
    ),
    _LESS_HOST_MEMORY,
    "The host ran out of memory.",
    memory="host",
)
TIMEOUT = KnownError(
    Family.COLLECTIVE_TIMEOUT,
    False,
    (
        "Watchdog caught collective operation timeout",
        "ms for recv operation to complete",
        "ms for send operation to complete",
        "Application timeout caused pair closure",
        "failed to pass monitoredBarrier in",
    ),
    "The rank that reports a timeout need not be at fault. Look in every node's log for a rank that died or "
    "hung first, and for ranks that run different numbers of steps.",
)
LIBRARY_ERROR = KnownError(
    None,
    True,
    (
        "CUBLAS_STATUS_",
        "CUDNN_STATUS_NOT_INITIALIZED",
        "CUDNN_STATUS_MAPPING_ERROR",
        "CUDNN_STATUS_EXECUTION_FAILED",
        "CUDNN_STATUS_INTERNAL_ERROR",
        "Unable to find a valid cuDNN algorithm",
        "was unable to find an engine to execute",
        "ncclUnhandledCudaError",
    ),
    f"Check labels, indices and free GPU memory. {_RERUN}",
    "A CUDA library failed. An earlier assert can cause that, but the log shows none, and there are other causes.",
)

DISTRIBUTION = KnownError(
    Family.SAMPLING_PROBABILITY,
    False,
    ("ValueError: Expected parameter ", "ValueError: The parameter "),
    "The error lists the values. For NaN, check the inputs and rewards, then the gradients; a scale must be above 0.",
    "torch.distributions refused a parameter: it is NaN, or outside its range.",
)
ANOMALY = KnownError(
    Family.NON_FINITE,
    False,
    ("returned nan values in its",),
    "The warning above the traceback shows the forward call. Look there for 0/0, log(0) and the root of 0.",
    "Anomaly mode found a NaN in a gradient.",
    "rror:",
)
SHARED_MEMORY = KnownError(
    Family.OUT_OF_MEMORY,
    False,
    (
        "caused by insufficient shared memory",
        "workers are out of shared memory",
        "unable to write to file </torch_",
        "unable to allocate shared memory",
    ),
    "Enlarge /dev/shm (`--shm-size` in Docker, a memory-backed volume in Kubernetes), or use fewer loader workers.",
    "The data loader's workers ran out of shared memory.",
    memory="shared",
)

# Causes come before their usual consequences.
KNOWN_ERRORS = (
    ASSERT,
    HARDWARE,
    ILLEGAL_ACCESS,
    ROCM_ABORT,
    DEVICE_ERROR,
    DRIVER_MEMORY,
    DISTRIBUTION,
    ANOMALY,
    ALLOCATOR_MEMORY,
    TPU_MEMORY,
    SOME_MEMORY,
    HOST_ALLOCATOR,
    SHARED_MEMORY,
    PEER_ACCESS,
    TIMEOUT,
    LIBRARY_ERROR,
)

# The rest are looked for in logs only.
NON_FINITE = KnownError(
    Family.NON_FINITE,
    False,
    (
        "loss scale already at minimum",
        "Minimum loss scale reached",
        "is non-finite, so it cannot be clipped",
        "found NaN in local",
        "gradients are Nan/Inf",
    ),
    "Look for the first step whose loss is NaN. If the loss is finite, lower the learning rate or use bfloat16.",
    "The loss or its gradients were NaN or infinite, and the trainer gave up.",
    "Traceback",
)
ZERO_SCALE = KnownError(
    Family.NON_FINITE,
    False,
    ("reducing loss scale to 0.0",),
    NON_FINITE.check,
    "Every step overflowed, so the loss scale fell to nothing.",
)
SETUP = KnownError(
    Family.SETUP,
    False,
    (
        "no kernel image is available",
        "driver version is insufficient",
        "NVIDIA driver on your system is too old",
        "Found no NVIDIA driver",
        "not compiled with CUDA enabled",
        "unsupported display driver / cuda driver combination",
        "forward compatibility was attempted",
        "compiled with an unsupported toolchain",
        "compiled with different CUDA",
        "mismatches the version that was used to compile",
        "operator torchvision::nms does not exist",
        ": undefined symbol: ",
        "cannot open shared object file",
    ),
    "Compare `nvidia-smi` with `python -m torch.utils.collect_env`, and install builds for this GPU and driver.",
    anchor="rror:",
)
DRIVER_MISMATCH = KnownError(
    Family.SETUP,
    False,
    ("Driver/library version mismatch",),
    "The driver was upgraded while its old module is still loaded. Reboot the node.",
)
HOST_MEMORY = KnownError(
    Family.OUT_OF_MEMORY,
    False,
    (
        "oom-kill event",
        "oom_kill event",
        "of memory: Killed process",
        "OOMKilled",
        "Exceeded job memory limit",
        "node running low on memory",
        "due to memory pressure (OOM)",
        "TERM_MEMLIMIT",
    ),
    _LESS_HOST_MEMORY,
    "The host ran out of memory, and a process was killed for it.",
    memory="host",
)
WORKER_KILLED = KnownError(
    Family.KILLED,
    False,
    ("is killed by signal: Killed",),
    f"Look for the out-of-memory killer in `dmesg`. {HOST_MEMORY.check}",
    "A data loader's worker was killed with SIGKILL, most often for want of host memory.",
    "rror:",
)
POOL_BROKEN = KnownError(
    Family.KILLED,
    False,
    ("process pool was terminated abruptly", "by the executor was unexpectedly terminated"),
    f"Look for the out-of-memory killer in `dmesg`, and for a segmentation fault. {_LESS_HOST_MEMORY}",
    "A worker of a process pool was killed, or crashed.",
    "terminated",
)
WRITE_FAILED = KnownError(
    Family.WRITE_FAILED,
    False,
    (
        "PytorchStreamWriter failed writing",
        "unexpected pos ",
        "No space left on device",
        "Disk quota exceeded",
        "Error while serializing: I",
    ),
    "Look at the free space and the quota of that folder. The last checkpoint may be cut short, so use the one before.",
    anchor="rror:",
)
NCCL_LOST_PEER = KnownError(
    Family.PEER_LOST,
    False,
    ("remote process exited",),
    "This rank is a victim. Look in the other nodes' logs for the rank that ended first, and then at the network.",
    "NCCL lost its connection to another rank, and torch ended this one.",
)
SCHEDULER = KnownError(
    Family.KILLED,
    False,
    ("DUE TO TIME LIMIT", "DUE TO PREEMPTION", "DUE TO NODE FAILURE", "DUE TO JOB REQUEUE"),
    "The code is not at fault. Resume from the last checkpoint.",
    "Slurm ended the job.",
    "CANCELLED AT",
)
CANCELLED = KnownError(
    Family.KILLED,
    False,
    ("CANCELLED AT", "got signal: "),
    "Find out who sent it: a person, the scheduler, or a closed terminal (signal 1).",
    "The job was told to end by a signal from outside.",
)

# These stand whatever else the log shows, and explain the timeouts of the other ranks.
ENDS_FROM_OUTSIDE = (HOST_MEMORY, WORKER_KILLED)
# Programs log these and go on, so they count only as the job's own error, or where it has none.
WEAK_SIGNS = (NON_FINITE, SETUP, WRITE_FAILED, POOL_BROKEN, DRIVER_MISMATCH, ZERO_SCALE, CANCELLED)
IN_LOGS = (*KNOWN_ERRORS, *ENDS_FROM_OUTSIDE, NCCL_LOST_PEER, SCHEDULER, *WEAK_SIGNS)

PEER_LOST = (
    "Connection closed by peer",
    "Connection closed by remote peer",
    "Connection reset by peer",
    "Connection was likely closed",
    "remote process exited",
    "ncclRemoteError",
    "NCCL communicator was aborted",
)
