"""Each default answers scikit-learn's question, or is refused by name. A metric describes the kept model."""

import math
import pickle
from functools import partial

import fastai.metrics as fm
import numpy as np
import pytest
import torch
from fastai.callback.tracker import SaveModelCallback
from fastai.losses import BCELossFlat, BCEWithLogitsLossFlat, CrossEntropyLossFlat, LabelSmoothingCrossEntropy
from feeding import AVERAGED, CURVES, PassOn, fed, rows, validated
from harness import distributed, run_ranks
from learners import On, assert_same, caught_warnings, classifier, make_learner
from sklearn import metrics as skm
from torch import nn

from fastai_distmetrics import all as dm


def yes_or_no(*shape):
    torch.manual_seed(0)
    y = (torch.rand(shape) < 0.2).float()
    return torch.randn(shape) + 1.5 * y - 1, y


@pytest.mark.parametrize("n_scores", [1, 2])
def test_two_classes_score_class_1(n_scores):
    score, y = yes_or_no(300)
    batch = (score, y) if n_scores == 1 else (torch.stack([0 * score, score], 1), y.long())
    metrics = [make() for make in (*AVERAGED, *CURVES)]
    want = [of(y, score >= 0) for of in AVERAGED.values()] + [of(y, score) for of in CURVES.values()]
    assert_same(validated(metrics, [batch]), want)
    assert metrics[2].name == "f1"
    assert_same(validated([dm.StreamF1("macro")], [batch]), [skm.f1_score(y, score >= 0, average="macro")])


def test_an_empty_mask_has_fastais_dice():
    _, y = yes_or_no(4, 8, 8)
    nothing = torch.stack([torch.ones_like(y), -torch.ones_like(y)], 1)
    assert validated([dm.StreamDice(), dm.StreamDice(per_item=True), fm.Dice()], [(nothing, y.long())]) == [0, 0, 0]


def test_a_class_that_does_not_occur_is_left_out_of_a_multi_class_curve():
    torch.manual_seed(0)
    pred, y = torch.randn(60, 4), torch.randint(3, (60,))
    want = [score(np.eye(3)[y], pred.double().softmax(1)[:, :3]) for score in CURVES.values()]
    assert_same(validated([make() for make in CURVES], [(pred, y)]), want)


class Squashing(nn.BCELoss):
    def forward(self, pred, y):
        return super().forward(pred.sigmoid(), y)


@pytest.mark.parametrize(
    ("loss", "logits"),
    [
        (nn.BCELoss(), False),
        (BCELossFlat(), False),
        (partial(nn.functional.binary_cross_entropy), False),
        (nn.BCEWithLogitsLoss(), True),
        (BCEWithLogitsLossFlat(), True),
        (nn.MSELoss(), None),
        (Squashing(), None),
    ],
)
def test_the_loss_says_what_scores_between_0_and_1_are(loss, logits):
    score, y = yes_or_no(100)
    score = score.sigmoid()
    probs = score.sigmoid() if logits else score
    metrics = [dm.StreamF1(), dm.StreamBrier(), dm.StreamRocAuc(), dm.StreamF1(logits=False)]
    with caught_warnings() as said:
        values = validated(metrics, [(score, y)], loss)
    want = [math.nan] * 2 if logits is None else [skm.f1_score(y, probs >= 0.5), skm.brier_score_loss(y, probs)]
    assert_same(values, [*want, skm.roc_auc_score(y, score), skm.f1_score(y, score >= 0.5)])
    assert len(said) == 2 * (logits is None) and all("logits=" in text for text in said)
    if logits is None:
        with pytest.raises(ValueError, match="logits="):
            metrics[0].per_class()
        with pytest.raises(ValueError, match=r"no thresholds.*logits="):
            metrics[2].best_threshold()


def test_under_an_unknown_loss_a_value_is_given_wherever_it_is_certain():
    score, y = yes_or_no(30, 3)
    late = score.sigmoid()
    late[-1, -1] = -0.1
    with caught_warnings() as said:
        assert fed(dm.StreamF1(), late, y).value == pytest.approx(skm.f1_score(y, late >= 0, average="macro"))
        assert fed(dm.StreamRecall(), 0.5 + score.sigmoid() / 2, y).value == 1  # all are a yes either way
        assert fed(dm.StreamConfusion(), score.softmax(1), score.argmax(1)).value == 1
    assert not said


@pytest.mark.parametrize(
    ("loss", "shape", "axis"),
    [(nn.CrossEntropyLoss(), (30, 3), 1), (nn.functional.cross_entropy, (9, 3, 4), 1), (None, (9, 4, 3), 2)],
)
def test_one_hot_targets_under_a_cross_entropy_are_classes(loss, shape, axis):
    class OneHot(CrossEntropyLossFlat):
        def __call__(self, pred, y):
            return super().__call__(pred, y.argmax(-1))

    torch.manual_seed(0)
    pred = torch.randn(shape)
    y = torch.eye(3)[torch.randint(3, pred.select(axis, 0).shape)].movedim(-1, axis)
    want = skm.f1_score(rows(y, axis).argmax(1), rows(pred, axis).argmax(1), average="macro")
    assert_same(validated([dm.StreamF1()], [(pred, y)], loss or OneHot()), [want])


def test_small_true_logits_under_a_loss_with_an_activation():
    torch.manual_seed(0)
    pred, y = torch.rand(30, 3), torch.randint(3, (30,))
    want = skm.brier_score_loss(y, pred.double().softmax(1))
    assert_same(validated([dm.StreamBrier()], [(pred, y)], LabelSmoothingCrossEntropy()), [want])


@pytest.mark.parametrize("shape", [(6, 8, 9), (6, 32, 4, 4)])
def test_what_may_be_masks_is_labels_only_if_something_says_so(shape):
    pred, y = yes_or_no(*shape)
    with pytest.raises(ValueError, match="task='binary'"):
        fed(dm.StreamDice(), pred, y, vocab=["no", "yes"])
    as_labels = skm.f1_score(rows(y), rows(pred) >= 0, average="macro")
    for options, vocab in (({}, list(range(shape[1]))), ({"task": "multi-label"}, None), ({"axis": 1}, None)):
        assert fed(dm.StreamDice(**options), pred, y, vocab=vocab).value == pytest.approx(as_labels)
    assert fed(dm.StreamDice(task="binary"), 2 * y - 1, y).value == 1


def as_stored_by_0_3(metric, **attributes):
    twin = object.__new__(type(metric))
    twin.__setstate__({k: v for k, v in metric.__getstate__().items() if k != "_is_of_0_3"} | attributes)
    return pickle.loads(pickle.dumps(twin))


def test_a_stored_metric_keeps_its_meaning():
    pred, y = yes_or_no(6, 8, 9)
    old = as_stored_by_0_3(dm.StreamDice("macro", logits=True))
    assert fed(old, pred, y).value == pytest.approx(skm.f1_score(rows(y), rows(pred) >= 0, average="macro"))
    old, pred, y = as_stored_by_0_3(dm.StreamR2()), pred[0], pred[1] + torch.arange(9)
    assert fed(old, pred, y).value == pytest.approx(skm.r2_score(y.flatten(), pred.flatten()))
    y, guess = torch.tensor([0, 1, 3, 3, 0]), torch.tensor([0, 3, 1, 3, 1])
    old = as_stored_by_0_3(dm.StreamKappa(0.7, weights="linear"))
    assert fed(old, torch.eye(4)[guess], y).value == pytest.approx(skm.cohen_kappa_score(y, guess, weights="linear"))


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2])
def test_packed_scores_are_binned_where_each_label_has_them(size):
    pred, y = yes_or_no(300_000, 2)
    pred = pred / 400 + torch.tensor([-9.0, 4.0])

    def run(rank):
        seen = []
        metrics = [*(make() for make in CURVES), dm.StreamF1(), *dm.metric_columns(dm.StreamRocAuc(None), [1])]
        learn = make_learner(pred[:8], y[:8], PassOn(), BCEWithLogitsLossFlat(), 4, 4, metrics=metrics)
        learn.add_cb(On(before_validate=lambda learn: seen.append(1)))
        with distributed(learn), caught_warnings() as said:
            values = learn.validate(dl=list(zip(pred.split(25_000), y.split(25_000), strict=True)))
        assert not said and len(seen) == 1 and metrics[2].per_class().support.tolist() == y.sum(0).tolist()
        return list(values[1:]), metrics[0].threshold_for(recall=0.9).iloc[0]

    want = [*(score(y, pred) for score in CURVES.values()), skm.f1_score(y, pred >= 0, average="macro")]
    for values, point in run_ranks(size, run):
        assert values == pytest.approx([*want, skm.roc_auc_score(y[:, 1], pred[:, 1])], abs=1e-4)
        assert fed(dm.StreamRecall(thresh=point.threshold), pred[:, 0], y[:, 0]).value == point.recall


def all_that_they_show(learn):
    confusion, curve = learn.metrics
    return confusion.matrix().to_dict(), curve.best_threshold().to_dict(), curve.value


@pytest.mark.parametrize(
    ("restoring", "size"),
    [
        (partial(dm.DistSaveModel, comp=np.greater), 1),
        (partial(SaveModelCallback, comp=np.greater), 2),
        (partial(dm.DistEarlyStopping, comp=np.greater, patience=2, restore_best=True), 2),
    ],
)
@pytest.mark.slow
def test_after_the_best_model_is_restored_the_metrics_describe_it(restoring, size):
    def run(rank):
        last = []
        learn = classifier(metrics=[dm.StreamConfusion(), dm.StreamRocAuc()], cbs=restoring())
        with distributed(learn):
            learn.fit(4, 0.1, cbs=On(after_epoch=lambda learn: last.append(all_that_they_show(learn))))
            after_fit = all_that_they_show(learn)
            learn.validate()
        assert last[-1] != after_fit == all_that_they_show(learn)

    run_ranks(size, run)


def test_loading_other_weights_asks_for_a_validation():
    learn = classifier(metrics=[dm.StreamConfusion(), dm.StreamRocAuc()])
    learn.save("first")
    learn.fit(1)
    shown = all_that_they_show(learn)
    learn.save("trained")
    assert all_that_they_show(learn.load("trained")) == shown
    with pytest.raises(ValueError, match="other weights"):
        all_that_they_show(learn.load("first"))


def test_weights_that_no_validation_has_seen_ask_for_one():
    learn = classifier(metrics=[dm.StreamConfusion(), dm.StreamRocAuc()])
    learn.fit(1, cbs=On(after_fit=lambda learn: next(learn.model.parameters()).data.add_(1)))
    for read in (learn.metrics[0].matrix, learn.metrics[1].best_threshold, learn.metrics[1].plot):
        with pytest.raises(ValueError, match=r"run learn.validate\(\) again"):
            read()
    learn.validate()
    assert all_that_they_show(learn)[-1] == learn.validate()[-1]
