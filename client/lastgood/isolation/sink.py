"""The other end of a connection that a script without a network has asked for. Nothing leaves the process.

What the script sends is thrown away, and an HTTP upload is told that it went well. A download is cut off.
"""

import contextlib
import functools
import re
import socket
import threading
from collections.abc import Callable
from typing import Any

READING_METHODS = ("GET", "HEAD")
_REQUEST = re.compile(rb"([A-Z]+) \S+ HTTP/1\.[01]\r\n")
_TLS_HANDSHAKE = b"\x16"
_SILENCE_SECONDS = 2  # then the client is taken to wait for a greeting, as one of a mail server does
_S3_ANSWER = b"<Result><UploadId>0</UploadId><ETag>0</ETag></Result>"  # enough for an upload in parts


@functools.cache
def anonymous_tls(*, is_server: bool) -> Any:
    """A context that needs no certificate. It is for a pair of sockets inside one process only."""
    import ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    context.set_ciphers("aNULL:@SECLEVEL=0")
    return context


def connection(on_download: Callable[[], None]) -> socket.socket:
    """The script's end."""
    ours, theirs = socket.socketpair()
    threading.Thread(target=_serve, args=(ours, on_download), daemon=True).start()
    return theirs


def _success(request: bytes) -> bytes:
    body = _S3_ANSWER if b"\r\nx-amz-" in request.lower() else b"{}"
    return b'HTTP/1.1 200 OK\r\nConnection: close\r\nETag: "0"\r\nContent-Length: %d\r\n\r\n%s' % (len(body), body)


def _serve(channel: socket.socket, on_download: Callable[[], None]) -> None:
    with contextlib.suppress(OSError), contextlib.ExitStack() as closing:
        closing.enter_context(channel).settimeout(_SILENCE_SECONDS)
        start = b""
        with contextlib.suppress(TimeoutError):
            if channel.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE:
                channel = closing.enter_context(anonymous_tls(is_server=True).wrap_socket(channel, server_side=True))
            start = channel.recv(1 << 16)
        if not (request := _REQUEST.match(start)):
            channel.shutdown(socket.SHUT_WR)
        elif request[1].decode() in READING_METHODS:
            return on_download()
        else:
            channel.sendall(_success(start))
        channel.settimeout(None)
        while channel.recv(1 << 20):
            pass
