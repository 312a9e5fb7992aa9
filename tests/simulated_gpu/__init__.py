"""A simulated GPU, on which torch's real CUDA build runs: `python -m tests.simulated_gpu [--gpus N] COMMAND`.

`native/` is preloaded in place of the CUDA runtime and NCCL, `python/` computes what their kernels would, and the
stand-in NVML shows the same devices. docs/contributing.md says what is real and what is not.
"""

import hashlib
import os
import py_compile
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from tests.support.nvml import FakeNvml

HERE = Path(__file__).parent
MACHINE = "SIMULATED_GPU_MACHINE"  # the folder of NVML's answers and NCCL's messages


def is_active():
    return MACHINE in os.environ


def search_path():
    """What a process on the simulated GPU must keep on its PYTHONPATH. Without it, every kernel fails."""
    return [os.path.dirname(os.environ["LD_PRELOAD"])] if is_active() else []


def _build_into(folder):
    packages = Path(sysconfig.get_path("purelib"))
    if not (headers := packages / "nvidia/cu13/include").is_dir():
        sys.exit("the simulated GPU needs torch's build for CUDA 13, as in `make .venv-cuda/.ready`")
    includes = [f"-I{headers}", "-idirafter", packages / "triton/backends/nvidia/include"]
    options = ["-O1", "-shared", "-fPIC", "-pthread", "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1"]
    subprocess.run(["cc", *includes, *options, *HERE.glob("native/*.c")], check=True)
    for source in HERE.glob("python/*.py"):  # under such a name, no frame is taken for the script's or a library's
        py_compile.compile(source, folder / f"simulated_gpu/{source.name}c", f"<simulated {source.stem}>", doraise=True)
    (information := folder / "simulated_gpu-1.dist-info").mkdir()
    (information / "METADATA").write_text("Metadata-Version: 2.1\nName: simulated_gpu\nVersion: 1\n")
    (information / "entry_points.txt").write_text("[torch.backends]\nsimulated_gpu = simulated_gpu:load\n")


def _built():
    sources = sorted([*HERE.glob("native/*"), *HERE.glob("python/*.py")])
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
    if not (folder := Path(sys.prefix, "simulated-gpu", digest)).exists():
        folder.parent.mkdir(exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=folder.parent))
        _build_into(draft)
        draft.rename(folder)
    return folder


def machine(folder, gpus):
    """Returns its NVML, and the variables that put a process on it. `folder` must outlive that process."""
    built, nvml = _built(), FakeNvml(folder, gpus)
    for gpu in range(gpus):
        nvml.set(gpu, name="Simulated GPU", memory_used=0, utilization=0, memory_utilization=0)
    variables = {MACHINE: str(nvml.folder), "SIMULATED_GPU_COUNT": str(gpus), "LD_PRELOAD": str(built / "libcuda.so.1")}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(built)]))
    return nvml, variables | nvml.env | {"USE_PYTORCH_KERNEL_CACHE": "0"}
