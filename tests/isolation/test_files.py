"""Scripts see their own changes, and `Sandbox.run` checks that the user's files have none."""

import contextlib
import os
import sqlite3
import subprocess
import tempfile
from pathlib import Path

import pytest

from lastgood.isolation import landlock

HOUSEKEEPING = """
    import glob, io, os, pickle, shutil, tarfile, tempfile
    from pathlib import Path

    def show(*values):
        print(*values, sorted(str(path) for path in Path().rglob("*")))

    def fails(call, *args):
        try:
            call(*args)
        except OSError as error:
            print(type(error).__name__, error.filename)

    with open("train.log", "a") as log:
        log.write("epoch 56\\n")
    show(log.name, Path("train.log").read_text())
    io.open("train.log", "w").close()
    show(os.path.getsize("train.log"), Path("latest/best.pt").read_text())
    fails(os.rmdir, "output"), fails(os.mkdir, "output"), fails(open, "train.log", "x"), fails(os.remove, "output")
    fails(open, "missing/file", "w"), fails(os.listdir, "train.log"), fails(os.stat, ""), fails(open, "output", "w")
    os.chmod("output/notes.txt", 0o600), os.utime("output/notes.txt", (5, 5))
    show(oct(os.stat("output/notes.txt").st_mode), os.path.getmtime("output/notes.txt"))
    shutil.copytree("output", "copy")
    os.rename("output", "backup")
    show(os.path.exists("latest"), os.path.islink("latest"), Path("backup/old/best.pt").read_text())
    os.makedirs("output/old")
    show(os.listdir("latest"), os.listdir(b"output"))
    os.replace("backup/old/best.pt", "latest/best.pt")
    os.symlink(os.path.abspath("backup/notes.txt"), "notes"), os.link("backup/notes.txt", "same")
    Path("notes").write_text("through a link")
    show(Path("same").read_text(), os.path.relpath(os.path.realpath("latest")), sorted(glob.glob("*/*/*.pt")))
    with tarfile.open("all.tar", "w") as archive:
        archive.add("backup")
    show(sorted(tarfile.open("all.tar").getnames()))
    shutil.rmtree("backup"), shutil.move("copy", "output"), os.unlink("latest")
    os.chdir("output/copy")
    show(os.getcwd().split("/")[-2:], Path("../../same").read_text())
    os.chdir("../..")
    with tempfile.NamedTemporaryFile("w", dir=".") as near, tempfile.TemporaryFile() as far:
        print(os.path.exists(near.name), far.write(b"abc"), pickle.loads(pickle.dumps(os.stat)) is os.stat)
    shutil.rmtree("output")
    show()
"""


def test_file_calls_give_what_they_give_without_isolation(sandbox):
    isolated = sandbox.output(HOUSEKEEPING)
    plain = subprocess.run(sandbox.write(HOUSEKEEPING), cwd=sandbox.cwd, capture_output=True, text=True, check=True)
    assert isolated.splitlines() == plain.stdout.splitlines()
    assert isolated.endswith("['all.tar', 'notes', 'same', 'train.log']\n")


def test_a_deleted_output_folder_comes_back_empty(sandbox):
    script = """
        import os, shutil
        shutil.rmtree("output")
        print(os.path.exists("output/notes.txt"))
        os.mkdir("output")
        print(os.listdir("output"))
    """
    assert sandbox.output(script) == "False\n[]\n"


def test_the_exchange_is_really_written(sandbox):
    sandbox.output("""
        import os
        open("draft", "w").write("verdict")
        os.replace("draft", "../exchange/result")
    """)
    assert (sandbox.exchange / "result").read_text() == "verdict"


def test_checkpoints_and_images_are_read_back_also_by_loader_workers(sandbox):
    script = """
        import tempfile, numpy as np, torch
        from pathlib import Path
        from PIL import Image
        from safetensors.torch import load_file, save_file

        torch.save({"w": torch.ones(2)}, "output/old/best.pt")
        save_file({"w": torch.ones(3)}, "output/model.safetensors")
        np.save("output/array.npy", np.ones(4))
        torch.jit.trace(torch.nn.ReLU(), torch.ones(1)).save("output/traced.pt")
        print(
            torch.load("latest/best.pt", mmap=True, weights_only=True)["w"].numel(),
            load_file("output/model.safetensors")["w"].numel(),
            np.load("output/array.npy", mmap_mode="r").size,
            torch.jit.load("output/traced.pt")(torch.tensor(5)).item(),
        )
        with tempfile.TemporaryDirectory(dir=".") as folder:
            for shade in range(4):
                Image.new("L", (1, 1), shade).save(f"{folder}/{shade}.png")
            read = lambda files: torch.tensor([Image.open(file).getpixel((0, 0)) for file in files])
            files = sorted(Path(folder).glob("*.png"))
            workers = {"num_workers": 2, "multiprocessing_context": "fork"}
            loader = torch.utils.data.DataLoader(files, 2, collate_fn=read, **workers)
            print([batch.tolist() for batch in loader])
    """
    sandbox.env["PYTHONWARNINGS"] = "ignore"
    assert sandbox.output(script) == "2 3 4 5\n[[0, 1], [2, 3]]\n"


def test_a_database_keeps_its_rows(sandbox):
    with contextlib.closing(sqlite3.connect(sandbox.cwd / "runs.db")) as database:
        database.executescript("create table runs (id); insert into runs values (1);")
    script = """
        import sqlite3
        sqlite3.connect("runs.db").executescript("pragma journal_mode=wal; insert into runs values (2);")
        print(sqlite3.connect("file:runs.db?mode=ro", uri=True).execute("select * from runs").fetchall())
    """
    assert sandbox.output(script) == "[(1,), (2,)]\n"


def test_spawned_processes_and_generated_modules_share_the_view(sandbox):
    script = """
        import importlib, multiprocessing, os, sys

        def read(queue):
            sys.path.insert(0, "made")
            queue.put(importlib.import_module("package.generated").VALUE)

        if __name__ == "__main__":
            os.makedirs("made/package")
            open("made/package/__init__.py", "w").close()
            open("made/package/generated.py", "w").write("VALUE = 56")
            context = multiprocessing.get_context("spawn")
            with context.Manager() as manager:
                queue = manager.Queue()
                context.Process(target=read, args=(queue,)).start()
                print(queue.get(timeout=30))
    """
    assert sandbox.output(script) == "56\n"


def test_staged_data_and_shared_memory_stay_readable(sandbox):
    (sandbox.tmp / "staged").write_text("data")
    with tempfile.NamedTemporaryFile("w", dir="/dev/shm") as shared:
        Path(shared.name).write_text("shared")
        script = f"""
            import os, pty, tempfile
            print(open(os.environ["TMPDIR"] + "/staged").read(), os.listdir(tempfile.gettempdir()).count("staged"))
            print(open({shared.name!r}).read(), os.isatty(pty.openpty()[1]), open("/dev/null", "w").write("x"))
            os.remove({shared.name!r})
        """
        assert sandbox.output(script) == "data 1\nshared True 1\n"
        assert os.path.exists(shared.name)


def test_other_programs_cannot_change_files(sandbox):
    if sandbox.mode == "redirect" and landlock.version() < 3:
        pytest.skip("needs Landlock")
    outcome = sandbox.run(["sh", "-c", "rm -r output; echo lost > train.log"])
    assert (outcome.exit_code == 0, outcome.notes) == (sandbox.mode == "overlay", [])


@pytest.mark.gpu
def test_cuda_starts(sandbox):
    script = "import torch; print(torch.ones(3).pin_memory().cuda().sum().item())"
    assert sandbox.output(script).endswith("3.0\n")


@pytest.mark.faults
def test_inductor_compiles_with_a_cold_cache(sandbox):
    sandbox.env.pop("TORCHINDUCTOR_CACHE_DIR", None)
    script = "import torch; print(torch.compile(lambda x: x.sin() + 1)(torch.zeros(2)).tolist())"
    assert sandbox.output(script).endswith("[1.0, 1.0]\n")
