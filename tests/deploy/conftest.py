import time
from contextlib import contextmanager

import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge, start_http_server

from lastgood_daemon.gpu.collector import GpuCollector
from lastgood_daemon.gpu.watch import GpuWatch
from tests.support.nvml import FakeNvml

RANK_GAUGES = {
    "step": 41207,
    "epoch": 56,
    "loss": 0.25,
    "gradient_norm": 1.5,
    "learning_rate": 0.001,
    "step_duration_seconds": 0.2,
    "data_wait_seconds": 0.01,
    "rank_running": 1,
    "rank_slow": 0,
}
RANK_COUNTERS = ("steps", "non_finite_steps", "non_finite_inputs", "hook_seconds", "dropped_steps", "skipped_samples")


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


@contextmanager
def closing_exporters():
    exporters = []

    def make():
        exporters.append(Exporter())
        return exporters[-1]

    yield make
    for exporter in exporters:
        exporter.close()


@pytest.fixture
def exporter():
    """Makes empty exporters."""
    with closing_exporters() as make:
        yield make


@pytest.fixture(scope="module")
def busy_node(tmp_path_factory):
    """The metrics address of a node with two GPUs, and a job that has a rank on each and has had an incident."""
    with FakeNvml(tmp_path_factory.mktemp("nvml")).loaded() as fake, closing_exporters() as make:
        watch = GpuWatch()
        watch.start()
        assert watch.wait_started(30)
        fake.xid(0, 43)
        watch.refresh(30)
        node = make()
        node.registry.register(GpuCollector(watch))
        for rank, uuid in enumerate(fake.uuids):
            labels = {"job_name": "train", "rank": rank}
            for name, value in RANK_GAUGES.items():
                node.export(name, value, **labels)
            for name in RANK_COUNTERS:
                node.export(f"{name}_total", 0, **labels)
            node.export("last_seen_timestamp_seconds", time.time(), **labels)
            node.export("asserts_total", 0, **labels, kind="check")
            node.export("rank_gpu_info", 1, **labels, UUID=uuid)
        node.incident("train", "class_target", "culprit", "node-a:19711")
        node.export("last_assert_timestamp_seconds", time.time(), job_name="train", daemon="node-a:19711")
        node.export("last_skip_timestamp_seconds", time.time(), job_name="train", daemon="node-a:19711")
        node.export("incidents_total", 1, family="class_target")
        node.export("replays_total", 1, verdict="reproduced")
        node.export("store_bytes", 1 << 20)
        node.export("store_limit_bytes", 1 << 30)
        node.export("store_incidents", 1)
        node.export("store_errors_total", 0)
        node.export("build_info", 1, version="0.1.0")
        yield node.address
        watch.stop()
