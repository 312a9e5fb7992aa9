"""However a command ends, `Sandbox.run` checks that no process and no scratch file is left."""

import os
import pty
import signal
import subprocess
import sys
import time

import pytest

from lastgood.isolation import descendants, environment, log

STRAGGLERS = """
    import os, signal, time
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if os.fork() == 0:
        os.setsid()
        if os.fork():
            os._exit(0)
        time.sleep(600)
    os.wait()
    open("../exchange/started", "w").close()
"""


def caller(sandbox, script, log):
    """The command of a process that calls `run_isolated` and prints how it ended."""
    source = f"""
import os, pathlib
from lastgood.isolation.process import run_isolated
outcome = run_isolated(
    {sandbox.write(script)!r}, cwd=pathlib.Path({str(sandbox.cwd)!r}), env=os.environ,
    exchange=pathlib.Path({str(sandbox.exchange)!r}), time_limit=60, log={log}, mode={sandbox.mode!r},
)
print("ended by", outcome.ended_by, outcome.exit_code)
"""
    return [sys.executable, "-c", source]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_the_exit_code_comes_back_without_waiting_for_stragglers(sandbox):
    outcome = sandbox.run(STRAGGLERS + "    raise SystemExit(3)")
    assert (outcome.ended_by, outcome.exit_code, outcome.mode) == ("exit", 3, sandbox.mode)


def test_a_script_that_kills_its_own_group_is_reported(sandbox):
    assert sandbox.run("import os; os.killpg(0, 9)").exit_code == -signal.SIGKILL


def test_a_hang_ends_at_the_time_limit(sandbox):
    outcome = sandbox.run(STRAGGLERS + "    time.sleep(600)", time_limit=0.5)
    assert (outcome.ended_by, outcome.exit_code) == ("time", None)


def test_a_tick_cancels(sandbox):
    started = sandbox.exchange / "started"
    assert sandbox.run(STRAGGLERS + "    time.sleep(600)", on_tick=lambda: not started.exists()).ended_by == "cancelled"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_the_callers_death_ends_everything(sandbox, number):
    command = caller(sandbox, STRAGGLERS + "    time.sleep(600)", f"pathlib.Path({str(sandbox.log)!r})")
    with subprocess.Popen(command, env=sandbox.env, stderr=subprocess.DEVNULL, start_new_session=True) as process:
        wait_until((sandbox.exchange / "started").exists)
        os.killpg(process.pid, number)
    wait_until(lambda: not sandbox.processes())
    assert list(sandbox.tmp.iterdir()) == []


def test_memory_is_limited_over_all_processes(sandbox):
    script = """
        import os, time
        os.fork(), os.fork()
        held = b"x" * (40 << 20)
        time.sleep(600)
    """
    assert sandbox.run(script, memory_limit=120 << 20).ended_by == "memory"


def test_memory_shared_with_forks_counts_once(sandbox):
    script = """
        import os, time
        held = b"x" * (40 << 20)
        os.fork(), os.fork()
        time.sleep(0.3)
    """
    assert sandbox.run(script, memory_limit=120 << 20).ended_by == "exit"


def test_semaphores_of_a_killed_script_are_removed(sandbox):
    script = """
        import multiprocessing, os, time
        lock = multiprocessing.get_context("spawn").Lock()
        print(lock._semlock.name[1:], flush=True)
        os._exit(0)
    """
    name = sandbox.output(script).split()[0]
    assert not os.path.exists(f"/dev/shm/sem.{name}")


def test_a_prompt_gets_no_input(sandbox):
    assert sandbox.run("input('overwrite? ')").exit_code == 1
    assert "EOFError" in sandbox.log.read_text()


def test_the_log_keeps_its_end(sandbox):
    text = sandbox.output("print('x' * 10_000_000); print('last')")
    assert text.startswith("[earlier output dropped]")
    assert text.endswith("x\nlast\n")
    assert len(text) <= log.MAX_BYTES


def test_an_interactive_command_gets_keys_and_ctrl_c(sandbox):
    script = """
        import time
        try:
            print("got", input("ready"), flush=True)
            while True:  # Python sees a signal that comes just before a sleep only after it
                time.sleep(0.01)
        except KeyboardInterrupt:
            raise SystemExit(7)
    """
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", *caller(sandbox, script, None)]
    with subprocess.Popen(command, env=sandbox.env, stdin=theirs, stdout=theirs, stderr=theirs):
        os.close(theirs)
        seen = b""
        for awaited, keys in ((b"ready", b"next\n"), (b"got next", b"\x03"), (b"ended by exit 7", b"")):
            while awaited not in seen:
                try:
                    seen += os.read(ours, 4096)
                except OSError:
                    pytest.fail(f"the command ended before {awaited}, with {seen}")
            os.write(ours, keys)
    os.close(ours)


def test_bad_requests_are_refused_clearly(sandbox):
    with pytest.raises(FileNotFoundError, match="cannot run no-such-python: No such file"):
        sandbox.run(["no-such-python"])
    with pytest.raises(ValueError, match="unknown isolation mode 'jail'"):
        sandbox.run(["true"], mode="jail")


def test_trackers_are_switched_off(sandbox):
    sandbox.env |= {"WANDB_MODE": "online", "MLFLOW_TRACKING_URI": "databricks", "MLFLOW_RUN_ID": "1"}
    script = ["sh", "-c", 'echo "$WANDB_MODE ${MLFLOW_TRACKING_URI%%:*} ${MLFLOW_RUN_ID:-none}"']
    assert sandbox.output(script) == "disabled file none\n"


def test_only_dedicated_compile_caches_are_shared(tmp_path):
    for name in ("inductor", "project"):
        (tmp_path / name).mkdir()
    env = {"TORCHINDUCTOR_CACHE_DIR": f"{tmp_path}/inductor", "TRITON_CACHE_DIR": f"{tmp_path}/project"}
    assert environment.share_compile_caches(env, "/scratch", f"{tmp_path}/project") == [f"{tmp_path}/inductor"]
    assert env["TRITON_CACHE_DIR"] == "/scratch/triton_cache_dir"


def test_children_are_found_on_a_kernel_that_does_not_list_them():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        assert child.pid in descendants._scan_children()[os.getpid()]


@pytest.mark.parametrize("sandbox", ["overlay"], indirect=True)
def test_redirect_is_chosen_where_namespaces_are_forbidden(sandbox):
    if subprocess.run(["unshare", "-Ur", "true"], check=False).returncode:
        pytest.skip("needs a user namespace to imitate a container in")
    # The limit belongs to the new namespace alone.
    container = 'echo 0 > /proc/sys/user/max_user_namespaces && exec setpriv --bounding-set -all "$@"'
    probe = "from lastgood.isolation.process import probe; print(probe('auto').mode)"
    sandbox.mode = "auto"
    run = caller(sandbox, "import os; print(os.environ['PYTHONDONTWRITEBYTECODE'])", "None")
    outputs = [
        subprocess.check_output(["unshare", "-Ur", "sh", "-c", container, "sh", *command], env=sandbox.env, text=True)
        for command in ([sys.executable, "-c", probe], run)
    ]
    assert outputs == ["redirect\n", "1\nended by exit 0\n"]
