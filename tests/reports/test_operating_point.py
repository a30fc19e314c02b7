"""`StreamOperatingPoint` and `threshold_for`, against a search of scikit-learn's thresholds."""

import itertools
import math

import numpy as np
import pytest
import torch
from feeding import fed
from learners import classifier
from reporting import assert_close, classes
from sklearn import metrics as skm

from fastai_distmetrics import all as dm

RATES = ("precision", "recall", "specificity")


def best(y, score, maximize, limited, floor):
    fpr, tpr, _ = (part[1:] for part in skm.roc_curve(y, score, drop_intermediate=False))
    true, false = np.round(tpr * y.sum()), np.round(fpr * (y == 0).sum())
    rates = {
        "precision": true / (true + false),
        "recall": tpr,
        "specificity": ((y == 0).sum() - false) / (y == 0).sum(),
    }
    meeting = rates[maximize][(rates[limited] >= floor) & (true > 0)]
    return meeting.max() if len(meeting) else math.nan


@pytest.mark.slow
@pytest.mark.parametrize(("maximize", "limited"), list(itertools.permutations(RATES, 2)))
def test_the_best_point_of_each_task(maximize, limited):
    pred, y = classes(300)
    pred, hot = pred.mul(4).round().div(4).double(), torch.eye(3)[y]  # with ties
    two, is_one = pred[:, :2], (y == 1).long()
    for floor in (0, 0.6, 0.95, 1):
        cases = [
            (pred[:, 1], is_one, [(is_one, pred[:, 1])]),
            (two, is_one, [(is_one, two[:, 1] - two[:, 0])]),
            (pred, hot, list(zip(hot.T, pred.T, strict=True))),
        ]
        for scores, target, labels in cases:
            metric = fed(dm.StreamOperatingPoint(maximize, **{limited: floor}), scores, target)
            want = [best(truth.numpy(), score.numpy(), maximize, limited, floor) for truth, score in labels]
            assert_close(metric.value, np.mean(want), 1e-12)
            assert_close(metric.threshold()[maximize].iloc[-len(want) :], want, 1e-12)
            assert metric.error_bound == 0 or math.isnan(metric.value)


def promised(pred, y, logits=True, **options):
    for floor in ({"recall": 0.95}, {"recall": 1}, {"precision": 0.8}, {"specificity": 0.9}):
        point = fed(dm.StreamRocAuc(logits=logits, **options), pred, y).threshold_for(**floor).iloc[-1]
        assert all(point[rate] >= least for rate, least in floor.items())
        makers = (
            (dm.StreamPrecision, "binary", None),
            (dm.StreamRecall, "binary", None),
            (dm.StreamRecall, "macro", [0]),
        )
        got = [
            fed(make(average, point.threshold, logits=logits, classes=c), pred, y).value for make, average, c in makers
        ]
        assert got == point[list(RATES)].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_the_threshold_gives_the_promised_numbers(dtype):
    pred, y = classes(3000, 2)
    score = 3 * (pred[:, 1] - pred[:, 0])
    promised(score.to(dtype), y)
    promised((score / 3).sigmoid().to(dtype), y, logits=False)
    promised(score.to(dtype), y, max_mib=0.006, tolerance=1)  # in 256 bins


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_threshold_gives_the_promised_numbers_with_two_logits(dtype):
    pred, y = classes(3000, 2)
    promised(pred.to(dtype), y)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_the_threshold_is_a_softmax_probability(n_classes):
    pred, y = classes(3000, n_classes)
    point = fed(dm.StreamAveragePrecision("macro"), pred, y).threshold_for(recall=0.95).loc[1]
    truth, guess = y == 1, pred.softmax(1)[:, 1] >= point.threshold
    assert [skm.precision_score(truth, guess), skm.recall_score(truth, guess)] == [point.precision, point.recall]


def test_a_binary_point_has_only_the_row_of_the_class_that_it_scores():
    pred, y = classes(300, 2)
    (point,) = fed(dm.StreamOperatingPoint("precision", recall=0.9), pred, y).threshold().itertuples()
    guess = pred.softmax(1)[:, 1] >= point.threshold
    assert [skm.precision_score(y, guess), skm.recall_score(y, guess)] == [point.precision, point.recall]
    assert len(fed(dm.StreamOperatingPoint("precision", recall=0.9, average="macro"), pred, y).threshold()) == 2


def test_binned_scores_stay_within_the_error_bound():
    pred, y = classes(3000, 2)
    score = pred[:, 1] - pred[:, 0]
    metric = fed(dm.StreamOperatingPoint("precision", recall=0.9, max_mib=0.006, tolerance=0.1), score, y)
    exact = best(y.numpy(), score.numpy(), "precision", "recall", 0.9)
    assert metric.value < exact <= metric.value + metric.error_bound < exact + 0.1


def test_an_unreachable_point_is_nan_and_spoils_the_mean():
    pred, y = torch.tensor([[3.0, 3], [2, 2], [1, 1]]), torch.tensor([[1.0, 0], [0, 1], [0, 0]])
    metric = fed(dm.StreamOperatingPoint("recall", precision=0.9), pred, y)
    assert math.isnan(metric.value) and metric.threshold().isna().all(axis=1).tolist() == [False, True]
    assert metric.threshold_for(specificity=1).recall.isna().tolist() == [False, True]
    assert fed(dm.StreamOperatingPoint("recall", precision=0.9), pred, y * torch.tensor([1, 0])).value == 1


@pytest.mark.slow
@pytest.mark.parametrize(("middle", "n_scores"), [(17, 1), (52, 2), (-52, 1), (-900, 2), (900, 1)])
def test_a_threshold_gives_its_numbers_where_a_float_would_round_the_probability(middle, n_scores):
    pred, y = classes(300, 2)
    score = middle + 2 * (pred[:, 1] - pred[:, 0])
    pred = score if n_scores == 1 else torch.stack([0 * score, score], 1)
    promised(pred, y)
    curve = fed(dm.StreamRocAuc(), pred, y)
    precision, recall, _ = skm.precision_recall_curve(y, score)
    f1 = fed(dm.StreamF1(thresh=curve.best_threshold().threshold.iloc[-1]), pred, y).value
    assert f1 == pytest.approx((2 * precision * recall / (precision + recall + 1e-300)).max())
    points = curve.pr_curve().dropna()
    assert all(fed(dm.StreamRecall(thresh=row.threshold), pred, y).value == row.recall for row in points.itertuples())


def test_a_tracker_monitors_it_and_it_draws():
    metric = dm.StreamOperatingPoint("precision", recall=0.955)
    tracker = dm.DistEarlyStopping("precision_at_recall_95_5", patience=9)
    learn = classifier(classes=2, metrics=[dm.StreamRocAuc(), metric], cbs=tracker)
    learn.fit(4)
    assert tracker.best == max(row[-1] for row in learn.recorder.values)
    assert metric.plot([1]).axes[0].lines[-1].get_xdata()[-1] == 1


@pytest.mark.parametrize(
    ("maximize", "floors", "message"),
    [
        ("precision", {}, "Pass one of.*Sensitivity is recall="),
        ("precision", {"recall": 0.9, "specificity": 0.9}, "You passed recall and specificity"),
        ("precision", {"recall": 95}, "from 0 to 1, not 95"),
        ("recall", {"recall": 0.9}, "maximize 'precision' or 'specificity'"),
    ],
)
def test_arguments(maximize, floors, message):
    with pytest.raises(ValueError, match=message):
        dm.StreamOperatingPoint(maximize, **floors)
