"""CudaDevice against a stand-in for torch.cuda that has nothing to wait with."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from lastgood.hook.device import devices
from lastgood.hook.device.devices import CudaDevice
from lastgood.records.codec import to_json


class Runtime:
    def __init__(self, code=0, name="H100"):
        self.calls, self._code, self._name, self.current = [], code, name, None

    @contextlib.contextmanager
    def device(self, device):
        self.current = device
        yield
        self.current = None

    def cudart(self):
        def note(name):
            return lambda *arguments: self.calls.append((name, self.current, *arguments)) or self._code

        return SimpleNamespace(cudaHostRegister=note("register"), cudaHostUnregister=note("unregister"))

    def get_device_properties(self, index):
        return SimpleNamespace(name=self._name, uuid=f"6f1c{index}")

    def device_count(self):
        return 8

    def get_rng_state(self, _device):
        return torch.arange(16, dtype=torch.uint8)


HERE = torch.device("cpu")


def test_pages_are_registered_on_the_ranks_own_gpu():
    runtime, pages = Runtime(), torch.zeros(4096, dtype=torch.uint8)
    device = CudaDevice(HERE, runtime)
    assert device.share(pages)
    device.unshare(pages)
    assert runtime.calls == [("register", HERE, pages.data_ptr(), 4096, 0), ("unregister", HERE, pages.data_ptr())]


def test_a_refused_registration_is_consumed_before_the_script_can_trip_on_it(monkeypatch):
    pages, launches = torch.zeros(8), []

    def launch(*_args, **_kwargs):
        launches.append(1)
        if len(launches) == 1:
            raise RuntimeError("CUDA error: invalid argument")

    monkeypatch.setattr(torch, "ones", launch)
    assert not CudaDevice(HERE, Runtime(code=1)).share(pages)
    assert len(launches) == 2


def test_every_copy_is_asynchronous(monkeypatch):
    modes, copy = [], torch.Tensor.copy_
    monkeypatch.setattr(
        torch.Tensor, "copy_", lambda t, s, non_blocking=False: modes.append(non_blocking) or copy(t, s)
    )
    monkeypatch.setattr(devices, "foreach_copy", lambda ts, ss, **mode: ts[0].copy_(ss[0], **mode))
    device, target, words = CudaDevice(HERE, Runtime()), torch.zeros(2), torch.zeros(3, dtype=torch.float64)
    device.copy([target], [torch.ones(2)])
    device.commit(words, 1, 2**40 + 0.5)
    assert modes == [True, True]
    assert (target.tolist(), words.tolist()) == ([1, 1], [0, 2**40 + 0.5, 0])


def test_a_commit_word_is_the_value_given_whatever_came_before():
    device, words = CudaDevice(HERE, Runtime()), torch.zeros(2, dtype=torch.float64)
    for value in (*range(1, 200), 199.5, 200, 150, 4096, 201, 2**52):
        device.commit(words, 1, value)
        assert words.tolist() == [0, value]


@pytest.mark.parametrize(("name", "uuid"), [("H100", "GPU-6f1c"), ("H100 MIG 1g.10gb", "MIG-6f1c")])
def test_it_names_its_gpu_as_nvml_does(name, uuid):
    device = CudaDevice(torch.device("cuda:3"), Runtime(name=name))
    others = [f"{uuid}{index}" for index in range(8) if index != 3]
    expected = {"type": "cuda", "index": 3, "count": 8, "name": name, "uuid": f"{uuid}3", "others": others}
    assert to_json(device.describe()) == expected
    assert device.rng_state() == bytes(range(16))
    assert not device.holds(torch.zeros(1))
