"""The shared socket in a process that runs out of file descriptors."""

import socket
import subprocess
import sys

from lastgood.relay.channel import short_path

# It can open nothing until a line comes in. Filling its table would not do: a dropped caller frees a descriptor.
SERVER = """
import resource, sys
from pathlib import Path
from lastgood_daemon.server.shared_socket import SharedSocket
resource.setrlimit(resource.RLIMIT_NOFILE, (32, 64))
SharedSocket(Path("shared"), lambda uid: Path("private"))
limits = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (3, 64))
print(limits[0], flush=True)
input()
resource.setrlimit(resource.RLIMIT_NOFILE, limits)
print(flush=True)
sys.stdin.read()
"""


def connect(path):
    client = socket.socket(socket.AF_UNIX)
    client.settimeout(30)
    client.connect(short_path(path))
    return client


def test_it_takes_connections_again_once_descriptors_are_free(tmp_path):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with (
        socket.create_server(short_path(tmp_path / "private"), family=socket.AF_UNIX) as private,
        subprocess.Popen([sys.executable, "-c", SERVER], cwd=tmp_path, text=True, **pipes) as server,
    ):
        private.settimeout(30)
        assert server.stdout.readline() == "64\n"  # it raised its own limit
        connect(tmp_path / "shared").close()
        assert "Too many open files" in server.stderr.readline()

        print(file=server.stdin, flush=True)
        server.stdout.readline()
        with connect(tmp_path / "shared") as client:
            client.sendall(b"hello")
            received = b""
            while not received:  # the first caller may have been passed on too
                with private.accept()[0] as passed_on:
                    received = passed_on.recv(5)
        assert received == b"hello"
