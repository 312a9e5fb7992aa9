"""The page's sections on what came before the fault: each rank's statistics, and the GPUs' telemetry."""

import math
import re
from collections import defaultdict
from typing import NamedTuple

from lastgood.bundle.manifest import MEMORY_HISTORY, Bundle
from lastgood.records.gpus import GpuHistory, Telemetry
from lastgood.records.kinds import Family
from lastgood.records.memory import MemoryHistory, Shortage
from lastgood.records.steps import StepHistory, StepStatistics
from lastgood_daemon.report.page import plots
from lastgood_daemon.report.page.plots import Chart, Line
from lastgood_daemon.report.page.samples import bounds_of

_STATISTICS = re.compile(r"statistics/rank-(\d+)\.json")
_MEASURES = {"loss": "Loss", "gradient_norm": "Gradient norm", "learning_rate": "Learning rate"}
_TELEMETRY = {  # the title, and what to divide by
    "utilization": ("Utilisation, %", 1),
    "memory_used": ("Memory, GiB", 2**30),
    "temperature": ("Temperature, °C", 1),
    "power": ("Power, W", 1),
}
_MAX_RANKS = 16
_MAX_FIELDS = 4


class Statistics(NamedTuple):
    charts: list[Chart]
    ranks: list[Line]  # for the legend
    note: str


class Gpus(NamedTuple):
    charts: list[Chart]
    lines: list[Line]  # for the legend
    recorded: Telemetry
    fault_time: float


def _ranges(steps: list[StepStatistics], rank: int, is_lead: bool) -> dict[str, Line]:
    lines: dict[str, Line] = defaultdict(lambda: Line(rank, is_lead=is_lead))
    for step in steps:
        for field in step.fields:
            if field.min is not None and field.max is not None:
                lines[field.name].points.append((step.step, field.max))
                lines[field.name].lower.append((step.step, field.min))
            if field.non_finite:
                lines[field.name].points.append((step.step, math.nan))
    return lines


def _memory_chart(bundle: Bundle, memory: Shortage) -> Chart | None:
    points: list[plots.Point] = [
        (step, used / 2**20) for step, used in bundle.load(MemoryHistory, MEMORY_HISTORY).levels
    ]
    line = Line(bundle.incident.rank or 0, points, is_lead=True)
    title = f"Use of {memory.pool.noun} between steps, and its limit, MiB"
    return plots.chart(title, [line], memory.step, "step {:.0f}", [memory.limit / 2**20])


def statistics(bundle: Bundle) -> Statistics | None:
    incident = bundle.incident
    culprit, fault = incident.rank, incident.step or None
    is_spike = incident.family is Family.LOSS_SPIKE
    ranks = sorted(int(match[1]) for name in bundle.files if (match := _STATISTICS.fullmatch(name)))
    measures: dict[str, list[Line]] = defaultdict(list)
    ranges: dict[str, list[Line]] = defaultdict(list)
    shown = sorted(sorted(ranks, key=lambda rank: rank != culprit)[:_MAX_RANKS])
    for rank in shown:
        steps = bundle.load(StepHistory, f"statistics/rank-{rank}.json").steps
        steps = [step for step in incident.own_history(steps) if fault is None or is_spike or step.step <= fault]
        for name in _MEASURES:
            points: list[plots.Point] = [(at.step, value) for at in steps if (value := getattr(at, name)) is not None]
            measures[name].append(Line(rank, points, is_lead=rank == culprit))
        for name, line in _ranges(steps, rank, rank == culprit).items():
            ranges[name].append(line)
    if len({value for line in measures["learning_rate"] for _, value in line.points}) < 2:
        del measures["learning_rate"]
    charts = [plots.chart(_MEASURES[name], lines, fault, "step {:.0f}") for name, lines in measures.items()]
    field = next((sample.field for sample in incident.samples), None)
    bounds = bounds_of(incident)
    limits = [limit for limit in (bounds.low, bounds.high) if limit is not None] if bounds else []
    for name in sorted(ranges, key=lambda name: name != field)[:_MAX_FIELDS]:
        charts.append(plots.chart(f"Range of {name}", ranges[name], fault, "step {:.0f}", limits * (name == field)))
    if incident.memory and MEMORY_HISTORY in bundle.files:
        charts.insert(0, _memory_chart(bundle, incident.memory))
    drawn = list(filter(None, charts))
    moment = "last step before the stall" if incident.family is Family.STALL else "failing step"
    moment = "onset" if is_spike else moment
    how = "A cross is a value that is not finite." * any(trace.crosses for chart in drawn for trace in chart.traces)
    how += f" The upright line is the {moment}." * bool(fault)
    how += " The red dashes bound the allowed values." * bool(limits and field in ranges)
    how += f" {len(shown)} of {len(ranks)} ranks are shown." * (len(shown) < len(ranks))
    return Statistics(drawn, measures["loss"], how.strip()) if drawn else None


def telemetry(bundle: Bundle) -> Gpus | None:
    if "gpu.json" not in bundle.files or not (recorded := bundle.load(Telemetry, "gpu.json")).gpus:
        return None
    own, when = bundle.incident.gpu_uuid, bundle.incident.time or 0.0

    def line(gpu: GpuHistory, name: str = "power", divisor: int = 1) -> Line:
        points = [(at.time - when, value / divisor) for at in gpu.samples if (value := getattr(at, name)) is not None]
        return Line(gpu.index, points, is_lead=own is not None and own in (gpu.uuid, *gpu.mig_uuids))

    charts = (
        plots.chart(title, [line(gpu, name, divisor) for gpu in recorded.gpus], 0, "{:.0f} s")
        for name, (title, divisor) in _TELEMETRY.items()
    )
    return Gpus(list(filter(None, charts)), list(map(line, recorded.gpus)), recorded, when)
