"""Each kind of metric gives the value of a plain validation, on all items, on groups and for any weights."""

import pickle
import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch
import torchmetrics
from fastai import metrics as fm
from fastai.callback.hook import hook_output
from fastai.learner import Metric, ValueMetric
from fastai.losses import BCEWithLogitsLossFlat, CrossEntropyLossFlat, DiceLoss, MSELossFlat
from harness import distributed, run_ranks
from learners import On, Trail, classifier
from reporting import assert_close, classes, given, kinds, no_loss, quick, report_on
from sklearn import metrics as skm
from torch import nn

from fastai_distmetrics import all as dm
from fastai_distmetrics.all import dist_report, read_report

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
AVERAGES = ("macro", "micro", "weighted")


class Hits(dm.MergeableMetric):
    states = {"hits": (0, "sum"), "seen": (0, "sum")}

    def accumulate(self, learn):
        self.hits += (learn.pred.argmax(1) == learn.y).sum().item()
        self.seen += learn.y.numel()

    @property
    def value(self):
        return self.hits / self.seen


def batch_dice(pred, y):
    guess = pred.argmax(1) == 1
    return 2 * (guess & (y == 1)).sum() / (guess.sum() + (y == 1).sum() + 1)


def curves(*averages):
    point = partial(dm.StreamOperatingPoint, "precision", recall=0.7)
    return [make(average=a) for make in (dm.StreamRocAuc, dm.StreamAveragePrecision, point) for a in averages]


def multi_class():
    pred, y = classes(45)
    y[::11] = 2
    sums = [dm.StreamF1(a) for a in AVERAGES] + [dm.StreamRecall(classes=["b"]), dm.StreamPrecision(ignore_index=0)]
    sums += [dm.StreamMCC(), dm.StreamKappa(weights="linear"), dm.StreamConfusion(), dm.StreamBalancedAccuracy()]
    sums += [dm.StreamBrier(), dm.StreamECE(), Hits()]
    theirs = [
        fm.F1Score(average="macro"),
        fm.RocAuc(),
        dm.TorchMetric(torchmetrics.F1Score("multiclass", num_classes=3)),
    ]
    means = [fm.accuracy, partial(fm.top_k_accuracy, k=2), lambda pred, y: pred.max(1)[0].mean()]
    ranked = [*curves(*AVERAGES), dm.StreamRocAuc(ignore_index=[0, 7])]
    loss = CrossEntropyLossFlat(weight=torch.tensor([1.0, 5.0, 0.3]))
    return pred.round(), y, loss, {"means": means, "sums": sums, "ranked": ranked, "replayed": [*theirs, batch_dice]}


def two_logits():
    sums = [dm.StreamF1("binary"), dm.StreamRecall("binary", thresh=0.8), dm.StreamDice()]
    metrics = {"sums": sums, "ranked": curves("binary", "macro"), "replayed": [fm.RocAucBinary()]}
    return *classes(45, 2), nn.CrossEntropyLoss(), metrics


def multi_label():
    pred, y = classes(45, 2, shape=(4,))
    sums = [dm.StreamF1(a, thresh=0.6) for a in (*AVERAGES, "samples")] + [dm.StreamMCC()]
    metrics = {"means": [fm.accuracy_multi], "sums": sums, "ranked": curves(*AVERAGES)}
    return pred[:, 1] - pred[:, 0], y.float(), BCEWithLogitsLossFlat(), metrics


def probabilities():
    pred, y = classes(45, 2)
    metrics = {"sums": [dm.StreamF1("binary", 0.3, logits=False)], "ranked": [dm.StreamRocAuc(logits=False)]}
    return pred.softmax(1)[:, 1].round(decimals=1), y.float(), nn.BCELoss(), metrics


def masks():
    pred, y = classes(45, shape=(4, 5))
    y[:, 0, :2] = torch.where(y[:, 0, :2] == 0, 255, y[:, 0, :2])
    sums = [dm.StreamDice(ignore_index=255), dm.StreamJaccard(ignore_index=255, per_item=True), fm.DiceMulti()]
    metrics = {"means": [fm.foreground_acc], "sums": sums, "binned": [dm.StreamRocAuc(ignore_index=255)]}
    metrics["replayed"] = [batch_dice]
    return pred, y, CrossEntropyLossFlat(axis=1, ignore_index=255), metrics


def depths():
    torch.manual_seed(0)
    y = 1e4 + torch.randn(45, 3, 2, dtype=torch.float64)
    pred = y + torch.randn(y.shape) / 2 + 0.2
    y[0], y[1:, 0, 0] = 0, 0
    makers = dm.StreamRMSE, dm.StreamR2, dm.StreamExplainedVariance, dm.StreamPearson
    metrics = {"means": [fm.mae], "moments": [make(ignore_index=0) for make in makers], "replayed": [fm.rmse]}
    return pred, y, MSELossFlat(), metrics


@pytest.mark.slow
@pytest.mark.parametrize("case", [multi_class, two_logits, multi_label, probabilities, masks, depths])
def test_values_equal_a_validation_of_the_same_items(case, tmp_path):
    pred, y, loss, by_kind = case()
    metrics = [metric for listed in by_kind.values() for metric in listed]

    def learner(rows):
        return given(pred[rows], y[rows], metrics, loss, vocab=["a", "b", "c"])

    report = dist_report(learner(slice(None)))
    assert list(kinds(report).values()) == ["means"] + [kind for kind, listed in by_kind.items() for _ in listed]
    assert_close(quick(report).value, learner(slice(None)).validate())

    group = np.arange(45) % 2
    summary = quick(report, by=group)
    for label in (0, 1):
        assert_close(summary.loc[label].value, learner(group == label).validate())

    weights = np.random.default_rng(0).integers(3, size=45)
    resampled = [
        statistic.values(weights[None] * 1.0)[0] for statistic in report._members[0].contents.statistics.values()
    ]
    assert_close(resampled, learner(np.arange(45).repeat(weights)).validate())

    report.save(tmp_path / "a.report")
    loaded = read_report(tmp_path / "a.report", metrics)
    assert quick(loaded, by=group).equals(summary) and loaded.items.equals(report.items)


def test_values_against_scikit_learn():
    pred, y = classes(200, 4)
    report = report_on(pred, y, [fm.accuracy, dm.StreamF1(), dm.StreamRocAuc(), dm.StreamMCC()])
    site = np.random.default_rng(0).choice(["x", "y", "z"], 200)
    summary = quick(report, by=site)
    for label in "xyz":
        truth, probs = y[site == label], pred[site == label].double().softmax(1)
        guess = probs.argmax(1)
        want = [
            skm.log_loss(truth, probs),
            skm.accuracy_score(truth, guess),
            skm.f1_score(truth, guess, average="macro"),
        ]
        want += [skm.roc_auc_score(truth, probs, multi_class="ovr"), skm.matthews_corrcoef(truth, guess)]
        assert_close(summary.loc[label].value, want)
        assert set(summary.loc[label].n) == {len(truth)}


def test_a_curve_that_has_binned_its_scores_is_exact_in_the_report():
    pred, y = classes(600, 2)
    report = report_on(pred, y, dm.StreamRocAuc("binary", max_mib=0.001, tolerance=1))
    assert kinds(report)["roc_auc_binary"] == "ranked"
    assert_close(quick(report).value.iloc[1], skm.roc_auc_score(y, pred[:, 1] - pred[:, 0]), 1e-12)


def test_a_loss_that_is_no_mean_is_replayed_and_still_has_a_column():
    pred, y = classes(20, shape=(3, 3))
    learn = given(pred, y, loss=DiceLoss())
    report = dist_report(learn)
    summary = quick(report)
    assert_close(summary.value, learn.validate())
    assert "share a batch" in summary.note["loss"] and kinds(report) == {"loss": "replayed"}
    assert_close(report.items.loss, learn.get_preds(with_loss=True)[2])


def test_a_function_that_is_a_mean_only_in_the_first_batches():
    pred, y = classes(24, 2)
    pred[:16], y[:16] = torch.tensor([9.0, 0.0]), 0
    report = dist_report(given(pred, y, batch_dice))
    assert kinds(report)["batch_dice"] == "replayed" and "batch_dice" not in report.items
    last = quick(report, by=np.arange(24) >= 16).value[True, "batch_dice"]
    assert_close(last, batch_dice(pred[16:], y[16:]))


@pytest.mark.parametrize("bs", [4, 64])
def test_what_reads_more_than_the_batch_has_its_value_only(bs):
    learn = classifier(bs=bs)
    hook = hook_output(learn.model[2])

    def with_activity(pred, y):
        return fm.accuracy(pred, y) + hook.stored.abs().mean()

    learn.metrics = [with_activity, Trail(), ValueMetric(lambda: 3.0, "three")]
    want = learn.validate()
    report = dist_report(learn)
    summary = quick(report)
    assert_close(summary.value, want)
    assert summary.low.iloc[1:].isna().all() and list(report.items)[-1] == "loss"
    assert "hook" in summary.note["with_activity"] and "'x'" in summary.note["trail"]
    assert "ValueMetric" in summary.note["three"]
    assert quick(report, by="target").value.drop("loss", level="metric").isna().all()


@pytest.mark.slow
def test_a_loss_that_a_callback_sets_is_found_for_each_item():
    pred, y = classes(21)
    want = nn.functional.cross_entropy(pred, y, reduction="none") + pred[:, 0]

    def set_loss(learn):
        learn.loss = nn.functional.cross_entropy(learn.pred, learn.y) + learn.x[:, 0].mean()

    def learner():
        return given(pred, y, fm.Perplexity(), no_loss).add_cb(On(after_loss=set_loss))

    def run(rank):
        with distributed(learner()) as learn:
            return dist_report(learn)

    for report in [dist_report(learner()), *run_ranks(2, run)]:
        assert_close(report.items.loss, want)
        assert_close(quick(report, np.arange(21) % 2).value[1], [want[1::2].mean(), want[1::2].mean().exp()])


@pytest.mark.parametrize("shape", [(), (3, 4)])
def test_an_items_loss_is_that_of_top_losses(shape):
    loss = CrossEntropyLossFlat(weight=torch.tensor([1.0, 1, 10]), axis=1 if shape else -1)
    learn = given(*classes(30, shape=shape), loss=loss)
    losses = learn.get_preds(with_loss=True)[2]
    report = dist_report(learn)
    assert_close(report.items.loss, losses)
    assert report.worst(5).index.tolist() == losses.topk(5).indices.tolist()


class TwoParts(nn.Module):
    def forward(self, pred, y):
        self.size = pred.abs().mean()
        return nn.functional.cross_entropy(pred, y) + self.size


def test_metrics_that_come_from_the_loss_have_groups_and_intervals(tmp_path):
    pred, y = classes(60)

    def learner(rows):
        return given(pred[rows], y[rows], [fm.Perplexity(), *fm.LossMetrics("size")], TwoParts())

    dist_report(learner(slice(None))).save(tmp_path / "a.report")
    odd = read_report(tmp_path / "a.report").summary(np.arange(60) % 2, n_resamples=99).loc[1]
    assert_close(odd.value, learner(slice(1, None, 2)).validate())
    assert ((odd.low < odd.value) & (odd.value < odd.high)).all()


# The metrics keep the scores of the small masks, and bin those of the large ones.
@pytest.mark.parametrize(("scores", "side"), [("spread", 16), ("bfloat16", 16), ("packed", 128), ("bfloat16", 128)])
def test_a_curve_of_pixels_is_within_its_tolerance_for_each_group(scores, side):
    torch.manual_seed(0)
    y = (torch.rand(20, 1, side, side) < torch.rand(20, 1, 1, 1) / 3).float()
    pred = torch.randn(y.shape) + 2 * y
    pred = {"spread": pred, "packed": pred / 500 - 9, "bfloat16": (pred + 9).bfloat16().float()}[scores]
    report = report_on(pred, y, [dm.StreamRocAuc(), dm.StreamAveragePrecision()], BCEWithLogitsLossFlat(), bs=3)
    assert list(kinds(report).values()) == ["means", "binned", "binned"]
    odd, flat = quick(report, np.arange(20) % 2).loc[1], (y[1::2].flatten(), pred[1::2].flatten())
    assert odd.value.tolist()[1:] == pytest.approx(
        [skm.roc_auc_score(*flat), skm.average_precision_score(*flat)], abs=1e-3
    )
    assert odd.low.notna().all()


def test_a_report_reads_the_predictions_as_the_validation_does():
    pred, y = classes(40, 2)
    probs, y = pred.softmax(1)[:, 1], y.float()
    report = dist_report(given(probs, y, [dm.StreamF1(), dm.StreamBrier()], nn.BCELoss()))
    odd = y[1::2], probs[1::2]
    assert_close(
        quick(report, np.arange(40) % 2).value[1][1:], [skm.f1_score(odd[0], odd[1] >= 0.5), skm.brier_score_loss(*odd)]
    )
    assert report.items.prediction.tolist() == (probs >= 0.5).tolist()
    doubtful = dist_report(given(probs, y, dm.StreamF1(), nn.MSELoss()))
    assert "prediction" not in doubtful.items and "cell empty" in quick(doubtful).note["f1"]


def test_an_output_that_belongs_to_the_whole_batch_is_not_shared_out():
    learn = given(*classes(20), loss=lambda pred, y: nn.functional.cross_entropy(pred[0], y) + pred[1])
    learn.model.forward = lambda x: (x, x.std())
    report = dist_report(learn)
    assert_close(quick(report).value, learn.validate())
    assert "do not add up" in quick(report).note["loss"]


def test_what_cannot_be_shared_out_or_replayed_says_why():
    class Batches(Hits):
        def accumulate(self, learn):
            super().accumulate(learn)
            self.seen += 1

    learn = given(*classes(20, shape=(3, 3)), [Batches(), fm.Perplexity()], DiceLoss())
    report = dist_report(learn)
    assert_close(quick(report).value, learn.validate())
    assert kinds(report)["batches"] == "replayed" and "not a mean over items" in quick(report).note["perplexity"]
    learn = given(*classes(20), lambda pred, y: pred[1], no_loss)
    learn.model.forward = lambda x: (x, x.std())
    assert "a row for each item" in quick(dist_report(learn)).note["<lambda>"]


def test_several_heads_and_a_value_for_each_class():
    pred, y = classes(30)
    head = partial(dm.StreamF1, inputs=lambda pred, y: (pred["logits"], y))
    learn = given(pred, y, [head(), head(None)], lambda pred, y: nn.functional.cross_entropy(pred["logits"], y))
    learn.model.forward = lambda x: {"logits": x, "other": (2 * x,)}
    summary = quick(dist_report(learn))
    assert list(summary.index) == ["loss", "f1", "f1_per_class[0]", "f1_per_class[1]", "f1_per_class[2]"]
    assert_close(summary.value.iloc[2:], skm.f1_score(y, pred.argmax(1), average=None))
    assert summary.low.notna().tolist() == [True, True, False, False, False]


def test_batches_that_are_padded_to_different_lengths_are_replayed():
    class Errors(Metric):
        def reset(self):
            self.errors = []

        def accumulate(self, learn):
            self.errors += ((learn.pred.argmax(1) != learn.y) & (learn.y >= 0)).sum(1).tolist()

        @property
        def value(self):
            return np.median(self.errors) + np.mean(self.errors)

    batches = [classes(4, shape=(length,), skill=0.5) for length in (7, 7, 4, 9)]
    errors = np.concatenate([(pred.argmax(1) != y).sum(1) for pred, y in batches])
    summary = quick(dist_report(given(*batches[0]), batches, Errors()), by=np.arange(16) % 2)
    assert_close(summary.value[1, "errors"], np.median(errors[1::2]) + errors[1::2].mean())


def test_a_metric_that_raises_on_a_group_has_no_value_there():
    pred, y = classes(30, 2)
    report = report_on(pred, y, lambda pred, y: pred[y == 1].max())
    assert_close(quick(report, by="target").value.xs("<lambda>", level="metric"), [np.nan, pred[y == 1].max()])


@pytest.mark.slow
def test_predictions_are_kept_only_within_the_budget():
    learn = given(*classes(32, 2, shape=(32, 32)), [batch_dice, dm.StreamDice()])
    summary = quick(dist_report(learn, max_mib=0.4))
    assert_close(summary.value, learn.validate())
    assert summary.low.isna().tolist() == [False, True, False] and "max_mib=1 " in summary.note["batch_dice"]
    assert quick(dist_report(learn, max_mib=1)).low.notna().all()


@pytest.mark.slow
def test_memory_grows_neither_with_pixels_nor_with_resamples():
    small, large = (report_on(*classes(16, shape=(side, side)), [dm.StreamDice(), fm.Dice()]) for side in (4, 64))
    assert len(pickle.dumps(large)) < 1.05 * len(pickle.dumps(small))
    report, peaks = report_on(*classes(3000, 2), dm.StreamRocAuc("binary"), no_loss, bs=3000), []
    for n_resamples in (100, 800):
        tracemalloc.start()
        report.summary(n_resamples=n_resamples)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


def test_a_nan_prediction_spoils_only_its_own_group():
    pred, y = classes(40)
    pred[3] = np.nan
    report = dist_report(given(pred, y, [dm.StreamF1(), dm.StreamRocAuc()]))
    summary = quick(report, by=np.arange(40) < 20)
    assert summary.value[True].isna().all() and summary.value[False].notna().all()
    assert report.worst(1).index.tolist() == [3]
