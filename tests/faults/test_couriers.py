"""Couriers that are killed, an archive that vanishes, and a webhook that fails."""

import pytest

from tests.faults.staged import checks
from tests.faults.staged.rounds import Job, play
from tests.faults.staged.traps import ARCHIVE, NOTIFY, Trap

pytestmark = [pytest.mark.faults, pytest.mark.whole_job]


def test_the_couriers_are_killed_at_each_stage(space, bare):
    traps = [Trap("archive courier", stage) for stage in ARCHIVE] + [Trap("notify courier", stage) for stage in NOTIFY]
    checks.assert_sound(play(space, [Job(), Job("stop")], traps), bare)


def test_the_archive_is_away_at_each_stage_and_the_webhook_fails(space, bare):
    traps, refusals = [Trap("archive courier", stage, "archive away") for stage in ARCHIVE], ["500", "hangs up", "429"]
    checks.assert_sound(played := play(space, [Job(), Job("stop")], traps, refusals), bare)
    assert played.webhook.refused == refusals and "cannot use the archive" in played.log


def test_the_archive_is_emptied_at_each_stage(space, bare):
    traps = [Trap("archive courier", stage, "archive emptied") for stage in ARCHIVE]
    checks.assert_sound(play(space, [Job(), Job("stop")], traps), bare)


def test_a_daemon_dies_between_storing_an_incident_and_queueing_its_message(space, bare):
    job = Job(traps=[Trap("rank", "before the vote")])  # a kill is told only once it is final
    checks.assert_sound(play(space, [job], [Trap("daemon", "before the webhook's parcel")]), bare)
