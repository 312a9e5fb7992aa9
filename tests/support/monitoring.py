"""The monitoring stack on loopback: real Prometheus and Alertmanager with the shipped files, and a webhook.

with webhook() as hook, alertmanager(tmp_path, hook.url) as manager:
    with prometheus(tmp_path, ["127.0.0.1:19710"], manager.address) as server:
        eventually(lambda: hook.notifications("page"))
"""

import json
import shutil
import socket
import subprocess
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, TypeVar

import pytest
import yaml

DEPLOY = Path(__file__).resolve().parents[2] / "deploy"
T = TypeVar("T")

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def program(*names: str) -> str:
    """The path of a program that goes by any of these names. Skips the test if there is none."""
    for name in names:
        if path := shutil.which(name):
            return path
    pytest.skip(f"{' or '.join(names)} is not installed")


def eventually(check: Callable[[], T], timeout: float = 60.0) -> T:
    """Polls until `check` returns something true, and returns that."""
    deadline = time.monotonic() + timeout
    while not (result := check()):
        assert time.monotonic() < deadline, f"still {result!r} after {timeout} s"
        time.sleep(0.05)
    return result


@dataclass
class Webhook:
    url: str = ""
    received: list[dict[str, Any]] = field(default_factory=list)

    def notifications(self, receiver: str = "page") -> list[dict[str, Any]]:
        """What Alertmanager has sent to one receiver, "page" or "warn", oldest first."""
        return [body for body in list(self.received) if body["receiver"] == receiver]


@dataclass
class Alertmanager:
    address: str

    def alerts(self) -> list[dict[str, Any]]:
        """The alerts that it holds, with `status.state` "active" or "suppressed"."""
        return json.loads(_get(self.address, "/api/v2/alerts"))


@dataclass
class Prometheus:
    address: str

    def query(self, expr: str) -> list[dict[str, Any]]:
        """The series of an instant query, as [{"metric": labels, "value": [time, text]}]."""
        try:
            return json.loads(_get(self.address, "/api/v1/query", query=expr))["data"]["result"]
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{expr}: {error.read().decode()}") from None


@contextmanager
def webhook() -> Iterator[Webhook]:
    hook = Webhook()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            hook.received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

        def log_message(self, format: str, *args: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hook.url = f"http://127.0.0.1:{server.server_port}/"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield hook
        finally:
            server.shutdown()


@contextmanager
def alertmanager(folder: Path, webhook_url: str, group_wait: str = "2s") -> Iterator[Alertmanager]:
    """The shipped route, with every receiver pointed at `webhook_url`.

    Only `group_wait` is shortened: it must still cover the time between the reports of a job's nodes.
    """
    executable = program("prometheus-alertmanager", "alertmanager")
    config = yaml.safe_load((DEPLOY / "prometheus/alertmanager.yml").read_text())
    routes = [config["route"]]
    for route in routes:
        routes += route.get("routes", [])
        if "group_wait" in route:
            route["group_wait"] = group_wait
    for receiver in config["receivers"]:
        for hook in receiver["webhook_configs"]:
            hook["url"] = webhook_url
    home = folder / "alertmanager"
    flags = [f"--storage.path={home}", "--cluster.listen-address="]
    with _serve(executable, home, config, flags) as address:
        yield Alertmanager(address)


@contextmanager
def prometheus(folder: Path, targets: Sequence[str], alertmanager: str | None = None) -> Iterator[Prometheus]:
    """The shipped configuration and rules, at four scrapes a second. The first comes about 5 s after the start."""
    executable = program("prometheus")
    config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "250ms", "evaluation_interval": "250ms"}
    config["rule_files"] = [str(DEPLOY / "prometheus" / name) for name in config["rule_files"]]
    config["alerting"]["alertmanagers"][0]["static_configs"] = [{"targets": [alertmanager] if alertmanager else []}]
    (job,) = [job for job in config["scrape_configs"] if job["job_name"] == "lastgood"]
    del job["file_sd_configs"]
    config["scrape_configs"] = [job | {"static_configs": [{"targets": list(targets)}]}]
    home = folder / "prometheus"
    # Prometheus finds Alertmanager seconds after it starts, and would wait a minute to send an early alert again.
    flags = [f"--storage.tsdb.path={home / 'data'}", "--rules.alert.resend-delay=1s"]
    with _serve(executable, home, config, flags) as address:
        yield Prometheus(address)


@contextmanager
def _serve(executable: str, home: Path, config: dict[str, Any], flags: list[str]) -> Iterator[str]:
    home.mkdir(parents=True, exist_ok=True)
    (home / "config.yml").write_text(yaml.safe_dump(config))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [executable, f"--config.file={home / 'config.yml'}", f"--web.listen-address={address}", *flags]
    with open(home / "log", "w") as log:
        process = subprocess.Popen(command, cwd=home, stdout=log, stderr=log)

    def ready() -> bool:
        assert process.poll() is None, (home / "log").read_text()
        try:
            _get(address, "/-/ready")
        except OSError:
            return False
        return True

    try:
        eventually(ready)
        yield address
    finally:
        process.kill()
        process.wait()


def _get(address: str, path: str, **parameters: str) -> bytes:
    with _DIRECT.open(f"http://{address}{path}?{urllib.parse.urlencode(parameters)}", timeout=30) as response:
        return response.read()
