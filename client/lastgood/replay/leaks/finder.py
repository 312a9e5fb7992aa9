"""The player that repeats a good batch, to see what each step leaves behind and which line keeps it."""

import gc
import itertools
import sys
from pathlib import Path
from typing import NoReturn

from lastgood.batches.copying import copy_of
from lastgood.batches.loaders import Loader
from lastgood.batches.sources import Fetch, Pass
from lastgood.records.captures import ErrorReport
from lastgood.records.kinds import Pool
from lastgood.records.memory import Leak
from lastgood.records.places import Place
from lastgood.records.recording import RecordedStep
from lastgood.records.replays import ConfirmPlan, ConfirmResult
from lastgood.replay.leaks.holders import Holder, Holding, Root, Scales, find_holder
from lastgood.replay.runtime import state
from lastgood.replay.runtime.feeder import Delivery, Supply
from lastgood.replay.runtime.player import Player
from lastgood.replay.runtime.recorded import Recorded
from lastgood.steps.observer import Step
from lastgood.system import frames

_WARM_UP, _WEIGHINGS, _MAX_GAP = 2, 3, 4  # in steps, of which a leak must leave room for several
_LEAST_SHARE = 0.25  # of the job's growth


class LeakFinder(Player):
    plan: ConfirmPlan
    result: ConfirmResult

    def __init__(self, plan: ConfirmPlan, recorded: Recorded, folder: Path) -> None:
        super().__init__(plan, ConfirmResult(), recorded, folder)
        shortage = self.recording.memory
        assert shortage and shortage.growth
        self._growth, self._on_gpu = shortage.growth, shortage.pool == Pool.GPU and plan.device == "cuda"
        self._gap = max(1, min(_MAX_GAP, (self._growth.to_step - self._growth.from_step) // 8))
        self._entry = self.wanted[-1].batches[0]
        self._is_repeating, self._steps = False, 0
        self._roots: dict[object, Root] = {}
        self._weighings: list[Holding] = []

    def supply(self, loader: Loader, pass_: Pass) -> Supply:
        key = self.feeder.key_of(pass_)
        if key != self._entry.source or not (self._is_repeating or self.feeder.schedule.peek(key, pass_.number)):
            yield from self.feeder.fill_pass(key, loader, pass_)
            return
        self._is_repeating = True
        batch = self.batches.load(self.batches.good(key) or self._entry, loader, self.plan.refetch)
        yield from ((copy_of(batch), Delivery()) for _ in itertools.count())

    def fetched(self, fetch: Fetch) -> None:
        fetch.payload = Delivery()  # a loop without a loader keeps its own batches
        self._is_repeating |= self.feeder.key_of(fetch.pass_) == self._entry.source

    def step_began(self, step: Step, inputs: object) -> None:
        super().step_began(step, inputs)
        state.hold_weights(self.models)
        sources = [self.feeder.key_of(fetch.pass_) for fetch in step.fetches]
        if not (self._is_repeating and self._entry.source in sources):
            return
        self._steps += 1
        if self.result.leak and self._steps > _WARM_UP + _WEIGHINGS * self._gap:
            self.finish(done=True)
        if not self.result.leak and self._steps >= _WARM_UP and (self._steps - _WARM_UP) % self._gap == 0:
            self._weigh()

    def _weigh(self) -> None:
        self.progress("repeating a good batch, to see what stays behind")
        gc.collect()
        running = [frame.live for frame in frames.callers()][::-1]
        modules = [each for each in list(sys.modules.values()) if frames.is_users_module(each)]
        roots = [self._roots.setdefault(live, frames.ReplayFrame(live)) for live in running]
        self._weighings.append(Scales(self._on_gpu).weigh([*roots, *modules]))
        if len(self._weighings) < _WEIGHINGS:
            return
        holder = find_holder(self._weighings, self._on_gpu)
        if holder is None or not self._explains_growth(holder):
            self.finish(done=True)
        size, nodes = round(holder.size / self._gap), round(holder.nodes / self._gap)
        self.result.leak = Leak(holder=holder.name, size=size, nodes=nodes)
        self.save()
        before = holder.state()
        frames.follow_lines(running, lambda place: self._blame(place) if holder.state() != before else None)

    def _explains_growth(self, holder: Holder) -> bool:
        """On the host, a graph's many small nodes pin far more of the heap than they weigh."""
        keeps_graphs = holder.nodes >= self._gap and not self._on_gpu
        return keeps_graphs or holder.size >= _LEAST_SHARE * self._growth.per_step * self._gap

    def _blame(self, place: frames.LazyPlace) -> NoReturn:
        assert self.result.leak
        found = self.result.leak.place = place()
        self.result.leak.source = frames.source_around(found or Place())
        self.finish(done=True)

    def step_passed(self, delivery: Delivery, step: RecordedStep) -> None:
        pass

    def script_failed(self, delivery: Delivery, error: ErrorReport) -> NoReturn:
        self.finish(error=error)
