"""Jobs that run out of memory. Each has a small limit of its own."""

import re
import textwrap

import pytest

from benchmarks.accuracy import jobs, memory
from benchmarks.accuracy.grading import Grade
from tests.support.cgroups import memory_group
from tests.support.jobs import LASTGOOD, launcher, line_of
from tests.support.scripts import START, edit, run, summary

SLOW, GPU = pytest.mark.answers, pytest.mark.gpu
LIMITS = """
    import resource, time
    def limit(room=200 << 20):
        used = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (used + room, resource.RLIM_INFINITY))
"""
TEXTS = f"""{LIMITS}
    DEVICE = "cpu"
    class Texts(Dataset):
        lengths = [20 + index % 9 for index in range(64)]
        lengths[37], lengths[60] = 6000, 5000
        def __len__(self):
            return 64
        def __getitem__(self, index):
            return torch.arange(self.lengths[index]) % 3
    class Attends(nn.Embedding):
        def forward(self, ids):
            hidden = super().forward(ids)
            return torch.softmax(hidden @ hidden.transpose(1, 2), -1) @ hidden  # fails
    model = Attends(3, 3).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if ranks > 1:
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    pad = lambda rows: nn.utils.rnn.pad_sequence(rows, batch_first=True)
    loader = DataLoader(Texts(), 8, sampler=range(rank, 64, ranks), collate_fn=pad)
    limit()
    for ids in loader:
        update(F.cross_entropy(model(ids := ids.to(DEVICE)).flatten(0, 1), ids.flatten()))
    print("weights", sum(weight.sum().item() for weight in model.parameters()), flush=True)
    if ranks > 1:
        torch.distributed.destroy_process_group()
"""
LEAKS = f"""{LIMITS}
    class Keeps(nn.Linear):
        kept = []
        def forward(self, rows):
            self.kept.append(torch.ones(1 << 20))  # keeps
            time.sleep(0.08)
            return super().forward(rows)
    model = Keeps(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    limit()
    for epoch in range(40):
        for x, y in DataLoader(Files(), 8):
            update(F.cross_entropy(model(x), y))
"""
FRACTION = "torch.cuda.set_per_process_memory_fraction(2e8 / torch.cuda.get_device_properties(0).total_memory)"


@pytest.mark.parametrize(
    ("cause", "on_gpu"),
    [
        *((cause, False) for cause in ("evaluation_total", "large_model")),
        *(pytest.param(cause, False, marks=SLOW) for cause in ("workers", "large_batch", "evaluation_list")),
        *(pytest.param(cause, True, marks=GPU) for cause in ("long_sample", "running_total", "fragments")),
    ],
)
def test_every_line_of_a_generated_job_is_right(cause, on_gpu):
    job = memory.MemoryJob({"fault": cause}, 5, on_gpu)
    done = jobs.run(job)
    assert set(memory.grade(job, done).values()) == {Grade.RIGHT}, done.errors[-2000:]


def test_a_long_sample_is_measured_and_a_scan_lists_its_like(space):
    script, report = run(space, TEXTS)
    incident = space.incident()
    assert (summary(incident), incident["failure"]["line"]) == (("reproduced", "data", [37]), line_of(script))
    assert "sample has length 6000 in dimension 0, where 2" in report and "growth" not in report
    fits = incident["long_sample"]["fits"]
    assert 100 << 20 < 2 * 8 * 4 * fits**2 < 200 << 20  # the scores, and their softmax
    assert [(each["index"], each["values"]) for each in space.ask("scan", "last")["samples"]] == [
        (37, [6000]),
        (60, [5000]),
    ]
    edit(script, "self.lengths[index])", f"min({fits} // 2, self.lengths[index]))")
    assert space.lastgood("replay", "last", "--refetch").returncode == 0


def test_a_leak_is_foreseen_named_plotted_and_seen_to_be_fixed(space):
    script, report = run(space, LEAKS)
    assert report.count("is running out of host memory") == 1 and "by 4.0 MiB a step" in report
    incident = space.incident()
    assert (incident["family"], incident["origin"], incident["samples"]) == ("out_of_memory", "unknown", [])
    assert (incident["leak"]["holder"], incident["leak"]["place"]["line"]) == ("Keeps.kept", line_of(script, "# keeps"))
    page = (space.pull(incident["id"]) / "report.html").read_text()
    assert "Use of host memory between steps" in page and "Kept at train.py" in page
    assert space.lastgood("replay", "last").returncode == 1
    edit(script, "torch.ones(1 << 20))", "torch.ones(1 << 20).sum().item())")
    assert space.lastgood("replay", "last").returncode == 0


def test_a_leak_of_the_training_is_named_though_an_evaluation_took_the_last_room(space):
    source = f"""{LIMITS}
    kept = []
    limit()
    for epoch in range(40):
        model.train()
        for x, y in DataLoader(Files(), 8):
            update(F.cross_entropy(model(x), y))
            kept.append(torch.ones(1 << 20))  # keeps
            time.sleep(0.08)
        model.eval()
        for x, y in DataLoader(TensorDataset(torch.ones(16, 4), torch.ones(16)), 8):
            with torch.no_grad():
                model(x), torch.ones(12 << 20)
    """
    script, _ = run(space, source)
    leak = space.incident()["leak"]
    assert (leak["holder"], leak["place"]["line"]) == ("kept", line_of(script, "# keeps"))


@pytest.mark.parametrize("machine", ["one rank", "two ranks", pytest.param("a GPU", marks=GPU)])
def test_under_skip_a_batch_that_does_not_fit_costs_one_update(space, machine):
    source = TEXTS.replace('"cpu"', '"cuda"').replace("    limit()", f"    {FRACTION}") if "GPU" in machine else TEXTS
    script, ranks = space.write(START + textwrap.dedent(source)), 1 + (machine == "two ranks")
    result = space.run(script, ranks=ranks, flags=["--on-fault", "skip"])
    assert result.returncode == 0 and len(set(re.findall(r"weights (-?\d+\.\d+)", result.stdout))) == 1, result.stderr
    incident = space.ask("show", space.ask("list")[-1]["id"])
    assert (incident["drop"]["cause"], incident["drop"]["count"]) == ("the forward pass did not fit in memory", 2)
    assert (summary(incident), incident["rank"]) == (("reproduced", "data", [37]), ranks - 1)


def test_under_skip_a_leak_stops_the_job_and_says_why(space):
    _, report = run(space, LEAKS, flags=["--on-fault", "skip"])
    assert "is not skipped: the use of host memory has grown by 4.0 MiB a step" in report
    assert "drop" not in (incident := space.incident()) and incident["leak"]["holder"] == "Keeps.kept"


@SLOW
@pytest.mark.parametrize(
    "dies",
    ["bytearray(1 << 32)", "__import__('ctypes').CDLL('libstdc++.so.6')._Znwm(__import__('ctypes').c_size_t(1 << 32))"],
)
def test_a_memory_error_and_an_abort_for_bad_alloc_name_their_sample(space, dies):
    source = f"""{LIMITS}
    labels[61] = 7
    limit()
    for x, y in DataLoader(Files(), 8):
        output = model(x)
        if y.max() == 7:
            {dies}
        update(F.cross_entropy(output, y))
    """
    _, report = run(space, source)
    assert space.incident()["family"] == "out_of_memory" and "signal" not in report
    assert (
        summary(space.incident()) in [("reproduced", "data", [61]), ("reproduced", "unknown", [])][: 1 + ("Z" in dies)]
    )


@SLOW
def test_a_sample_that_is_too_large_to_load_is_named(space):
    source = f"""{LIMITS}
    class Images(Files):
        def __getitem__(self, index):
            torch.ones(1 << 28 if index == 61 else 1)
            return super().__getitem__(index)
    limit()
    for x, y in DataLoader(Images(), 8, num_workers=2):
        update(F.cross_entropy(model(x), y))
    """
    run(space, source)
    assert (space.incident()["family"], summary(space.incident())) == ("out_of_memory", ("reproduced", "data", [61]))


IN_WORKERS = """
    import time
    class Caches(Files):
        cache = []
        def __getitem__(self, index):
            self.cache.append(torch.ones(1 << 18))
            time.sleep(0.01)
            return super().__getitem__(index)
    loader = DataLoader(Caches(), 8, num_workers=2, persistent_workers=True)
    for epoch in range(40):
        for x, y in loader:
            update(F.cross_entropy(model(x), y))
"""


@SLOW
@pytest.mark.whole_job
@pytest.mark.parametrize(
    ("source", "row"),
    [(TEXTS, "sample Texts[37]"), (LEAKS, "leak Keeps.kept"), (IN_WORKERS, "workers the loader's workers grew")],
    ids=["sample", "leak", "workers"],
)
def test_the_kernels_kill_is_explained_and_the_replay_causes_no_other(space, source, row):
    script = space.write(START + textwrap.dedent(source).replace("\nlimit()", ""))
    with memory_group(1100 << 20) as (enters, kills):
        report = " ".join(space.call(*enters, *LASTGOOD, "run", "--", *launcher(), script).stderr.split())
        assert "the kernel's out-of-memory killer ended" in report and row in report, report
        assert (kills(), "is running out of" in report) == (1, "Texts" not in row)
        space.assert_nothing_left()
