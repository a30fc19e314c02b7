"""One script with many knobs. Each start is a process of its own, as a restarted job is."""

import os
import pickle
import random
import time
import traceback
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import torch
from fastai.callback.core import Callback
from fastai.data.block import CategoryBlock, DataBlock, RegressionBlock
from fastai.data.transforms import Normalize, RandomSplitter, get_image_files
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.metrics import accuracy
from fastai.optimizer import Adam
from fastai.tabular.all import Categorify, TabularDataLoaders, tabular_learner
from fastai.torch_core import set_seed
from fastai.vision.augment import Flip, Resize
from fastai.vision.data import ImageBlock
from learners import weights
from PIL import Image
from torch import nn

from fastai_distmetrics.all import CheckpointError, DistCheckpoint, DistStop

N_IMAGES = 24


def write_images(folder):
    folder.mkdir(parents=True)
    pixels = np.random.RandomState(0).randint(0, 128, (N_IMAGES, 10, 12, 3))
    for i, image in enumerate(pixels):
        image[..., i % 3] += 100
        Image.fromarray(image.astype(np.uint8)).save(folder / f"{i:02}.png")


def colour(path):
    return "rgb"[int(path.stem) % 3]


class Net(nn.Module):
    def __init__(self, knobs):
        super().__init__()
        self.job_id, self.built_at, self.knobs = os.getpid(), time.time(), knobs
        self.body = nn.Sequential(nn.Conv2d(3, knobs.width, 3), knobs.norm(knobs.width))
        self.head = nn.Linear(knobs.width, 3)

    def forward(self, x):
        knobs = self.knobs
        x = knobs.pool(knobs.activation(self.body(x.as_subclass(torch.Tensor))))
        return knobs.scale * self.head(nn.functional.dropout(x, knobs.dropout, self.training or knobs.mc_dropout))


def table(n=20_000):
    chance = np.random.RandomState(0)
    frame = pd.DataFrame(chance.randn(n, 20)).add_prefix("x").assign(shop=chance.choice(list("abc"), n))
    return frame.assign(y=(frame.x0 * 100 + 500).round(2))


class StopAt(Callback):
    def after_step(self):
        if self.learn.n_epoch > 1 and self.epoch == 1:
            self.learn.dist_stop.request()


DEFAULTS = {
    "seed": lambda: set_seed(0),
    "data": "images",
    "files": lambda folder: sorted(get_image_files(folder)),
    "label": colour,
    "splitter": RandomSplitter(0.34, seed=42),
    "item_tfms": lambda: [Resize(8)],
    "batch_tfms": lambda: [Flip(), Normalize()],
    "bs": 8,
    "workers": 0,
    "table": None,
    "width": 4,
    "norm": nn.BatchNorm2d,
    "activation": torch.relu,
    "pool": lambda x: x.mean((2, 3)),
    "scale": 1,
    "dropout": 0.2,
    "mc_dropout": False,
    "loss": CrossEntropyLossFlat,
    "opt_func": Adam,
    "metrics": accuracy,
    "cbs": list,
    "before": lambda learn: None,
    "fits": lambda learn: learn.fine_tune(2, 0.05),
}


def groups(model):
    return [list(model.body.parameters()), list(model.head.parameters())]


def build(knobs, root, folder):
    if knobs.table is not None:
        frame = knobs.table(table())
        names = {"cat_names": ["shop"], "cont_names": [f"x{i}" for i in range(20)], "y_names": "y"}
        options = {"valid_idx": range(18_000, 20_000), "y_block": RegressionBlock(), "bs": 6000, "num_workers": 0}
        dls = TabularDataLoaders.from_df(frame, procs=[Categorify], device="cpu", **names, **options)
        return tabular_learner(dls, layers=[4], path=folder)
    parts = {"get_items": knobs.files, "get_y": knobs.label, "splitter": knobs.splitter}
    block = DataBlock((ImageBlock, CategoryBlock), item_tfms=knobs.item_tfms(), batch_tfms=knobs.batch_tfms(), **parts)
    dls = block.dataloaders(root / knobs.data, bs=knobs.bs, num_workers=knobs.workers, device="cpu")
    return Learner(dls, Net(knobs), knobs.loss(), knobs.opt_func, splitter=groups, metrics=knobs.metrics, path=folder)


def script(root, folder, stops, changes):
    """Returns the refusal's text or `None`, what it has printed, and its weights."""
    knobs = SimpleNamespace(**DEFAULTS | changes)
    torch.seed(), np.random.seed(), random.seed()  # as in a new interpreter
    knobs.seed()
    learn = build(knobs, root, folder)
    learn.add_cbs([DistCheckpoint(), DistStop(every=1), *knobs.cbs(), *[StopAt()] * stops])
    knobs.before(learn)
    with redirect_stdout(StringIO()) as said, learn.no_bar(), learn.no_logging():
        try:
            knobs.fits(learn)
        except CheckpointError as error:
            return SimpleNamespace(refusal=str(error), said=said.getvalue(), weights=None)
    return SimpleNamespace(refusal=None, said=said.getvalue(), weights=weights(learn).tolist())


def in_a_new_process(func):
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            with open(writer, "wb") as pipe:
                try:
                    pickle.dump(func(), pipe)
                except BaseException:
                    pickle.dump(traceback.format_exc(), pipe)
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        result = pickle.load(pipe)
    os.waitpid(child, 0)
    assert not isinstance(result, str), result
    return result


def start(root, folder, changes, stops=False):
    return in_a_new_process(partial(script, Path(root), Path(root, folder), stops, changes))
