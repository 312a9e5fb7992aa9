"""Every forward pass must run in the step that holds its batch, also where a move to a GPU hides which tensor it is."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader

from lastgood.intercept.boundary import boundary
from lastgood.intercept.loaders.passes import Feed
from lastgood.intercept.loaders.torch_data import TorchLoader
from lastgood.steps.observer import Observer

COUNT = 7


@pytest.fixture(autouse=True)
def nobody_listens_afterwards():
    yield
    boundary.watch()


class Job(Observer):
    def __init__(self, keeps_identity):
        self.tracker = boundary.watch(self)
        self.to = (lambda batch: batch) if keeps_identity else torch.clone
        self.model, self.other = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters())
        self.seen, self.bound = [], []

    def fetched(self, fetch):
        fetch.payload = "loose"

    def broke(self, error):
        pytest.fail(repr(error))

    def loader(self, first=0, pass_=None):
        """Each batch holds its own number."""
        batches = ((torch.tensor([float(number)]), number) for number in range(first, first + COUNT))
        return Feed(
            None, pass_ or self.tracker.open_pass(TorchLoader(DataLoader(range(first + 1))), held=False), batches
        )

    def accelerated(self, first=0, skip=0):
        pass_ = self.tracker.open_pass(TorchLoader(DataLoader(range(first + 1))), held=True)
        for batch in itertools.islice(prefetched(self, self.loader(first, pass_)), skip, None):
            self.tracker.handed_over(pass_, batch)
            yield batch

    def see(self, *batches, model=None):
        self.tracker.forward_starting(model or self.model, (tuple(map(self.to, batches)), {}))
        self.seen.append(sorted(int(batch) for batch in batches))
        self.bound.append(sorted(fetch.payload for fetch in self.tracker.step.fetches))

    def evaluate(self, batch):
        with torch.no_grad():
            self.see(batch)

    def update(self):
        self.tracker.backward_starting(None)
        self.tracker.backward_done()
        self.tracker.optimizer_stepped(self.optimizer)

    def train(self, *batches):
        self.see(*batches)
        self.update()


def prefetched(job, batches, depth=1):
    waiting = []
    for batch in batches:
        waiting.append(job.to(batch))
        if len(waiting) > depth:
            yield waiting.pop(0)
    yield from waiting


def plain(job):
    for batch in job.loader():
        job.train(batch)


def accelerate(job):
    for batch in job.accelerated():
        job.train(batch)


def accelerate_resuming(job):
    for batch in job.accelerated(skip=4):
        job.train(batch)


def hf_accumulating_with_evaluation(job):
    batches = job.accelerated()
    for size in (3, 3, 1):
        for batch in job.accelerated(100):
            job.evaluate(batch)
        for batch in [next(batches) for _ in range(size)]:
            job.train(batch)


def lightning_with_a_sanity_check(job):
    for batch in itertools.islice(job.loader(100), 2):
        job.evaluate(batch)
    plain(job)


def prefetcher(job):
    for batch in prefetched(job, job.loader()):
        job.train(batch)


def deep_prefetcher(job):
    for batch in prefetched(job, job.loader(), depth=2):
        job.train(batch)


def prefetcher_with_validation_midway(job):
    for at, batch in enumerate(prefetched(job, job.loader())):
        job.train(batch)
        for held_out in job.loader(100) if at == 2 else ():
            job.evaluate(held_out)


def prefetcher_by_hand(job):
    batches = job.loader()
    upcoming = job.to(next(batches))
    while upcoming is not None:
        batch, upcoming = upcoming, next(batches, None)
        job.train(batch)


def fetching_between_forward_and_backward(job):
    batches = job.loader()
    batch = next(batches)
    while batch is not None:
        job.see(batch)
        batch = next(batches, None)
        job.update()


def skipping(job):
    for at, batch in enumerate(job.loader()):
        if at not in (0, 1, 4):
            job.train(batch)


def skipping_to_resume(job):
    for batch in itertools.islice(job.loader(), 2, None):
        job.train(batch)


def skipping_under_a_progress_bar(job):
    bar = {"__name__": "tqdm.std"}
    exec("def show(batches):\n    for batch in batches:\n        yield batch", bar)
    for at, batch in enumerate(bar["show"](job.loader())):
        if at:
            job.train(batch)


def skipping_with_next(job):
    batches = job.loader()
    for _ in range(2):
        next(batches)
    for batch in batches:
        job.train(batch)


def peeking(job):
    _example = next(job.loader())
    plain(job)


def peeking_at_another_loader(job):
    _example = next(job.loader(100))
    plain(job)


def zipping(job):
    for first, second in zip(job.loader(), job.loader(100), strict=False):
        job.train(first, second)


def gan(job):
    for batch in job.loader():
        job.tracker.forward_starting(job.other, ((torch.zeros(1),), {}))
        job.train(batch)
        job.tracker.forward_starting(job.other, ((torch.zeros(1),), {}))
        job.tracker.forward_starting(job.model, ((torch.zeros(1),), {}))
        job.update()
        assert [fetch.payload for fetch in job.tracker.step.fetches] == [int(batch)]


def two_views(job):
    for batch in job.accelerated():
        job.see(batch)
        job.train(batch)


def two_views_behind_a_prefetcher(job):
    for batch in prefetched(job, job.loader()):
        job.see(batch)
        job.train(batch)


def listing_all_batches_first(job):
    for batch in list(job.loader()):
        job.train(batch)


@pytest.mark.parametrize("keeps_identity", [True, False], ids=["cpu", "gpu"])
@pytest.mark.parametrize(
    "loop",
    [
        *(plain, accelerate, accelerate_resuming, hf_accumulating_with_evaluation, lightning_with_a_sanity_check),
        *(prefetcher, deep_prefetcher, prefetcher_with_validation_midway, prefetcher_by_hand),
        *(fetching_between_forward_and_backward, skipping, skipping_to_resume, skipping_with_next, peeking),
        *(peeking_at_another_loader, zipping, gan, two_views, two_views_behind_a_prefetcher, listing_all_batches_first),
        skipping_under_a_progress_bar,
    ],
)
def test_each_forward_pass_gets_its_own_batch(loop, keeps_identity):
    job = Job(keeps_identity)
    for _epoch in range(2):
        loop(job)
    assert job.seen
    assert job.bound == job.seen
