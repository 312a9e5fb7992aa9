"""`lastgood run` leaves a command's signals, streams and exit status as they are."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.jobs import LASTGOOD, SEARCH_PATH, wait_for

pytestmark = pytest.mark.whole_job

RUN = [*LASTGOOD, "run", "--"]
COUNTS_SIGNALS = """
    import os, signal, sys
    wanted = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
    signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
    if sys.argv[1:]:
        os.setpgid(0, 0)
    print("ready", flush=True)
    while (number := signal.sigwait(wanted)) != signal.SIGUSR2:
        print(number.name, flush=True)
"""


@pytest.mark.parametrize("target", ["run", "group", "group that the job has left"])
def test_each_signal_arrives_once(space, target):
    arguments = ["leave"] if "left" in target else []
    run = space.start(*RUN, sys.executable, space.write(COUNTS_SIGNALS), *arguments, start_new_session=True)
    assert run.stdout.readline() == "ready\n"
    for name in ("SIGINT", "SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1"):
        os.kill(run.pid if target == "run" else -run.pid, signal.Signals[name])
        assert run.stdout.readline() == f"{name}\n"
    run.send_signal(signal.SIGUSR2)  # it is forwarded in turn, so after any duplicate
    assert (run.stdout.read(), run.stderr.read(), run.wait()) == ("", "", 0)
    space.assert_nothing_left()


def test_an_ignored_signal_stays_ignored(space):
    script = "import signal; print(signal.getsignal(signal.SIGHUP).name)"
    assert space.call("nohup", *RUN, sys.executable, "-c", script).stdout == "SIG_IGN\n"


@pytest.mark.parametrize(("ending", "status"), [("exit 0", 0), ("exit 42", 42), ("kill -9 $$", -9), ("kill $$", -15)])
def test_stdin_streams_and_status(space, ending, status):
    result = space.call(*RUN, "sh", "-c", f"cat; printf oops >&2; {ending}", input="one\ntwo")
    assert (result.stdout, result.stderr, result.returncode) == ("one\ntwo", "oops", status)


def test_streams_that_share_a_file_keep_their_order(space):
    script = "for n in $(seq 3000); do echo out $n; echo err $n >&2; done"
    run = space.start(*RUN, "sh", "-c", script, stderr=subprocess.STDOUT)
    assert run.communicate()[0] == "".join(f"out {n}\nerr {n}\n" for n in range(1, 3001))


def test_a_broken_pipe_reaches_the_job(space):
    run = space.start(*RUN, "yes", stderr=subprocess.STDOUT)
    assert run.stdout.readline() == "y\n"
    run.stdout.close()
    assert run.wait() == -signal.SIGPIPE
    space.assert_nothing_left()


def test_output_of_what_the_command_leaves_behind_still_arrives(space):
    run = space.start(*RUN, "sh", "-c", "(until [ -e go ]; do sleep 0.05; done; echo late >&2) &")
    assert run.wait() == 0
    (space.cwd / "go").touch()
    assert run.stderr.read() == "late\n"


def test_the_job_survives_a_sigkill_of_run(space):
    script = "echo ready >&2; until [ -e go ]; do sleep 0.05; done; seq 100000 >&2; echo $? > finished"
    run = space.start(*RUN, "sh", "-c", script)
    assert run.stderr.readline() == "ready\n"
    run.kill()
    assert run.wait() == -signal.SIGKILL
    (space.cwd / "go").touch()
    assert run.stderr.read().split() == [str(n) for n in range(1, 100_001)]
    wait_for(lambda: not space.processes(), "the job and the daemon to end")
    assert (space.cwd / "finished").read_text() == "0\n"


@pytest.mark.parametrize(
    ("command", "status", "line"),
    [
        ([], 2, "nothing to run: give the command after --, as in `lastgood run -- python train.py`"),
        (["./missing"], 127, "cannot run ./missing: No such file or directory"),
        (["./notes.txt"], 126, "cannot run ./notes.txt: Permission denied"),
    ],
)
def test_a_command_that_cannot_run(space, command, status, line):
    space.write("", "notes.txt")
    result = space.call(*RUN, *command)
    assert (result.returncode, result.stderr) == (status, f"lastgood: {line}\n")


@pytest.mark.own_error
def test_the_job_runs_without_a_state_folder(space):
    space.state.write_text("a file is in the way")
    result = space.call(*RUN, "sh", "-c", "echo trained; exit 3")
    assert (result.returncode, result.stdout) == (3, "trained\n")
    expected = f"lastgood: cannot write to the state folder {space.state}: File exists; the job runs unwatched\n"
    assert result.stderr == expected


def test_a_job_that_asks_for_protection_does_not_run_without_it(space):
    space.state.write_text("a file is in the way")
    result = space.call(*RUN, "echo", "trained", env={"LASTGOOD_ON_FAULT": "skip"})
    assert (result.returncode != 0, result.stdout) == (True, "")
    assert "cannot write to the state folder" in result.stderr


def test_an_existing_sitecustomize_still_runs(space):
    folder = space.write(
        "import sys; sys.customized = getattr(sys, 'customized', 0) + 1", "own/sitecustomize.py"
    ).parent
    script = "import sys, sitecustomize; print(sys.customized, 'lastgood' in sys.modules, sitecustomize.__file__)"
    result = space.call(*RUN, sys.executable, "-c", script, env={"PYTHONPATH": f"{folder}:{SEARCH_PATH}"})
    assert result.stdout == f"1 True {folder}/sitecustomize.py\n"


def test_disabled_it_becomes_the_command(space):
    script = "import os, sys; print(os.getpid(), 'lastgood' in sys.modules)"
    run = space.start(*RUN, sys.executable, "-c", script, env={"LASTGOOD_DISABLE": "1"})
    assert run.communicate() == (f"{run.pid} False\n", "")
    assert not space.state.exists()
