"""Under DistCheckpoint the user's loader does the loading, with the random numbers of release 0.2."""

import gc
import json
import multiprocessing
import os
from pathlib import Path

import pytest
import torch
from fastai.data.core import TfmdDL
from fastai.data.load import SkipItemException
from fastai.distributed import DistributedDL
from harness import distributed, run_ranks
from learners import On
from resumable import Break, Items, assert_resumes_exactly, crash, jitter, noisy_learner
from torch.utils import data

from fastai_distmetrics.all import DistCheckpoint, GatherMetrics
from fastai_distmetrics.checkpoint.checkpoint_file import Position, Stage
from fastai_distmetrics.checkpoint.training_pass import TrainingPass
from fastai_distmetrics.core.patching import patched
from fastai_distmetrics.ranks.ranks import Ranks

NUMBERS_OF_0_2 = Path(__file__).parents[1] / "fixtures/0.2/training_pass.json"
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def batches(loader, step=0):
    return TrainingPass(loader, (7, 0, 1), Position(1, Stage.TRAINING, step), Ranks(), torch.device("cpu"))


class Bulk(Items):
    """It is read a batch at a time, without a loop in Python."""

    def __getitems__(self, indices):
        assert type(indices) is list
        return list(zip(self.x[indices] + torch.randn(5), self.y[indices], strict=True))


class Offset(Items):
    """Each worker draws an offset in its init hook."""

    def __getitem__(self, i):
        x, y = super().__getitem__(i)
        return x + self.offset, y


def draw_offset(worker_id):
    data.get_worker_info().dataset.offset = Offset.offset = torch.rand(1)


LOADERS = {
    "fastai": lambda workers: TfmdDL(Items(14), 3, True, workers, after_batch=jitter),
    "fastai, drop_last": lambda workers: TfmdDL(Items(14), 3, True, workers, drop_last=True),
    "torch": lambda workers: data.DataLoader(Items(14), 3, True, num_workers=workers),
    "torch, __getitems__": lambda workers: data.DataLoader(Bulk(14), 3, True, num_workers=workers),
}


def random_numbers():
    """Of each batch, of each step, and of what follows the epoch. The fixture is this function's result in 0.2."""
    loaders = {f"{name}, {workers} workers": make(workers) for name, make in LOADERS.items() for workers in (0, 2)}
    loaders["init hook"] = data.DataLoader(Offset(14), 3, num_workers=2, worker_init_fn=draw_offset)
    found = {}
    for name, loader in loaders.items():
        found[name] = [n for x, _ in batches(loader, step=1) for n in (x.sum().item(), torch.rand(1).item())]
        found[name].append(torch.rand(1).item())
    return found


@pytest.mark.slow
def test_the_random_numbers_are_those_of_release_0_2():
    (found,) = run_ranks(1, lambda rank: random_numbers())
    for name, numbers in json.loads(NUMBERS_OF_0_2.read_text()).items():
        assert found[name] == pytest.approx(numbers, abs=1e-5), name


class Spy(Items):
    """Notes which process loads an item, and what `get_worker_info` shows there."""

    def __getitem__(self, i):
        if (info := data.get_worker_info()) is not None:
            loader = getattr(info.dataset, "d", None)  # fastai gives torch an object that holds its loader
            dataset = info.dataset if loader is None else loader.dataset
            seen = type(info.dataset).__name__, type(loader).__name__, dataset is self
            with open("seen", "a") as file:
                print(json.dumps([os.getpid(), *seen, getattr(info.dataset, "persistent_workers", None)]), file=file)
        return super().__getitem__(i)


def seen_in_workers():
    """How many processes have loaded items, and what they saw."""
    rows = [json.loads(line) for line in Path("seen").read_text().splitlines()]
    Path("seen").unlink()
    return len({row[0] for row in rows}), {tuple(row[1:]) for row in rows}


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "n_processes"), [(data.DataLoader, 2), (TfmdDL, 6)])
def test_workers_see_the_same_dataset_and_persist_as_they_do_without(kind, n_processes):
    """fastai takes `persistent_workers`, but starts new workers for each pass all the same."""

    def run(rank):
        seen, learners = [], []  # torch waits for 5 s for each persistent worker that the garbage collector ends
        for cbs in ([], [DistCheckpoint()]):
            learners.append(noisy_learner(".", cbs, train=kind(Spy(16), 4, num_workers=2, persistent_workers=True)))
            learners[-1].fit(3)
            seen.append(seen_in_workers())
        return seen

    ((without, with_it),) = run_ranks(1, run)
    probing = kind is data.DataLoader  # one more loads the probe's batch
    assert (with_it[0] - probing, with_it[1]) == without and without[0] == n_processes
    assert all(view[2] for view in with_it[1])


@pytest.mark.slow
def test_workers_persist_in_a_sharded_validation():
    def run(rank):
        learn = noisy_learner(".", [GatherMetrics()])
        learn.dls.loaders[1] = data.DataLoader(Spy(16), 4, num_workers=1, persistent_workers=True)
        with distributed(learn):
            learn.fit(3)
        return None if rank else seen_in_workers()[0]

    assert run_ranks(2, run)[0] == 2 * 2  # on each rank, one for all epochs and one that takes the fingerprint


@pytest.mark.slow
@pytest.mark.parametrize("kind", [data.DataLoader, TfmdDL])
def test_a_resume_with_persistent_workers_is_exact(kind, tmp_path):
    def fits(learn):
        learn.dls.loaders[0] = kind(Items(22), 4, shuffle=True, num_workers=2, persistent_workers=True)
        learn.fit(3)

    run_ranks(1, lambda rank: assert_resumes_exactly(tmp_path, fits, Break(9)) and None)


@pytest.mark.slow
def test_persistent_workers_start_afresh_after_half_a_pass_and_end_with_their_loader():
    def run(rank):
        loader = data.DataLoader(Spy(24), 2, shuffle=True, num_workers=2, persistent_workers=True)
        next(iter(batches(loader)))
        got = [x.tolist() for x, _ in batches(loader, 3)]
        assert got == [x.tolist() for x, _ in batches(data.DataLoader(Items(24), 2, shuffle=True), 3)]
        assert len(multiprocessing.active_children()) == 2
        del loader
        gc.collect()
        assert not multiprocessing.active_children()

    run_ranks(1, run)


def leave_mark(*worker_id):
    Path(f"mark {data.get_worker_info().id}").touch()


@pytest.mark.slow
def test_init_hooks_that_are_patched_in_after_the_pass_is_made_reach_the_workers():
    def run(rank):
        inner = TfmdDL(Items(8), 2, num_workers=2)
        wrapped = DistributedDL(inner, rank=0, world_size=1)
        wrapped._broadcast = lambda indices, rank: indices
        torchs = data.DataLoader(Items(8), 2, num_workers=2)
        cases = (inner, inner, "wif"), (wrapped, wrapped, "wif"), (wrapped, inner, "wif")
        for loader, holder, hook in (*cases, (torchs, torchs, "worker_init_fn")):
            rest = batches(loader)
            with patched(holder, **{hook: leave_mark}):
                assert len(list(rest)) == 4
            for worker in range(2):
                Path(f"mark {worker}").unlink()

    run_ranks(1, run)


class Opening(TfmdDL):
    """It opens its source in each worker, and counts the items that it loads."""

    source, n_loaded = None, 0

    def wif(self):
        self.source = 100

    def create_item(self, index):
        self.n_loaded += 1
        return torch.tensor(index + (self.source or 0))


@pytest.mark.slow
def test_a_subclass_keeps_the_state_that_it_sets_on_itself():
    def run(rank):
        assert torch.cat(list(batches(Opening(range(4), 2, num_workers=2)))).tolist() == [100, 101, 102, 103]
        loader = Opening(range(4), 2, num_workers=0)
        assert torch.cat(list(batches(loader))).tolist() == [0, 1, 2, 3] and loader.n_loaded == 4

    run_ranks(1, run)


def skip_13(item):
    if item == 13:
        raise SkipItemException
    return item


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_a_skipped_item_is_noticed_at_its_own_step_though_workers_are_ahead(workers):
    def run(rank):
        rest = batches(TfmdDL(list(range(32)), 4, num_workers=workers, after_item=skip_13), step=1)
        return [rest.is_in_step for _ in rest]

    assert run_ranks(1, run) == [[True] * 2 + [False] * 5]


@pytest.mark.slow
def test_a_resume_after_the_last_step_leaves_after_train_the_same_random_numbers(tmp_path):
    drawn = []

    def cbs():
        return [On(after_train=lambda learn: drawn.append(torch.rand(1).item()))]

    assert_resumes_exactly(tmp_path, lambda learn: learn.fit(1), Break(1, "after_train", crash), cbs=cbs, n=16, every=4)
    assert len(drawn) > 1 and drawn[-1] == drawn[0]


@pytest.mark.slow
def test_a_worker_that_gets_its_loader_as_a_pickle_loads_the_same_batches():
    """As under spawn. The fork server spares the second worker its imports."""

    def run(rank):
        multiprocessing.set_start_method("forkserver", force=True)
        multiprocessing.set_forkserver_preload(["resumable"])
        for kind in (data.DataLoader, TfmdDL):
            here, there = ([x.tolist() for x, _ in batches(kind(Items(9), 3, num_workers=n), step=1)] for n in (0, 1))
            assert here == there and len(there) == 2

    run_ranks(1, run, timeout=300)
