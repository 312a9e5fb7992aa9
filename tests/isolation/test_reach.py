"""What the kernel keeps from a command beyond the network: files on an old kernel, other processes, the disk."""

import errno
import os
import signal
import subprocess

import pytest

from lastgood.isolation import landlock
from tests.isolation.conftest import AS_USER, USER

in_redirect = pytest.mark.parametrize("sandbox", ["redirect"], indirect=True)
WRITES = """
    import multiprocessing, subprocess
    open("train.log", "w").write("python")
    shell = subprocess.call("echo lost > output/notes.txt", shell=True, stderr=subprocess.DEVNULL)
    with multiprocessing.Lock():
        print(open("train.log").read(), shell == 0)
"""


@in_redirect
def test_without_landlock_the_mounts_are_made_read_only(run_as_user):
    outcome, log = run_as_user(WRITES, mode="redirect", lacks=["landlock"])
    assert (outcome["notes"], log) == ([], "python False\n")


@in_redirect
def test_nothing_starts_by_itself_where_the_kernel_cannot_protect_files(run_as_user):
    outcome, log = run_as_user(WRITES, lacks=["landlock", "namespaces"])
    assert "`--isolation redirect` accepts that risk" in outcome["refused"]
    assert log == ""


@in_redirect
def test_redirect_by_name_starts_there_and_says_what_it_risks(run_as_user):
    outcome, log = run_as_user(WRITES, mode="redirect", lacks=["landlock", "namespaces"], changes_files=True)
    assert log == "python True\n"
    assert "can change your files" in outcome["notes"][0]


@pytest.mark.parametrize("lacks", [(), ("landlock",)])
def test_a_process_outside_gets_no_signal(sandbox, run_as_user, lacks):
    if sandbox.mode == "redirect" and not lacks and 0 < landlock.version() < landlock.SCOPES:
        pytest.skip("needs a newer Landlock")
    with subprocess.Popen([*AS_USER.split(), "cat"], stdin=subprocess.PIPE) as other:
        script = f"""
            import os, subprocess
            child = subprocess.Popen(["sleep", "60"])
            child.terminate()
            stale = subprocess.call("kill -9 {other.pid}", shell=True, stderr=subprocess.DEVNULL)
            print(child.wait(), stale == 0, os.readlink("/proc/self") == str(os.getpid()), flush=True)
            os.abort()
        """
        outcome, log = run_as_user(script, mode=sandbox.mode, lacks=lacks)
        assert other.poll() is None
    assert (outcome["exit_code"], log) == (-signal.SIGABRT, "-15 False True\n")


SMALL_DISK = f"mount -t tmpfs -o size=200m,uid={USER},gid={USER} small ../tmp"


def test_a_script_that_writes_without_end_is_stopped_before_the_disk_is_full(sandbox, run_as_user):
    script = """
        import itertools, time
        for number in itertools.count():
            open(f"epoch-{number}.pt", "wb").write(bytes(1 << 20))
            print(number, flush=True)
            time.sleep(0.01)
    """
    outcome, log = run_as_user(script, SMALL_DISK, mode=sandbox.mode)
    assert outcome["ended_by"] == "disk"
    assert 90 < int(log.split()[-1]) < 190


def test_one_file_cannot_take_the_disk_at_once(sandbox, run_as_user):
    script = "import os; os.posix_fallocate(os.open('cache', os.O_CREAT | os.O_RDWR), 0, 190 << 20)"
    _, log = run_as_user(script, SMALL_DISK, mode=sandbox.mode)
    assert os.strerror(errno.EFBIG) in log
