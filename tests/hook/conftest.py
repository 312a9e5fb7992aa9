"""Drives a recorder in this process as the patches would, without patching torch or starting a relay."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader

from lastgood.batches.sources import Envelope
from lastgood.bundle.manifest import new_id
from lastgood.bundle.writer import BundleWriter
from lastgood.guards import kernels
from lastgood.hook.device import devices
from lastgood.hook.install import observers_for
from lastgood.hook.rank import spool_writer
from lastgood.hook.rank.start import ProcessStart
from lastgood.hook.recorder import Recorder
from lastgood.intercept import registry
from lastgood.intercept.boundary import boundary
from lastgood.intercept.loaders.torch_data import TorchLoader
from lastgood.relay.capture import Sealer
from lastgood.settings import Settings
from lastgood.spool import cleanup
from lastgood.spool.reader import SpoolReader


class _NoEnding:
    """The real one takes over this process's signal handlers."""

    def __init__(self, _spool):
        self.error = None

    def restore(self):
        pass

    def note(self, error=None, **_notes):
        self.error = error or self.error


class Rig:
    def __init__(self, folder, device=None, width=4, is_gated=False, **settings):
        self.folder, self.device = folder, device
        settings = {"learn_limits": False, **settings}
        self.settings = Settings(state_dir=folder / "state", spool_dir=folder / "spools", **settings)
        self.tracker = boundary.watch()
        observers = observers_for(self.settings, ProcessStart(str(folder), {}, False), self.tracker)
        self.tracker.set_observers(*(observers if is_gated else observers[:1]))
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Linear(width, 1))
        if device:
            with device.excusing_waits():
                self.model.cuda()
        self.weights = {}
        self._loader = DataLoader(range(1000), batch_size=3)
        self._pass = None
        self._numbers = itertools.count(1)

    def open_pass(self, loader):
        self._pass = boundary.run(self.tracker.open_pass, TorchLoader(loader), False)
        return self._pass

    def fetch(self, batch, indices=(0, 1, 2)):
        boundary.run(self.tracker.fetch_starting, self._pass or self.open_pass(self._loader))
        boundary.run(self.tracker.fetched, self._pass, batch, Envelope(list(indices)))

    def forward(self, model, *inputs):
        return boundary.run(self.tracker.forward_starting, model, (inputs, {}))

    def backward(self, loss):
        boundary.run(self.tracker.backward_starting, loss)
        loss.backward()
        boundary.run(self.tracker.backward_done)

    def step(self, poison=False, fault=False, lag=3, from_loader=True, extra=None):
        """Step N trains on a batch whose targets are all N."""
        number = next(self._numbers)
        inputs, targets = torch.randn(3, 4), torch.full((3,), float(number))
        if from_loader:
            self.fetch([inputs, targets])
        if self.device:
            inputs, targets = inputs.cuda(non_blocking=True), targets.cuda(non_blocking=True)
        copy_of = self.device.peek if self.device else torch.clone
        self.weights[number] = {name: copy_of(value) for name, value in self.model.state_dict().items()}
        self.forward(self.model, *([inputs] if from_loader else [inputs, targets]))
        if fault:
            self.device.fault_here()
        loss = (self.model(inputs)[:, 0] - targets).square().mean() * (float("nan") if poison else 1)
        if extra:
            extra(loss)
        self.model.zero_grad()
        self.backward(loss)
        with torch.no_grad():
            for parameter in self.model.parameters():
                parameter -= 1e-9 * parameter.grad.sign() + 1e-6
        if self.device:
            self.device.next_step(lag)
        return loss

    @property
    def recorder(self):
        (found,) = (each for each in (*self.tracker.observers, *self.tracker.stopped) if isinstance(each, Recorder))
        return found

    @property
    def spool(self):
        return self.recorder.spool.folder

    def seal(self, folder=None, kind="ending"):
        sealer = Sealer(cleanup.identity_of(self.spool), {}, self.settings)
        report = SimpleNamespace(id=new_id(0), kind=kind, rank=0, what=None, step=None)
        with BundleWriter(self.folder) as writer:
            recording = sealer.fill(writer, SpoolReader(folder or self.spool), report, None, False)
            return writer.commit(self.folder / report.id, vars(report), recording).verify()

    @staticmethod
    def tensors(bundle, entry):
        return load_file(bundle.path(f"{entry['path']}.safetensors"))


@pytest.fixture
def rig(tmp_path, monkeypatch):
    monkeypatch.setattr(spool_writer, "start_relay", lambda _spool: None)
    monkeypatch.setattr(spool_writer, "EndingWriter", _NoEnding)
    monkeypatch.setattr(spool_writer.SpoolWriter, "ensure_relay", lambda _self, **_: None)
    monkeypatch.setattr(registry, "install_gate", lambda: None)

    def start(device=None, **options):
        monkeypatch.setattr(devices, "device_for", lambda tensor: device if device and device.holds(tensor) else None)
        return Rig(tmp_path, device, **options)

    yield start
    boundary.watch()
    if kernels.Guards.present:
        kernels.Guards.present.remove()
