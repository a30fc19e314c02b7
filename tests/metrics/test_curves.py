"""The streaming curves against scikit-learn, with the scores kept and with the scores binned."""

import copy
import math
import pickle
import re
import sys
from types import SimpleNamespace
from unittest import mock

import fastai.metrics as fm
import numpy as np
import pytest
import torch
from fastai.data.load import DataLoader
from feeding import CURVES, FLOATS, PassOn, fed, rows, seeds, validated
from gpus import GPU, no_host_reads
from harness import counted_collectives, distributed, run_ranks
from hypothesis import given, settings
from hypothesis import strategies as st
from learners import caught_warnings, make_learner
from operations import Operations
from scipy.special import logsumexp
from sklearn import metrics as skm
from torch._subclasses.fake_tensor import FakeTensorMode

from fastai_distmetrics import all as dm
from fastai_distmetrics.metrics import bins
from fastai_distmetrics.metrics.curve_state import Scale, log_odds
from fastai_distmetrics.profiling import probes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


def scores_of(kind, n, labels=2):
    y = torch.rand(n, labels) < (0.002 if kind == "rare" else 0.3)
    y[0], y[1] = True, False
    raw = torch.randn(n, labels) + 1.5 * y - 1
    zeros = raw.round() * (torch.rand(n, labels) < 0.5)
    wild = raw * 10.0 ** torch.randint(-12, 12, raw.shape) / (torch.rand(n, labels) > 0.05)
    return {
        "saturated": 25 * raw,
        "narrow": 5 + raw / 1000,
        "tied": zeros,
        "tenths": raw.round(decimals=1),
        "wild": wild,
    }.get(kind, raw), y


def exact(score, y, pred, **options):
    return score(y.numpy(), pred.double().clamp(-1e300, 1e300).numpy(), **options)


def binned(cls, pred, y, *args, vocab=None, **options):
    """A metric that was fed `pred` and `y`, and then enough ignored rows to make it bin them."""
    metric = fed(cls(*args, ignore_index=-7, **options), pred, y.to(torch.int16), min(3, len(y)), vocab)
    while metric._histogram is None:
        n = max(1, 2**17 // pred[0, :1].numel())
        fed(metric, pred[:1].expand(n, *pred.shape[1:]), torch.full((n, *y.shape[1:]), -7, dtype=torch.int8), 1)
    return metric


def kept(cls, pred, y, *args, vocab=None, **options):
    metric = fed(cls(*args, **options), pred, y, vocab=vocab)
    assert metric._histogram is None
    return metric


def class_scores(n, classes, scale=1):
    y = torch.randint(classes, (n,))
    return scale * (torch.randn(n, classes) + torch.eye(classes)[y]) + 5 * torch.randn(n, 1), y


def true_odds(pred):
    x = rows(pred)
    return np.stack([x[:, c] - logsumexp(np.delete(x, c, 1), 1) for c in range(x.shape[1])], 1)


def report(metric):
    """All that a user can read, as plain values."""
    frames = metric.per_class(), metric.roc_curve(1), metric.pr_curve(0), metric.best_threshold()
    return metric.value, metric.error_bound, [frame.to_numpy().tobytes() for frame in frames]


KINDS = ["ordinary", "rare", "saturated", "narrow", "tied", "tenths", "wild"]


@pytest.mark.slow
@settings(max_examples=40)
@given(
    seed=seeds,
    kind=st.sampled_from(KINDS),
    n=st.sampled_from([3, 40, 3000]),
    dtype=st.sampled_from(FLOATS),
    average=st.sampled_from(["macro", "micro", "weighted", None]),
)
def test_kept_scores_give_scikit_learns_value(seed, kind, n, dtype, average):
    torch.manual_seed(seed)
    pred, y = scores_of(kind, n)
    pred = pred.to(dtype)
    for cls, score in CURVES.items():
        metric = kept(cls, pred, y, average)
        assert metric.value == pytest.approx(exact(score, y, pred, average=average), abs=1e-12)
        assert np.all(metric.error_bound == 0) and not metric.per_class().error_bound.any()


@pytest.mark.slow
@settings(max_examples=40)
@given(
    seed=seeds,
    kind=st.sampled_from(KINDS),
    n=st.sampled_from([3, 40, 5000]),
    max_mib=st.sampled_from([256, 0.1, 0.001]),
    center=st.sampled_from([0, 0, 5.0]),
    average=st.sampled_from(["macro", "micro", "weighted", None]),
)
def test_scikit_learns_value_lies_inside_the_bound(seed, kind, n, max_mib, center, average):
    torch.manual_seed(seed)
    pred, y = scores_of(kind, n)
    cls, score = list(CURVES.items())[seed % 2]
    metric = binned(cls, pred, y, average, max_mib=max_mib, center=center, tolerance=1)
    assert np.all(np.abs(metric.value - exact(score, y, pred, average=average)) <= metric.error_bound + 1e-12)
    assert metric._histogram.nbytes + metric.rounded.nbytes + metric.faults.nbytes <= max_mib * 2**20


@pytest.mark.parametrize("n", [0, 5])
@pytest.mark.parametrize("multi_class", [False, True])
def test_no_rows_or_no_positives(multi_class, n):
    pred, y = torch.randn(n, 3), torch.full((n,), 9) if multi_class else torch.zeros(n, 3)
    for average in ("macro", "micro"):
        auc, ap = fed([cls(average, ignore_index=9) for cls in CURVES], pred, y, 1)
        assert math.isnan(auc.value) and ap.value == 0 and not ap.per_class().support.any()
    assert len(auc.roc_curve(0)) == 1 + len(ap.pr_curve(0)) == 1 + n * (not multi_class)
    assert len(ap.best_threshold()) == len(ap.plot().axes[0].lines) == 3


@pytest.mark.slow
def test_10_000_labels_are_exact_for_1024_rows():
    torch.manual_seed(0)
    pred, y = (t.repeat(1, 500) for t in scores_of("ordinary", 1024, labels=20))
    values = kept(dm.StreamAveragePrecision, pred, y, None).value.reshape(500, 20)
    np.testing.assert_allclose(values[-1], exact(skm.average_precision_score, y[:, :20], pred[:, :20], average=None))
    assert (values == values[0]).all()


@pytest.mark.parametrize(("multi_class", "n"), [(False, 204), (True, 192)])
def test_the_scores_are_kept_until_they_outgrow_the_histogram(multi_class, n):
    """Three labels of 64 bins take 3,072 bytes. A row takes 12 bytes, and 3 or 4 for its labels."""
    torch.manual_seed(0)
    pred, y = class_scores(n + 1, 3) if multi_class else scores_of("ordinary", n + 1, 3)
    metric = kept(dm.StreamRocAuc, pred[:n], y[:n], max_mib=0.005)
    assert metric.error_bound == 0 < fed(metric, pred[n:], y[n:], 1).error_bound
    assert metric._histogram.nbytes == 3072 and metric._histogram.sum() == pred.numel()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ordinary", "rare", "saturated"])
def test_accuracy_with_no_warning(kind):
    torch.manual_seed(0)
    pred, y = scores_of(kind, 220_000, labels=1)
    for (cls, score), limit in zip(CURVES.items(), (1e-5, 1e-3), strict=True):
        with caught_warnings() as said:
            metric = fed(cls(), pred, y)
            assert metric.value == pytest.approx(exact(score, y, pred), abs=limit)
        assert metric._histogram is not None and not said


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ordinary", "tied", "wild"])
@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_half_precision_is_binned_without_loss(kind, dtype):
    torch.manual_seed(0)
    pred, y = scores_of(kind, 5000)
    pred = pred.to(dtype)
    assert kind != "tied" or pred[pred == 0].signbit().any()
    for cls, score in CURVES.items():
        for given_as in (pred, pred.float())[: 1 if kind == "wild" else 2]:  # mixed precision hands over float32
            metric = binned(cls, given_as, y)
            assert metric.value == pytest.approx(exact(score, y, pred), abs=1e-7) and metric.error_bound < 1e-7


@pytest.mark.parametrize("multi_class", [False, True])
def test_a_narrow_range_that_cannot_be_counted_again_has_no_value(multi_class):
    torch.manual_seed(0)
    pred, y = scores_of("narrow", 20_000)
    if multi_class:  # every class has a probability very near to a fifth
        y = torch.randint(5, (20_000,))
        pred = (torch.randn(20_000, 5, dtype=torch.float64) + torch.eye(5)[y]) / 1000
    with caught_warnings() as said:
        metric = binned(dm.StreamRocAuc, pred, y)
        assert math.isnan(metric.value) and math.isnan(metric.value)
    (text,) = said
    center = float(re.search(r"has no value.*center=(-?[\d.]+)", text)[1])
    assert center == pytest.approx(math.log(1 / 4) if multi_class else 5, abs=0.01)
    assert binned(dm.StreamRocAuc, pred, y, center=center).error_bound < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(("classes", "scale"), [(2, 1), (5, 1), (5, 60), (3, 2000)])
def test_multi_class_curves_rank_by_softmax(classes, scale):
    torch.manual_seed(0)
    pred, y = class_scores(10_000, classes, scale)
    marks, odds = np.eye(classes)[y], true_odds(pred)
    for cls, score in CURVES.items():
        want = score(marks, odds) if classes > 2 else score(y, odds[:, 1])
        metric = binned(cls, pred, y)
        assert abs(metric.value - want) <= metric.error_bound < 1e-3
        assert kept(cls, pred, y).value == pytest.approx(want, abs=1e-12)
    assert kept(cls, pred, y, "micro").value == pytest.approx(score(marks, odds, average="micro"), abs=1e-12)
    if scale == 1:
        theirs = fm.RocAucBinary() if classes == 2 else fm.RocAuc()
        theirs.reset()
        theirs.accumulate(SimpleNamespace(pred=pred, y=y, to_detach=lambda t: t))
        assert fed(dm.StreamRocAuc(), pred, y).value == pytest.approx(theirs.value, abs=1e-6)


def test_many_classes_with_few_rows_each_and_names_from_the_vocab():
    """Some rows are equal, and some differ by less than float32 can tell after the softmax."""
    torch.manual_seed(0)
    pred, y = class_scores(400, 30)
    pred[:50], pred[50:100], pred[100, y[100]], pred[101, y[101]] = pred[-50:], pred[-100:-50], math.inf, -math.inf
    pred = pred.double()
    pred[50:100] += 1e-9 * torch.randn(50, 30)
    metric = kept(dm.StreamRocAuc, pred, y, None, vocab=[f"c{i}" for i in range(30)])
    want = skm.roc_auc_score(np.eye(30)[y], true_odds(pred).clip(-1e300, 1e300), average=None)
    assert (
        metric.value == pytest.approx(want, abs=1e-12) and metric.per_class().loc["c7", metric.name] == metric.value[7]
    )


@pytest.mark.parametrize("dtype", FLOATS[2:])
@pytest.mark.parametrize("classes", [3, 21, 300])
def test_the_softmax_is_right_and_has_the_same_bits_in_any_position(classes, dtype):
    torch.manual_seed(0)
    items = torch.randn(classes, 40, dtype=dtype) * torch.tensor([1e-3, 1, 30, 3000]).repeat(10)
    items[:, 0], items[:2, 1], items[1:, 2], items[0, 3], items[1, 4] = 0, 99, -math.inf, math.inf, -math.inf
    scale = Scale(True, classes)
    scores = scale.scores(items[None])[0]
    want = log_odds(items[None].double())[0]
    np.testing.assert_allclose(scale.logit(scores.double().numpy()), want, rtol=100 * torch.finfo(dtype).eps, atol=1e-5)
    for n, m in [(1, 1), (9, 1), (1, 7), (3, 67), (1, 1031)]:
        chosen = torch.randint(40, (n, m))
        for batch in (items[:, chosen].transpose(0, 1), items.T[chosen].mT):
            assert torch.equal(scale.scores(batch, 33 * classes), scores[:, chosen].transpose(0, 1))


@pytest.mark.parametrize("max_mib", [256, 0.1])
@pytest.mark.parametrize("multi_class", [False, True])
def test_batches_and_their_order_change_no_bit(multi_class, max_mib):
    """With many equal rows, which must stay ties."""
    torch.manual_seed(0)
    pred, y = class_scores(7001, 3) if multi_class else scores_of("ordinary", 7001, 3)
    pred, order = pred[torch.randint(500, (len(pred),))], torch.randperm(len(pred))
    want = fed(dm.StreamAveragePrecision(max_mib=max_mib, tolerance=1), pred, y, 1)
    assert (want.error_bound == 0) == (max_mib == 256)
    for n_batches in (3, 350):
        assert report(
            fed(dm.StreamAveragePrecision(max_mib=max_mib, tolerance=1), pred[order], y[order], n_batches)
        ) == report(want)


@pytest.mark.parametrize("kind", ["tenths", "ordinary"])
def test_the_bound_of_fine_bins_does_not_depend_on_the_batches(kind):
    torch.manual_seed(0)
    pred, y = scores_of(kind, 220_000, labels=1)
    pred[::3] = 0  # true ties
    one, many = (fed(dm.StreamRocAuc(), pred, y, n_batches) for n_batches in (1, 300))
    assert (one.value, one.error_bound) == (many.value, many.error_bound) and one.error_bound > 0


def test_a_buffer_that_is_used_again_and_batches_of_changing_length():
    torch.manual_seed(0)
    batches = [(torch.randn(2, length, 4), torch.randint(-1, 4, (2, length))) for length in (5, 9, 5, 600, 1, 7)]
    flat, y = (torch.cat([t.flatten(0, 1) for t in part]) for part in zip(*batches, strict=True))
    want = skm.roc_auc_score(np.eye(4)[y[y >= 0]], true_odds(flat[y >= 0]))
    metric = dm.StreamRocAuc(axis=-1, ignore_index=-1)
    for batch in batches:
        fed(metric, *batch, 1)
        for tensor in batch:
            tensor.zero_()
    assert metric.value == pytest.approx(want, abs=1e-12)


def test_task_inputs_and_several_ignored_labels():
    torch.manual_seed(0)
    pred, y = class_scores(90, 3)
    want, marks = skm.roc_auc_score(np.eye(3)[y], true_odds(pred)), torch.eye(3)[y]
    assert fed(dm.StreamRocAuc(task="multi-class"), pred, marks).value == pytest.approx(want)
    assert fed(dm.StreamRocAuc(inputs=lambda pred, y: (-pred, y)), -pred, y).value == pytest.approx(want)
    void = torch.cat([y, torch.tensor([7, 8, 8])])
    assert fed(dm.StreamRocAuc(ignore_index=[7, 8]), pred[torch.arange(93) % 90], void).value == pytest.approx(want)
    for mode in (kept, binned):
        with pytest.warns(UserWarning, match="Pass logits=False"):
            assert math.isnan(mode(dm.StreamRocAuc, pred.softmax(1), y).value)


@pytest.mark.parametrize("mode", [kept, binned])
def test_a_fault_in_a_later_batch_is_counted_once(mode):
    pred, y = torch.zeros(9, 2), torch.ones(9, 2)
    pred[7, 0] = math.nan
    with pytest.warns(UserWarning, match="because 1 score"):
        assert math.isnan(mode(dm.StreamRocAuc, pred, y).value)
    y[8, 1] = 2
    with pytest.raises(ValueError, match=r"1 label\(s\) are out of range"):
        mode(dm.StreamRocAuc, pred, y).pr_curve(0)


@pytest.mark.parametrize("mode", [kept, binned])
def test_probabilities_and_absent_labels(mode):
    torch.manual_seed(0)
    pred, y = scores_of("ordinary", 20_000, labels=3)
    y[:, 2], pred[:2, 0] = False, torch.tensor([99, -999])
    with caught_warnings() as said:
        auc, ap = (mode(cls, pred.sigmoid(), y, logits=False).value for cls in CURVES)
    assert auc == pytest.approx(exact(skm.roc_auc_score, y[:, :2], pred[:, :2]), abs=1e-5)
    assert ap == pytest.approx(exact(skm.average_precision_score, y, pred), abs=1e-3)
    assert not said


@pytest.mark.parametrize("logits", [True, False])
def test_kept_scores_give_scikit_learns_curve(logits):
    torch.manual_seed(0)
    pred, y = scores_of("tenths", 500, labels=1)
    probs = pred.sigmoid().flatten().double().numpy()
    metric = kept(dm.StreamRocAuc, pred if logits else pred.sigmoid(), y, logits=logits)
    fpr, tpr, threshold = skm.roc_curve(y, probs, drop_intermediate=False)
    np.testing.assert_allclose(metric.roc_curve().iloc[:, :3], np.c_[fpr, tpr, np.minimum(threshold, 1)], 1e-6)
    assert list(metric.plot().axes[0].lines[0].get_ydata()) == list(tpr)
    if not logits:
        curve = metric.pr_curve()
        assert list(curve.recall) == [(probs[y.flatten()] >= cut).mean() for cut in curve.threshold]


@pytest.mark.parametrize("mode", [kept, binned])
def test_the_thresholds_of_a_class_are_softmax_probabilities(mode):
    torch.manual_seed(0)
    pred, y = class_scores(300, 4, scale=3)
    curve, probs = mode(dm.StreamRocAuc, pred.double(), y).pr_curve(2), pred.double().softmax(1)[:, 2].numpy()
    yes = probs >= curve.threshold.to_numpy()[:, None]
    np.testing.assert_allclose(curve.precision, (yes & (y == 2).numpy()).sum(1) / yes.sum(1))


@pytest.mark.parametrize(("mode", "max_mib"), [(kept, 256), (binned, 256), (binned, 0.1)])
def test_each_point_of_a_curve_is_true_of_its_threshold(mode, max_mib):
    torch.manual_seed(0)
    pred, y = scores_of("ordinary", 3000)
    pred[:50] = torch.tensor([0.0, -0.0, 1 + 2**-11, 1 + 3 * 2**-11, -1 - 2**-11]).repeat(10)[:, None]  # halfway
    metric = mode(dm.StreamAveragePrecision, pred, y, max_mib=max_mib, vocab=["cat", "$dog^$"])
    pr, roc, truth = metric.pr_curve("$dog^$"), metric.roc_curve(1), y[:, 1].numpy()
    yes = pred[:, 1].double().numpy() >= pr.logit.to_numpy()[:, None]
    np.testing.assert_allclose(pr.precision, (yes & truth).sum(1) / yes.sum(1))
    np.testing.assert_allclose(roc.fpr[1:], (yes & ~truth).sum(1) / (~truth).sum())
    best = metric.best_threshold().loc["$dog^$"]
    precision, recall, _ = skm.precision_recall_curve(truth, pred[:, 1])
    assert best.f1 == pytest.approx(np.nanmax(2 * precision * recall / (precision + recall)), abs=2e-3)
    assert fed(dm.StreamF1(None, thresh=best.threshold), pred, y).value[1] == pytest.approx(best.f1)
    (ax,) = metric.plot().axes
    ax.figure.savefig("curves.png")
    assert list(ax.lines[1].get_xdata()[1:]) == list(pr.recall)


def plain_binning():
    """As on an accelerator."""

    def add(histogram, faults, scores, target, ignore_index, piece):
        histogram._add_plain(faults, scores, target, ignore_index)

    return mock.patch.object(bins.Histogram, "add", add)


@settings(max_examples=25)
@given(
    seed=seeds,
    shape=st.sampled_from([(7, 3, 1), (7, 40, 1), (2, 3, 300), (2, 260, 9)]),
    dtype=st.sampled_from(FLOATS),
    special=st.sampled_from([0.0, -0.0, math.inf, -math.inf, math.nan, 7e4]),
    ignore=st.sampled_from([None, 1]),
)
def test_the_fast_paths_equal_the_plain_ones(seed, shape, dtype, special, ignore):
    torch.manual_seed(seed)
    pred = torch.randn(shape).round(decimals=1).masked_fill(torch.rand(shape) < 0.2, special).to(dtype)

    def make(y):
        metric = fed(dm.StreamRocAuc(axis=1, ignore_index=ignore, max_mib=4), pred, y)
        metric._rows.nbytes += 2**22  # as if they had outgrown the histogram
        return fed(metric, pred, y)

    for y in (torch.randint(shape[1], (shape[0], shape[2])), torch.randint(2, shape)):
        fast = make(y)
        with plain_binning():
            plain = make(y)
        assert torch.equal(fast._histogram, plain._histogram) and torch.equal(fast.faults, plain.faults)


@pytest.mark.parametrize(("ignore", "n_pieces"), [(None, 1), (None, 3), (2, 3)])
@pytest.mark.parametrize(
    ("shape", "bits", "has_indices"),
    [
        ((1, 2, 5000), 16, False),
        ((3001, 4, 1), 6, False),
        ((3, 4, 1), 6, False),
        ((99, 128, 1), 4, False),
        ((2, 129, 3), 4, False),
        ((2, 300, 9), 4, True),
        ((3, 2, 2**16), 16, False),  # these two are counted label by label
        ((3, 3, 2**16), 6, True),
    ],
)
def test_the_fast_histogram_of_large_and_small_blocks(shape, bits, has_indices, ignore, n_pieces):
    torch.manual_seed(0)
    scores, y = 3 * torch.randn(shape), torch.randint(2 if ignore is None else 3, shape)
    y = torch.randint(shape[1], (shape[0], 1, shape[2])) if has_indices else y
    counts = torch.ones(2, shape[1], 2, 2**bits, dtype=torch.int64)  # as if earlier blocks had been counted
    rounded, binning = torch.full((2**bits,), int(bits < 16)), bins.Binning(torch.float16, bits, 0.0)
    fast, plain = (bins.Histogram(each, rounded, binning) for each in counts)
    faults, piece = torch.zeros(2, 2, dtype=torch.int64), scores.numel() // n_pieces
    with mock.patch.object(bins.Histogram, "_add_plain", side_effect=AssertionError):
        fast.add(faults[0], scores, y, ignore, piece)
    plain._add_plain(faults[1], scores, y, ignore)
    assert torch.equal(*counts) and (fast.counts - 1).sum() == (y != (ignore or -1)).expand(shape).sum()
    scores[-1, -1, -1], y[-1, -1, -1] = math.nan, 0  # its piece takes the plain way, after the others
    fast.add(faults[0], scores, y, ignore, piece)
    plain._add_plain(faults[1], scores, y, ignore)
    assert torch.equal(*counts) and faults.tolist() == [[0, 1]] * 2


def test_an_accelerator_gives_the_scores_of_the_cpu():
    torch.manual_seed(0)
    pred = 40 * torch.randn(50, 7, 3)
    scale = Scale(True, 7)
    with mock.patch.object(torch.Tensor, "is_cpu", False):
        theirs = scale.scores(pred)
    torch.testing.assert_close(theirs, scale.scores(pred))


def on_meta(metric, shape, multi_class, dtype=torch.float32):
    """The operations of a batch that is not the first. The meta device has no data, so a wait for it raises."""
    pred = torch.empty(shape, device="meta", dtype=dtype)
    y = torch.empty(shape[:1] + shape[2:] if multi_class else shape, device="meta", dtype=torch.int64)
    fed(metric, pred, y, 1)
    with Operations() as operations:
        fed(metric, pred, y, 1)
    return operations, pred.nbytes


def test_few_operations_on_an_accelerator():
    assert 0 < on_meta(dm.StreamRocAuc(), (4, 4, 512, 512), False)[0].count <= 60
    assert 0 < on_meta(dm.StreamRocAuc(), (8, 21, 256, 256), True)[0].count <= 150
    assert on_meta(dm.StreamRocAuc(), (64, 10), True)[0].count == 2  # a copy of each tensor


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
@pytest.mark.parametrize(
    ("shape", "multi_class", "options"),
    [
        ((2, 4, 1024, 1024), False, {"center": 1.0, "ignore_index": 255}),
        ((2, 4, 1024, 1024), False, {"logits": False, "center": 1.0}),
        ((1, 2, 256, 256, 128), True, {"center": 1.0}),
        ((1, 3, 256, 256, 64), True, {"ignore_index": [7, 8]}),
        ((256, 40_000), True, {}),
    ],
)
def test_temporaries_on_an_accelerator_stay_under_256_mib_or_the_predictions(shape, multi_class, options, dtype):
    operations, size = on_meta(dm.StreamRocAuc(**options), shape, multi_class, dtype)
    assert 0 < operations.peak <= max(2**28, size)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="torch 2.6 can neither retype nor slice a fake CUDA tensor")
@pytest.mark.parametrize("multi_class", [False, True])
def test_the_state_stays_on_the_second_gpu_from_kept_to_binned(multi_class):
    """Fake tensors refuse to mix devices."""
    metric = dm.StreamRocAuc(max_mib=0.01, ignore_index=255)
    with FakeTensorMode():
        pred = torch.empty(64, 3, device="cuda:1")
        y = torch.empty(64 if multi_class else pred.shape, dtype=torch.int64, device="cuda:1")
        sizes = []
        for _ in range(8):
            metric.accumulate(SimpleNamespace(pred=pred, y=y))
            sizes.append(0 if metric._histogram is None else metric._histogram.numel())
    assert sizes == [0] * 6 + [768] * 2 and metric._histogram.device == metric.faults.device == pred.device


@pytest.mark.parametrize("max_mib", [256, 0.01])
def test_curves_of_one_learner_share_their_state_and_export_none_of_it(max_mib):
    torch.manual_seed(0)
    pred, y = class_scores(1000, 3)
    metrics = [cls(max_mib=max_mib, tolerance=1) for cls in CURVES]
    values = validated(metrics, list(zip(pred.split(100), y.split(100), strict=True)))
    assert values == [fed(cls(max_mib=max_mib, tolerance=1), pred, y).value for cls in CURVES]
    assert metrics[0]._rows is metrics[1]._rows and metrics[0]._histogram is metrics[1]._histogram
    assert len(pickle.dumps(metrics)) < 2000 and [metric.value for metric in copy.deepcopy(metrics)] == values
    fed(metrics[0].reset() or metrics[0], -pred, y)
    assert metrics[1].value == values[1] and metrics[0].value < 0.5


@pytest.mark.slow
def test_ranks_give_the_bits_of_one_process_whichever_of_them_have_binned():
    """40 classes of 1,024 bins, which are summed in transit, have room for 3,996 rows."""
    splits = {
        "none, and all rows fit": [900, 900, 900],
        "none, but the rows are too many together": [2100, 2100],
        "the first": [4000, 10],
        "the second, and a third rank has no batch": [10, 4000],
        "all": [4000] * 3,
    }

    def run(rank):
        results = {}
        for name, sizes in splits.items():
            torch.manual_seed(0)
            pred, y = class_scores(sum(sizes), 40)
            batches = list(zip(pred.split(sizes), y.split(sizes), strict=True))
            metrics = [cls(max_mib=0.7, tolerance=1) for cls in CURVES] + [
                dm.StreamRocAuc(max_mib=0.7, tolerance=1, name="local")
            ]
            learn = make_learner(pred, y, PassOn(), lambda pred, y: torch.zeros(()), 4, 4, metrics=metrics)
            learn.add_cb(dm.GatherMetrics(local="local"))
            learn.dls.valid = DataLoader(batches, bs=None, device="cpu")
            with distributed(learn), counted_collectives() as calls:
                learn.validate()
            results[name] = [report(metric) for metric in metrics[:2]], metrics[2].value, calls.count("all_reduce")
        return results

    alone, ranks = run(0), run_ranks(3, run)
    for name, (want, whole, _) in alone.items():
        assert [rank[name][0] for rank in ranks] == [want] * 3, name
        assert (want[0][1] == 0) == (name == "none, and all rows fit")
        assert whole not in [rank[name][1] for rank in ranks]
    assert ranks[0]["all"][2] == 1


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs the kernel's high-water mark")
@pytest.mark.parametrize(
    ("shape", "multi_class"),
    [((4, 4, 512, 512), False), ((2**20, 4), False), ((4, 4, 512, 512), True), ((4, 21, 256, 256), True)],
)
def test_temporary_memory_is_under_the_predictions_and_one_state(shape, multi_class):
    def run(rank):
        pred = torch.randn(shape)
        y = pred.max(1)[1] if multi_class else (pred > 0).long()
        metric = binned(dm.StreamRocAuc, pred[:1, ..., :8], y[:1, ..., :8])
        metric.ignore_index = None
        window = probes.Window(probes.kernel_gauge())
        fed(metric, pred, y, 1)
        return window.close()["max_used"], (pred.nbytes + metric._histogram.nbytes) / 2**20

    ((used, budget),) = run_ranks(1, run)
    assert used < budget


@pytest.mark.cuda
@pytest.mark.parametrize("max_mib", [256, 0.1])
@pytest.mark.parametrize("device", [None, "cpu"])
def test_on_a_gpu(device, max_mib):
    pred = torch.randn(6, 4, 32, 32).round(decimals=1)
    for y in (torch.randint(4, (6, 32, 32)), torch.randint(2, pred.shape)):
        for cls in CURVES:
            on_gpu = pred.to(GPU), y.to(GPU)
            with no_host_reads(enforce=device is None):
                metric = fed(cls(device=device, max_mib=max_mib, tolerance=1), *on_gpu)
            assert metric.faults.device.type == (device or GPU)
            assert metric.value == pytest.approx(fed(cls(max_mib=max_mib, tolerance=1), pred, y).value, abs=1e-4)
