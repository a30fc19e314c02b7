"""Small seeded learners, the same on every rank, and callbacks that script them."""

import warnings
from contextlib import contextmanager

import numpy as np
import torch
from fastai.callback.core import Callback
from fastai.callback.progress import ProgressCallback
from fastai.data.core import DataLoaders, TfmdDL
from fastai.learner import Learner, Metric, ValueMetric
from fastai.losses import CrossEntropyLossFlat
from fastai.optimizer import SGD
from fastai.torch_core import set_seed
from torch import nn

from fastai_distmetrics.all import ColumnsCallback


def make_learner(x, y, model, loss, n_train, bs, valid=None, device="cpu", quiet=True, **kwargs):
    items = list(zip(x, y, strict=True))
    train = TfmdDL(items[:n_train], bs=min(4, n_train), shuffle=True, num_workers=0)
    valid = TfmdDL(items[n_train:], **{"bs": bs, "num_workers": 0, **(valid or {})})
    learn = Learner(DataLoaders(train, valid, device=device), model, loss, **{"opt_func": SGD, "lr": 0.1, **kwargs})
    if quiet:
        learn.remove_cb(ProgressCallback)
        learn.logger = ignore
    return learn


def ignore(*args):
    pass


def classifier(n_valid=23, bs=4, n_train=16, classes=3, seed=0, norm=False, **kwargs):
    set_seed(seed)
    x = torch.randn(n_train + n_valid, 5)
    y = (x[:, :classes] + torch.randn(len(x), classes)).argmax(1)
    model = nn.Sequential(
        nn.Linear(5, 8), nn.BatchNorm1d(8) if norm else nn.Identity(), nn.Tanh(), nn.Linear(8, classes)
    )
    return make_learner(x, y, model, CrossEntropyLossFlat(), n_train, bs, **kwargs)


def weights(learn):
    state = getattr(learn.model, "module", learn.model).state_dict()
    return torch.cat([value.flatten().float().cpu() for value in state.values()]).numpy()


def assert_same(got, want, rtol=1e-5):
    """Equal, but for summation order."""
    assert len(got) == len(want)
    for i, (a, b) in enumerate(zip(got, want, strict=True)):
        if a is None or b is None:
            assert a is b, f"value {i}: {a} != {b}"
        else:
            np.testing.assert_allclose(np.asarray(a, float), np.asarray(b, float), rtol, 1e-7, err_msg=f"value {i}")


def table(learn):
    """The Recorder's rows, by heading."""
    return [dict(zip(learn.recorder.metric_names[1:-1], row, strict=True)) for row in learn.recorder.values]


@contextmanager
def caught_warnings():
    """A list that, once the block ends, holds the text of each `UserWarning`."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts.extend(str(w.message) for w in caught if issubclass(w.category, UserWarning))


class Trail(Metric):
    """A user's metric that no merge can get right: it depends on every batch, and on their order."""

    higher_is_better = True

    def reset(self):
        self.total = 0.0

    def accumulate(self, learn):
        self.total = 0.9 * self.total + float(learn.pred.sum() + learn.x.sum() + learn.y.sum() + learn.loss.mean())

    @property
    def value(self):
        return self.total


def scripted(learn, series, name="score"):
    """Add a metric that gives `series[epoch]`."""
    learn.metrics = [*learn.metrics, ValueMetric(lambda: series[learn.epoch], name)]
    return learn


class On(Callback):
    """`On(after_epoch=f)` calls `f(learn)`."""

    def __init__(self, order=0, **events):
        self.order = order
        for event, func in events.items():
            setattr(self, event, lambda func=func: func(self.learn))


def raising(error, when=lambda learn: True):
    def event(learn):
        if when(learn):
            raise error

    return event


class Fixed(ColumnsCallback):
    def __init__(self, columns=None, /, **cells):
        self.cells, self.columns = cells, columns or list(cells)

    def column_values(self):
        return self.cells
