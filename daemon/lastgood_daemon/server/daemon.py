"""Starts and stops the daemon's parts: standing, or embedded in one `lastgood run`."""

import contextlib
import dataclasses
import functools
import logging
import os
import socket
import stat
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc
from prometheus_client import CollectorRegistry, start_http_server

from lastgood import state
from lastgood.errors import LastgoodError
from lastgood.relay import channel
from lastgood.settings import LOCAL, Settings
from lastgood.spool.cleanup import remove_stale
from lastgood.system import locks
from lastgood_daemon.gpu.watch import GpuWatch
from lastgood_daemon.incidents import orphans
from lastgood_daemon.incidents.coordinator import MAX_RANKS, Coordinator
from lastgood_daemon.metrics.gpus import GpuCollector
from lastgood_daemon.metrics.jobs import JobCollector
from lastgood_daemon.server import access
from lastgood_daemon.server.dispatch import GRACE_SECONDS, Dispatcher
from lastgood_daemon.server.service import Service
from lastgood_daemon.server.shared_socket import SharedSocket
from lastgood_daemon.store.store import Store

_CALLS_AT_ONCE = MAX_RANKS + 128  # each open stream holds a thread
_SERVER_OPTIONS = [
    ("grpc.max_receive_message_length", channel.MAX_MESSAGE_BYTES),
    ("grpc.so_reuseport", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", channel.PING_MILLISECONDS // 2),
]
_CHORES_SECONDS = 5.0
_PRUNE_SECONDS = 600.0

log = logging.getLogger(__name__)


class SocketTakenError(LastgoodError):
    pass


class Daemon:
    """A context manager. With `run` it serves that run alone, on a private socket."""

    def __init__(self, settings: Settings, run: str | None = None) -> None:
        self.addresses: list[str] = []
        self.metrics_address: str | None = None
        self.gpus = GpuWatch()
        self.store = Store(settings)
        self.coordinator = Coordinator(self.store, self.gpus)
        self._settings, self._run = settings, run
        self._threads = ThreadPoolExecutor(_CALLS_AT_ONCE)
        self._cleanup = contextlib.ExitStack()
        self._user_sockets: dict[int, Path] = {}
        self._stopped = threading.Event()

    def __enter__(self) -> "Daemon":
        with contextlib.ExitStack() as undo:
            undo.push(self)
            self._start()
            undo.pop_all()
        return self

    def __exit__(self, *_error: object) -> None:
        self._stopped.set()
        self._cleanup.close()

    def _start(self) -> None:
        settings = self._settings
        os.umask(0o077)
        state.prepare(settings.state_dir)
        self._uploads = self._cleanup.enter_context(self.store.uploads())
        self._service = Service(self.coordinator, self.store, self.gpus, self._uploads)
        own = f"unix:{state.daemon_socket(settings.state_dir, self._run)}"
        for address in (own,) if self._run else settings.listen or (own,):
            self._listen(address)
        if settings.shared_dir and not self._run:
            self._share(settings.shared_dir)
        self.gpus.start()
        self._cleanup.callback(self.gpus.stop)
        self._serve_metrics()
        ticker = threading.Thread(target=self.coordinator.run, daemon=True)
        ticker.start()
        self._cleanup.callback(ticker.join, 10)
        self._cleanup.callback(self.coordinator.stop)
        threading.Thread(target=self._do_periodic_work, daemon=True).start()
        if not self._run:  # else `lastgood run` sends, since it has to wait for that
            for_couriers = dataclasses.replace(settings, advertise=self._advertised())
            self._cleanup.callback(self._finish_sending, Dispatcher(for_couriers, log.warning, self._is_replaying))

    def _is_replaying(self) -> bool:
        with self.coordinator.lock:
            return any(case.replays.running for attempt in self.coordinator.attempts.values() for case in attempt.cases)

    @staticmethod
    def _finish_sending(dispatcher: Dispatcher) -> None:
        deadline = time.monotonic() + GRACE_SECONDS
        for problem in dispatcher.finish(lambda: time.monotonic() < deadline):
            log.warning(problem)

    def _claim(self, path: Path) -> None:
        """Takes the socket's lock, since gRPC would silently take over a live socket."""
        lock = state.daemon_lock(path)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            held = locks.acquire(lock)
        except OSError as error:
            raise LastgoodError(f"cannot listen on unix:{path}: {error.strerror}") from None
        if held is None:
            raise SocketTakenError(f"another daemon is listening on unix:{path}")
        self._cleanup.callback(os.close, held)
        if path.exists() and not stat.S_ISSOCK(path.lstat().st_mode):
            raise LastgoodError(f"cannot listen on unix:{path}: something else is there")
        self._cleanup.callback(path.unlink, missing_ok=True)
        if self._run:
            self._cleanup.callback(lock.unlink, missing_ok=True)

    def _serve(
        self, target: str, identify: access.Identify, credentials: Any = None, calls: int = _CALLS_AT_ONCE
    ) -> int:
        server = grpc.server(
            self._threads, [self._service.handler(identify)], options=_SERVER_OPTIONS, maximum_concurrent_rpcs=calls
        )
        try:
            port = server.add_secure_port(target, credentials) if credentials else server.add_insecure_port(target)
        except RuntimeError:
            hint = ", or the certificate and key are not valid" if credentials else ""
            raise LastgoodError(
                f"cannot listen on {target}: it is in use or not an address of this host{hint}"
            ) from None
        server.start()
        self._cleanup.callback(lambda: server.stop(0.2).wait(2))
        return port

    def _listen(self, address: str) -> None:
        settings = self._settings
        if path := channel.socket_path(address):
            self._claim(path)
            self._serve(f"unix:{channel.short_path(path)}", access.always(access.user(os.getuid())))
            self.addresses.append(f"unix:{path}")
            return
        host, port = channel.split_address(address)
        secrets = (settings.tls_cert, settings.tls_key, settings.token_file)
        if settings.tls_cert and settings.tls_key and settings.token_file:
            pair = (
                channel.read_secret(settings.tls_key, "TLS key"),
                channel.read_secret(settings.tls_cert, "certificate"),
            )
            identify = access.by_token(channel.read_secret(settings.token_file, "token file"))
            port = self._serve(address, identify, grpc.ssl_server_credentials([pair]))
        elif channel.is_loopback(host) and not any(secrets):
            port = self._serve(address, access.by_loopback_socket(lambda: port))
        else:
            raise LastgoodError(f"listening on {address} needs all of --tls-cert, --tls-key and --token-file")
        self.addresses.append(f"{address.rpartition(':')[0]}:{port}")

    def _share(self, folder: Path) -> None:
        if not folder.exists():
            folder.mkdir(parents=True)
            folder.chmod(0o755)
        self._claim(folder / "daemon.sock")
        self._cleanup.callback(SharedSocket(folder / "daemon.sock", self._socket_for).close)
        self.addresses.append(f"unix:{folder / 'daemon.sock'}")

    def _socket_for(self, uid: int) -> Path:
        if uid not in self._user_sockets:
            path = self._uploads / f"user-{uid}.sock"
            self._serve(f"unix:{channel.short_path(path)}", access.always(access.user(uid)), calls=MAX_RANKS // 4)
            self._user_sockets[uid] = path
        return self._user_sockets[uid]

    def _advertised(self) -> str:
        if self._settings.advertise:
            return self._settings.advertise
        for address in self.addresses:
            if not channel.socket_path(address):
                host, port = channel.split_address(address)
                return f"{socket.getfqdn()}:{port}" if host in ("0.0.0.0", "::") else address
        return LOCAL if self._run else self.addresses[-1]

    def _serve_metrics(self) -> None:
        self.metrics = JobCollector(self.coordinator, self.store, self._advertised(), self._settings.archive)
        if self._settings.metrics in (None, "off"):
            return
        host, port = channel.split_address(self._settings.metrics or "")
        registry = CollectorRegistry(auto_describe=False)
        registry.register(self.metrics)
        registry.register(GpuCollector(self.gpus))
        try:
            started = start_http_server(port, host, registry)
        except OSError as error:
            problem = f"cannot serve metrics on {self._settings.metrics}: {error.strerror}"
            if not self._run:
                raise LastgoodError(problem) from None
            log.warning(problem)
        else:
            if started:  # prometheus_client returns its server from 0.20 on
                self._cleanup.callback(started[0].server_close)
                self._cleanup.callback(started[0].shutdown)
            self.metrics_address = f"{host}:{started[0].server_port if started else port}"

    def _do_periodic_work(self) -> None:
        pruned = None
        while True:
            try:
                if pruned is None or time.monotonic() - pruned > _PRUNE_SECONDS:
                    pruned = time.monotonic()
                    self.store.remove_abandoned()
                    self.store.prune()
                if not self._run:  # else `lastgood run` does this
                    remove_stale(self._settings)
                    owner = access.user(os.getuid()).owner
                    orphans.deliver(self._settings.state_dir, functools.partial(self._service.adopt, owner))
            except (OSError, LastgoodError) as error:
                log.warning("cannot tidy the state folder: %s", error)
            if self._stopped.wait(_CHORES_SECONDS):
                return
