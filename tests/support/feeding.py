"""Feed streaming metrics with given predictions, and their counterparts in scikit-learn."""

from types import SimpleNamespace

import torch
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fastai.learner import Learner
from hypothesis import strategies as st
from sklearn import metrics as skm

from fastai_distmetrics import all as dm

AVERAGED = {
    dm.StreamPrecision: skm.precision_score,
    dm.StreamRecall: skm.recall_score,
    dm.StreamF1: skm.f1_score,
    dm.StreamDice: skm.f1_score,
    dm.StreamJaccard: skm.jaccard_score,
    lambda **options: dm.StreamFBeta(0.5, **options): lambda *args, **options: skm.fbeta_score(
        *args, beta=0.5, **options
    ),
}
WHOLE = {
    dm.StreamBalancedAccuracy: skm.balanced_accuracy_score,
    dm.StreamMCC: skm.matthews_corrcoef,
    dm.StreamKappa: skm.cohen_kappa_score,
}
CURVES = {dm.StreamRocAuc: skm.roc_auc_score, dm.StreamAveragePrecision: skm.average_precision_score}
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
seeds = st.integers(0, 2**31)


def fed(metrics, pred, y, n_batches=3, vocab=None):
    """Feed one metric, or a list as one learner's, and return it."""
    listed = metrics if isinstance(metrics, list) else [metrics]
    for p, t in zip(pred.chunk(n_batches), y.chunk(n_batches), strict=True):
        learn = SimpleNamespace(pred=p, y=t, yb=(t,), metrics=listed, dls=SimpleNamespace(vocab=vocab))
        for metric in listed:
            metric.accumulate(learn)
    return metrics


def rows(tensor, axis=1):
    return tensor.double().movedim(axis, -1).reshape(-1, tensor.shape[axis]).numpy()


class PassOn(torch.nn.Linear):
    """A model whose predictions are its inputs."""

    def __init__(self):
        super().__init__(1, 1)

    def forward(self, x):
        return x


def validated(metrics, batches, loss=lambda pred, *yb: torch.zeros(())):
    """The values of a real learner whose predictions are the first part of each batch."""
    dls = DataLoaders(*[DataLoader(batches, bs=None, device="cpu")] * 2, device="cpu")
    dls.train.n_inp = dls.valid.n_inp = 1
    learn = Learner(dls, PassOn(), loss, metrics=metrics)
    with learn.no_bar(), learn.no_logging():
        return list(learn.validate()[1:])
