"""Overlay mode as an ordinary user, where the kernel is much stricter. Becoming one takes root."""

import os

import pytest

from lastgood.isolation import landlock
from tests.isolation.conftest import USER

pytestmark = pytest.mark.parametrize("sandbox", ["overlay"], indirect=True)


def test_an_ordinary_user_keeps_their_id_and_files(run_as_user):
    outcome, log = run_as_user("""
        import multiprocessing, os, pty, shutil, tempfile
        from pathlib import Path
        Path("output").rename("backup")
        shutil.rmtree("backup/old")
        open("train.log", "w").close()
        with tempfile.TemporaryDirectory(dir="/var/tmp"), multiprocessing.Lock():
            print(os.getuid(), sorted(os.listdir()), os.listdir("backup"), os.isatty(pty.openpty()[1]))
    """)
    assert log == f"{USER} ['backup', 'latest', 'train.log'] ['notes.txt'] True\n"
    assert (outcome["mode"], outcome["notes"]) == ("overlay", [])


def read_only(outcome, sandbox):
    """Only the sandbox's paths: the machine's own folder for temporary files may be crowded too."""
    (note,) = outcome["notes"]
    paths = note.removeprefix("read-only in the replay, as no overlay could cover them: ").split(", ")
    return [path for path in paths if path.startswith(str(sandbox.root))]


def test_a_mount_inside_the_project_is_covered_too(sandbox, run_as_user):
    for name in ("my data", "frozen"):
        (sandbox.cwd / name).mkdir()
    with open(sandbox.cwd / "large.bin", "wb") as large:
        large.truncate(9 << 20)
    for name in ("frozen", "large.bin"):
        os.chown(sandbox.cwd / name, USER, USER)
    script = """
        import os
        print(open("my data/labels").read(), end="")
        os.remove("my data/labels"), os.remove("output/notes.txt"), open("train.log", "w").close()
        print(os.access("large.bin", os.W_OK), os.access("frozen", os.W_OK))
    """
    mounts = f"""mount -t tmpfs -o nosuid,uid={USER},gid={USER} data 'my data'; echo cat > 'my data/labels'
        chown {USER}:{USER} 'my data/labels'; mount -t tmpfs -o ro frozen frozen"""
    outcome, log = run_as_user(script, mounts, afterwards="test -s 'my data/labels'")
    assert log == "cat\nFalse False\n"
    assert read_only(outcome, sandbox) == [f"{sandbox.cwd}/large.bin"]


@pytest.mark.skipif(not landlock.version(), reason="needs Landlock")
def test_a_project_of_another_group_is_redirected(sandbox, run_as_user):
    os.chown(sandbox.cwd / "train.log", USER, USER + 1)
    outcome, log = run_as_user("print(open('train.log', 'w').write('new'))")
    assert (outcome["mode"], log) == ("redirect", "3\n")


def test_only_the_used_part_of_a_crowded_folder_is_covered(sandbox, run_as_user):
    for number in range(301):
        (sandbox.root / f"user{number}").mkdir()
    outcome, log = run_as_user("print(open('train.log', 'w').write('new'))", "mount -t tmpfs home ../user7")
    assert (outcome["mode"], log) == ("overlay", "3\n")
    assert read_only(outcome, sandbox) == [str(sandbox.root)]


def test_root_without_the_right_to_mount_still_reaches_everyones_files(run_as_user):
    script = "import os; open('train.log', 'w').close(); print(os.getuid(), os.stat('train.log').st_uid)"
    outcome, log = run_as_user(script, become="setpriv --bounding-set -sys_admin")
    assert (outcome["mode"], log) == ("overlay", f"0 {USER}\n")
