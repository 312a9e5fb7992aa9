"""Kills and full disks inside the guards and the gate, and while the evidence of a dropped step is sealed."""

from dataclasses import replace

import pytest

from tests.faults.staged import checks
from tests.faults.staged.rounds import Job, play
from tests.faults.staged.traps import DAEMON, FREEZE, GATE, RELAY, STATE, VOTE, Trap

pytestmark = [pytest.mark.faults, pytest.mark.whole_job]


@pytest.mark.parametrize(("policy", "fault"), [("skip", "index"), ("stop", "nan")])
def test_a_lone_rank_is_killed_at_each_stage(space, bare, policy, fault):
    jobs = [Job(policy, fault, traps=[Trap("rank", stage)]) for stage in GATE | STATE | FREEZE]
    checks.assert_sound(play(space, jobs), bare)


@pytest.mark.parametrize(("policy", "wrap"), [("skip", "ddp"), ("stop", "fsdp2")])
def test_the_peer_of_a_rank_that_dies_inside_the_gate_ends_too(space, bare, policy, wrap):
    places = [*((stage, rank) for stage in ("before the vote", *VOTE, "after the vote") for rank in (0, 1))]
    places += [("in the state's first file", 1), ("after the freeze", 1)]
    jobs = [Job(policy, "index", wrap, [Trap("rank", stage, rank=rank)]) for stage, rank in places]
    checks.assert_sound(play(space, jobs), bare)


def test_the_disk_fills_while_the_gate_writes(space, bare):
    jobs = [Job(traps=[Trap("rank", stage, "full disk")]) for stage in list(STATE)[:-1]]
    midway = Trap("rank", "in the state's first file", "full disk", rank=1)
    of_replicas = replace(midway, rank=None)  # one writes for both
    jobs += [Job("record", "nan", "ddp", [of_replicas]), Job("stop", "nan", "fsdp2", [midway])]
    checks.assert_sound(played := play(space, jobs), bare)
    for job in jobs:
        (bundle,) = checks.stored(played, job)
        assert any(words in str(bundle.incident.lacks) for words in ("No space left", "leaves no room")), job


@pytest.mark.parametrize("disk", ["state", "spools"])
def test_a_step_is_dropped_even_if_there_is_no_room_for_its_evidence(space, bare, disk):
    job = Job(traps=[Trap("rank", "in the state's first file", "full disk", disk=disk)])
    played = play(space, [job])
    assert (played.unfired, list(checks.of_ranks(played, job, bare))) == ([], [])
    assert "dropped the update of step 5" in played.log and "Traceback" not in played.log


def test_a_relay_is_killed_at_each_stage(space, bare):
    checks.assert_sound(play(space, [Job(traps=[Trap("relay", stage)]) for stage in RELAY]), bare)


@pytest.mark.parametrize("standing", [False, True])
@pytest.mark.parametrize("stages", [list(DAEMON)[:3], list(DAEMON)[3:]], ids=["bundle", "record"])
def test_a_daemon_is_killed_at_each_stage(space, bare, stages, standing):
    traps = [Trap("daemon", stage) for stage in stages if not (standing and "parcel" in stage)]
    checks.assert_sound(play(space, [Job(), Job("stop")], traps, standing=standing), bare)
