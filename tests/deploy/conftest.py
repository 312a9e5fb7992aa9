import time

import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge, start_http_server

from lastgood_protos import v1
from tests.daemon.fakes import SPIKE, Node, error, fails
from tests.support.nvml import FakeNvml


class Exporter:
    """Serves whatever metrics a test gives it, as a node's daemon would."""

    def __init__(self):
        self.registry = CollectorRegistry()
        self._metrics = {}
        self._server, _thread = start_http_server(0, "127.0.0.1", self.registry)
        self.address = f"127.0.0.1:{self._server.server_port}"

    def export(self, name, value, **labels):
        counts = name.endswith("_total")
        if name not in self._metrics:
            kind = Counter if counts else Gauge
            self._metrics[name] = kind(f"lastgood_{name}", name, list(labels), registry=self.registry)
        metric = self._metrics[name].labels(**labels) if labels else self._metrics[name]
        (metric.inc if counts else metric.set)(value)

    def incident(self, job_name, family, role, daemon):
        self.export(
            "incident_timestamp_seconds", time.time(), job_name=job_name, family=family, role=role, daemon=daemon
        )

    def close(self):
        self._server.shutdown()
        self._server.server_close()


@pytest.fixture
def exporter():
    """Makes empty exporters."""
    exporters = []

    def make():
        exporters.append(Exporter())
        return exporters[-1]

    yield make
    for exporter in exporters:
        exporter.close()


@pytest.fixture(scope="module")
def busy_node(tmp_path_factory):
    """The metrics address of a daemon with two GPUs, a job that has failed, and one with a rank on each GPU."""
    folder = tmp_path_factory.mktemp("node")
    with FakeNvml(folder / "nvml").loaded() as nvml, Node(folder, archive=str(folder / "archive")) as node:
        nvml.xid(0, 43)
        failed = node.job("failed", gpus=nvml.uuids)
        failed.ranks[0].on_replay = lambda _: fails(
            diagnosis={"origin": "data", "origin_reason": "a good batch passes"}
        )
        failed.die(error("class_target", on_device=True))
        failed.end()
        for rank in node.job(gpus=nvml.uuids).ranks:
            rank.state.pools.add(name="gpu", used=60 << 30, limit=80 << 30, seconds_left=3600)
            rank.steps(5, gradient_norm=1.5, learning_rate=0.001, step_seconds=0.2, data_wait_seconds=0.01)
            rank.send(asserts=[v1.Assert(number=1, kind="check", time=time.time(), skipped=1)])
            rank.send(asserts=[v1.Assert(number=2, kind="drop", time=time.time(), field="update: a cause")])
        spiking = node.job("spiking", gpus=[""])
        spiking.ranks[0].fault(kind="spike", spike=SPIKE)
        spiking.until(lambda: node.metric("loss_spike_ratio"))
        yield node.daemon.metrics_address
