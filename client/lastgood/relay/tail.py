"""Follows a live spool: new steps, asserts and limits."""

import sys
from typing import Any

from lastgood.records.limits import PublishedLimits
from lastgood.records.spikes import Spikes
from lastgood.redaction.redactor import Redactor
from lastgood.relay.messages import assert_messages, step_messages
from lastgood.spool import layout
from lastgood.spool.reader import SpoolReader
from lastgood.system import documents

_MAX_STEPS_PER_REPORT = 512
_MAX_LIMITS_BYTES = 768 << 10  # the daemon takes 1 MiB of state
_GIVES_UP_AFTER = 256  # steps that the host is ahead of one that the device never confirmed


class Tail:
    def __init__(self, reader: SpoolReader, redactor: Redactor) -> None:
        self.dropped = self.skipped = 0
        self._reader, self._redactor = reader, redactor
        self._step = self._event = self._pass_ended_at = 0
        self._fetch = self._begun = 0

    def progress(self) -> tuple[int, int]:
        """The newest step and fetch."""
        self._begun = max(self._reader.steps.after(self._begun), default=self._begun)
        self._fetch = max(self._reader.fetches.after(self._fetch), default=self._fetch)
        return self._begun, self._fetch

    @property
    def in_pass(self) -> bool:
        return self._begun > self._pass_ended_at

    def steps(self, rank_is_dead: bool) -> list[Any]:
        """The new steps. Each comes once, when the device has finished it or never will."""
        numbers, found = list(self._reader.steps.after(self._step)), []
        for number in numbers[:_MAX_STEPS_PER_REPORT]:
            if not (rank_is_dead or self._reader.is_confirmed(number) or numbers[-1] - number > _GIVES_UP_AFTER):
                break
            step = self._reader.statistics(number)
            messages = step_messages([step] if step else [])
            self.dropped += number - self._step - len(messages)
            self._step = number
            found += messages
        return found

    def asserts(self) -> list[Any]:
        found = []
        for number in self._reader.events.after(self._event):
            self._event = number
            notice = self._reader.events.record(self._event)
            if notice and notice.kind == "pass_ended":
                self._pass_ended_at = notice.step
            elif notice:
                self.skipped = min(max(notice.skipped_so_far, self.skipped), sys.maxsize)
                found += assert_messages(self._event, self._redactor.document(notice))
        return found

    def spikes(self) -> str:
        known = documents.load(Spikes, self._reader.folder / layout.SPIKES)
        return documents.encode(known) if known else ""

    def limits(self) -> str:
        """The limits as JSON, with fewer of them if they would not fit in a report."""
        known = documents.load(PublishedLimits, self._reader.folder / layout.LIMITS) or PublishedLimits()
        while len(text := documents.encode(known)) > _MAX_LIMITS_BYTES:
            known.limits, known.tolerated = known.limits[: len(known.limits) * 3 // 4], {}
        return text
