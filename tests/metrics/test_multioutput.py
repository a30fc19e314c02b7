"""Regression metrics of several outputs, against scikit-learn and scipy."""

import numpy as np
import pytest
import torch
from feeding import fed, validated
from harness import distributed, run_ranks
from learners import assert_same, make_learner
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


@pytest.mark.slow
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


def test_the_default_is_the_mean_over_the_outputs():
    pred, y = outputs((0, 100))
    assert fed(dm.StreamR2(), y.mean(0).expand_as(y), y).value == pytest.approx(0, abs=1e-12)
    assert fed(dm.StreamR2(multioutput="pooled"), y.mean(0).expand_as(y), y).value > 0.99
    for make, score in [
        (dm.StreamR2, skm.r2_score),
        (dm.StreamExplainedVariance, skm.explained_variance_score),
        (dm.StreamRMSE, skm.root_mean_squared_error),
        (
            dm.StreamPearson,
            lambda y, pred: np.mean([np.corrcoef(a, b)[0, 1] for a, b in zip(y.T, pred.T, strict=True)]),
        ),
    ]:
        assert fed(make(), pred, y).value == pytest.approx(score(y, pred))


def test_sequences_whose_length_varies_are_pooled():
    batches = outputs((0, 100)), outputs((0, 100, 5)), outputs((0, 100))
    pred, y = (torch.cat([t.flatten() for t in side]) for side in zip(*batches, strict=True))
    assert validated([dm.StreamR2()], list(batches)) == pytest.approx([skm.r2_score(y, pred)])


def test_the_outputs_of_points_are_the_predictions_columns():
    pred, y = outputs((0, 100, 5, 50))
    points = y.view(-1, 2, 2)
    assert fed(dm.StreamR2(), pred, points).value == pytest.approx(skm.r2_score(y, pred))
