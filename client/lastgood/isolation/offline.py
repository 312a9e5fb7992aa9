"""Lets a script's Python code go on where the kernel has cut its network. It enforces nothing.

A connection that cannot be made leads to `sink`, so a failed upload or tracker call does not end the script. Where
the kernel gives no internet socket at all, a Unix socket stands in for one, so that a free port can still be found.
"""

import errno
import functools
import os
import socket
from collections.abc import Callable
from types import ModuleType
from typing import Any

from lastgood.isolation import sink
from lastgood.isolation.network_log import NetworkLog
from lastgood.system.imports import when_imported

Function = Callable[..., Any]
_NOWHERE = "192.0.2.1"  # reserved for documentation
_FIRST_PORT = 29500
_Native: Any = socket.socket.__base__
_INTERNET = (socket.AF_INET, socket.AF_INET6)

_names: dict[str, str] = {}  # the newest that could not be resolved, by its made-up address


def _is_stand_in(handle: Any) -> bool:
    return handle.family in _INTERNET and handle.getsockopt(socket.SOL_SOCKET, socket.SO_DOMAIN) == socket.AF_UNIX


def _creating(original: Function) -> Function:
    def create(handle: Any, family: int = -1, type: int = -1, proto: int = -1, fileno: int | None = None) -> None:
        try:
            original(handle, family, type, proto, fileno)
        except OSError as error:
            family = socket.AF_INET if family == -1 else family
            if error.errno != errno.ENETDOWN or family not in _INTERNET:
                raise
            local = _Native(socket.AF_UNIX)
            local.bind("")  # to a name that nobody knows, so that `listen` works
            original(handle, family, socket.SOCK_STREAM if type == -1 else type, 0, local.detach())

    return create


def _for_stand_ins(answer: Function) -> Callable[[Function], Function]:
    return lambda original: lambda handle, *args: (answer if _is_stand_in(handle) else original)(handle, *args)


def _sending(original: Function) -> Function:
    def sendto(handle: Any, data: Any, *args: Any) -> int:
        try:
            return original(handle, data, *args)
        except OSError:
            if handle.family not in _INTERNET:
                raise
            return len(data)

    return sendto


def _connecting(log: NetworkLog, original: Function) -> Function:
    def connect(handle: Any, address: Any) -> None:
        if handle.family not in _INTERNET:
            return original(handle, address)
        timeout = handle.gettimeout()
        try:
            handle.settimeout(timeout or None)  # the answer is needed now, and only this machine can give one
            original(handle, address)  # the script may have started a server of its own
        except OSError:
            host = f"{_names.get(address[0], address[0])}:{address[1]}"
            log.note(host, is_download=False)
            with sink.connection(functools.partial(log.note, host, is_download=True)) as end:
                os.dup2(end.fileno(), handle.fileno(), inheritable=False)
        finally:
            handle.settimeout(timeout)

    return connect


def _resolving(original: Function) -> Function:
    def resolve(host: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(host, *args, **kwargs)
        except socket.gaierror:
            _names[_NOWHERE] = os.fsdecode(host or "")
            return original(_NOWHERE, *args, **kwargs)

    return resolve


def _requesting(log: NetworkLog, original: Function) -> Function:
    """Libraries fall back on their caches if a request cannot be sent, but not if its answer is cut off."""

    def putrequest(connection: Any, method: str, *args: Any, **kwargs: Any) -> None:
        if method in sink.READING_METHODS:
            if connection.sock is None:
                connection.connect()
            if _is_stand_in(connection.sock):
                log.note(f"{connection.host}:{connection.port}", is_download=True)
                raise OSError(errno.ENETUNREACH, "a replay has no network")
        original(connection, method, *args, **kwargs)

    return putrequest


def _wrap(owner: Any, name: str, wrapper: Callable[[Function], Function]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(wrapper(original)))


def _skip_certificates(ssl: ModuleType) -> None:
    """Clients check no certificate, since there is no server that they could reach."""

    def as_client(original: Function, side_at: int) -> Function:
        def wrap(context: Any, *args: Any, **kwargs: Any) -> Any:
            is_server = kwargs.get("server_side") or any(args[side_at : side_at + 1])
            return original(context if is_server else sink.anonymous_tls(is_server=False), *args, **kwargs)

        return wrap

    def certificate(original: Function) -> Function:
        def read(handle: Any, binary_form: bool = False) -> Any:
            names = (("DNS", handle.server_hostname),)  # botocore compares them itself
            return original(handle, binary_form) or (None if binary_form else {"subjectAltName": names})

        return read

    _wrap(ssl.SSLContext, "wrap_socket", functools.partial(as_client, side_at=1))
    _wrap(ssl.SSLContext, "wrap_bio", functools.partial(as_client, side_at=2))
    _wrap(ssl.SSLSocket, "getpeercert", certificate)


def install(log: NetworkLog) -> None:
    wrappers: dict[str, Any] = {
        "__init__": _creating,
        "connect": functools.partial(_connecting, log),
        "sendto": _sending,
        **dict.fromkeys(("bind", "setsockopt"), _for_stand_ins(lambda *_: None)),
        **dict.fromkeys(
            ("getsockname", "getpeername"), _for_stand_ins(lambda s: ("127.0.0.1", _FIRST_PORT + s.fileno()))
        ),
    }
    for name, wrapper in wrappers.items():
        _wrap(socket.socket, name, wrapper)
    for name in ("getaddrinfo", "gethostbyname"):
        _wrap(socket, name, _resolving)
    when_imported("ssl", _skip_certificates)
    when_imported(
        "http.client", lambda client: _wrap(client.HTTPConnection, "putrequest", functools.partial(_requesting, log))
    )
