"""Who a caller is. gRPC's Python server cannot tell, so each kind of listener finds out in its own way."""

import hmac
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import grpc


class Caller(NamedTuple):
    owner: str  # whose incidents its ranks make
    sees_all: bool

    @property
    def view(self) -> str | None:
        return None if self.sees_all else self.owner


Identify = Callable[[Any], Caller]


def user(uid: int) -> Caller:
    return Caller(f"uid:{uid}", sees_all=uid in (0, os.getuid()))


def always(caller: Caller) -> Identify:
    """Identifies every call as this caller's, for a socket that nobody else can reach."""
    return lambda _context: caller


def by_token(token: bytes) -> Identify:
    def identify(context: Any) -> Caller:
        given = dict(context.invocation_metadata()).get("authorization", "")
        if not hmac.compare_digest(given.encode(errors="replace"), b"Bearer " + token):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is missing or wrong")
        return Caller("token", sees_all=True)

    return identify


def loopback_uid(client_port: int, server_port: int) -> int | None:
    """The kernel's table says who owns the other end of a loopback connection."""
    owners = set()
    for table in (Path("/proc/net/tcp"), Path("/proc/net/tcp6")):
        for line in table.read_text().splitlines()[1:] if table.exists() else ():
            _, local, remote, state, _, _, _, uid, *_ = line.split()
            if state == "01" and local.endswith(f":{client_port:04X}") and remote.endswith(f":{server_port:04X}"):
                owners.add(int(uid))
    return owners.pop() if len(owners) == 1 else None


def by_loopback_socket(port: Callable[[], int]) -> Identify:
    def identify(context: Any) -> Caller:
        uid = loopback_uid(int(context.peer().rpartition(":")[2]), port())
        if uid is None:
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "cannot tell which user is calling")
        assert uid is not None
        return user(uid)

    return identify
