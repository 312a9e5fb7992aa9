"""Hands this process's work to a fork of a warm server, if there is one for it. See `tests.warm`."""

import _signal
import _socket
import marshal
import os
import sys

_COLD_COMMANDS = ("daemon", "doctor")
_READ_AT_START = ("PYTHON", "LD_", "OMP_", "MKL_", "TORCH_", "PYTORCH_", "LC_", "LANG")
_READ_LATER = ("PYTHONPATH", "PYTHONUNBUFFERED", "PYTHONDONTWRITEBYTECODE", "TORCH_COMPILE_DISABLE")
_READ_LATER += ("TORCH_NCCL", "TORCH_EXTENSIONS", "TORCH_HOME")
_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2")


def kind_for(arguments):
    """The server that has what this program imports, if any."""
    first, second, third = [*(word for word in arguments if word != "-u"), "", "", ""][:3]
    if first == "-m":
        is_tool = second == "lastgood_daemon" and third not in _COLD_COMMANDS
        return "tools" if is_tool else "torch" if second == "torch.distributed.run" else None
    if first == "-c":
        is_tool = any(name in second for name in ("lastgood.relay.main", "lastgood_daemon.server", "daemon.courier"))
        return "tools" if is_tool else "torch" if "lastgood.isolation.supervisor" in second else None
    if first.endswith(".py") and os.path.isfile(first):
        with open(first, "rb") as script:
            return "torch" if b"torch" in script.read() else None
    return None


def early_variables(environ):
    return {
        name: value
        for name, value in environ.items()
        if name.startswith(_READ_AT_START) and not name.startswith(_READ_LATER)
    }


def circumstances():
    """What a fork could not take over. A server serves only processes whose own are the same."""
    with open("/proc/self/status") as status:
        confinement = [line for line in status if line.startswith(("Uid", "NoNewPrivs", "Seccomp:"))]
    spaces = [os.readlink(f"/proc/self/ns/{name}") for name in ("mnt", "net", "pid")]
    with open("/proc/self/limits") as limits:
        return [sys.executable, early_variables(os.environ), confinement, spaces, limits.read()]


def open_files():
    return [number for number in map(int, os.listdir("/proc/self/fd")) if os.path.exists(f"/proc/self/fd/{number}")]


def _stand_in(address):
    """Returns only if the server will not have it."""
    numbers = [number for number in open_files() if os.get_inheritable(number)]
    request = marshal.dumps((circumstances(), sys.orig_argv[1:], dict(os.environ), os.getcwd(), os.getppid(), numbers))
    channel, (lifeline, held) = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET), os.pipe()
    passed = b"".join(number.to_bytes(4, sys.byteorder) for number in (lifeline, *numbers))
    try:
        channel.connect(address)
        channel.sendmsg([request], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, passed)])
        fork = int(channel.recv(32))
    except (OSError, ValueError):
        return channel.close(), os.close(lifeline), os.close(held)
    for number in (lifeline, *numbers):
        os.close(number)
    for name in _PASSED_ON:
        _signal.signal(getattr(_signal, name), lambda number, _: os.kill(fork, number))
    if (code := int(channel.recv(32) or -_signal.SIGKILL)) < 0:
        if code != -_signal.SIGKILL:
            _signal.signal(-code, _signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


if "WARM_SERVERS" in os.environ and (_kind := kind_for(sys.orig_argv[1:])):
    _stand_in(os.path.join(os.environ["WARM_SERVERS"], _kind))
