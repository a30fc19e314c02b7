"""The same run goes on, and anything else is refused. Each start is a new process, on real images or a table."""

import json
import os
import re
import shutil
import time
from functools import partial

import numpy as np
import pytest
import torch
from edited_script import DEFAULTS, colour, script, start, write_images
from fastai.callback.core import Callback
from fastai.callback.data import WeightedDL
from fastai.callback.mixup import CutMix, MixUp
from fastai.callback.tracker import SaveModelCallback
from fastai.callback.training import GradientAccumulation
from fastai.data.core import DataLoaders
from fastai.data.transforms import Normalize, RandomSplitter
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat, MSELossFlat
from fastai.metrics import accuracy, error_rate
from fastai.optimizer import Adam
from fastai.torch_core import TensorImage, set_seed
from fastai.vision.augment import Flip, RandomErasing, Resize, aug_transforms
from fasttransform import Transform
from harness import run_ranks
from torch import nn
from torch.utils.data import TensorDataset

from fastai_distmetrics.all import (
    DistCheckpoint,
    DistEarlyStopping,
    DistReduceLROnPlateau,
    DistSaveModel,
    HistoryLogger,
)
from fastai_distmetrics.checkpoint import probe

THOROUGH = bool(os.environ.get("BOTH_WAYS"))  # each script on a finished and on a stopped run, and not on one by turns


class Brighter(Transform):
    order = 20

    def __init__(self, by, split_idx=None):
        super().__init__(split_idx=split_idx)
        self.amount = by

    def encodes(self, x: TensorImage):
        return x + self.amount


class Penalty(Callback):
    def __init__(self, by):
        self.factor = by

    def after_loss(self):
        self.learn.loss_grad += self.factor * self.pred.square().mean()


class Clips(Callback):
    def __init__(self, at):
        self.at = at

    def before_step(self):
        nn.utils.clip_grad_value_(self.model.parameters(), self.at)


class Decays(Callback):
    def __init__(self, by):
        self.by = by

    def after_step(self):
        self.opt.hypers[0]["lr"] *= 1 - self.by * self.pct_train


class Watches(Callback):
    def __init__(self, job):
        self.job = job

    def before_step(self):
        self.largest = max(p.grad.clone().abs_().max() for p in self.model.head.parameters())


class KeepsTime(Callback):
    def __init__(self, deadline):
        self.deadline = deadline

    def before_batch(self):
        self.began = time.time()

    def after_loss(self):
        self.took = time.time() - self.began


def written_loss(power):
    return lambda: (
        lambda pred, y: (
            nn.functional.cross_entropy(pred.as_subclass(torch.Tensor), y.long().as_subclass(torch.Tensor)) ** power
        )
    )


def scored(sign):
    def score(pred, y):
        return sign * pred.as_subclass(torch.Tensor).std()

    return {"metrics": score, "cbs": lambda: [DistSaveModel("score")]}


def mended(column, rows, value):
    return {"table": lambda frame: frame.assign(**{column: frame[column].mask(frame.index.isin(rows), value)})}


def tuned(*args, **kwargs):
    return {"fits": lambda learn: learn.fine_tune(*args, **kwargs)}


def fit(epochs):
    return {"fits": lambda learn: learn.fit(epochs, 0.02)}


def flat(pct_start):
    return {"fits": lambda learn: learn.fit_flat_cos(2, pct_start=pct_start)}


def twice(**options):
    return {"fits": lambda learn: [learn.fit(1), learn.fit(2, **options)]}


def weighted(power):
    def before(learn):
        learn.dls.loaders[0] = learn.dls.train.new(cls=WeightedDL, wgts=np.arange(1.0, 17) ** power)

    return {"before": before}


def with_cb(kind, *args, **kwargs):
    return {"cbs": lambda: [kind(*args, **kwargs)]}


def with_tfms(*more):
    return {"batch_tfms": lambda: [Flip(), *more, Normalize()]}


def typed_statistics(mean):
    return {"batch_tfms": lambda: [Normalize.from_stats([mean] * 3, [0.25] * 3, cuda=False)]}


TABLE = {"table": lambda frame: frame}
UNSEEDED = {"seed": lambda: None}

# By name: the script before, the script after, and some words of the refusal.
EDITS = {
    "a similar activation": ({}, {"activation": nn.functional.gelu}, "the model's output"),
    "a temperature in forward": ({}, {"scale": 1.1}, "the model's output"),
    "a dropout rate in forward": ({}, {"dropout": 0.5}, "output on a training batch"),
    "the kind of norm": ({}, {"norm": partial(nn.GroupNorm, 2)}, "the type of layer body.1"),
    "a norm's momentum": ({}, {"norm": partial(nn.BatchNorm2d, momentum=0.3)}, "momentum of BatchNorm"),
    "label smoothing": ({}, {"loss": partial(CrossEntropyLossFlat, label_smoothing=0.1)}, "label_smoothing"),
    "class weights": (
        {"loss": partial(CrossEntropyLossFlat, weight=torch.tensor([1.0, 1, 2]))},
        {"loss": partial(CrossEntropyLossFlat, weight=torch.tensor([1.0, 1, 3]))},
        "the loss on",
    ),
    "the body of a loss": ({"loss": written_loss(1)}, {"loss": written_loss(2)}, "the loss on"),
    "its kind of decay": ({}, {"opt_func": partial(Adam, decouple_wd=False)}, "l2_reg"),
    "the rates of the groups": ({}, tuned(2, 0.05, lr_mult=10), "the learning rate"),
    "the warm-up": ({}, tuned(2, 0.05, pct_start=0.5), "the learning rate"),
    "the weight decay": ({}, tuned(2, 0.05, wd=0.1), "the weight decay"),
    "more epochs of a schedule": ({}, tuned(3, 0.05), "epochs was 2, and is now 3"),
    "more frozen epochs": ({}, tuned(2, 0.05, freeze_epochs=2), "epochs was 1, and is now 2"),
    "fewer epochs": (fit(3), fit(2), "epochs was 3, and is now 2"),
    "the seed": ({}, {"seed": lambda: set_seed(1)}, "the seed of NumPy"),
    "the seed, before some draws": (
        {"seed": lambda: (set_seed(2), np.random.rand(5000))},
        {"seed": lambda: (set_seed(2**32 - 7), np.random.rand(5000))},
        f"{2**32 - 7}",
    ),
    "the split's seed": (UNSEEDED, UNSEEDED | {"splitter": RandomSplitter(0.34, seed=1)}, "other items"),
    "a file that is left out": ({}, {"files": lambda folder: DEFAULTS["files"](folder)[:-1]}, "the size of"),
    "a mended label": ({}, {"label": lambda path: "r" if path.stem == "07" else colour(path)}, "other items"),
    "the names of the classes": ({}, {"label": lambda path: colour(path).upper()}, "the vocab"),
    "the size of the images": ({}, {"item_tfms": lambda: [Resize(6)]}, "size of the transform Resize"),
    "the way to resize": ({}, {"item_tfms": lambda: [Resize(8, "squish")]}, "method of the transform Resize"),
    "a further augmentation": ({}, with_tfms(RandomErasing()), "the list of transforms"),
    "a transform of one's own": (with_tfms(Brighter(0.1)), with_tfms(Brighter(0.2)), "the input of a validation"),
    "an augmentation of one's own": (with_tfms(Brighter(0.1, 0)), with_tfms(Brighter(0.2, 0)), "input of a training"),
    "the statistics": (typed_statistics(0.5), typed_statistics(0.45), "the typed mean"),
    "the weights of the items": (weighted(1), weighted(2), "the wgts of the training loader"),
    "the end of a flat schedule": (flat(0.86), flat(0.95), "the schedule of lr"),
    "a new optimiser": (twice(), twice(reset_opt=True), "reset_opt was False"),
    "a later first epoch": (twice(), twice(start_epoch=1), "start_epoch was 0"),
    "a decay of one's own": (with_cb(Decays, 0.9), with_cb(Decays, 0.5), "by of Decays"),
    "more epochs of one's own schedule": (fit(2) | with_cb(Decays, 1), fit(3) | with_cb(Decays, 1), "epochs was 2"),
    "MixUp": ({}, with_cb(MixUp), "is now [MixUp]"),
    "CutMix for MixUp": (with_cb(MixUp), with_cb(CutMix), "is now [CutMix]"),
    "accumulation": (with_cb(GradientAccumulation, 16), with_cb(GradientAccumulation, 32), "n_acc"),
    "clipping of one's own": (with_cb(Clips, 1), with_cb(Clips, 0.01), "at of Clips"),
    "a penalty that is added": ({}, with_cb(Penalty, 1), "with your callbacks"),
    "a penalty that is removed": (with_cb(Penalty, 1), {}, "with your callbacks"),
    "keeping the best model": ({}, with_cb(SaveModelCallback), "keep the best model"),
    "the monitor": (with_cb(DistSaveModel), with_cb(DistSaveModel, "accuracy"), "monitor of DistSaveModel"),
    "the monitored metric": (scored(1), scored(-1), "the metric score"),
    "less patience": (with_cb(DistEarlyStopping, patience=5), with_cb(DistEarlyStopping, patience=1), "patience"),
    "a plateau's factor": (with_cb(DistReduceLROnPlateau), with_cb(DistReduceLROnPlateau, factor=2), "factor"),
    "3 labels of 20,000": (TABLE, mended("y", [5, 7001, 15_002], 500.0), "training data has other items"),
    "a cell of the 20th column": (TABLE, mended("x19", [7001], 9.0), "training data has other items"),
    "a category": (TABLE, mended("shop", [18_001, 18_002, 18_003], "a"), "validation data has other items"),
}


def on_another_processor(learn):
    """It draws other random numbers from a seed, and rounds as TF32 does."""
    probe._random_stream.cache_clear()
    seed = probe.seed_generators
    probe.seed_generators = lambda key, *device: seed((*key, "elsewhere"), *device)
    learn.model.head.register_forward_hook(lambda layer, x, out: out.half().float())


def own_generator(learn):
    noise = np.random.default_rng()
    learn.model.head.register_forward_hook(lambda layer, x, out: out + float(noise.normal()))


MC_DROPOUT = {"mc_dropout": True}
SAME = {
    "only the split seeded, with aug_transforms": (UNSEEDED | {"batch_tfms": lambda: [*aug_transforms(), Normalize()]},)
    * 2,
    "nothing seeded": (UNSEEDED | {"splitter": lambda files: (range(16), range(16, 24))},) * 2,
    "a table with nothing seeded": (UNSEEDED | TABLE,) * 2,
    "a model with a generator of its own": ({"before": own_generator},) * 2,
    "a model that is random in evaluation": (MC_DROPOUT, MC_DROPOUT),
    "a moved data folder": ({}, {"data": "scratch/job 17"}),
    "another processor or torch": ({}, {"before": on_another_processor}),
    "the same, and a model that is random in evaluation": (MC_DROPOUT, MC_DROPOUT | {"before": on_another_processor}),
    "other workers": ({}, {"workers": 1}),
    "other threads": ({}, {"before": lambda learn: torch.set_num_threads(2)}),
    "a callback that keeps time": ({"cbs": lambda: [KeepsTime(time.time() + 99)]},) * 2,
    "one that knows its job": ({"cbs": lambda: [Watches(os.getpid())]},) * 2,
    "one that is added": ({}, with_cb(KeepsTime, 1)),
    "one that is removed": (with_cb(KeepsTime, 1), {}),
    "a history that is added": ({}, with_cb(HistoryLogger)),
    "a further metric": ({}, {"metrics": [error_rate, accuracy]}),
    "a penalty and MixUp": ({"cbs": lambda: [Penalty(1), MixUp()]},) * 2,
    "more epochs with no schedule": (fit(2), fit(3)),
    "more patience": (with_cb(DistEarlyStopping, patience=2), with_cb(DistEarlyStopping, patience=5)),
    "a further fit": ({}, {"fits": lambda learn: [learn.fine_tune(2, 0.05), learn.fit(1)]}),
    "a table that is rounded otherwise": (TABLE, {"table": lambda frame: frame.assign(y=frame.y * (1 + 1e-7))}),
}


def verdicts(root, pairs, thorough=False):
    """For each pair, the restart of the first script's run by the second: finished or stopped, or both."""
    write_images(root / "images")
    shutil.copytree(root / "images", root / "scratch/job 17")
    script(root, root / "warm-up", False, {})  # so that no start imports what fastai and torch import late
    made, found = {}, {}
    for number, (name, (before, after, *_)) in enumerate(pairs.items()):
        for stops in [False, True] if thorough or before is MC_DROPOUT else [number % 2 == 1]:
            key = id(before) if before else 0, stops
            if key not in made:
                made[key] = root / f"run {len(made)}", start(root, f"run {len(made)}", before, stops)
                assert ("Stopping" in made[key][1].said) == stops, (name, made[key][1])
            folder = shutil.copytree(made[key][0], root / f"{name} {stops}")
            found[name, stops] = made[key][1], start(root, folder, after)
    return found


@pytest.mark.slow
def test_an_edit_is_refused_and_named(tmp_path):
    (found,) = run_ranks(1, lambda rank: verdicts(tmp_path, EDITS, THOROUGH), timeout=600)
    wrong = {name: again.refusal for (name, _), (_, again) in found.items() if EDITS[name][2] not in f"{again.refusal}"}
    assert not wrong and len(EDITS) >= 40


@pytest.mark.slow
def test_the_same_run_goes_on(tmp_path):
    """The model of each holds its job's id, and the time at which it was built."""
    (found,) = run_ranks(1, lambda rank: verdicts(tmp_path, SAME, THOROUGH), timeout=600)
    assert not {key: again.refusal for key, (_, again) in found.items() if again.refusal} and len(SAME) >= 15
    for (name, stops), (first, again) in found.items():
        trains_on = stops or name in ("more epochs with no schedule", "a further fit")
        assert (again.weights != first.weights) == trains_on and ("Resuming" if stops else "ing ") in again.said, name


@pytest.mark.slow
def test_a_checkpoint_holds_a_few_aggregates_of_the_targets_and_none_of_them():
    targets = (torch.rand(32, 1, generator=torch.Generator().manual_seed(0)) * 900).double().round(decimals=2).float()
    parts = [TensorDataset(torch.ones(len(y), 1), y) for y in targets.split(24)]
    learn = Learner(DataLoaders.from_dsets(*parts, bs=8, device="cpu"), nn.Linear(1, 1), MSELossFlat())
    learn.fit(1, cbs=DistCheckpoint())
    state = torch.load("models/checkpoint.pth", weights_only=True)
    items = json.loads(state["fits"][0])["items"]
    stored = np.array(re.findall(r"\d+\.\d+", f"{items} {state['probe']['numbers']}"), float)
    assert [len(column) for columns in items.values() for column in columns] == [4, 2]
    assert len(stored) < 24 and np.abs(stored - targets.numpy()).min() > 0.01
