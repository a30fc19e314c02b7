"""Each argument has its effect, or is refused; a wrong one is refused when the metric is built."""

import numpy as np
import pytest
import torch
from feeding import AVERAGED, WHOLE, fed
from learners import caught_warnings
from sklearn import metrics as skm

from fastai_distmetrics import all as dm


def classes(n_classes=2, shape=(), seed=0):
    torch.manual_seed(seed)
    y = (torch.rand(300, *shape) ** 2 * n_classes).long()
    return torch.randn(300, n_classes, *shape) + torch.eye(n_classes)[y].movedim(-1, 1), y


def said_by(metrics, pred, y):
    with caught_warnings() as said:
        for _ in range(2):
            for metric in fed(metrics, pred, y):
                _ = metric.value
                metric.reset()
    return said


@pytest.mark.slow
@pytest.mark.parametrize(("thresh", "logits"), [(0, True), (0.2, True), (1, True), (0.8, False)])
def test_thresh_applies_to_the_probability_of_class_1(thresh, logits):
    pred, y = classes(shape=(4,))
    guess, truth = (pred.double().softmax(1)[:, 1] >= thresh).flatten(), y.flatten()
    pred, options = pred if logits else pred.softmax(1), {"thresh": thresh, "logits": logits}
    for make, reference in AVERAGED.items():
        for average in ("binary", "macro"):
            want = reference(truth, guess, average=average, zero_division=0)
            assert fed(make(average=average, **options), pred, y).value == pytest.approx(want)
    for make, reference in WHOLE.items():
        assert fed(make(**options), pred, y).value == pytest.approx(reference(truth, guess))
    assert (fed(dm.StreamConfusion(**options), pred, y).matrix() == skm.confusion_matrix(truth, guess)).all(axis=None)
    each = [skm.f1_score(t, g) for t, g in zip(y[:40], guess.view(-1, 4), strict=False) if t.any() or g.any()]
    per_item = dm.StreamDice("binary", per_item=True, **options)
    assert fed(per_item, pred[:40], y[:40]).value == pytest.approx(np.mean(each))


@pytest.mark.parametrize("seed", range(4))
def test_the_best_threshold_gives_its_f1(seed):
    pred, y = classes(seed=seed)
    best = fed(dm.StreamRocAuc(), pred, y).best_threshold().iloc[1]
    assert fed(dm.StreamF1("binary", thresh=best.threshold), pred, y).value == pytest.approx(best.f1)


def test_a_nan_under_a_threshold_is_still_reported():
    pred, y = classes()
    pred[7, 0] = torch.nan
    with pytest.warns(UserWarning, match="1 score.* NaN"):
        assert np.isnan(fed(dm.StreamF1(thresh=0.8), pred, y).value)


@pytest.mark.parametrize(
    ("metric", "batch", "argument"),
    [
        (dm.StreamF1(thresh=0.8), classes(3), "thresh=0.8"),
        (dm.StreamMCC(thresh=0.8), classes(3), "thresh=0.8"),
        (dm.StreamBrier(task="binary", axis=1), (classes()[0], torch.eye(2)[classes()[1]]), "axis=1"),
        (dm.StreamRocAuc("weighted"), (classes()[0][:, 1], classes()[1]), "average='weighted'"),
    ],
)
def test_an_argument_that_would_be_ignored_is_refused_at_the_first_batch(metric, batch, argument):
    with pytest.raises(ValueError, match=f"{argument} would be ignored"):
        fed([dm.StreamF1(task="binary" if "axis" in argument else None), metric], *batch, 1)


def test_an_argument_that_is_honoured_is_not_even_where_it_changes_nothing():
    metrics = [dm.StreamF1(thresh=0.8), dm.StreamFBeta(2, "micro"), dm.StreamKappa(weights="quadratic")]
    assert said_by([*metrics, dm.StreamRocAuc("weighted")], *classes()) == []
    pred, y = classes(shape=(3,))
    assert said_by([dm.StreamBrier(task="binary", axis=1)], pred[:, :1], y[:, None]) == []
    assert said_by([dm.StreamR2(multioutput="uniform_average")], pred[:, 0, 0], y[:, 0]) == []


@pytest.mark.parametrize(
    ("make", "name", "value"),
    [
        (dm.StreamF1, "thresh", "0.5"),
        (dm.StreamF1, "axis", 1.5),
        (dm.StreamF1, "logits", "False"),
        (dm.StreamF1, "device", "gpu"),
        (dm.StreamF1, "name", 3),
        (dm.StreamFBeta, "beta", "2"),
        (dm.StreamDice, "per_item", "no"),
        (dm.StreamECE, "n_bins", 0),
        (dm.StreamECE, "n_bins", 1.5),
        (dm.StreamRocAuc, "tolerance", "1e-3"),
        (dm.StreamRocAuc, "max_mib", -1),
        (dm.StreamRocAuc, "center", np.nan),
        (dm.StreamRMSE, "multioutput", "variance_weighted"),
        (dm.StreamR2, "multioutput", [0, 0]),
    ],
)
def test_a_wrong_argument_is_refused_at_once(make, name, value):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        make(**{name: value})
