"""The streaming curves against scikit-learn."""

import math
import re
import sys
from types import SimpleNamespace
from unittest import mock

import fastai.metrics as fm
import numpy as np
import pytest
import torch
from feeding import CURVES, FLOATS, fed, seeds
from harness import run_ranks
from hypothesis import given, settings
from hypothesis import strategies as st
from learners import caught_warnings, classifier
from scipy.special import logsumexp
from sklearn import metrics as skm

from fastai_distmetrics import all as dm
from fastai_distmetrics.diagnostics import probes
from fastai_distmetrics.metrics import bins, curves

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


@settings(max_examples=60)
@given(
    seed=seeds,
    kind=st.sampled_from(["ordinary", "rare", "saturated", "narrow", "tied", "tenths", "wild"]),
    n=st.sampled_from([3, 40, 5000]),
    max_mib=st.sampled_from([256, 0.1, 0.001]),
    center=st.sampled_from([0, 0, 5.0]),
    average=st.sampled_from(["macro", "micro", "weighted", None]),
)
def test_scikit_learns_value_lies_inside_the_bound(seed, kind, n, max_mib, center, average):
    torch.manual_seed(seed)
    pred, y = scores_of(kind, n)
    for cls, score in CURVES.items():
        metric = fed(cls(average, max_mib=max_mib, center=center), pred, y)
        assert np.all(np.abs(metric.value - exact(score, y, pred, average=average)) <= metric.error_bound + 1e-12)
        assert metric.counts.nbytes + metric.rounded.nbytes + metric.faults.nbytes <= max_mib * 2**20


@pytest.mark.parametrize("kind", ["ordinary", "rare", "saturated"])
def test_accuracy_with_no_warning(kind):
    torch.manual_seed(0)
    pred, y = scores_of(kind, 200_000, labels=1)
    for (cls, score), limit in zip(CURVES.items(), (1e-5, 1e-3), strict=True):
        with caught_warnings() as said:
            assert fed(cls(), pred, y).value == pytest.approx(exact(score, y, pred), abs=limit)
        assert not said


@pytest.mark.parametrize("kind", ["ordinary", "tied", "wild"])
@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_half_precision_is_exact(kind, dtype):
    torch.manual_seed(0)
    pred, y = scores_of(kind, 20_000)
    pred = pred.to(dtype)
    assert kind != "tied" or pred[pred == 0].signbit().any()
    for cls, score in CURVES.items():
        for given_as in (pred, pred.float())[: 1 if kind == "wild" else 2]:  # mixed precision hands over float32
            metric = fed(cls(), given_as, y)
            assert metric.value == pytest.approx(exact(score, y, pred), abs=1e-8) and metric.error_bound < 1e-8


def test_the_warning_for_a_narrow_range_says_what_to_change():
    torch.manual_seed(0)
    pred, y = scores_of("narrow", 20_000)
    with caught_warnings() as said:
        assert fed(dm.StreamRocAuc(), pred, y).value > 0
    (text,) = said
    center = float(re.search(r"error bound.*center=([\d.]+)", text)[1])
    assert fed(dm.StreamRocAuc(center=center), pred, y).error_bound < 1e-3


@pytest.mark.parametrize(("classes", "scale"), [(2, 1), (5, 1), (5, 60)])
def test_multi_class_curves_rank_by_softmax(classes, scale):
    torch.manual_seed(0)
    y = torch.randint(classes, (20_000,))
    pred = scale * (torch.randn(len(y), classes) + torch.eye(classes)[y]) + 5 * torch.randn(len(y), 1)
    x = pred.double().numpy()
    odds = np.stack([x[:, c] - logsumexp(np.delete(x, c, 1), 1) for c in range(classes)], 1)
    for cls, score in CURVES.items():
        metric = fed(cls(), pred, y)
        assert abs(metric.value - score(np.eye(classes)[y], odds)) <= metric.error_bound < 1e-3
    if scale == 1:
        theirs = fm.RocAucBinary() if classes == 2 else fm.RocAuc()
        theirs.reset()
        theirs.accumulate(SimpleNamespace(pred=pred, y=y, to_detach=lambda t: t))
        assert fed(dm.StreamRocAuc(), pred, y).value == pytest.approx(theirs.value, abs=1e-5)


def test_probabilities_and_absent_labels():
    torch.manual_seed(0)
    pred, y = scores_of("ordinary", 20_000, labels=3)
    y[:, 2], pred[:2, 0] = False, torch.tensor([99, -999])
    with caught_warnings() as said:
        auc, ap = (metric.value for metric in fed([cls(logits=False) for cls in CURVES], pred.sigmoid(), y))
    assert auc == pytest.approx(exact(skm.roc_auc_score, y[:, :2], pred[:, :2]), abs=1e-5)
    assert ap == pytest.approx(exact(skm.average_precision_score, y, pred), abs=1e-3)
    assert len(said) == 2 and all("1 of 3 label(s)" in text for text in said)


@pytest.mark.parametrize("max_mib", [256, 0.1])
def test_each_point_of_a_curve_is_true_of_its_threshold(max_mib):
    torch.manual_seed(0)
    pred, y = scores_of("ordinary", 3000)
    pred[:50] = torch.tensor([0.0, -0.0, 1 + 2**-11, 1 + 3 * 2**-11, -1 - 2**-11]).repeat(10)[:, None]  # halfway
    metric = fed(dm.StreamAveragePrecision(max_mib=max_mib), pred, y, vocab=["cat", "$dog^$"])
    pr, roc, truth = metric.pr_curve("$dog^$"), metric.roc_curve(1), y[:, 1].numpy()
    yes = pred[:, 1].double().numpy() >= pr.logit.to_numpy()[:, None]
    np.testing.assert_allclose(pr.precision, (yes & truth).sum(1) / yes.sum(1))
    np.testing.assert_allclose(roc.fpr[1:], (yes & ~truth).sum(1) / (~truth).sum())
    best = metric.best_threshold().loc["$dog^$"]
    precision, recall, _ = skm.precision_recall_curve(truth, pred[:, 1])
    assert best.f1 == pytest.approx(np.nanmax(2 * precision * recall / (precision + recall)), abs=2e-3)
    assert fed(dm.StreamF1(None, thresh=best.threshold), pred, y).value[1] == pytest.approx(best.f1)
    ax = metric.plot()
    ax.figure.savefig("curves.png")
    assert list(ax.lines[1].get_xdata()[1:]) == list(pr.recall)


@settings(max_examples=40)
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
        return fed([dm.StreamRocAuc(axis=1, ignore_index=ignore, max_mib=4)], pred, y)

    for y in (torch.randint(shape[1], (shape[0], shape[2])), torch.randint(2, shape)):
        fast = make(y)
        with (
            mock.patch.object(curves, "bin_fast", return_value=False),
        ):
            for a, b in zip(fast, make(y), strict=True):
                assert torch.equal(a.counts, b.counts) and torch.equal(a.faults, b.faults)


@pytest.mark.parametrize("n_pieces", [1, 3])
@pytest.mark.parametrize("ignore", [None, 2])
@pytest.mark.parametrize(
    ("shape", "bits"), [((1, 2, 5000), 16), ((3001, 4, 1), 6), ((3, 4, 1), 6), ((99, 128, 1), 4), ((2, 129, 3), 4)]
)
def test_the_fast_histogram_of_large_and_small_blocks(shape, bits, ignore, n_pieces):
    torch.manual_seed(0)
    scores, y = 3 * torch.randn(shape), torch.randint(2 if ignore is None else 3, shape)
    fast, plain = torch.ones(2, shape[1], 2, 2**bits, dtype=torch.int64)  # as if earlier blocks had been counted
    rounded, binning = torch.full((2**bits,), int(bits < 16)), bins.Binning(torch.float16, bits, 0.0)
    assert bins.bin_fast(fast, rounded, scores, y, ignore, binning, piece=scores.numel() // n_pieces)
    bins.bin_plain(plain, rounded, torch.zeros(2, dtype=torch.int64), scores, y, ignore, binning)
    assert torch.equal(fast, plain) and (fast - 1).sum() == (y < 2).sum()
    scores[-1, -1, -1] = math.nan
    assert not bins.bin_fast(fast, rounded, scores, y, ignore, binning, piece=scores.numel() // n_pieces)
    assert torch.equal(fast, plain)


def test_the_plain_paths_never_read_from_the_device():
    """The meta device has no data, so any copy to the host raises."""
    pred = torch.empty(4, 3, 8, 8, device="meta")
    for y in (torch.empty(4, 8, 8, dtype=torch.long, device="meta"), torch.empty_like(pred)):
        metrics = fed([dm.StreamRocAuc()], pred, y)
        assert all(metric.counts.is_meta and metric.counts.dtype == torch.int64 for metric in metrics)


def test_curves_of_one_learner_share_the_work():
    learn = classifier(metrics=[cls() for cls in CURVES])
    with mock.patch.object(curves, "bin_fast", wraps=bins.bin_fast) as histogram:
        learn.validate()
    assert histogram.call_count == 6


@pytest.mark.skipif(sys.platform != "linux", reason="needs the kernel's high-water mark")
@pytest.mark.parametrize(
    ("shape", "multi_class"), [((4, 4, 512, 512), False), ((2**20, 4), False), ((4, 4, 512, 512), True)]
)
def test_temporary_memory_is_under_the_predictions_and_one_state(shape, multi_class):
    def run(rank):
        pred = torch.randn(shape)
        y = pred.max(1)[1] if multi_class else (pred > 0).long()
        metric = fed(dm.StreamRocAuc(), pred[:1, ..., :8], y[:1, ..., :8], 1)
        window = probes.Window(probes.kernel_gauge())
        fed(metric, pred, y, 1)
        return window.close()["max_used"], (pred.nbytes + metric.counts.nbytes) / 2**20

    ((used, budget),) = run_ranks(1, run)
    assert used < budget


@pytest.mark.cuda
@pytest.mark.parametrize("device", [None, "cpu"])
def test_on_a_gpu(device):
    pred = torch.randn(6, 4, 32, 32).round(decimals=1)
    for y in (torch.randint(4, (6, 32, 32)), torch.randint(2, pred.shape)):
        for cls in CURVES:
            on_gpu = pred.cuda(), y.cuda()
            torch.cuda.set_sync_debug_mode("default" if device else "error")
            try:
                metric = fed(cls(device=device), *on_gpu)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            assert metric.counts.is_cuda == (device is None)
            assert metric.value == pytest.approx(fed(cls(), pred, y).value, abs=1e-5)
