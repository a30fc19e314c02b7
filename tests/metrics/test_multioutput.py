"""Regression metrics of several outputs, against scikit-learn and scipy."""

import numpy as np
import pytest
import torch
from feeding import fed
from harness import distributed, run_ranks
from learners import assert_same, caught_warnings, make_learner
from scipy.stats import pearsonr
from sklearn import metrics as skm

from fastai_distmetrics import all as dm

REFERENCES = {
    dm.StreamRMSE: skm.root_mean_squared_error,
    dm.StreamR2: skm.r2_score,
    dm.StreamExplainedVariance: skm.explained_variance_score,
}


def outputs(means=(0, 100, 5), n=41):
    torch.manual_seed(0)
    y = torch.randn(n, len(means), dtype=torch.float64) * torch.arange(1, len(means) + 1) + torch.tensor(means)
    return y + torch.randn_like(y) + 0.3, y


@pytest.mark.parametrize("multioutput", ["uniform_average", "raw_values", "variance_weighted", [0.5, 0, 2]])
def test_each_way_equals_scikit_learn(multioutput):
    pred, y = outputs()
    for make, reference in REFERENCES.items():
        if make is not dm.StreamRMSE or multioutput != "variance_weighted":
            got = fed(make(multioutput=multioutput), pred, y).value
            np.testing.assert_allclose(got, reference(y, pred, multioutput=multioutput), 1e-12)


def test_each_output_leaves_out_its_own_ignored_targets():
    pred, y = outputs()
    y[:10, 0] = y[30:, 2] = -1
    want = [pearsonr(p[t != -1], t[t != -1])[0] for p, t in zip(pred.T, y.T, strict=True)]
    np.testing.assert_allclose(fed(dm.StreamPearson(multioutput="raw_values", ignore_index=-1), pred, y).value, want)


def test_pooled_and_separate_scores_side_by_side_on_two_ranks():
    def make():
        metrics = [dm.StreamR2(multioutput="pooled"), dm.StreamR2(multioutput="uniform_average")]
        pred, y = (values.float() for values in outputs())
        return make_learner(pred, y, torch.nn.PReLU(init=1.0), torch.nn.MSELoss(), 4, 5, metrics=metrics)

    def run(rank):
        with distributed(make().add_cb(dm.GatherMetrics())) as learn:
            return learn.validate()[1:]

    pred, y = (values[4:] for values in outputs())
    for got in run_ranks(2, run):
        assert_same(got, [skm.r2_score(y.flatten(), pred.flatten()), skm.r2_score(y, pred)])


def said_by(metric, *batches):
    with caught_warnings() as said:
        for pred, y in batches:
            fed(metric, pred, y)
        assert metric.value == metric.value
    return said


def test_the_default_stays_and_warns_once_where_the_means_make_the_score():
    _, y = outputs((0, 100))
    only_means = y.mean(0).expand_as(y)
    for make in (dm.StreamR2, dm.StreamExplainedVariance, dm.StreamPearson):
        (said,) = said_by(metric := make(), (only_means, y))
        assert metric.value > 0.99 and "multioutput='uniform_average'" in said
    assert fed(dm.StreamR2(multioutput="uniform_average"), only_means, y).value == pytest.approx(0, abs=1e-12)
    assert not said_by(dm.StreamR2(multioutput="pooled"), (only_means, y)) + said_by(dm.StreamRMSE(), (only_means, y))
    assert not said_by(dm.StreamR2(), outputs((0, 0)))
    assert not said_by(dm.StreamR2(), outputs((0, 100)), outputs((0, 100, 5)))  # sequences, of any width


def test_the_outputs_of_points_are_the_predictions_columns():
    pred, y = outputs((0, 100, 5, 50))
    points = y.view(-1, 2, 2)
    assert fed(dm.StreamR2(multioutput="uniform_average"), pred, points).value == pytest.approx(skm.r2_score(y, pred))
    assert "4 columns" in said_by(dm.StreamR2(), (pred, points))[0]
