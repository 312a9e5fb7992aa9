"""Ranks without torch. They speak real gRPC to a real daemon, one exchange at a time."""

import contextlib
import json
import os
import queue
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from prometheus_client.parser import text_string_to_metric_families

from lastgood.bundle.manifest import new_id
from lastgood.bundle.writer import BundleWriter
from lastgood.records.captures import FaultReport
from lastgood.records.codec import from_json
from lastgood.relay import channel
from lastgood.settings import Settings
from lastgood_daemon.server.daemon import Daemon
from lastgood_protos import v1
from tests.support.jobs import wait_for

BLOB = bytes(range(256)) * 12_000  # several chunks
PASSES = {"verdict": "not_reproduced", "reason": "the step passed"}
SPIKE = {"onset": 5, "usual": 1.0, "limit": 1.5, "first": 3.0, "level": 3.0, "peak": 4.0, "until": 12}


def fails(family="class_target", **more):
    return {"verdict": "reproduced", "family": family, "step": 5, "last_step": 5, "method": "direct", **more}


def error(family=None, on_device=False, peer_lost=False, how="error"):
    details = {"type": "RuntimeError", "message": "it broke", "on_device": on_device, "peer_lost": peer_lost}
    return {"how": how, "error": {**details, "family": family}}


def report(rank=0, ending=None, **changes):
    """An ending, or without one a non-finite step."""
    common = {"id": new_id(time.time()), "time": time.time(), "step": 5, "epoch": 0, "captured": True, "rank": rank}
    common |= {"world_size": 2, "local_ranks": 2, "gpu_uuid": None, "job": "train", "attempt": "a", "host": "node"}
    own = {"kind": "ending", "ending": ending, "continues": None, "steps_begun": 5}
    return {
        **common,
        "restart": 0,
        **(own if ending else {"kind": "non_finite", "what": "loss", "bad_input": False}),
    } | changes


def typed_report(*arguments, **changes):
    return from_json(FaultReport, report(*arguments, **changes), "the report")


def capture(folder, incident, data=BLOB):
    with BundleWriter(folder) as writer:
        writer.add("batches/step-5/batch-0.safetensors", [data])
        return writer.commit(folder / os.urandom(4).hex(), incident, {"steps": [], "kept": []})


def stub_for(address, **settings):
    return v1.Stub(channel.open_channel(address, Settings(**settings)))


class FakeRank:
    def __init__(self, stub, folder, **identity):
        self.stub, self.folder = stub, folder
        self.identity = v1.RankIdentity(session=os.urandom(8).hex(), host="node", **identity)
        self.state = v1.RankState(alive=True)
        self.replays = []  # the orders that it has had
        self.on_replay = lambda order: fails(order.family)  # None leaves the replay running
        self._result = None
        self._outgoing = queue.SimpleQueue()
        self._orders = stub.Watch(iter(self._outgoing.get, None))
        self.send()

    def send(self, **parts):
        self._outgoing.put(v1.RankReport(identity=self.identity, state=self.state, replay=self._result, **parts))
        return next(self._orders)

    def steps(self, count, **figures):
        first = self.state.steps_begun + 1
        self.state.steps_begun += count
        figures = {"time": time.time(), "training": True, "confirmed": True, "loss": 0.25, **figures}
        self.send(steps=[v1.StepStatistics(step=first + at, **figures) for at in range(count)])

    def fault(self, ending=None, **changes):
        named = {key: getattr(self.identity, key) for key in ("world_size", "local_ranks", "job", "attempt")}
        made = report(self.identity.rank, ending, gpu_uuid=self.identity.gpu_uuid or None, **named, **changes)
        self.state.alive = ending is None
        self.send(faults=[v1.Fault(id=made["id"], report_json=json.dumps(made))])

    def obey(self):
        orders = self.send()
        for fault_id in orders.upload:
            channel.upload(self.stub, capture(self.folder, {"id": fault_id}), "CAPTURE", orders.incident_ids[fault_id])
        if orders.replay.order_id and orders.replay not in self.replays:
            self.replays.append(orders.replay)
            if result := self.on_replay(orders.replay):
                self._result = v1.ReplayResult(
                    order_id=orders.replay.order_id, final=True, result_json=json.dumps(result)
                )
        return orders

    def close(self):
        self._outgoing.put(None)


class FakeJob:
    def __init__(self, stub, folder, name, gpus, world_size):
        self.stub, self.run = stub, os.urandom(4).hex()
        common = {"attempt": self.run, "run": self.run, "job": name, "local_ranks": len(gpus)}
        self.ranks = [
            FakeRank(stub, folder, rank=rank, gpu_uuid=gpu, world_size=world_size or len(gpus), **common)
            for rank, gpu in enumerate(gpus)
        ]

    def die(self, ending, rank=0):
        """One rank ends so, and the launcher ends the others."""
        self.ranks[rank].fault(ending)
        for other in self.ranks:
            if other.state.alive:
                other.fault({"how": "terminated"}, captured=False)

    def until(self, condition):
        return wait_for(lambda: [rank.obey() for rank in self.ranks] and condition(), "the daemon", 30)

    def end(self, **how):
        """As `lastgood run` does. Returns the job's incidents."""
        sessions = [rank.identity.session for rank in self.ranks]
        call = self.stub.EndJob(
            v1.EndJobRequest(run=self.run, sessions=sessions, **{"exit_code": 1, **how}), timeout=40
        )
        with ThreadPoolExecutor(1) as thread:
            updates = thread.submit(list, call)
            self.until(updates.done)
        return [incident(self.stub, name) for name in updates.result()[-1].incident_ids]

    def close(self):
        for rank in self.ranks:
            rank.close()


def incident(stub, incident_id):
    return json.loads(stub.GetIncident(v1.GetIncidentRequest(id=incident_id)).manifest_json)["incident"]


def listed(stub):
    return [json.loads(text) for page in stub.ListIncidents(v1.ListIncidentsRequest()) for text in page.summary_json]


def scrape(address):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{address}/metrics") as response:
        return response.read().decode()


class Node(contextlib.ExitStack):
    """A standing daemon in this process."""

    def __init__(self, folder, **settings):
        super().__init__()
        self.folder, self.state = folder, folder / "state"
        self.callback(os.umask, os.umask(0o077))
        self.daemon = self.enter_context(Daemon(Settings(state_dir=self.state, metrics="127.0.0.1:0", **settings)))
        self.daemon.gpus.wait_started(30)
        self.address = self.daemon.addresses[0]
        self.stub = stub_for(self.address)

    def job(self, name="train", gpus=("", ""), world_size=None, stub=None):
        job = FakeJob(stub or self.stub, self.folder / "captures", name, gpus, world_size)
        self.callback(job.close)
        return job

    def failed_job(self, **options):
        job = self.job(**options)
        job.die(error("class_target", on_device=True))
        (found,) = job.end()
        return found

    def metric(self, name):
        """Its series, as {(label values in the order of their names): value}."""
        families = text_string_to_metric_families(scrape(self.daemon.metrics_address))
        samples = [sample for family in families for sample in family.samples if sample.name == f"lastgood_{name}"]
        return {tuple(value for _, value in sorted(s.labels.items())): s.value for s in samples}
