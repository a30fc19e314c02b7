"""Dice and Jaccard of each image."""

import numpy as np
import pytest
import torch
from feeding import fed, seeds
from hypothesis import given, settings
from hypothesis import strategies as st
from learners import assert_same
from sklearn import metrics as skm
from torchmetrics.segmentation import DiceScore, MeanIoU

from fastai_distmetrics import all as dm

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


def images(n, classes, side):
    """Logits and masks. Each image lacks some classes in one, the other or both, and the last has no foreground."""
    y = torch.randint(classes, (n, side, side))
    pred = torch.randn(n, classes, side, side) + torch.eye(classes)[y].movedim(-1, 1)
    unlabelled, unpredicted = torch.rand(2, n, classes) < 0.4
    unlabelled[-1], unpredicted[-1], unpredicted[:, 0] = True, True, False
    pred[unpredicted] = -9
    return pred, y * ~unlabelled.gather(1, y.flatten(1)).view_as(y)


def by_sets(truth, guess, valid, average, empty, classes):
    """The mean Dice of boolean arrays of shape `N,C,M`, one image and one class at a time."""

    def dice(t, g, v):
        t, g = t[v], g[v]
        if not v.any() or (empty == "skip_target" and not t.any()):
            return np.nan
        return 2 * (t & g).sum() / (t.sum() + g.sum()) if (t | g).any() else np.nan if isinstance(empty, str) else empty

    values = []
    for t, g, v in zip(truth[:, classes], guess[:, classes], valid[:, classes], strict=True):
        each, support = np.array(list(map(dice, t, g, v))), (t & v).sum(1)
        weighted = np.nansum(each * support) / support.sum() if support.any() else np.nanmean(each)
        values.append({None: each, "macro": np.nanmean(each), "micro": dice(t, g, v), "weighted": weighted}[average])
    return np.nanmean(values, 0)


@pytest.mark.slow
@settings(max_examples=40)
@given(
    seed=seeds,
    layout=st.sampled_from(["multi-class", "classes last", "one-hot", "multi-label"]),
    size=st.sampled_from([(3, 5), (6, 5), (4, 33), (300, 2)]),
    average=st.sampled_from(["macro", "micro", "weighted", None]),
    empty=st.sampled_from(["skip", "skip_target", 0, 1]),
    first=st.sampled_from([0, 1]),
    ignore=st.sampled_from([None, 999]),
)
def test_the_mean_over_images(seed, layout, size, average, empty, first, ignore):
    torch.manual_seed(seed)
    c = size[0]
    pred, y = images(7, *size)
    valid = torch.rand(y.shape) < (0.8 if ignore else 2)
    valid[0] = not ignore
    truth, guess = (torch.eye(c)[t].movedim(-1, 1).bool() for t in (y, pred.argmax(1)))
    guess = pred >= 0 if layout == "multi-label" else guess
    arrays = [t.flatten(2).numpy() for t in (truth, guess, valid[:, None].expand_as(truth))]
    target = (
        truth.long().masked_fill(~valid[:, None], 999)
        if layout in ("one-hot", "multi-label")
        else y.masked_fill(~valid, 999)
    )
    options = {"task": "multi-class" if layout == "one-hot" else None, "axis": -1 if layout == "classes last" else 1}
    classes = range(first, c) if first else None
    metric = dm.StreamDice(average, ignore_index=ignore, per_item=True, empty=empty, classes=classes, **options)
    fed(metric, pred.movedim(1, options["axis"]), target)
    assert_same([metric.value], [by_sets(*arrays, average, empty, slice(first, c))], rtol=1e-12)
    assert_same(metric.per_class()[metric.name], by_sets(*arrays, None, empty, slice(first, c)), rtol=1e-12)
    assert metric.per_class().support.tolist() == (arrays[0] & arrays[2]).sum((0, 2))[first:].tolist()


@pytest.mark.slow
@pytest.mark.parametrize(("side", "empty"), [(5, 0), (5, 1), (600, 1)])
def test_binary_masks_small_and_larger_than_a_block(side, empty):
    torch.manual_seed(0)
    pred, y = images(3, 2, side)
    pairs = [(t.flatten(), p.flatten()) for t, p in zip(y, pred.argmax(1), strict=True)]
    want = np.mean([(t & p).sum() / (t | p).sum() if (t | p).any() else empty for t, p in pairs])
    for scores in (pred, pred[:, 1] - pred[:, 0]):
        metric = dm.StreamJaccard("binary", task="binary", per_item=True, empty=empty)
        assert fed(metric, scores, y, 1).value == pytest.approx(want)


@pytest.mark.parametrize("background", [True, False])
def test_the_table_of_torchmetrics_conventions(background):
    torch.manual_seed(0)
    pred, y = images(12, 4, 6)
    theirs = {"num_classes": 4, "include_background": background, "input_format": "index"}
    ours = {"per_item": True, "classes": None if background else range(1, 4)}
    for average in ("macro", "micro", "weighted", None):
        want = DiceScore(average=average, **theirs)(pred.argmax(1), y)
        assert_same([fed(dm.StreamDice(average, **ours), pred, y).value], [want])
    jaccard = fed(dm.StreamJaccard(None, name="iou", **ours), pred, y)
    assert_same(jaccard.value, MeanIoU(per_class=True, **theirs)(pred.argmax(1), y))
    table = jaccard.per_class()
    assert_same([np.average(table.iou, weights=table.n_items)], [MeanIoU(**theirs)(pred.argmax(1), y)])


def test_beside_the_pooled_metrics():
    torch.manual_seed(0)
    pred, y = images(6, 3, 5)
    f1, each, pooled = fed([dm.StreamF1(), dm.StreamDice(per_item=True), dm.StreamDice()], pred, y)
    assert pooled.value == pytest.approx(skm.f1_score(y.flatten(), pred.argmax(1).flatten(), average="macro"))
    assert pooled.counts is f1.counts and each.value != pooled.value and each.name == "dice_per_item"


def test_bad_arguments():
    for options in ({"empty": 1}, {"per_item": True, "empty": "one"}, {"per_item": True, "empty": 2}):
        with pytest.raises(ValueError, match="empty"):
            dm.StreamDice(**options)
    with pytest.raises(ValueError, match="samples"):
        dm.StreamDice("samples", per_item=True)
    for options, cause in (({"average": "binary"}, "two classes"), ({"axis": 0}, "items on axis 0")):
        with pytest.raises(ValueError, match=cause):
            fed(dm.StreamDice(per_item=True, **options), torch.randn(3, 3), torch.zeros(3), 1)
