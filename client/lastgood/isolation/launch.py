"""Forks the command's process, confines it in the best mode that works, and executes the command."""

import contextlib
import errno
import json
import os
import resource
import signal
from types import SimpleNamespace
from typing import Any, NoReturn

from lastgood.isolation import environment, landlock, linux, mounts, namespaces, overlay, seccomp, trackers
from lastgood.isolation.disk import DiskShare
from lastgood.system.memory import within_hard_limit

_UNPROTECTED = "this machine has no user namespaces or Landlock, so native code and programs can change your files"
_REFUSAL = f"{_UNPROTECTED}; `--isolation redirect` accepts that risk"


def start(request: SimpleNamespace, output: int | None, disk: DiskShare) -> tuple[int, str, list[str]]:
    """Starts the command. Returns its process id, the mode, and notes for the user."""
    for mode in ("overlay", "redirect") if request.mode == "auto" else (request.mode,):
        outlet, inlet = os.pipe()
        if (pid := os.fork()) == 0:
            _become_command(request, mode, output, inlet, disk)
        os.close(inlet)
        report: dict[str, Any] = {}
        with open(outlet) as lines:  # a successful exec closes the pipe
            for line in lines:
                report.update(json.loads(line))
        if "notes" in report and "error" not in report:
            return pid, mode, report["notes"]
        os.waitpid(pid, 0)
        if "notes" in report:
            raise OSError(report["errno"], f"cannot run {request.command[0]}: {report['error']}")
    lacking = "it cannot be isolated" if request.mode == "auto" else f"{mode} isolation is not available"
    raise OSError(report.get("errno"), f"{lacking}: {report.get('error', 'its set-up died')}")


def _become_command(request: SimpleNamespace, mode: str, output: int | None, report: int, disk: DiskShare) -> NoReturn:
    def tell(**fields: object) -> None:
        os.write(report, json.dumps(fields).encode() + b"\n")

    try:
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would pass that on
            signal.signal(number, signal.SIG_DFL)
        if output is None:
            os.setpgid(0, request.terminal_group)
        else:
            os.setsid()  # so that a script that signals its own group misses the supervisor
            os.dup2(output, 1)
            os.dup2(output, 2)
        if request.gives_way:
            _give_up_memory_first(request.memory_limit)
        if request.idles:
            _take_idle_time_only()
        os.chdir(request.cwd)  # first, in case it is mounted on demand
        env = trackers.switched_off(request.env, request.scratch)
        env = env if request.network else environment.without_network(env)
        settings = {"mode": mode, "scratch": request.scratch, "exchange": request.exchange, "network": request.network}
        enter = _enter_overlay if mode == "overlay" else _enter_redirect
        notes = enter(request, env, settings, report)
        if request.control is not None:
            os.set_inheritable(request.control, True)
            settings["forks"] = os.getpid(), request.control
        env[environment.SETTINGS] = json.dumps(settings)
        landlock.limit_reach(network=request.network)
        disk.limit_file_size()
        linux.die_with_parent()
        tell(notes=notes)
        os.execvpe(request.command[0], request.command, env)
    except BaseException as error:
        tell(errno=getattr(error, "errno", None), error=getattr(error, "strerror", None) or repr(error))
    finally:
        os._exit(127)


def _set_own(name: str, value: str) -> None:
    with contextlib.suppress(OSError), open(f"/proc/self/{name}", "w") as setting:
        setting.write(value)


def _give_up_memory_first(memory_limit: int | None) -> None:
    _set_own("oom_score_adj", "1000")
    if memory_limit is not None:  # one large allocation could fill the memory between two of the supervisor's looks
        resource.setrlimit(
            resource.RLIMIT_DATA, (lowest := within_hard_limit(resource.RLIMIT_DATA, memory_limit), lowest)
        )


def _take_idle_time_only() -> None:
    """Takes the lowest priorities. The disk's follows the idle policy, and a new session is a group with its own."""
    os.nice(19)
    with contextlib.suppress(OSError):  # some sandboxes have one policy only
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    _set_own("autogroup", "19")


def _enter_overlay(request: SimpleNamespace, env: dict[str, str], _settings: dict[str, Any], report: int) -> list[str]:
    # Looking at them also mounts those that are mounted on demand, which cannot happen later.
    named = [request.cwd, "/var/tmp", *_named_paths(request.command, env)]
    likely_written = [path for path in named if os.path.exists(f"{path}/.") or os.path.isdir(os.path.dirname(path))]
    foreign, was_writable = _foreign_entry(request.cwd), os.access(request.cwd, os.W_OK)
    sees_all_owners = namespaces.enter(network=request.network)
    _keep_signals_inside(report)
    can_fall_back = request.mode == "auto"
    notes = overlay.enter(request.scratch, request.exchange, likely_written, sees_all_owners=sees_all_owners)
    os.chdir(request.cwd)
    if foreign and not sees_all_owners:
        notes.append(f"{foreign} belongs to another user or group, so the overlay cannot take changes to it")
    if can_fall_back and ((foreign and not sees_all_owners) or (was_writable and not os.access(".", os.W_OK))):
        raise OSError(errno.EROFS, "the working folder would not be writable")
    return notes


def _enter_redirect(request: SimpleNamespace, env: dict[str, str], settings: dict[str, Any], report: int) -> list[str]:
    temporary = os.path.join(request.scratch, "tmp")
    os.mkdir(temporary)
    direct = [request.scratch, request.exchange, *environment.share_compile_caches(env, request.scratch, request.cwd)]
    settings.update(direct=direct, tmpdir=env.get("TMPDIR"))
    # Python still reads the user's bytecode, but writes it through calls that cannot be redirected.
    env.update({"TMPDIR": temporary, "PYTHONDONTWRITEBYTECODE": "1"})
    is_protected = _limit_writes([*direct, "/dev/shm"], report)  # loader workers pass batches through /dev/shm
    if not is_protected and request.mode == "auto":
        raise OSError(errno.EPERM, _REFUSAL)
    if not request.network:
        try:
            seccomp.forbid_network()
        except OSError as error:
            raise OSError(error.errno, f"its network cannot be cut: {error.strerror}") from None
    return [] if is_protected else [_UNPROTECTED]


def _limit_writes(writable: list[str], report: int) -> bool:
    """Keeps native code from the user's files. Returns False if the kernel offers no way."""
    if abi := landlock.version():
        landlock.limit_writes(writable)
        if abi < landlock.TRUNCATION:
            seccomp.forbid_truncating_by_name()
        return True
    try:
        namespaces.enter(network=True)  # seccomp cuts it, as in every redirected command
        mounts.limit_writes(writable)
    except OSError:
        return False
    _keep_signals_inside(report)
    return True


def _keep_signals_inside(report: int) -> None:
    """Hides other processes, from inside a mount namespace. A newer Landlock does it later, and more simply."""
    if landlock.version() < landlock.SCOPES:
        mounts.detach_from_host()
        linux.die_with_parent()
        namespaces.hide_other_processes(report)


def _named_paths(command: list[str], env: dict[str, str]) -> list[str]:
    words = [word.rpartition("=")[2] for word in command] + list(env.values())
    return [word for word in words if word.startswith("/") and ":" not in word]


def _foreign_entry(folder: str) -> str | None:
    """A path in `folder` that this user may change, but whose owner a user namespace could not name."""
    for name in os.listdir(folder)[:1000] if os.access(folder, os.R_OK) else []:
        path = os.path.join(folder, name)
        try:
            status = os.stat(path)
        except OSError:
            continue
        if (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid()) and os.access(path, os.W_OK):
            return path
    return None
