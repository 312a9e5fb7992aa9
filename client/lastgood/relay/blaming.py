"""Hands the samples that a replay has blamed to their job, which may still run."""

from lastgood import quarantine_file, state
from lastgood.records.conclusions import Diagnosis
from lastgood.records.kinds import Origin
from lastgood.records.spool import BlamedSample, BlamedSamples, Identity
from lastgood.settings import Settings
from lastgood.spool import cleanup, layout
from lastgood.system import documents


def tell_job(found: Diagnosis, identity: Identity, settings: Settings, incident_id: str) -> None:
    """Lists them in the job's quarantine file, which a restarted rank reads, and under `skip` in its live spools."""
    lines = quarantine_file.blamed(found, incident_id)
    if not (lines and found.dataset and found.origin == Origin.DATA):
        return
    new = [BlamedSample(dataset=found.dataset, index=line.sample, mark=line.mark) for line in lines]
    for spool in layout.existing(settings, identity.run) if settings.on_fault == "skip" else ():
        if (rank := cleanup.identity_of(spool)) and rank.job == identity.job:
            known = documents.load(BlamedSamples, spool / layout.BLAMED) or BlamedSamples(samples=[])
            documents.write(spool / layout.BLAMED, BlamedSamples(samples=[*known.samples, *new]))
    quarantine_file.add(settings.quarantine or state.quarantine(settings.state_dir, identity.job), found.dataset, lines)
