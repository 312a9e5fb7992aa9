"""Opens a gRPC channel to a daemon."""

import ipaddress
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc

from lastgood.bundle.manifest import Bundle
from lastgood.bundle.tensors import CHUNK
from lastgood.errors import LastgoodError
from lastgood.settings import Settings
from lastgood.system import documents
from lastgood_protos import v1

MAX_MESSAGE_BYTES = 16 << 20
PING_MILLISECONDS = 20_000
_MAX_SOCKET_PATH = 100
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_HTTP2_SETTINGS = b"\4\0\0\0\0\0"  # a frame's type, flags and stream
_folders: dict[Path, int] = {}


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise LastgoodError(f"{address!r} is not an address: use unix:PATH or HOST:PORT")
    return host.strip("[]"), int(port)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def socket_path(address: str) -> Path | None:
    return Path(address.removeprefix("unix:").removeprefix("//")).absolute() if address.startswith("unix:") else None


def short_path(path: Path) -> str:
    """A path to the socket that gRPC can use: at most 107 bytes, and plain. It may lead through an open folder."""
    if len(os.fsencode(path)) <= _MAX_SOCKET_PATH and not set(str(path)) & set("%?# ") and str(path).isascii():
        return str(path)
    if path.parent not in _folders:
        _folders[path.parent] = os.open(path.parent, os.O_PATH)
    return f"/proc/self/fd/{_folders[path.parent]}/{path.name}"


def read_secret(path: Path, what: str) -> bytes:
    try:
        data = path.read_bytes().removeprefix(b"\xef\xbb\xbf").strip()
    except OSError as error:
        raise LastgoodError(f"cannot read the {what} {path}: {error.strerror}") from None
    if not data or not data.isascii():
        raise LastgoodError(f"the {what} {path} is empty or not plain ASCII")
    return data


def _is_plain(host: str, port: int) -> bool:
    """A plain HTTP/2 server answers the preface with its settings; one with TLS hangs up."""
    try:
        with socket.create_connection((host, port), timeout=2) as probe:
            probe.sendall(_HTTP2_PREFACE)
            return probe.recv(9, socket.MSG_WAITALL)[3:] == _HTTP2_SETTINGS
    except OSError:
        return False


def open_channel(address: str, settings: Settings) -> grpc.Channel:
    """Opens a channel. Any address but a Unix socket or loopback gets TLS, without which no token travels."""
    options = [
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
        ("grpc.enable_http_proxy", 0),
        ("grpc.use_local_subchannel_pool", 1),  # or a new channel would inherit an old one's back-off
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
        # A pull has no deadline, so only pings notice a daemon that froze or was cut off.
        ("grpc.keepalive_time_ms", PING_MILLISECONDS),
        ("grpc.keepalive_timeout_ms", PING_MILLISECONDS),
        ("grpc.http2.ping_timeout_ms", PING_MILLISECONDS),
        ("grpc.http2.max_pings_without_data", 0),
    ]
    if path := socket_path(address):
        target = short_path(path) if path.parent.exists() else str(path)
        return grpc.insecure_channel(f"unix:{target}", [*options, ("grpc.default_authority", "localhost")])
    host, port = split_address(address)
    if is_loopback(host) and (not (settings.tls_ca or settings.token_file) or _is_plain(host, port)):
        return grpc.insecure_channel(address, options)
    credentials = grpc.ssl_channel_credentials(settings.tls_ca and read_secret(settings.tls_ca, "CA certificate"))
    if settings.token_file:
        token = grpc.access_token_call_credentials(read_secret(settings.token_file, "token file").decode())
        credentials = grpc.composite_channel_credentials(credentials, token)
    return grpc.secure_channel(address, credentials, options)


def upload(stub: v1.Stub, bundle: Bundle, purpose: str, incident_id: str) -> None:
    def chunks() -> Iterator[Any]:
        yield v1.UploadChunk(purpose=purpose, incident_id=incident_id, manifest_json=documents.encode(bundle.manifest))
        for name in bundle.files:
            with open(bundle.path(name), "rb") as file:
                while True:
                    data = file.read(CHUNK)
                    yield v1.UploadChunk(file=v1.FileChunk(path=name, data=data))
                    if len(data) < CHUNK:
                        break

    stub.Upload(chunks(), timeout=60 + bundle.size / 5e6)
