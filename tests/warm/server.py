"""server.py FOLDER KIND: imports what that kind of process needs, and then forks one for each request."""

import atexit
import contextlib
import fcntl
import gc
import importlib
import marshal
import os
import pkgutil
import runpy
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import types

client = sys.modules.pop("sitecustomize")
CIRCUMSTANCES = client.circumstances()  # before torch adds to the variables
IMPORTED = {
    "torch": [
        *("torch", "torch._dynamo", "torch.distributed.run", "torch.distributed.fsdp", "torch.distributed.tensor"),
        *("torch.profiler._cupti_monitor", "numpy.random", "lastgood.attach", "lastgood.hook.*", "lastgood.replay.*"),
        "lastgood.isolation.*",
    ],
    "tools": ["lastgood.relay.*", "lastgood_daemon.*"],
}
STANDARD_PATH = [entry for entry in sys.path[1:] if entry not in os.environ["PYTHONPATH"].split(os.pathsep)]


def import_all(names):
    for name in names:
        with contextlib.suppress(ModuleNotFoundError):  # another torch
            package = importlib.import_module(name.removesuffix(".*"))
            below = pkgutil.walk_packages(package.__path__, f"{package.__name__}.") if name.endswith("*") else ()
            for module in below:
                if not module.name.endswith("__main__"):
                    importlib.import_module(module.name)


def serve(address):
    """Returns a request and its files in each fork. The server itself ends with its stdin."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(address)
    listener.listen(64)
    selector = selectors.PollSelector()
    for source in (0, listener):
        selector.register(source, selectors.EVENT_READ)
    gc.freeze()
    print("ready", flush=True)
    while True:
        for key, _ in selector.select():
            if key.fd == 0:
                os._exit(0)
            if key.data:
                selector.unregister(key.fd)
                os.close(key.fd)
                report_end(*key.data)
                continue
            channel = listener.accept()[0]
            message, files, *_ = socket.recv_fds(channel, 1 << 18, 200)
            is_served = message and (request := marshal.loads(message))[0] == CIRCUMSTANCES
            if is_served and (pid := os.fork()) == 0:
                for other in (listener, *(key.data[1] for key in selector.get_map().values() if key.data)):
                    other.close()
                return request[1:], files, channel
            for number in files:
                os.close(number)
            if is_served:
                selector.register(os.pidfd_open(pid), selectors.EVENT_READ, (pid, channel))
            else:
                channel.close()


def report_end(pid, channel):
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with channel, contextlib.suppress(OSError):
        channel.send(b"%d" % code)


def take_over(files, numbers, channel):
    """Gives each file the number that it had, and has the kernel kill this fork if the process that asked dies."""
    os.setpgid(0, 0)
    lifeline, *moved = (fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, 512) for each in files)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    with channel:
        channel.send(b"%d" % os.getpid())
    os.closerange(0, 512)
    for source, number in zip(moved, numbers, strict=True):
        os.dup2(source, number)
        os.close(source)


def set_variables(variables):
    os.environ.clear()
    os.environ.update(variables)
    with open("/proc/self/stat") as stat:
        start, end = map(int, stat.read().rpartition(")")[2].split()[47:49])
    shown = b"".join(b"%s=%s\0" % pair for pair in os.environb.items())
    with contextlib.suppress(OSError), open("/proc/self/mem", "r+b", buffering=0) as memory:
        memory.seek(start)
        memory.write(shown.ljust(end - start, b"\0")[: end - start])


def start_afresh(arguments):
    """Sets up what a new interpreter would have, and returns what runs its program."""
    sys.orig_argv[1:] = arguments
    is_unbuffered = arguments[0] == "-u" or "PYTHONUNBUFFERED" in os.environ
    first, *rest = arguments[arguments[0] == "-u" :]
    for name, number in (("stdin", 0), ("stdout", 1), ("stderr", 2)):
        errors = "backslashreplace" if number == 2 else "surrogateescape"
        stream = open(number, "w" if number else "r", errors=errors, closefd=False)  # noqa: SIM115
        stream.reconfigure(line_buffering=number == 2 or is_unbuffered or stream.isatty())
        vars(sys).update(dict.fromkeys((name, f"__{name}__"), stream))
    sys.dont_write_bytecode, tempfile.tempdir = "PYTHONDONTWRITEBYTECODE" in os.environ, None
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
        sys.modules["numpy"].random.seed()
    search_path = [os.path.abspath(part) for part in os.environ.get("PYTHONPATH", "").split(os.pathsep) if part]
    folder = {"-m": os.getcwd(), "-c": ""}.get(first, os.path.dirname(os.path.realpath(first)))
    sys.path[:] = [folder, *(part for part in search_path if part != os.path.dirname(client.__file__)), *STANDARD_PATH]
    sys.path_importer_cache.clear()
    sys.argv[:] = [first, *rest[1:]] if first in ("-m", "-c") else [first, *rest]
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if first == "-m":
        return lambda: runpy._run_module_as_main(rest[0])
    if first == "-c":
        return lambda: exec(compile(rest[0], "<string>", "exec"), vars(main))
    main.__file__ = os.path.abspath(first)
    return lambda: exec(compile(script_of(main), main.__file__, "exec"), vars(main))


def script_of(main):
    with open(main.__file__, "rb") as script:
        return script.read()


def run_to_the_end(program, *, with_sitecustomize):
    """As the interpreter would, but without taking every module apart afterwards."""
    main = sys.modules["__main__"]
    if with_sitecustomize:
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module("sitecustomize")
    code = 0
    try:
        program()
    except SystemExit as request:
        if not isinstance(code := request.code or 0, int):
            print(code, file=sys.stderr)
            code = 1
    except BaseException as error:
        while error.__traceback__ and error.__traceback__.tb_frame.f_code.co_filename == "<warm>":
            error.__traceback__ = error.__traceback__.tb_next
        sys.last_value, code = error, 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
        sys.excepthook(type(error), error, error.__traceback__)
    threading._shutdown()
    atexit._run_exitfuncs()
    vars(main).clear()
    gc.collect()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    importlib.import_module("ctypes").CDLL(None)._exit(code)  # lastgood has replaced `os._exit`


def exec_in_place(package):
    """For a replay's supervisor, whose fork is confined by now: it runs a script where it would have started one."""

    def execute(program, command, variables):
        is_alike = client.early_variables(variables) == client.early_variables(os.environ)
        if not (program == sys.executable and is_alike and client.kind_for(command[1:]) == "torch"):
            return real(program, command, variables)
        os.execvpe, sys.modules["lastgood"] = real, package
        for number in client.open_files():
            if not os.get_inheritable(number):
                os.close(number)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_IGN)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        set_variables(variables)
        run_to_the_end(start_afresh(command[1:]), with_sitecustomize=True)

    real, os.execvpe = os.execvpe, execute


def let_supervisors_ask():
    """They are started without `site`, and so would never come here."""
    create = subprocess.Popen.__init__

    def start(process, command, *args, **kwargs):
        is_supervisor = isinstance(command, list) and command[1:3] == ["-I", "-S"]
        create(process, [command[0], *command[3:]] if is_supervisor else command, *args, **kwargs)

    subprocess.Popen.__init__ = start


def main(folder, kind):
    import_all(IMPORTED[kind])
    (arguments, variables, cwd, parent, numbers), files, channel = serve(os.path.join(folder, kind))
    take_over(files, numbers, channel)
    os.chdir(cwd)
    set_variables(variables)
    own, real_parent = os.getpid(), os.getppid
    os.getppid = lambda: parent if os.getpid() == own else real_parent()
    is_supervisor = kind == "torch" and arguments[0] == "-c"
    if is_supervisor:
        exec_in_place(sys.modules["lastgood"])
    elif kind == "tools":
        let_supervisors_ask()
    run_to_the_end(start_afresh(arguments), with_sitecustomize=kind == "torch" and not is_supervisor)


SERVER = sys.modules["__main__"]  # its variables must outlive its name
main(*sys.argv[1:3])
