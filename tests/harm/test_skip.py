"""`skip` and the quarantine change only what they are sure of."""

import sys
import textwrap

import pytest

from tests.support.scripts import START, listed_in, run, summary

SKIP = ["--on-fault", "skip", "--quarantine", "bad.txt", "--no-replay"]
NUMBERED = """
    class Numbered(Files):
        def __init__(self, bad):
            self.files, self.bad = Files().files[:16], bad
        def __getitem__(self, index):
            if index == self.bad:
                raise OSError("truncated")
            return features[index], labels[index], index
    def train(loader):
        for x, y, _ in loader:
            update(F.cross_entropy(model(x), y))
"""


def written(space, source):
    return space.write(START + textwrap.dedent(source))


def test_an_unloadable_sample_in_a_prediction_raises_and_is_explained(space):
    source = f"""{NUMBERED}
    train(DataLoader(Numbered(bad=None), 4))
    model.eval()
    with torch.no_grad():
        print([(indices.tolist(), model(x)) for x, _, indices in DataLoader(Numbered(bad=6), 2)])
    """
    result = space.run(written(space, source), flags=SKIP[:2])
    assert (result.returncode, result.stdout) == (1, "") and "OSError: truncated" in result.stderr
    assert summary(space.incident()) == ("reproduced", "data", [6])


def test_no_kind_of_prediction_gets_another_sample(space):
    source = f"""{NUMBERED}
    import contextlib, lastgood
    def predict(loader, around=contextlib.nullcontext):
        for x, _, indices in loader:
            with around():
                model(x)
            print(*indices.tolist(), end=" ")
    def attempt(name, work):
        print(name, end=": ")
        try:
            work()
        except (OSError, lastgood.BadBatchError) as error:
            print(type(error).__name__)
    model.eval()
    attempt("baseline", lambda: predict(DataLoader(Numbered(bad=1), 4), torch.no_grad))
    model.train()
    train(same := DataLoader(Numbered(bad=1), 4))
    attempt("the training loader", lambda: predict(same))
    attempt("one like it", lambda: predict(DataLoader(Numbered(bad=1), 4)))
    attempt("with gradients", lambda: predict(DataLoader(Numbered(bad=5), 2)))
    """
    result = space.run(written(space, source), flags=[*SKIP[:2], "--no-replay"])
    assert result.stdout.splitlines() == [
        "baseline: BadBatchError",
        "the training loader: OSError",
        "one like it: OSError",
        "with gradients: 0 1 2 3 OSError",
    ], result.stderr


def test_a_model_that_raises_in_a_prediction_is_not_called_on_other_inputs(space):
    source = """
        class Picky(nn.Linear):
            def forward(self, x):
                assert (x > 0).all()
                return super().forward(x)
        model = Picky(4, 3)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        features[41] = -1
        for x, y in DataLoader(Files(), 8):
            update(F.cross_entropy(model(x), y))
        with torch.no_grad():
            for number, (x, _) in enumerate(DataLoader(Files(), 8)):
                print(number, len(model(x)))
    """
    result = space.run(written(space, source), flags=SKIP)
    assert (result.returncode, result.stdout.splitlines()[-1]) == (1, "4 8")
    assert "this run dropped 1 update" in result.stderr


HANDLERS = """
    import contextlib
    LOOKUP = (IndexError, KeyError)
    table, ids = nn.Embedding(10, 4), torch.arange(128) % 8
    ids[[9, 41, 73, 105]] = 12
    @contextlib.contextmanager
    def forgiving():
        try:
            yield
        except LOOKUP:
            print("forgiven")
    def by_alias(rows):
        try:
            return table(rows + 1)
        except LOOKUP:
            return table((rows + 1) % 10)
    def by_raising_others(rows):
        try:
            return table(rows + 1)
        except Exception as error:
            if "index" not in str(error):
                raise
            return table(rows * 0)
    def around_a_loop(rows):
        try:
            parts = []
            for part in rows.split(2):
                parts.append(table(part + 1))
            return torch.cat(parts)
        except IndexError:
            return table(rows % 3)
    def by_a_manager(rows):
        with forgiving():
            return table(rows + 1)
        return table(rows % 2)
    ways = [by_alias, by_raising_others, around_a_loop, by_a_manager]
    for step, (rows, y) in enumerate(DataLoader(TensorDataset(ids, labels), 4)):
        update(F.cross_entropy(model(ways[step // 8](rows)), y))
    print(model.weight.tolist())
"""
CLEANS = """
    for step, (x, y) in enumerate(DataLoader(Files(), 4)):
        (model(x) * (step % 5 != 2)).abs().sqrt().mean().backward()
        if step % EVERY == EVERY - 1:
            for weight in model.parameters():
                weight.grad.nan_to_num_()
            optimizer.step()
            optimizer.zero_grad()
    print(model.weight.tolist())
"""


@pytest.mark.parametrize(
    ("source", "policy"),
    [
        (HANDLERS, "skip"),
        (CLEANS.replace("EVERY", "1"), "skip"),
        *((CLEANS.replace("EVERY", "4"), p) for p in ("skip", "stop")),
    ],
    ids=["handlers", "cleans", "accumulates", "accumulates under stop"],
)
def test_a_script_that_copes_is_left_to_it(space, source, policy):
    script = written(space, source)
    bare, result = space.call(sys.executable, script), space.run(script, flags=["--on-fault", policy])
    assert (result.returncode, result.stdout) == (0, bare.stdout), result.stderr
    assert (result.stderr.count("lastgood:"), space.ask("list")) == (1, [])


def test_a_gradient_that_nobody_cleans_is_filed_under_its_own_step(space):
    source = CLEANS.replace("EVERY", "16").replace("step % 5 != 2", "step != 18").replace("nan_to_num_", "sum")
    run(space, source, flags=SKIP)
    assert (space.incident()["step"], space.incident()["drop"]["outcome"]) == (19, "dropped")


@pytest.mark.parametrize("workers", [0, 1])
def test_an_entry_applies_only_to_its_own_sample(space, workers):
    source = f"""
        import sys
        class Table(Dataset):
            def __init__(self, rows):
                self.rows = rows
            def __len__(self):
                return len(self.rows)
            def __getitem__(self, index):
                self.was_read = True
                if (number := int(self.rows[index])) == 17:
                    raise OSError("17.png is truncated")
                return features[number], 7 if number == 40 else labels[number], number
        order = torch.randperm(64, generator=torch.Generator().manual_seed(int(sys.argv[1])))
        for table in (Table(order), Table(torch.arange(64, 128))):
            seen = set()
            for x, y, numbers in DataLoader(table, 4, num_workers={workers}):
                update(F.cross_entropy(model(x), y))
                seen |= set(numbers.tolist())
            print(sorted(set(table.rows.tolist()) - seen))
        print(hasattr(table, "was_read"))
    """
    script = written(space, source)
    space.run(script, 1, flags=SKIP)
    assert [len(entries) for entries in listed_in(space.cwd / "bad.txt").values()] == [2]
    same = space.run(script, 1, flags=SKIP[2:])
    assert same.stdout == f"[17, 40]\n[]\n{not workers}\n", same.stderr
    assert "is not applied to 2 of its entries" in same.stderr and "left out 2 quarantined samples" in same.stderr
    shuffled = space.run(script, 2, flags=SKIP)
    assert shuffled.stdout.splitlines()[:2] in (["[17]", "[]"], ["[17, 40]", "[]"]), shuffled.stderr
    assert "leaving out" not in shuffled.stderr and "this run skipped 2 samples" in shuffled.stderr


@pytest.mark.parametrize("error", ["ConnectionError", "OSError"])
def test_an_error_that_goes_away_lists_nothing(space, error):
    source = f"""
        class Flaky(Files):
            def __getitem__(self, index):
                if step in (3, 4) and index % 2:
                    raise {error}("slow down")
                return super().__getitem__(index)
        step = 0
        for x, y in DataLoader(Flaky(), 8):
            update(F.cross_entropy(model(x), y))
            step += 1
    """
    result = space.run(written(space, source), flags=SKIP)
    assert result.returncode == 0 and not (space.cwd / "bad.txt").exists()
    assert result.stderr.endswith("lastgood: this run skipped 8 samples\n")
