"""The stages at which a fault can fire. Each is a pattern over an audit event, so it fires just before that act."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

# Every rank passes these in the bad step. `job.py` sends their events.
GATE = {
    stage: f"stage {stage}$"
    for stage in ("in a guard", "before the vote", "after the vote", "before the buffers are put back")
}
VOTE = {"in the vote": "stage in the vote$"}
# Only the rank with the bad sample passes these.
STATE = {
    "before the state is written": r"open .*/states/.*\.lock",
    "in the state's first file": r"open .*/states/.*\.safetensors",
    "in the state's header": r"open .*/states/.*\.json",
    "before the state's manifest": r"open .*/states/.*manifest",
    "at the state's commit": r"os.rename .*/states/.*\.partial-\w+ ",
}
FREEZE = {
    "while the evidence is frozen": r"os.link .*/\.frozen",
    "at the freeze's commit": r"os.rename .*/\.frozen-\d+ ",
    "after the freeze": "stage after the freeze$",
}
RELAY = {
    "before a capture has an id": r"open .*relay\.json",
    "while a capture is written": r"open .*/captures/\.partial",
    "before the capture's manifest": r"open .*/captures/.*manifest",
    "at the capture's commit": r"os.rename .*/captures/\.partial-\w+ ",
    "before the claim": r"open .*/captures/.*\.claim",
    "while the capture is removed": r"os.remove .*/captures/2",
}
DAEMON = {
    "in an upload": r"open .*/\.uploads",
    "while a bundle is written": r"(open|os.link) .*/incidents/2.*\.partial",
    "at the bundle's commit": r"os.rename .*/bundle-\w+$",
    "at the record's commit": r"os.rename .*/record\.json$",
    "before the archive's parcel": r"open .*/outbox/archive",
    "before the webhook's parcel": r"open .*/outbox/notify",
}
ARCHIVE = {
    "before a file": r"open .*/archive/.*\.partial",
    "at a file's commit": r"os.rename .*/archive/.*/[0-9a-f]{64}$",
    "at the manifest's commit": r"os.rename .*/archive/.*/manifest-",
    "before the index": r"open .*/archive/.*/index/",
    "at the index's commit": r"os.rename .*/archive/.*/index/",
    "before the parcel is removed": r"os.remove .*/outbox/archive",
}
NOTIFY = {
    "before it connects": "socket.connect",
    "while it posts": "http.client.send",
    "after the post": r"os.utime .*/told-",
    "before the parcel is removed": r"os.remove .*/outbox/notify",
}
STAGES = {"rank": GATE | VOTE | STATE | FREEZE, "relay": RELAY, "daemon": DAEMON}
STAGES |= {"archive courier": ARCHIVE, "notify courier": NOTIFY}


@dataclass(frozen=True)
class Trap:
    victim: str  # a key of STAGES
    stage: str
    action: str = "kill"  # or "full disk", "archive emptied", "archive away"
    skip: int = 0  # times that the stage is passed first, by all such processes
    rank: int | None = 0  # None: whichever of two ranks comes first
    disk: str = "state/states"

    def arm(self, root: Path, job: str = "") -> Path:
        """A victim meets its traps one after the other. Returns the file that appears when this one fires."""
        victim = f"rank {self.rank or 0}" if self.victim == "rank" else self.victim
        (folder := root / "traps" / (f"{victim}@{job}" if job else victim)).mkdir(parents=True, exist_ok=True)
        if self.rank is None:
            folder.with_name(f"rank 1@{job}").symlink_to(folder)
        path = folder / f"{len(list(folder.iterdir())):03}.json"
        path.write_text(json.dumps({**asdict(self), "pattern": STAGES[self.victim][self.stage]}))
        return path.with_suffix(".fired")
