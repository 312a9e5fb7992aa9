"""What a user can see of lastgood, through its command line and its files. The maker and the tests share it."""

import contextlib
import hashlib
import json
import re
import tarfile
import urllib.request
from pathlib import Path

from tests.goldens.neutral import neutral
from tests.goldens.scenarios import LOGS
from tests.support.jobs import ROOT, free_port

GOLDENS = Path(__file__).parent
RELEASES = ("abbfb9b", "6ba3edb")
# A job records such variables, or behaves differently with them.
_INHERITED = re.compile(
    r"(ACCELERATE|CUBLAS|CUDA|CUDNN|FSDP|MKL|NCCL|OMP(?!_NUM_THREADS)|PL|PYTORCH|SLURM|TORCH)_|PYTHONHASHSEED|COLUMNS"
)


def said_by(release, scenario):
    """What the release answered about its own state folder."""
    return json.loads((GOLDENS / release / f"{scenario.name}.json").read_bytes())


def digest(data):
    return hashlib.sha256(data).hexdigest()


def checksum(manifest):
    """As docs/reference/bundle.md defines it."""
    rest = {key: value for key, value in manifest.items() if key != "checksum"}
    return digest(json.dumps(rest, sort_keys=True, separators=(",", ":")).encode())


def _sections(data):
    """The header of a safetensors file."""
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    return {name: [entry["dtype"], entry["shape"]] for name, entry in header.items() if name != "__metadata__"}


class Observer:
    """Uses a checkout's code in a workspace, and answers without this machine's paths and name."""

    def __init__(self, space, checkout=ROOT):
        self.space, self.checkout = space, checkout
        space.env = {name: value for name, value in space.env.items() if not _INHERITED.match(name)}
        space.env["PYTHONPATH"] = space.env["PYTHONPATH"].replace(str(ROOT), str(checkout))

    def neutral(self, data):
        return neutral(data, self.space, self.checkout)

    def _text(self, text):
        return self.neutral(text.encode()).decode()

    def lines(self, *arguments):
        result = self.space.lastgood(*arguments)
        assert result.returncode == 0, result.stderr
        return self._text(result.stdout).split("\n")

    def answer(self, command, *arguments):
        result = self.space.lastgood(command, "--json", *arguments)
        assert result.stdout, result.stderr
        return {"exit": result.returncode, "json": json.loads(self._text(result.stdout))}

    def run(self, scenario):
        """The exit status, the report that follows the job's own output, and perhaps the metrics."""
        space, address = self.space, f"127.0.0.1:{free_port()}"
        with space.daemon("--listen", address) if scenario.scraped else contextlib.nullcontext() as daemon:
            flags = ["--job", scenario.name, *scenario.flags, *(["--daemon", address] if daemon else [])]
            result = space.run(space.write(scenario.script), ranks=scenario.ranks, flags=flags)
            report = re.search(r"^lastgood: (?!step ).*\n(  \S.*\n(   .*\n)*)+\Z", result.stderr, re.MULTILINE)
            assert report, result.stderr
            seen = {"exit": result.returncode, "stdout": result.stdout, "report": self._text(report[0]).split("\n")}
            if daemon:
                with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(daemon.metrics) as response:
                    seen["metrics"] = self.neutral(response.read()).decode().splitlines()
        return seen

    def unpack(self, scenario, release):
        """The scenario's stored state folder and its script."""
        self.space.write(scenario.script)
        with tarfile.open(GOLDENS / release / f"{scenario.name}.tar.gz") as archive:
            for member in archive:
                path = self.space.state / member.name
                self.space.state.mkdir(mode=0o700, exist_ok=True)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(archive.extractfile(member).read())

    def shown(self, incident_id):
        seen = {"text": self.lines("show", incident_id), **self.answer("show", incident_id)}
        del seen["json"]["nodes"]
        return seen

    def rerun(self, command, incident_id):
        return self.answer(command, incident_id, "--yes", "--cwd", self.space.cwd)

    def explain(self, name):
        return self.answer("explain", self.space.write(LOGS[name], f"{name}.log"))

    def bundle(self, folder):
        """The recording, and each file with as much of its contents as is compared."""
        manifest = json.loads(self.neutral((folder / "manifest.json").read_bytes()))
        files = {}
        for name in sorted(manifest["files"]):
            data = (folder / name).read_bytes()
            if name.endswith(".safetensors"):
                files[name] = _sections(data)
            elif name.endswith(".json") and name not in ("gpu.json", "start.json"):
                files[name] = json.loads(self.neutral(data))
            elif name in ("quarantine.txt", "repro.py"):
                files[name] = self.neutral(data).decode().split("\n")
            else:
                files[name] = "present"
        return {"format": manifest["format"], "recording": manifest["recording"], "files": files}

    def page(self, folder):
        return self.neutral((folder / "report.html").read_bytes()).decode()
