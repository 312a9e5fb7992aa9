"""Stores the state folders of a release, and what it says of them: `python -m tests.goldens.make RELEASE CHECKOUT`.

CHECKOUT is an export of the commit RELEASE. Never make them with the code under test.
"""

import argparse
import contextlib
import gzip
import io
import json
import re
import tarfile
import tempfile
from pathlib import Path

from tests.goldens.observe import GOLDENS, Observer, checksum, digest
from tests.goldens.scenarios import SCENARIOS
from tests.support.jobs import Workspace


@contextlib.contextmanager
def observing(checkout):
    with tempfile.TemporaryDirectory() as folder:
        space = Workspace(Path(folder).resolve())
        with contextlib.closing(space):
            yield Observer(space, checkout)


def neutral_state(observer):
    """The state folder's files, without this machine in them and with checksums that hold again."""
    state, files = observer.space.state, {}
    for path in sorted(state.rglob("*")):
        name = path.relative_to(state).as_posix()
        if path.is_file() and not name.startswith("sockets/"):
            files[name] = path.read_bytes() if path.suffix == ".safetensors" else observer.neutral(path.read_bytes())
    for name, data in files.items():
        folder, _, base = name.rpartition("/")
        if base == "record.json":
            files[name] = re.sub(rb"uid:\d+", b"uid:1000", data)
        elif base == "manifest.json":
            manifest = json.loads(data)
            for inner, entry in manifest["files"].items():
                entry.update(size=len(files[f"{folder}/{inner}"]), sha256=digest(files[f"{folder}/{inner}"]))
            files[name] = json.dumps({**manifest, "checksum": checksum(manifest)}, indent=1).encode()
    return files


def write_archive(target, files):
    plain = io.BytesIO()
    with tarfile.open(fileobj=plain, mode="w") as archive:
        for path, data in files.items():
            member = tarfile.TarInfo(path)  # with no owner, and an mtime of 0
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    target.write_bytes(gzip.compress(plain.getvalue(), mtime=0))


def make(scenario, release, checkout):
    with observing(checkout) as observer:
        print(*observer.run(scenario)["report"], sep="\n", flush=True)
        write_archive(GOLDENS / release / f"{scenario.name}.tar.gz", neutral_state(observer))
    # The rest is read from the archive, so that it is exactly what the release says of that state folder.
    with observing(checkout) as observer:
        observer.unpack(scenario, release)
        seen = {"list": observer.answer("list")["json"]}
        (incident_id,) = (entry["id"] for entry in seen["list"])
        seen["show"] = observer.shown(incident_id)["json"]
        seen |= {command: observer.rerun(command, incident_id)["json"] for command in scenario.reruns}
    (GOLDENS / release / f"{scenario.name}.json").write_text(json.dumps(seen, indent=1) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release")
    parser.add_argument("checkout", type=lambda text: Path(text).resolve())
    options = parser.parse_args()
    if not (options.checkout / "daemon/lastgood_daemon").is_dir():
        parser.error(f"{options.checkout} is no checkout of lastgood")
    (GOLDENS / options.release).mkdir(exist_ok=True)
    for scenario in SCENARIOS:
        make(scenario, options.release, options.checkout)


if __name__ == "__main__":
    main()
