"""Carries out one replay order, under the job's own user, environment and container."""

import contextlib
import math
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lastgood.bundle import private_start
from lastgood.bundle.manifest import Bundle
from lastgood.bundle.writer import BundleWriter
from lastgood.errors import LastgoodError
from lastgood.records.conclusions import Diagnosis, ReplayResult
from lastgood.records.kinds import Family, Verdict
from lastgood.records.replays import ConfirmPlan
from lastgood.records.spool import Identity
from lastgood.redaction.redactor import Redactor
from lastgood.relay import blaming
from lastgood.relay.messages import wire_text
from lastgood.replay import beside, exchange, verdict
from lastgood.replay.driver import Driver, rank_variables
from lastgood.replay.launch import Launcher
from lastgood.replay.surroundings import of_job
from lastgood.settings import Settings
from lastgood.system import documents
from lastgood_protos import v1


class Replayer(threading.Thread):
    def __init__(
        self,
        order: Any,
        capture: Bundle | None,
        start: tuple[Identity, dict[str, str], Settings, Redactor],
        attach: Callable[[Bundle], None],
        changed: Callable[[], None],
    ) -> None:
        super().__init__(daemon=True)
        self.order = order
        self.cancelled = False
        self.message: Any = v1.ReplayResult(order_id=order.order_id)
        self._capture, self._attach, self._changed = capture, attach, changed
        self._identity, self._variables, self._settings, self._redactor = start
        self._result: ReplayResult | None = None

    def _tell(self, progress: str = "", final: bool = False) -> None:
        result = documents.encode(self._redactor.document(self._result)) if self._result else ""
        self.message = v1.ReplayResult(
            order_id=self.order.order_id,
            final=final,
            progress=wire_text(self._redactor.text(progress)),
            result_json=result,
        )
        self._changed()

    def run(self) -> None:
        try:
            with tempfile.TemporaryDirectory(prefix="lastgood-replay-") as folder:
                self._replay(Path(folder).resolve())
        except Exception as error:  # the daemon waits for an answer, and a verdict that was reached still stands
            reason = f"the replay could not be run: {type(error).__name__}: {error}"
            result = self._result = self._result or ReplayResult(verdict=Verdict.NOT_REPLAYED)
            result.reason, result.diagnosis = result.reason or reason, result.diagnosis or Diagnosis()
            result.diagnosis.unknown.append(reason)
        self._tell(final=True)

    def _replay(self, folder: Path) -> None:
        if self._capture is None:
            raise FileNotFoundError("the capture is gone")
        identity, device = self._identity, self._identity.device
        start, report = private_start.load(self._capture, self._settings.state_dir), self._capture.report
        visible = self._variables.get("CUDA_VISIBLE_DEVICES", "").split(",")
        is_listed = any(visible) and device.index is not None and device.index < len(visible)
        by_index = visible[device.index or 0] if is_listed else device.index
        job_ended = math.inf if self.order.beside_job else time.time()
        launcher = Launcher(
            identity.command,
            Path(identity.cwd),
            {**self._variables, **rank_variables(identity, self._variables)},
            self._settings,
            folder,
            device.type,
            self.order.gpu_uuid or (None if by_index is None else str(by_index)),
            on_progress=self._tell,
            goes_on=lambda: not self.cancelled,
            surroundings=of_job.as_job_started(start, job_ended, of_job.edited_sources(start), self._capture),
        )
        if self.order.beside_job:
            if reason := beside.lack_of_room(self.order.rank_bytes, self._capture.size):
                self._result = ReplayResult(verdict=Verdict.NOT_REPLAYED, reason=reason)
                return
            launcher.is_beside_job, launcher.is_job_stalled = True, report.kind == "stall"
            if not self.order.gpu_uuid:
                launcher.device, launcher.gpu = "cpu", None
        family = Family(self.order.family) if self.order.family else None
        if report.kind == "ending":
            plan = ConfirmPlan(family=family, error=report.ending.error, signal=report.ending.signal)
        else:
            plan = ConfirmPlan(family=family, error=report.error if report.kind == "non_finite" else None)
        with contextlib.closing(launcher):
            self._drive(Driver(self._capture, launcher, plan), launcher)

    def _drive(self, driver: Driver, launcher: Launcher) -> None:
        result = self._result = driver.confirm(rerun=self.order.rerun)
        if self.order.diagnose and verdict.is_jobs_fault(result):

            def tell_findings(progress: str) -> None:  # the daemon keeps them if the user will not wait
                result.diagnosis = driver.diagnosis_so_far() or result.diagnosis
                self._tell(progress)

            launcher.on_progress = tell_findings
            self._tell("running trials")
            result.diagnosis = driver.diagnose(result)
            if (self.order.beside_job or not self._identity.run) and result.verdict == Verdict.REPRODUCED:
                self._tell_job(self._redactor.document(result.diagnosis))
            self._send_attachments(launcher.folder / exchange.ATTACHMENTS)

    def _tell_job(self, found: Diagnosis) -> None:
        assert self._capture
        report = self._capture.report
        if not (report.kind == "non_finite" and report.drop and report.drop.outcome == "evaluation"):
            with contextlib.suppress(OSError, LastgoodError):  # the report still names them
                blaming.tell_job(found, self._identity, self._settings, self.order.incident_id)

    def _send_attachments(self, folder: Path) -> None:
        if not folder.is_dir():
            return
        assert self._capture
        with BundleWriter(folder.parent) as writer:
            for path in folder.iterdir():
                if path.suffix == ".py":  # it quotes the job's code and errors
                    writer.add(f"repro/{path.name}", [self._redactor.data(path.read_bytes())])
                else:
                    writer.add_file(f"repro/{path.name}", path)
            attachments = writer.commit(folder.with_name("sealed"), {"id": self._capture.id}, {})
        with contextlib.suppress(OSError):
            self._attach(attachments)
