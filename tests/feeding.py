"""Feed streaming metrics without a learner, and their counterparts in scikit-learn."""

from types import SimpleNamespace

import torch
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
