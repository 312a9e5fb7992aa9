"""The relay's main loop."""

import contextlib
import logging
import os
import shlex
import shutil
import threading
import time
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import Any

import grpc

from lastgood import settings, state
from lastgood.archive import urls
from lastgood.bundle.manifest import Bundle
from lastgood.records.codec import from_json
from lastgood.records.positions import Position
from lastgood.records.spool import EarlyReports, Identity, RelayWarning, StartedWith
from lastgood.relay import channel, hung_fetch, leftovers, positions
from lastgood.relay.fault_log import FaultLog
from lastgood.relay.link import Link
from lastgood.relay.messages import pool_messages, step_messages, wire_text
from lastgood.relay.rank_process import RankProcess
from lastgood.relay.replayer import Replayer
from lastgood.relay.stall import StallWatch
from lastgood.relay.tail import Tail
from lastgood.spool import cleanup, layout
from lastgood.spool.reader import SpoolReader
from lastgood.spool.relay_process import start_relay
from lastgood.system import documents, processes, slurm
from lastgood_protos import v1

_LOG_BYTES = 64 << 10
_MAX_URL = 512
_WARN_AFTER_SECONDS = 5
_WAITS_FOR_RESTART_SECONDS = 30
_IDENTITY_FIELDS = ("attempt", "run", "job", "host", "rank", "world_size", "local_ranks", "restart", "pid")

log = logging.getLogger(__name__)


def _inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except OSError:
        return None


class Relay:
    def __init__(self, spool: Path) -> None:
        started_with = from_json(StartedWith, documents.read(spool / layout.ENVIRONMENT), "the spool")
        self._spool, self._variables = spool, started_with.rank
        self._settings = settings.load(environ=started_with.settings)
        self._identity = from_json(Identity, documents.read(spool / layout.IDENTITY), "the spool")
        self._reader = SpoolReader(spool)
        self._process = RankProcess(spool, self._identity)
        self._faults = FaultLog(spool, self._settings, self._variables)
        self._redactor = self._faults.sealer(self._identity).redactor
        self._tail = Tail(self._reader, self._redactor)
        self._stall = StallWatch(self._reader, self._identity.pid, self._settings.stall_seconds)
        self._position: Position | None = None  # while it is stalled
        archive = wire_text(urls.without_credentials(self._settings.archive or ""))
        self._archive = archive if self._identity.run and len(archive.encode()) <= _MAX_URL else ""
        self._lock_inode = _inode(spool / layout.RELAY_LOCK)
        self._has_ended = False  # the rank has died, and its ending is sealed
        self._begun = 0
        self._told: set[str] = set()
        self._for_log: dict[str, str] = {}
        self._uploads: dict[str, threading.Thread] = {}
        self._replayer: Replayer | None = None
        embedded = self._identity.run and (slurm.shared_step(self._variables) or self._identity.run)
        default = f"unix:{state.daemon_socket(self._settings.state_dir, embedded)}"
        self._link = Link(next(iter(self._settings.daemon), default), self._settings, self._report)

    def _report(self, first: bool) -> Any:
        """Runs on the link's thread. A new stream may reach a new daemon, so it hears of every open fault again."""
        has_ended, identity = self._has_ended, self._identity
        report = v1.RankReport(
            identity=v1.RankIdentity(
                session=self._spool.name,
                gpu_uuid=identity.device.uuid,
                archive=self._archive,
                **{name: getattr(identity, name) for name in _IDENTITY_FIELDS},
            ),
            replay=self._replayer and self._replayer.message,
        )
        if first:  # it is lost if no daemon answers, so it holds nothing that is told only once
            self._told = set()
        else:
            self._add_news(report, has_ended)
        report.state.CopyFrom(self._state(has_ended))
        return report

    def _add_news(self, report: Any, has_ended: bool) -> None:
        faults = self._faults
        report.steps.extend(self._tail.steps(rank_is_dead=has_ended))
        report.asserts.extend(self._tail.asserts())
        for fault_id in (fault_id for fault_id in faults.ids_to_tell if fault_id not in self._told):
            self._told.add(fault_id)
            report.faults.add(
                id=fault_id,
                incident_id=faults.claims.get(fault_id),
                report_json=documents.encode(faults.reports[fault_id]),
                recent_steps=step_messages(faults.statistics.get(fault_id, [])),
            )

    def _state(self, has_ended: bool) -> Any:
        """A death is told at once: sealing may take long, and meanwhile the rank's GPU is free for a replay."""
        identity, position = self._identity, self._position
        alive = processes.is_alive(identity.pid, identity.pid_started)
        return v1.RankState(
            alive=alive,
            job_over=has_ended and self._process.is_job_over(),
            in_pass=self._tail.in_pass,
            stalled=position is not None,
            stack=wire_text(self._redactor.text(self._stall.stack)) if position else "",
            position_json=documents.encode(position) if position else "",
            steps_begun=self._begun,
            dropped_steps=self._tail.dropped,
            skipped_samples=self._tail.skipped,
            limits_json=self._tail.limits(),
            spikes_json=self._tail.spikes(),
            memory_bytes=processes.resident_bytes(identity.pid) if alive else 0,
            pools=pool_messages(self._faults.memory) if alive else [],
        )

    def run(self) -> None:
        if not self._identity.run:
            threading.Thread(target=cleanup.remove_stale, args=(self._settings,), daemon=True).start()
        while self._process.is_alive():
            self._look()
            self._look_for_stall()
            self._look_at_memory()
            self._follow_orders()
            self._warn_if_alone()
            self._process.wait(0.25)
        self._look()
        if not self._faults.has_ending:
            self._faults.seal_ending(self._identity, self._process, self._reader, self._stall)
        self._has_ended, self._link.pause = True, 0.1
        self._link.send_now()
        self._free_spool()
        died = time.monotonic()
        while self._faults.open_ids and not self._gives_up(time.monotonic() - died):
            self._link.has_orders.wait(0.1)
            self._link.has_orders.clear()
            self._follow_orders()
        if self._replayer:
            self._replayer.cancelled = True
            self._replayer.join()
        for folder in self._faults.saved_states:
            leftovers.remove(folder)
        self._faults.memory.ring.close()
        self._reader.close()  # under a low open-file limit, removing the spool needs them

    def _hand_over_if_restored(self) -> None:
        """Starts a new relay if the rank has made its deleted spool again, in files that this one has not mapped."""
        if _inode(self._spool / layout.RELAY_LOCK) != self._lock_inode and (self._spool / layout.IDENTITY).exists():
            self._faults.save()
            start_relay(self._spool)
            os._exit(0)

    def _look(self) -> None:
        self._hand_over_if_restored()
        self._identity = self._process.identity = cleanup.identity_of(self._spool) or self._identity
        self._begun = self._tail.progress()[0]
        known = len(self._faults.reports)
        self._faults.seal_frozen(self._identity)
        if len(self._faults.reports) != known:
            self._link.send_now()

    def _look_for_stall(self) -> None:
        stall = self._stall
        stall.on_gpu = self._identity.device.type == "cuda"
        stall.update(self._tail.progress())
        if not stall.stalled:
            self._position = None
        elif self._position is None:
            found = positions.position_of(self._identity.rank, self._reader, stall.stack, stall.waits_in)
            if hung := hung_fetch.find(self._reader, self._identity.pid, stall.stack):
                found.fetching = hung[0]
                self._faults.seal_stall(self._identity, self._reader, hung[1])
            self._position = self._redactor.document(found)

    def _look_at_memory(self) -> None:
        self._faults.memory.update(self._identity.pid)
        if warning := self._faults.memory.warning(self._identity.rank):
            self._pass_on({"memory": warning})

    def _free_spool(self) -> None:
        """Frees the room, which a restarted rank needs. The small files stay, for a relay that may replace this one."""
        for name in (layout.BATCHES, layout.FREE):
            shutil.rmtree(self._spool / name, ignore_errors=True)
        for name in (layout.WEIGHTS, layout.ARENA):
            (self._spool / name).unlink(missing_ok=True)

    def _gives_up(self, waited: float) -> bool:
        if (self._spool / layout.RELAY_STOP).exists() or not self._spool.exists():
            return True
        run = self._identity.run
        # A daemon may come back. But relays must not pile up behind a crash loop, and the capture is on disk.
        may_come_back = processes.is_run_alive(run) if run else self._link.answered
        patience = _WAITS_FOR_RESTART_SECONDS if may_come_back else 2
        return min(waited, self._link.silent_seconds) > patience

    def _warn_if_alone(self) -> None:
        is_first = self._identity.rank % (self._identity.local_ranks or 1) == 0
        path = self._spool / layout.RELAY_WARNING
        is_embedded = self._identity.run and not self._settings.daemon  # then `lastgood run` looks after it
        if is_first and not is_embedded and self._link.silent_seconds > _WARN_AFTER_SECONDS and not path.exists():
            message = f"no daemon at {self._link.address} ({self._link.problem}); faults are still sealed on this node"
            with contextlib.suppress(OSError):
                documents.write(path, RelayWarning(message=message))

    def _follow_orders(self) -> None:
        orders = self._link.orders
        self._faults.claim(dict(orders.incident_ids))
        for fault_id in orders.upload:
            running = self._uploads.get(fault_id)
            if not (running and running.is_alive()) and (capture := self._faults.capture(fault_id)):
                self._uploads[fault_id] = threading.Thread(target=self._upload, args=(capture, "CAPTURE"), daemon=True)
                self._uploads[fault_id].start()
        self._pass_on_reports(dict(orders.early_reports))
        wanted = orders.replay.order_id
        if self._replayer and self._replayer.order.order_id != wanted:
            self._replayer.cancelled = True
            self._replayer = self._replayer if self._replayer.is_alive() else None
        if wanted and not self._replayer and (orders.replay.beside_job or self._has_ended):
            start = (self._identity, self._variables, self._settings, self._redactor)
            capture = self._faults.capture(orders.replay.fault_id)
            self._replayer = Replayer(orders.replay, capture, start, self._attach, self._link.send_now)
            self._replayer.start()
        self._faults.release(list(orders.release))

    def _pass_on_reports(self, reports: dict[str, str]) -> None:
        where = [word for address in self._settings.daemon[:1] for word in ("--daemon", address)]
        commands = {name: shlex.join(["lastgood", "show", name, *where]) for name in reports}
        self._pass_on({name: f"{text}\n  next      {commands[name]}" for name, text in reports.items()})

    def _pass_on(self, texts: dict[str, str]) -> None:
        """Leaves each text, once, for whoever writes the job's log: `lastgood run`, or else the rank."""
        if texts.keys() - self._for_log.keys():
            self._for_log = texts | self._for_log
            with contextlib.suppress(OSError):
                documents.write(self._spool / layout.EARLY_REPORTS, EarlyReports(by_incident=self._for_log))

    def _attach(self, attachments: Bundle) -> None:
        self._upload(attachments, "ATTACHMENTS")

    def _upload(self, bundle: Bundle, purpose: str) -> None:
        """Uploads a bundle. On failure the order stands, and it is tried again."""
        if stub := self._link.stub:
            try:
                channel.upload(stub, bundle, purpose, self._faults.claims.get(bundle.id, ""))
            except (grpc.RpcError, ValueError, OSError) as error:
                log.warning("cannot upload %s: %s", bundle.id, error)
            self._link.send_now()
        time.sleep(0.5 if purpose == "CAPTURE" else 0)


def main(spool: str) -> None:
    log_file = RotatingFileHandler(Path(spool) / layout.RELAY_LOG, maxBytes=_LOG_BYTES, backupCount=1)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(name)s: %(message)s", handlers=[log_file])
    logging.raiseExceptions = False  # the spool may be full
    Relay(Path(spool)).run()
    cleanup.remove(Path(spool))
    os._exit(0)
