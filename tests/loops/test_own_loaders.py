"""Batches that do not come straight from a DataLoader, or whose rows are not its samples."""

import pytest

from tests.support.jobs import line_of
from tests.support.scripts import names, run, summary

LOOP = """
    for rows, targets in {}:
        update(F.cross_entropy(model(rows), targets))
"""


@pytest.mark.parametrize(
    ("kind", "workers"), [("_SingleProcessDataLoaderIter", 0), ("_MultiProcessingDataLoaderIter", 1)]
)
def test_a_class_that_makes_torchs_iterator_itself(space, kind, workers):
    iterator = f"torch.utils.data.dataloader.{kind}(DataLoader(Files(), 8, num_workers={workers}))"
    run(space, "    labels[41] = 3" + LOOP.format(iterator))
    incident = space.incident()
    assert (summary(incident), names(incident)) == (("reproduced", "data", [41]), ["41.png"])


def test_rows_that_are_shuffled_into_other_batches_keep_their_names(space):
    source = """
    labels[41] = 3
    def again(loader):
        buffer = []
        for batch in loader:
            buffer += zip(*batch)
            if len(buffer) >= 24:
                yield torch.utils.data.default_collate([buffer.pop(-at) for at in range(8)])
    loader = DataLoader([(features[at], labels[at], f"row-{at}") for at in range(128)], 8)
    for rows, targets, _ in again(loader):
        update(F.cross_entropy(model(rows), targets))
    """
    run(space, source)
    incident = space.incident()
    assert (summary(incident), names(incident), incident["epoch"]) == (("reproduced", "data", [None]), ["row-41"], 1)
    assert any("may depend on the draw" in gap for gap in incident["unknown"])


def test_a_sample_of_several_crops_is_named_with_the_bad_crops_row(space):
    source = """
    noise = torch.Generator()
    class Crops(Files):
        def __getitem__(self, index):
            return [(torch.rand(4, generator=noise), 3 if (index, crop) == (41, 2) else 0) for crop in range(4)]
    flatten = lambda samples: torch.utils.data.default_collate(sum(samples, []))
    """
    run(space, source + LOOP.format("DataLoader(Crops(), 2, collate_fn=flatten)"))
    (sample,) = space.incident()["samples"]
    assert (sample["index"], sample["row"], sample["field"]) == (41, 6, "batch[1]")


def test_a_streams_sample_is_named_by_the_key_that_a_later_stage_drops(space):
    source = """
    labels[41] = 3
    class Shards(torch.utils.data.IterableDataset):
        def __iter__(self):
            records = ({"__key__": f"k{at}", "__url__": f"{at // 32}.tar", "at": at} for at in range(128))
            return ((features[record["at"]], labels[record["at"]]) for record in records)
    """
    run(space, source + LOOP.format("DataLoader(Shards(), 8)"))
    assert names(space.incident()) == ["k41 in 1.tar"]


@pytest.mark.parametrize("fault", ["raise OSError('cut short')", "return features[index, :3], 0, self.files[index]"])
def test_a_stream_that_cannot_be_read_or_collated_names_its_record(space, fault):
    source = f"""
    class Records(Files):
        def __getitem__(self, index):
            if index == 41:
                {fault}
            return features[index], 0, self.files[index]
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (Records()[index] for index in range(torch.utils.data.get_worker_info().id, 128, 2))
    for rows, targets, _ in DataLoader(Stream(), 8, num_workers=2):
        update(F.cross_entropy(model(rows), targets))
    """
    run(space, source)
    assert names(space.incident()) == ["41.png"]


def test_the_transform_whose_draw_makes_a_sample_raise_is_named(space):
    source = """
    random.seed(0)
    def jitter(row):
        return row + random.random() / 10
    def drop_some(row, is_small):
        return row * (not is_small or random.random() > 0.3)
    class Drawn(Files):
        def __getitem__(self, index):
            return drop_some(jitter(features[index]), index == 41), labels[index]
    for epoch in range(30):
        for rows, targets in DataLoader(Drawn(), 8):
            assert rows.any(1).all()
            update(F.cross_entropy(model(rows), targets))
    """
    _, report = run(space, source)
    assert summary(space.incident()) == ("reproduced", "data", [41])
    assert "made by drop_some at train.py" in report and "this step alone draws other numbers" in report


def test_an_index_past_its_own_graph_is_found_though_it_fails_only_at_a_batchs_end(space):
    source = """
    graphs = [(features[: 6 if at < 40 else 2], torch.tensor([1])) for at in range(64)]
    def join(graphs):
        starts = torch.tensor([0] + [len(nodes) for nodes, _ in graphs]).cumsum(0)
        ends = [ends + at for (_, ends), at in zip(graphs, starts)]
        return torch.cat([nodes for nodes, _ in graphs]), torch.cat(ends)
    graphs[42] = features[:2], torch.tensor([4])
    for nodes, ends in DataLoader(graphs, 4, collate_fn=join):
        update(model(nodes).index_select(0, ends).sum())
    """
    run(space, source)
    assert summary(space.incident()) == ("reproduced", "data", [42])


def test_a_file_is_blamed_only_if_the_batch_is_built_with_another_in_its_place(space):
    source = """
    import numpy
    for index in range(32):
        for kind in "im":
            if not os.path.exists(f"{kind}{index}.npy"):
                numpy.save(f"{kind}{index}.npy", numpy.ones(2 if index == 13 else 4, "float32"))
    class Pairs(Files):
        def __getitem__(self, index):
            image, mask = numpy.load(f"i{index % 32}.npy"), numpy.load(f"m{index % 32}.npy")
            return image, int(mask[3])
    """
    run(space, source + LOOP.format("DataLoader(Pairs(), 4)"))
    (sample,) = space.incident()["samples"]
    assert (sample["index"], sample.get("bad_file")) == (13, None)


def test_the_transform_behind_a_regrouped_row_is_named(space):
    source = """
    features[41] = 0
    class Scaled(Files):
        def __getitem__(self, index):
            return features[index] / features[index].max(), labels[index]  # fails
    def again(loader):
        buffer = []
        for batch in loader:
            buffer += zip(*batch)
            if len(buffer) >= 24:
                yield torch.utils.data.default_collate([buffer.pop(0) for _ in range(8)])
    """
    script, _ = run(space, source + LOOP.format("again(DataLoader(Scaled(), 8))"))
    made_by = space.incident()["made_by"]
    assert (made_by["op"], made_by["line"]) == ("div", line_of(script))


def test_a_regrouped_loop_reaches_a_late_branch_without_meeting_the_bad_row_on_the_way(space):
    source = """
    labels[41] = 3
    late = 0 if "_LASTGOOD_REPLAY" in os.environ else 2  # stands for an order that no seed fixes
    def again(loader):
        buffer = []
        for batch in loader:
            buffer += zip(*batch)
            if len(buffer) >= 24:
                yield torch.utils.data.default_collate([buffer.pop(0) for _ in range(8)])
    step = 0
    for epoch in range(4):
        order = [at for at in range(128) if at != 41 or epoch >= late]
        for rows, targets, _ in again(DataLoader([(features[at], labels[at], f"row-{at}") for at in order], 8)):
            step += 1
            update(F.cross_entropy(model(rows), targets) if step > 16 else model(rows).mean())
    """
    run(space, source)
    assert names(space.incident()) == ["row-41"]
