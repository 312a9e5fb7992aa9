"""Logs of jobs that ended without any assert."""

import pytest

from lastgood.faults.logs.scanner import LogScanner


def root_cause(rank, code):
    entry = f"  rank : {rank} (local_rank: 0)\n  exitcode : {code}\n"
    return f"ChildFailedError:\nRoot Cause (first observed failure):\n{entry}"


def raised(error, prefix=""):
    return f'{prefix}Traceback (most recent call last):\n{prefix}  File "a.py", line 1, in f\n{prefix}{error}\n'


LOST = raised("RuntimeError: [pair.cc:534] Connection closed by peer [10.0.0.1]:5", "[rank0]: ")
STEP_CANCELLED = "slurmstepd: error: *** STEP 7.0 ON n1 CANCELLED AT 2025-01-01T00:00:00 ***\n"
LOGS = [
    (raised("Exception: Current loss scale already at minimum - cannot decrease scale anymore."), "non_finite", None),
    (raised("FloatingPointError: Minimum loss scale reached (0.0001)."), "non_finite", None),
    ("Gradient overflow.  Skipping step, loss scaler 0 reducing loss scale to 0.0\n", "non_finite", None),
    (raised("RuntimeError: Function 'MulBackward0' returned nan values in its 1th output."), "non_finite", None),
    (raised("ValueError: Expected parameter loc (Tensor of shape (2,))", "[rank4]: "), "sampling_probability", 4),
    ("slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.\n" + root_cause(3, -9), "out_of_memory", 3),
    (raised("RuntimeError: unable to write to file </torch_1_2>: No space left on device"), "out_of_memory", None),
    (raised("RuntimeError: DataLoader worker (pid 5) is killed by signal: Killed."), "killed", None),
    (LOST + root_cause(5, -9), "killed", 5),
    (LOST + root_cause(1, -11), "crash", 1),
    ("srun: error: n1: task 3: Segmentation fault (core dumped)\n", "crash", None),
    (
        raised("KeyError: 1") + "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2025 DUE TO TIME LIMIT ***",
        "killed",
        None,
    ),
    (raised("api.SignalException: Process 9 got signal: 1"), "killed", None),
    (raised("RuntimeError: CUDA error: no kernel image is available for execution on the device"), "setup", None),
    (raised("ImportError: /env/flash_attn.so: undefined symbol: _ZN3c104cuda"), "setup", None),
    ("Failed to initialize NVML: Driver/library version mismatch\n", "setup", None),
    ("NVRM: Xid (PCI:0000:3b:00): 43, pid=1\nNVRM: Xid (PCI:0000:3b:00): 48, pid=1\n", "hardware", None),
    ("NVRM: Xid (PCI:0000:3b:00): 145, RLW_RXPIPE Nonfatal\nNVRM: Xid (PCI:0000:3b:00): 94,\n", "device_error", None),
    ("NVRM: Xid (PCI:0000:3b:00): 149, NETIR_LINK_EVT Fatal XC0 i0 Link 00\n", "hardware", None),
    ("NVRM: Xid (PCI:0000:3b:00): 31, pid=1, MMU Fault\n", "device_error", None),
    ("[ERROR] [launch.py:325] ['python', 'a.py'] exits with return code = -9\n", "killed", None),
    (
        "mpirun noticed that process rank 1 with PID 7 on node n1 exited on signal 11 (Segmentation fault).\n",
        "crash",
        None,
    ),
    (raised("subprocess.CalledProcessError: Command '['a']' died with <Signals.SIGKILL: 9>."), "killed", None),
    ("job.sh: line 4: 812 Killed                  python a.py\n", "killed", None),
    (raised("RuntimeError: [enforce fail at inline_container.cc:603] . unexpected pos 64 vs 0"), "write_failed", None),
    (raised("OSError: [Errno 122] Disk quota exceeded"), "write_failed", None),
    ("dlerror: libnvinfer.so.7: cannot open shared object file\n" + raised("KeyError: 'label'"), "none", None),
    (raised("KeyError: 'label'", "[rank2]: ") + LOST + root_cause(0, -6) + STEP_CANCELLED, "none", 2),
]


def explain(log):
    scanner = LogScanner()
    scanner.feed(log.encode())
    return scanner.finding()


@pytest.mark.parametrize(("log", "family", "rank"), LOGS)
def test_names_the_family_and_the_rank(log, family, rank):
    finding = explain(log)
    assert (finding.family, finding.rank, finding.is_assert) == (family, rank, False)


def test_an_unknown_failure_is_shown_by_its_first_real_error():
    finding = explain(raised("OSError: truncated", "[rank6]: ") + raised("EOFError: no peer", "[rank1]: ") + LOST)
    assert (finding.error, finding.rank) == ("OSError: truncated", 6) and "holds the stderr" not in finding.check


@pytest.mark.parametrize(
    ("log", "memory"),
    [
        (raised("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."), "gpu"),
        (raised("RuntimeError: MPS backend out of memory (MPS allocated: 9 GB)"), "gpu"),
        ("terminate called after throwing an instance of 'std::bad_alloc'\n", "host"),
        (raised("MemoryError").replace("in f\n", "in f\n    grow()\n"), "host"),
        ("Reason: OOMKilled\n", "host"),
        (raised("RuntimeError: unable to write to file </torch_1_2>: No space left on device"), "shared"),
    ],
)
def test_says_which_memory_ran_out(log, memory):
    assert (explain(log).family, explain(log).memory) == ("out_of_memory", memory)


@pytest.mark.parametrize("log", [LOST, raised("KeyboardInterrupt"), "step 1\nFATAL: the mount is gone\n"])
def test_a_log_with_an_error_is_never_said_to_have_none(log):
    assert explain(log).error and explain("step 1\nstep 2\n").error is None
