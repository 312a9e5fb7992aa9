"""Follows a job's stall from the moment that all its local ranks stand still until they go on or end."""

import time
from dataclasses import dataclass

from lastgood.bundle.manifest import new_id
from lastgood.records.captures import EndingReport, StallReport
from lastgood.records.kinds import Exit, Family, Role
from lastgood.records.positions import Position
from lastgood.relay.positions import wait_shown_by
from lastgood.system import documents
from lastgood_daemon.incidents.assessment import Assessment, StalledRank, assess_stall
from lastgood_daemon.incidents.case import Case
from lastgood_daemon.incidents.ranks import Rank
from lastgood_daemon.incidents.stages import Stage


@dataclass
class Stalls:
    _case: Case | None = None

    def explains(self, found: Assessment) -> bool:
        """A stall of victims has raised no alert, so the way in which they end still has to."""
        stall = self._case.assessment if self._case else None
        follows = found.family in (Family.COLLECTIVE_TIMEOUT, Family.KILLED, Family.PEER_LOST)
        return follows and stall is not None and stall.role != Role.VICTIM

    def begin(self, alive: list[Rank], now: float) -> Case | None:
        if self._case or not alive or not all(rank.state.stalled for rank in alive):
            return None
        reports = list(map(_stalled, alive))
        if found := assess_stall(reports):
            case = self._case = Case(new_id(time.time()), alive[0].owner, now, assessment=found, stage=Stage.STALLED)
            case.stacks = {str(report.rank): report.stack for report in reports}
            case.statistics = {rank.identity.rank: list(rank.steps) for rank in alive}
        return self._case

    def follow(self, alive: list[Rank], endings: list[EndingReport], ranks: int) -> None:
        if not (case := self._case) or case.stage is not Stage.STALLED:
            return
        went_well = sum(not rank.state.stalled for rank in alive) + sum(e.ending.how == Exit.EXITED for e in endings)
        if went_well == ranks:
            case.recovered, self._case = True, None  # a later stall is another incident
        if case.recovered or not alive:
            case.replays.stop("the job went on" if case.recovered else "the job ended")
            case.move(Stage.CLOSED)


def _stalled(rank: Rank) -> StalledRank:
    identity, state = rank.identity, rank.state
    hung = (report for report in rank.reports.values() if isinstance(report, StallReport))
    told = state.position_json and documents.parse(Position, state.position_json, "a rank's position")
    return StalledRank(
        time=time.time(),
        job=rank.job,
        host=identity.host,
        restart=identity.restart,
        rank=identity.rank,
        world_size=identity.world_size,
        gpu_uuid=identity.gpu_uuid or None,
        epoch=None if told and told.fetching and told.loader_ended else rank.latest.epoch,
        step=state.steps_begun + bool(told and told.fetching),  # the one that the batch is for
        stack=state.stack[:8000],
        in_pass=state.in_pass,
        report=next((each for each in hung if each.step > state.steps_begun), None),
        position=told or Position(rank=identity.rank, step=state.steps_begun, waits_in=wait_shown_by(state.stack)),
    )
