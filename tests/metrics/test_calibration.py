"""The Brier score and the calibration error."""

import math

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from feeding import FLOATS, fed
from learners import assert_same, caught_warnings
from sklearn import metrics as skm
from sklearn.calibration import calibration_curve

from fastai_distmetrics.all import StreamBrier, StreamECE


@pytest.mark.parametrize(("classes", "scale", "dtype"), list(zip((2, 5, 5, 5), (1, 2, 100, 2), FLOATS, strict=True)))
def test_multi_class(classes, scale, dtype):
    torch.manual_seed(0)
    y = torch.randint(classes, (300,))
    pred = (scale * (torch.randn(300, classes) + torch.eye(classes)[y])).to(dtype)
    probs = pred.double().softmax(1)
    confidence, guess = probs.max(1)
    for logits, scores in ((True, pred), (False, probs)):
        brier, ece = fed([StreamBrier(logits=logits), StreamECE(7, logits=logits)], scores, y)
        assert brier.value == pytest.approx(skm.brier_score_loss(y, probs))
        bins = ece.reliability().dropna()
        assert_same([bins.accuracy, bins.confidence], calibration_curve(guess == y, confidence, n_bins=7))
        assert ece.value == pytest.approx(np.average(abs(bins.accuracy - bins.confidence), weights=bins["count"]))


def test_one_logit_is_the_same_as_two():
    torch.manual_seed(0)
    pred, y = 2 * torch.randn(300, 2).double(), torch.randint(2, (300,))
    for cls in (StreamBrier, StreamECE):
        assert fed(cls(), pred[:, 1] - pred[:, 0], y).value == pytest.approx(fed(cls(), pred, y).value)


def test_a_bin_includes_its_upper_edge_and_the_plot_shows_the_bins():
    probs, y = torch.tensor([0.5, 0.75, 0.25, 1, 0, 0.9]), torch.tensor([1, 1, 1, 1, 0, 0])
    ece, other = fed([StreamECE(4, logits=False), StreamECE(logits=False)], probs, y)
    assert ece.reliability()["count"].tolist() == [0, 1, 2, 3] and len(other.reliability()) == 15
    (ax,) = ece.plot().axes
    ax.figure.savefig("reliability.png", dpi=30)
    assert_same(ax.lines[0].get_xydata(), [[0.5, 1], [0.75, 0.5], [2.9 / 3, 2 / 3]])
    plt.close("all")


@pytest.mark.parametrize("cls", [StreamBrier, StreamECE])
def test_bad_input(cls):
    torch.manual_seed(0)
    pred, y = 3 * torch.randn(30, 3), torch.randint(3, (30,))
    with pytest.raises(ValueError, match="out of range"):
        _ = fed(cls(), pred, y + 1).value
    with pytest.warns(UserWarning, match="not probabilities"):
        assert math.isnan(fed(cls(logits=False), pred, y).value)
    with caught_warnings() as said:
        assert math.isnan(fed(cls(), pred.softmax(1), y).value)
    assert len(said) == 1 and "logits=False" in said[0]
