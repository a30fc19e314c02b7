"""How the streaming metrics read a batch."""

import math

import pytest
import torch
from feeding import fed
from learners import assert_same
from sklearn import metrics as skm

from fastai_distmetrics import all as dm

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


def test_ignored_labels_in_multi_label():
    torch.manual_seed(0)
    pred, y = torch.randn(300, 3).half(), torch.randint(-1, 2, (300, 3))
    pred[y == -1] = math.nan
    f1, auc = fed([dm.StreamF1(None, ignore_index=-1), dm.StreamRocAuc(None, ignore_index=-1)], pred, y)
    columns = [(t[t >= 0], p[t >= 0].float()) for t, p in zip(y.T, pred.T, strict=True)]
    assert_same(f1.value, [skm.f1_score(t, p >= 0) for t, p in columns])
    assert_same(auc.value, [skm.roc_auc_score(t, p) for t, p in columns])


@pytest.mark.parametrize("cls", [dm.StreamF1, dm.StreamRocAuc])
def test_bad_input_never_gives_a_plausible_number(cls):
    pred = torch.randn(6, 3)
    for y in (
        torch.tensor([0, 1, 2, 0, 1, 3]),
        torch.tensor([0, 1, 2, 0, 1, -1]),
        torch.full((6, 3), 2),
        torch.full((6, 3), 0.5),
    ):
        with pytest.raises(ValueError, match="out of range"):
            _ = fed(cls(), pred, y).value
    with pytest.warns(UserWarning, match="not probabilities"):
        assert math.isnan(fed(cls(logits=False), pred * 9, (pred > 0).long()).value)
    for nan in (math.nan, -math.nan):
        for shape in ((6, 3), (6, 40), (6, 3, 2, 2)):
            spoilt = torch.randn(shape)
            spoilt[4, 1] = nan
            for y in (spoilt[:, 0] > 0, spoilt > 0):
                with pytest.warns(UserWarning, match="NaN"):
                    assert math.isnan(fed(cls(), spoilt, y).value)
    for shapes, cause in ((((2, 5, 5), (2, 5)), "pass axis=1 or axis=-1"), (((4, 3), (4, 2)), "no class axis")):
        with pytest.raises(ValueError, match=cause):
            fed(cls(), torch.randn(shapes[0]), torch.zeros(shapes[1]).long(), 1)
    with pytest.raises(ValueError, match="task changed"):
        fed(fed(cls(), pred, pred.argmax(1)), pred[:, :2], pred[:, 0] > 0)


def test_axis_settles_a_doubt():
    pred = torch.randn(4, 5, 5)
    for axis in (1, -1):
        assert fed(dm.StreamF1("micro", axis=axis), pred, pred.argmax(axis)).value == 1
