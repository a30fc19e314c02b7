"""Ranks with other items are refused before the first step, and the nearest correct scripts are not."""

import random
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.data.block import CategoryBlock, DataBlock, TransformBlock
from fastai.data.core import DataLoaders, TfmdDL
from fastai.data.transforms import FuncSplitter, RandomSplitter
from fastai.learner import Learner
from fastai.tabular.all import Normalize, TabularDataLoaders, tabular_learner
from harness import distributed, run_ranks
from learners import On, assert_same, classifier, ignore, weights
from torch import nn
from torch.utils import data

from fastai_distmetrics.all import DistCheckpoint, GatherMetrics, StreamF1

X = torch.arange(60.0)[:, None] / 60
TENSORS = data.TensorDataset(X, (X[:, 0] * 60 % 2).round().long())


def learner(*loaders, **kwargs):
    torch.manual_seed(0)
    dls = loaders[0] if len(loaders) == 1 else DataLoaders(*loaders)
    learn = Learner(dls, nn.Linear(1, 2), nn.CrossEntropyLoss(), metrics=StreamF1(), **kwargs)
    learn.logger = ignore
    return learn.remove_cb(learn.progress)


def shuffled(seed, n=60):
    return random.Random(seed).sample(range(n), n)


def number_of(item):
    return int(Path(item).stem if isinstance(item, Path) else item["number"])


def from_block(items, splitter):
    block = DataBlock(
        (TransformBlock, CategoryBlock),
        get_x=lambda item: X[number_of(item)],
        get_y=lambda item: number_of(item) % 2,
        splitter=splitter,
    )
    return learner(block.dataloaders(items, bs=4, num_workers=0))


def files(order, root="/data"):
    return [Path(root, "cats", f"{i}.jpg") for i in order]


def from_table(order, valid):
    table = pd.DataFrame({"x": np.sin(order) * 100, "y": np.array(order) % 2, "unused": np.random.rand(60)})
    valid_idx = [i for i, number in enumerate(order) if number in valid]
    options = {"y_block": CategoryBlock(), "valid_idx": valid_idx, "procs": [Normalize], "bs": 4}
    learn = tabular_learner(TabularDataLoaders.from_df(table, cont_names=["x"], y_names="y", **options), layers=[4])
    return learn.add_cb(GatherMetrics())


def from_torch(parts, **options):
    return learner(*[data.DataLoader(part, 4, **options) for part in parts])


def by_sampler(order):
    return learner(
        *[data.DataLoader(TENSORS, 4, sampler=data.SubsetRandomSampler(p)) for p in (order[:48], order[48:])]
    )


def subsets(order, whole=TENSORS):
    return [data.Subset(whole, part) for part in (order[:48], order[48:])]


class Own(data.Dataset):
    """With an augmentation that no seed reaches, and a count of its own."""

    def __init__(self, numbers, job=0):
        self.numbers, self.visits, self.jobs = numbers, [0] * len(numbers), [job] * len(numbers)

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, i):
        self.visits[i] += 1
        return X[self.numbers[i]] + random.SystemRandom().random() / 1000, self.numbers[i] % 2


def with_one_swapped(rank):
    order = list(range(60))
    order[7], order[55] = (55, 7) if rank else (7, 55)
    return from_torch(subsets(order))


EVERY_FIFTH = FuncSplitter(lambda item: number_of(item) % 5 == 0)
OTHER_ITEMS = {
    "no seed": lambda rank: from_block(files(range(60)), RandomSplitter(seed=rank)),
    "a seed, but unsorted files": lambda rank: from_block(files(shuffled(rank)), RandomSplitter(seed=0)),
    "a table": lambda rank: from_table(list(range(60)), shuffled(rank)[:12]),
    "random_split": lambda rank: from_torch(subsets(shuffled(rank))),
    "the same indices of other data": lambda rank: from_torch(subsets(range(60), data.Subset(TENSORS, shuffled(rank)))),
    "joined subsets": lambda rank: from_torch([data.ConcatDataset([part]) for part in subsets(shuffled(rank))]),
    "a sampler": lambda rank: by_sampler(shuffled(rank)),
    "a dataset of the user's own": lambda rank: from_torch([Own(shuffled(rank)[:48]), Own(shuffled(rank)[48:])]),
    "one item": with_one_swapped,
    "a training set for each rank": lambda rank: from_torch([Own(shuffled(rank)[:48]), Own([1, 2, 3])]),
}
SAME_ITEMS = {
    "another folder": lambda rank: from_block(files(range(60), f"/scratch/node{rank}"), RandomSplitter(seed=0)),
    "another order": lambda rank: from_block(files(shuffled(rank)), EVERY_FIFTH),
    "a table in another order": lambda rank: from_table(shuffled(rank), range(12)),
    "a column that nothing reads": lambda rank: from_block(
        pd.DataFrame({"number": range(60), "job": rank}), RandomSplitter(seed=0)
    ),
    "a sampler in another order": lambda rank: by_sampler([*shuffled(rank, 48), *range(48, 60)]),
    "random augmentation and a list that nothing reads": lambda rank: from_torch(
        [Own(range(48), job=rank), Own(range(48, 60), job=rank)]
    ),
    "random augmentation": lambda rank: from_torch([Own(range(48)), Own(range(48, 60))]),
}


@pytest.mark.slow
def test_other_items_are_refused_before_the_first_step():
    def run(rank):
        for name, make in OTHER_ITEMS.items():
            steps = []
            with distributed(make(rank)) as learn, pytest.raises(ValueError, match=r"different .* items.*seed=42"):
                learn.fit(1, cbs=On(before_fit=steps.append))
            assert not steps, name

    run_ranks(2, run)


@pytest.mark.slow
def test_the_same_items_are_not():
    def run(rank):
        np.random.seed(rank)
        values = []
        for make in SAME_ITEMS.values():
            learn = make(rank)
            with distributed(learn), learn.no_bar(), learn.no_logging():
                learn.fit(1)
                learn.fit(1)
            values.append([learn.final_record[1], learn.validate()[0]])
        return values

    for values in run_ranks(2, run):
        assert_same(*zip(*values, strict=True), rtol=1e-3)


class EveryOther(data.Sampler):
    def __init__(self, rank, n=60):
        self.rank, self.n = rank, n

    def __len__(self):
        return len(range(self.rank, self.n, 2))

    def __iter__(self):
        return iter(range(self.rank, self.n, 2))


@pytest.mark.slow
def test_validate_refuses_each_ranks_own_part():
    def run(rank):
        own = range(rank, 60, 2)
        parts = [TfmdDL([TENSORS[i] for i in own], bs=4, num_workers=0), [TENSORS[list(own)]]]
        parts += [data.DataLoader(TENSORS, 4, sampler=sampler) for sampler in (own, EveryOther(rank))]
        with distributed(from_torch(subsets(range(60)))) as learn:
            for part in parts:
                with pytest.raises(ValueError, match="same loader, with all the items"):
                    learn.validate(dl=part)
                assert len(learn.get_preds(dl=part)[0]) == 30
            torch.manual_seed(rank)
            drawn = learn.validate(dl=data.DataLoader(TENSORS, 4, sampler=data.RandomSampler(TENSORS, num_samples=20)))
            whole = learn.validate(dl=data.DataLoader(TENSORS, 4, sampler=data.DistributedSampler(TENSORS)))
        assert_same(whole, learn.validate(dl=data.DataLoader(TENSORS, 4)))
        return list(drawn)

    first, second = run_ranks(2, run)
    assert first == second


def hundredfold(items):
    x, y = data.default_collate(items)
    return x * 100, y


def note_worker(worker):
    data.get_worker_info().dataset.tensors[0][:] += 1


TRAINING_LOADERS = {  # each with the items that one epoch must have
    "a subset": (lambda rank: {"batch_size": 4, "sampler": data.SubsetRandomSampler(range(16))}, range(16)),
    "weights": (lambda rank: {"batch_size": 4, "sampler": data.WeightedRandomSampler([0, 1], 8)}, [1] * 8),
    "whole batches": (lambda rank: {"batch_sampler": [[0, 1, 2], [3], [4, 5], [6, 7]]}, range(8)),
    "torch's for ranks": (lambda rank: {"batch_size": 5, "sampler": data.DistributedSampler(TENSORS)}, range(60)),
    "the user's for ranks": (lambda rank: {"batch_size": 4, "sampler": EveryOther(rank, 24)}, range(24)),
    "collate_fn": (lambda rank: {"batch_size": 6, "collate_fn": hundredfold}, range(0, 6000, 100)),
    "worker_init_fn": (lambda rank: {"batch_size": 6, "num_workers": 1, "worker_init_fn": note_worker}, range(60, 120)),
}


@pytest.mark.slow
@pytest.mark.parametrize("cbs", [list, lambda: [DistCheckpoint(resume=False)]], ids=["alone", "with a checkpoint"])
def test_a_torch_training_loader_keeps_its_arguments(cbs):
    def run(rank):
        seen = {name: [] for name in TRAINING_LOADERS}
        for name, (options, _) in TRAINING_LOADERS.items():
            note = On(
                before_backward=lambda learn, name=name: seen[name].extend((learn.x * 60).round().flatten().tolist())
            )
            with distributed(learner(data.DataLoader(TENSORS, **options(rank)), data.DataLoader(TENSORS, 9))) as learn:
                learn.fit(1, cbs=[note, *cbs()])
        return seen

    first, second = run_ranks(2, run)
    for name, (_, items) in TRAINING_LOADERS.items():
        assert Counter(first[name] + second[name]) == Counter(items), name


@pytest.mark.slow
def test_the_check_leaves_the_training_as_fastais():
    def run(rank):
        fitted = []
        for cbs in ([], [GatherMetrics()]):
            learn = classifier(cbs=cbs)
            learn.dls.loaders = [
                data.DataLoader(dl.dataset, 4, shuffle=not i) for i, dl in enumerate(learn.dls.loaders)
            ]
            with distributed(learn):
                learn.fit(1)
            fitted.append(weights(learn).tolist())
        return fitted

    for plain, checked in run_ranks(2, run):
        assert checked == plain


@pytest.mark.slow
def test_training_items_in_another_order_are_each_seen_once():
    def run(rank):
        seen = []
        note = On(before_backward=lambda learn: seen.extend((learn.x * 60).round().flatten().tolist()))
        with distributed(from_block(files(shuffled(rank)), EVERY_FIFTH)) as learn:
            learn.fit(1, cbs=note)
        return seen

    assert sorted(item for seen in run_ranks(3, run) for item in seen) == [i for i in range(60) if i % 5]
