import subprocess
import sys
from dataclasses import replace

import pytest

from lastgood.faults.errors import ErrorClass, classify_error
from lastgood.faults.lookup import ops_by_condition
from lastgood.faults.table import OPS
from lastgood.system.text import printable

HINT = "\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."


@pytest.mark.parametrize(
    ("type_name", "message", "family"),
    [
        ("torch.AcceleratorError", "CUDA error: device-side assert triggered", "unknown_assert"),
        ("RuntimeError", "cuda runtime error (710) : device-side assert triggered at a.cu:1", "unknown_assert"),
        ("RuntimeError", "Triton Error [CUDA]: device-side assert triggered", "unknown_assert"),
        ("RuntimeError", "CUDA error: an illegal memory access was encountered" + HINT, "illegal_access"),
        ("RuntimeError", "CUDA error: misaligned address", "illegal_access"),
        ("RuntimeError", "CUDA error: uncorrectable ECC error encountered" + HINT, "hardware"),
        ("RuntimeError", "CUDA error: unspecified launch failure", "device_error"),
        ("RuntimeError", "HIP error: unspecified launch failure", "device_error"),
        ("RuntimeError", "CUDA error: the launch timed out and was terminated", "device_error"),
        ("RuntimeError", "CUDA error: out of memory", "out_of_memory"),
        ("RuntimeError", "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", None),
        ("RuntimeError", "cuDNN error: CUDNN_STATUS_NOT_INITIALIZED", None),
        ("RuntimeError", "CUDA error: invalid device ordinal" + HINT, None),
    ],
)
def test_device_errors(type_name, message, family):
    assert replace(classify_error(type_name, message), pool=None) == ErrorClass(family, on_device=True)


@pytest.mark.parametrize(
    ("type_name", "message", "family"),
    [
        ("IndexError", "Target -1 is out of bounds.", "class_target"),
        ("RuntimeError", "Class values must be non-negative.", "index_range"),
        ("RuntimeError", "kernel, /tmp/x/abc.cpp:19, index out of bounds: 0 <= tmp2 < 7L", "index_range"),
        ("OutOfMemoryError", "CUDA out of memory. Tried to allocate 2.00 GiB.", "out_of_memory"),
        ("RuntimeError", "DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes", "out_of_memory"),
        ("MemoryError", "", "out_of_memory"),
        ("DistBackendError", "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(", "collective_timeout"),
        (
            "RuntimeError",
            "[buffer.cc:81] Timed out waiting 2000ms for recv operation to complete",
            "collective_timeout",
        ),
        ("IndexError", "list index out of range", None),
        ("IndexError", "index 7 is out of bounds for axis 0 with size 3", None),
        ("AssertionError", "target out of range", None),
        ("TypeError", "unsupported operand", None),
        ("RuntimeError", "mat1 and mat2 shapes cannot be multiplied (2x3 and 4x5)", None),
        (
            "IndexError",
            "Caught IndexError in DataLoader worker process 1.\nIndexError: index out of range in self",
            None,
        ),
        ("ConnectionResetError", "[Errno 104] Connection reset by peer", None),
    ],
)
def test_host_errors(type_name, message, family):
    assert replace(classify_error(type_name, message), pool=None) == ErrorClass(family)


@pytest.mark.parametrize(
    ("type_name", "message"),
    [
        ("RuntimeError", "[gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:4000"),
        ("RuntimeError", "[gloo/transport/tcp/pair.cc:400] writev [127.0.0.1]:4000: Broken pipe"),
        ("DistNetworkError", "Connection reset by peer"),
        ("DistBackendError", "NCCL error: remote process exited or there was a network error"),
    ],
)
def test_a_lost_peer_is_no_failure_of_its_own(type_name, message):
    assert classify_error(type_name, message) == ErrorClass(None, peer_lost=True)


def test_no_condition_belongs_to_two_families():
    assert len({op.name for op in OPS}) == len(OPS)
    for op in OPS:
        assert op.family.is_assert
        for condition in op.conditions:
            assert {other.family for other in ops_by_condition(condition.replace("{}", "1"))} == {op.family}


def test_imports_neither_torch_nor_numpy():
    code = (
        "import sys, lastgood.faults.errors, lastgood.faults.logs.scanner; print({'torch', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_printable_shows_what_a_terminal_would_obey():
    assert printable("a\x1b[2Jb\r\n\x9b\u202ec\udc80") == r"a\x1b[2Jb\r\n\x9b\u202ec\udc80"
    assert printable("größe 画像 C:\\data") == "größe 画像 C:\\data"


@pytest.mark.parametrize(
    ("type_name", "message", "pool"),
    [
        ("OutOfMemoryError", "CUDA out of memory. Tried to allocate 2.00 GiB.", "gpu"),
        ("RuntimeError", "CUDA error: out of memory", "gpu"),
        ("RuntimeError", "DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes", "process"),
        ("MemoryError", "", "process"),
        ("IndexError", "Target 7 is out of bounds.", None),
    ],
)
def test_an_error_tells_which_memory_ran_out(type_name, message, pool):
    assert classify_error(type_name, message).pool == pool
