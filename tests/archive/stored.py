"""Puts incidents into a state folder or an archive without running a job."""

import os
import time
from dataclasses import replace

from lastgood import state
from lastgood.archive.sending import Sender
from lastgood.bundle.manifest import new_id
from lastgood.bundle.writer import BundleWriter
from lastgood.records.incidents import Incident
from lastgood.records.kinds import Family, Role, Verdict
from lastgood_daemon.server.dispatch import Dispatcher
from lastgood_daemon.store.assembly import BundleParts
from lastgood_daemon.store.store import Store, summarise

OWNER = f"uid:{os.getuid()}"
BATCH = "batches/kept-0/batch-0.safetensors"


def incident(node=0, ago=0, **changes):
    when = time.time() - ago
    place = {"job": "train", "host": f"node-{node}", "restart": 0, "local_ranks": [2 * node, 2 * node + 1]}
    fault = {"family": Family.CLASS_TARGET, "role": Role.CULPRIT, "rank": 2 * node, "step": 5, "world_size": 2}
    rest = {"verdict": Verdict.NOT_REPLAYED, "final": True}
    return Incident(id=new_id(when), time=when, **{**place, **fault, **rest, **changes})


def bundle(folder, found, files=None):
    with BundleWriter(folder) as writer:
        for name, data in (files or {BATCH: b"a batch"}).items():
            writer.add(name, [data])
        return writer.commit(folder / os.urandom(4).hex(), found, {"steps": [], "kept": []})


def publish(settings, found, files=None):
    state.prepare(settings.state_dir)
    Store(settings).publish(OWNER, found, BundleParts(bundle(settings.state_dir / "made", found, files)))
    return found


def archive(url, folder, found, files=None, limit=1 << 40, owner=OWNER):
    made = bundle(folder, found, files)
    summary = replace(summarise(found), final=found.final)
    Sender(str(url), owner).send(made, summary, lambda name: [made.path(name).read_bytes()], time.time_ns(), limit)
    return found


def send_all(settings):
    """As at the end of a run, with real couriers. Returns the problems."""
    return Dispatcher(settings, lambda _: None, lambda: False).finish(lambda: True)
