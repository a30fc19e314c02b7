"""Learners whose predictions are given, for the tests of reports."""

import numpy as np
import torch
from fastai.callback.progress import ProgressCallback
from fastai.data.core import DataLoaders, TfmdDL
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from feeding import PassOn
from learners import ignore

from fastai_distmetrics.all import dist_report


def given(pred, y, metrics=None, loss=None, bs=8, vocab=None, **options):
    items = list(zip(pred, y, strict=True))
    dls = DataLoaders(*[TfmdDL(items, bs=bs, num_workers=0, **options) for _ in range(2)], device="cpu")
    if vocab is not None:
        dls.train.vocab = vocab
    return quiet(Learner(dls, PassOn(), loss or CrossEntropyLossFlat(axis=1 if pred.ndim > 2 else -1), metrics=metrics))


def quiet(learn):
    learn.remove_cb(ProgressCallback)
    learn.logger = ignore
    return learn


def report_on(pred, y, metrics=None, loss=None, bs=256):
    """Quicker than `given`, since no item is loaded by itself."""
    batches = list(zip(pred.split(bs), y.split(bs), strict=True))
    learn = Learner(
        DataLoaders(batches, batches),
        PassOn(),
        loss or CrossEntropyLossFlat(axis=1 if pred.ndim > 2 else -1),
        metrics=metrics,
    )
    learn.dls._device = torch.device("cpu")
    return dist_report(quiet(learn))


def classes(n=60, n_classes=3, skill=1.5, seed=0, shape=()):
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(n_classes, (n, *shape), generator=torch.Generator().manual_seed(100))
    noise = torch.randn(n, n_classes, *shape, generator=generator)
    return noise + skill * torch.eye(n_classes)[y].movedim(-1, 1), y


def no_loss(pred, *yb):
    return torch.zeros(())


def kinds(report):
    return {name: statistic.kind for name, statistic in report._members[0].contents.statistics.items()}


def quick(report, *args, **kwargs):
    """A summary with the fewest resamples."""
    return report.summary(*args, **{"level": 0.5, "n_resamples": 3} | kwargs)


def assert_close(got, want, rtol=1e-5):
    np.testing.assert_allclose(np.asarray(got, float), np.asarray(want, float), rtol, 1e-7)
