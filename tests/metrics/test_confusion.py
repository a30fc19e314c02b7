"""`StreamConfusion` against scikit-learn."""

from collections import Counter

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from feeding import fed
from harness import distributed, run_ranks
from learners import classifier
from sklearn import metrics as skm

from fastai_distmetrics import all as dm
from fastai_distmetrics.all import StreamConfusion


@pytest.mark.parametrize("shape", [(90,), (90, 2), (6, 3, 4, 5), (900, 40)])
@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])  # float targets take the plain kernel
def test_the_matrix(shape, dtype):
    torch.manual_seed(0)
    pred = torch.randn(shape)
    guess, n = (pred >= 0, 2) if len(shape) == 1 else (pred.argmax(1), shape[1])
    y = torch.randint(-1, n, guess.shape)
    for classes in (None, [1, 0]):
        metric = fed(StreamConfusion(ignore_index=-1, classes=classes), pred, y.to(dtype))
        want = skm.confusion_matrix(y[y >= 0], guess[y >= 0], labels=classes)
        assert metric.matrix().to_numpy().tolist() == want.tolist()
        assert metric.value == pytest.approx(want.trace() / want.sum())


@pytest.mark.slow
def test_names_mistakes_and_the_plot():
    torch.manual_seed(0)
    pred, y, vocab = torch.randn(60, 4), torch.randint(3, (60,)), ["cat", "$dog^$", "_fox", "never"]
    metric = fed(StreamConfusion(), pred, y, vocab=vocab)
    pairs = Counter((vocab[a], vocab[p]) for a, p in zip(y, pred.argmax(1), strict=True))
    assert metric.matrix().loc["cat", "never"] == pairs["cat", "never"] > 0
    mistakes = metric.most_confused(5)
    assert {(a, p): n for a, p, n in mistakes.values} == {k: n for k, n in pairs.items() if k[0] != k[1] and n >= 5}
    assert mistakes["count"].is_monotonic_decreasing and metric.most_confused(99).empty
    shares = metric.matrix(normalize=True)
    np.testing.assert_allclose(shares[:3], skm.confusion_matrix(y, pred.argmax(1), normalize="true")[:3])
    assert shares.loc["never"].isna().all()
    for normalize, n_texts in ((False, 16), (True, 12)):
        (ax,) = metric.plot(normalize).axes
        ax.figure.savefig("matrix.png", dpi=30)
        assert [label.get_text() for label in ax.get_yticklabels()] == vocab and len(ax.texts) == n_texts
    assert fed(StreamConfusion(), torch.randn(9, 300), y[:9]).plot().axes[0].images[0].get_array().sum() == 9
    plt.close("all")


def test_what_is_refused():
    for metric in (StreamConfusion(), dm.StreamKappa(weights="linear")):
        with pytest.raises(ValueError, match="up to 2,048 classes, not 2,049"):
            fed(metric, torch.randn(3, 2049), torch.zeros(3))
    with pytest.raises(ValueError, match="not defined for multi-label"):
        fed(StreamConfusion(), torch.randn(3, 4), torch.zeros(3, 4)).matrix()
    with pytest.raises(ValueError, match="no batch yet"):
        StreamConfusion().matrix()


@pytest.mark.slow
def test_a_large_matrix_on_ranks_of_which_one_has_no_batch():
    def padded(pred, y):
        return torch.nn.functional.pad(pred, (0, 297), value=-99), y

    def run(rank):
        metrics = [StreamConfusion(inputs=padded), dm.StreamKappa(weights="linear", inputs=padded)]
        with distributed(classifier(7, metrics=metrics, cbs=dm.GatherMetrics())) as learn:
            learn.validate()
        return metrics[0].matrix().to_numpy()

    scores, y = classifier(7).get_preds()
    for matrix in run_ranks(3, run):
        assert np.array_equal(matrix, skm.confusion_matrix(y, scores.argmax(1), labels=range(300)))
