import pytest

from lastgood_daemon.gpu.watch import GpuWatch
from tests.support.nvml import FakeNvml


@pytest.fixture
def fake(tmp_path):
    with FakeNvml(tmp_path / "nvml").loaded() as fake:
        yield fake


@pytest.fixture
def start(fake):
    """Starts a watch. With the default interval it samples only on `refresh`."""
    watches = []

    def start(interval=60.0, wait=True):
        watch = GpuWatch(interval)
        watches.append(watch)
        watch.start()
        assert not wait or watch.wait_started(30)
        return watch

    yield start
    fake.release()
    for watch in watches:
        watch.stop()
