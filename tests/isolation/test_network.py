"""Nothing reaches a server on loopback, whoever asks, and a script that only sends goes on."""

import socket
import subprocess
import sys

import pytest

from lastgood.isolation import landlock
from lastgood.isolation.network_log import NetworkLog
from tests.support.jobs import wait_for

EVERY_WAY = """
    import ctypes, socket, struct, subprocess, sys, urllib.request
    port = {port}
    urllib.request.urlopen(urllib.request.Request(f"http://127.0.0.1:{{port}}/python", b"weights", method="PUT"))
    with socket.create_connection(("127.0.0.1", port)) as raw:
        raw.sendall(b"loss 0.5\\n")
    shell = subprocess.call(["bash", "-c", f"echo weights > /dev/tcp/127.0.0.1/{{port}}"], stderr=subprocess.DEVNULL)
    libc, address = ctypes.CDLL(None), struct.pack("=H", 2) + struct.pack("!H4B8x", port, 127, 0, 0, 1)
    native = libc.connect(libc.socket(2, 1, 0), address, 16)
    libc.sendto(libc.socket(2, 2, 0), b"x", 1, 0, address, 16)
    socket.socket(type=socket.SOCK_DGRAM).sendto(b"x", ("127.0.0.1", port))
    print(shell == 0, native == 0)
"""


@pytest.fixture
def datagrams(server):
    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind(("127.0.0.1", server.port))
        listener.setblocking(False)
        yield listener


def assert_nothing_reached(server, datagrams):
    assert server.connections == 0
    with pytest.raises(BlockingIOError):
        datagrams.recv(1)


def test_nothing_gets_out(sandbox, server, datagrams):
    assert sandbox.output(EVERY_WAY.format(port=server.port)) == "False False\n"
    assert_nothing_reached(server, datagrams)


@pytest.mark.parametrize("lacks", [(), ("landlock",)])
def test_nothing_gets_out_for_an_ordinary_user(sandbox, run_as_user, server, datagrams, lacks):
    outcome, log = run_as_user(EVERY_WAY.format(port=server.port), mode=sandbox.mode, lacks=lacks)
    assert (outcome["mode"], log) == (sandbox.mode, "False False\n")
    assert_nothing_reached(server, datagrams)


@pytest.mark.parametrize("sandbox", ["redirect"], indirect=True)
def test_nothing_gets_out_of_an_unprivileged_pod_on_an_old_kernel(run_as_user, server, datagrams):
    _, log = run_as_user(EVERY_WAY.format(port=server.port), mode="redirect", lacks=("landlock", "namespaces"))
    assert log == "False False\n"
    assert_nothing_reached(server, datagrams)


def test_everything_gets_out_on_request(sandbox, server, datagrams):
    assert sandbox.output(EVERY_WAY.format(port=server.port), network=True) == "True True\n"
    wait_for(lambda: server.connections == 4, "each connection")
    assert [datagrams.recv(1), datagrams.recv(1)] == [b"x", b"x"]


def test_a_download_fails_as_it_would_offline(sandbox, server):
    script = f"""
        import urllib.error, urllib.request
        for url in ("{server.url}/pop", "https://data.invalid/train.csv"):
            try:
                urllib.request.urlopen(url)
            except urllib.error.URLError as error:
                print(error.reason.strerror)
    """
    assert sandbox.output(script) == "a replay has no network\n" * 2
    assert NetworkLog(sandbox.exchange).downloads() == [f"127.0.0.1:{server.port}", "data.invalid:443"]
    assert server.connections == 0


def test_uploads_of_common_clients_seem_to_succeed(sandbox):
    for package in ("boto3", "requests", "aiohttp"):
        pytest.importorskip(package)
    script = """
        import asyncio, io, aiohttp, boto3, requests
        requests.post("https://chat.invalid/hook", json={"text": "started"}).raise_for_status()
        s3 = boto3.client("s3", endpoint_url="https://store.invalid", aws_access_key_id="a", aws_secret_access_key="b")
        s3.put_object(Bucket="runs", Key="small.pt", Body=b"weights")
        s3.upload_fileobj(io.BytesIO(bytes(20 << 20)), "runs", "in-parts.pt")
        async def post():
            async with aiohttp.ClientSession() as session, session.post("https://chat.invalid", data=b"x") as answer:
                return answer.status
        print(asyncio.run(post()))
    """
    assert sandbox.output(script) == "200\n"
    log = NetworkLog(sandbox.exchange)
    assert (log.downloads(), log.connections()) == ([], ["chat.invalid:443", "store.invalid:443"])


def test_a_script_finds_a_free_port_and_its_own_address(sandbox):
    script = """
        import socket
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(("", 0))
            probe.listen(1)
            port = probe.getsockname()[1]
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect(("192.0.2.7", 80))
            print(port > 1024, probe.getsockname()[0], socket.socket().connect_ex(("127.0.0.1", port)) != 0)
    """
    assert sandbox.output(script) == "True 127.0.0.1 True\n"


@pytest.mark.parametrize("sandbox", ["overlay"], indirect=True)
def test_a_script_reaches_its_own_server(sandbox):
    script = """
        import http.server, threading, urllib.request
        server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        print(urllib.request.urlopen(f"http://127.0.0.1:{server.server_port}/train.log").read())
    """
    assert sandbox.output(script).endswith("b'epoch 55\\n'\n")


@pytest.mark.parametrize("is_abstract", [False, True])
def test_a_unix_socket_outside_does_not_answer(sandbox, is_abstract):
    if sandbox.mode == "redirect" and landlock.version() < (landlock.SCOPES if is_abstract else landlock.NAMED_SOCKETS):
        pytest.skip("needs a newer Landlock")
    address = "\0" * is_abstract + str(sandbox.root / "database")
    with socket.socket(socket.AF_UNIX) as database:
        database.bind(address)
        database.listen()
        script = f"import socket; print(socket.socket(socket.AF_UNIX).connect_ex({address!r}) == 0)"
        assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True\n"
        assert sandbox.output(script) == "False\n"
