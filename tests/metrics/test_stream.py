"""The streaming metrics against scikit-learn."""

import copy
import math
import re
import sys
from types import SimpleNamespace
from unittest import mock

import fastai.metrics as fm
import numpy as np
import pytest
import torch
from fastai.vision.all import TensorImage, TensorMask
from harness import counted_collectives, distributed, run_ranks
from hypothesis import given, settings
from hypothesis import strategies as st
from learners import assert_same, caught_warnings, classifier
from scipy.special import logsumexp
from sklearn import metrics as skm

from fastai_distmetrics import all as dm
from fastai_distmetrics.diagnostics import probes
from fastai_distmetrics.metrics import bins, counts, curves, tally

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
AVERAGED = {
    dm.StreamPrecision: skm.precision_score,
    dm.StreamRecall: skm.recall_score,
    dm.StreamF1: skm.f1_score,
    dm.StreamDice: skm.f1_score,
    dm.StreamJaccard: skm.jaccard_score,
    lambda **options: dm.StreamFBeta(0.5, **options): lambda *args, **options: skm.fbeta_score(
        *args, beta=0.5, **options
    ),
}
WHOLE = {
    dm.StreamBalancedAccuracy: skm.balanced_accuracy_score,
    dm.StreamMCC: skm.matthews_corrcoef,
    dm.StreamKappa: skm.cohen_kappa_score,
}
CURVES = {dm.StreamRocAuc: skm.roc_auc_score, dm.StreamAveragePrecision: skm.average_precision_score}
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
seeds = st.integers(0, 2**31)


def fed(metrics, pred, y, n_batches=3, vocab=None):
    """Feed one metric, or a list as one learner's, and return it."""
    listed = metrics if isinstance(metrics, list) else [metrics]
    for p, t in zip(pred.chunk(n_batches), y.chunk(n_batches), strict=True):
        learn = SimpleNamespace(pred=p, y=t, yb=(t,), metrics=listed, dls=SimpleNamespace(vocab=vocab))
        for metric in listed:
            metric.accumulate(learn)
    return metrics


def rows(tensor, axis=1):
    return tensor.double().movedim(axis, -1).reshape(-1, tensor.shape[axis]).numpy()


@settings(max_examples=25)
@given(
    seed=seeds,
    layout=st.sampled_from(
        [((9, 7), 1), ((30, 2), 1), ((5, 40), 1), ((4, 3, 5, 6), 1), ((3, 6, 4), -1), ((2, 300, 3, 2), 1)]
    ),
    dtype=st.sampled_from(FLOATS),
    target_dtype=st.sampled_from([torch.uint8, torch.int16, torch.int64, torch.float32]),
    average=st.sampled_from(["macro", "micro", "weighted", None]),
    ignore=st.sampled_from([None, 0, 255, -100]),
)
def test_multi_class_counts(seed, layout, dtype, target_dtype, average, ignore):
    torch.manual_seed(seed)
    shape, axis = layout
    pred = torch.randn(shape[::-1]).round().to(dtype).permute(*range(len(shape))[::-1])  # ties, and not contiguous
    y = torch.randint(min(shape[axis], 250), pred.select(axis, 0).shape)
    if ignore == 255:
        y.view(-1)[::4] = ignore
    y.view(-1)[1] = 1
    keep = (y != (-1 if ignore is None else ignore)).flatten().numpy()
    truth, guess = y.flatten().numpy()[keep], rows(pred, axis).argmax(1)[keep]
    metrics = [cls(average=average, ignore_index=ignore) for cls in AVERAGED] + [
        cls(ignore_index=ignore) for cls in WHOLE
    ]
    fed(metrics, TensorImage(pred), TensorMask(y.to(target_dtype)))
    want = [score(truth, guess, average=average) for score in AVERAGED.values()] + [
        score(truth, guess) for score in WHOLE.values()
    ]
    assert_same([metric.value for metric in metrics], want, rtol=1e-12)


@settings(max_examples=25)
@given(
    seed=seeds,
    shape=st.sampled_from([(12, 5), (3, 2, 40, 30), (20,), (20, 1), (3, 1, 4, 4)]),
    dtype=st.sampled_from(FLOATS),
    target_dtype=st.sampled_from([torch.bool, torch.uint8, torch.int64, torch.float32]),
    average=st.sampled_from(["macro", "micro", "weighted", None, "special"]),
    thresh=st.sampled_from([0.5, 0.3, 0.9]),
    logits=st.booleans(),
)
def test_multi_label_and_binary_counts(seed, shape, dtype, target_dtype, average, thresh, logits):
    torch.manual_seed(seed)
    pred, y = (torch.randn(shape) * 2).round().to(dtype), torch.rand(shape) < 0.3
    is_binary = len(shape) == 1 or shape[1] == 1
    average = average if average != "special" else "binary" if is_binary else "samples"
    guess = pred.double().sigmoid() >= thresh
    truth, guess = (t.flatten().numpy() if is_binary else rows(t) for t in (y, guess))
    metrics = [cls(average=average, thresh=thresh, logits=logits) for cls in AVERAGED]
    metrics += [cls(thresh=thresh, logits=logits) for cls in WHOLE] * is_binary
    fed(metrics, pred if logits else pred.sigmoid(), (y.squeeze(1) if y.ndim == 4 else y).to(target_dtype))
    want = [score(truth, guess, average=average) for score in AVERAGED.values()]
    want += [score(truth, guess) for score in WHOLE.values() if is_binary]
    assert_same([metric.value for metric in metrics], want, rtol=1e-12)


def test_ignored_labels_in_multi_label():
    torch.manual_seed(0)
    pred, y = torch.randn(300, 3).half(), torch.randint(-1, 2, (300, 3))
    pred[y == -1] = math.nan
    f1, auc = fed([dm.StreamF1(None, ignore_index=-1), dm.StreamRocAuc(None, ignore_index=-1)], pred, y)
    columns = [(t[t >= 0], p[t >= 0].float()) for t, p in zip(y.T, pred.T, strict=True)]
    assert_same(f1.value, [skm.f1_score(t, p >= 0) for t, p in columns])
    assert_same(auc.value, [skm.roc_auc_score(t, p) for t, p in columns])


def test_100_000_classes_and_names_from_the_vocab():
    torch.manual_seed(0)
    pred, y = torch.randn(40, 100_000), torch.randint(100_000, (40,))
    y[::2] = pred[::2].argmax(1)
    metric = fed(dm.StreamF1(), pred, y, vocab=[["a", "word"], [f"c{i}" for i in range(100_000)]])
    assert metric.value == pytest.approx(skm.f1_score(y, pred.argmax(1), average="macro"))
    assert metric.counts.nbytes == 24 * 100_000 and metric.per_class().loc[f"c{y[0]}"].tolist() == [1, 1, 1, 1]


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
        return fed(
            [dm.StreamF1(axis=1, ignore_index=ignore), dm.StreamRocAuc(axis=1, ignore_index=ignore, max_mib=4)], pred, y
        )

    for y in (torch.randint(shape[1], (shape[0], shape[2])), torch.randint(2, shape)):
        fast = make(y)
        with (
            mock.patch.object(counts, "tally_classes_fast", return_value=False),
            mock.patch.object(tally, "_clean_truth", return_value=None),
            mock.patch.object(curves, "bin_fast", return_value=False),
        ):
            for a, b in zip(fast, make(y), strict=True):
                assert torch.equal(a.counts, b.counts) and torch.equal(a.faults, b.faults)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(3, 21, 67), (67, 5, 1), (67, 40, 1), (1, 2, 1)])
def test_the_fast_argmax_takes_the_first_of_ties_and_sees_a_lone_nan(shape, dtype):
    """67 items fill some of the CPU's vectors and leave a rest, which torch handles in other code."""
    torch.manual_seed(0)
    values = torch.tensor([-math.inf, -math.inf, -1, -0.0, 0.0, math.inf], dtype=dtype)
    for n_values in range(1, len(values) + 1):
        pred = values[torch.randint(n_values, shape)]
        for given_as in (pred, pred.mT.contiguous().mT):
            assert tally._argmax(given_as).tolist() == pred.double().numpy().argmax(1).ravel().tolist()
    for item in (0, -1):
        for position in range(shape[1]):
            spoilt = pred.clone()
            spoilt[item, position, item] = math.nan
            assert tally._argmax(spoilt) is None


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
        metrics = fed([dm.StreamF1(ignore_index=0), dm.StreamF1("samples"), dm.StreamRocAuc()], pred, y)
        assert all(metric.counts.is_meta and metric.counts.dtype == torch.int64 for metric in metrics)


def test_metrics_of_one_learner_share_the_work():
    metrics = [cls() for cls in (dm.StreamPrecision, dm.StreamMCC, *CURVES)] + [dm.StreamF1(ignore_index=0)]
    learn = classifier(metrics=metrics)
    with (
        mock.patch.object(counts, "tally_classes_fast", wraps=tally.tally_classes_fast) as argmax,
        mock.patch.object(curves, "bin_fast", wraps=bins.bin_fast) as histogram,
    ):
        together = learn.validate()[1:]
    assert (argmax.call_count, histogram.call_count) == (12, 6)
    assert list(together) == [classifier(metrics=copy.deepcopy(metric)).validate()[1] for metric in metrics]
    assert (
        len({metric.name for metric in (*[cls() for cls in (*AVERAGED, *WHOLE, *CURVES)], dm.StreamF1("micro"))}) == 12
    )


@pytest.mark.parametrize(("size", "n"), [(2, 61), (4, 7)])
def test_ranks_give_the_bits_of_one_process(size, n):
    def run(rank):
        learn = classifier(n, metrics=[cls() for cls in (*AVERAGED, *WHOLE, *CURVES)], cbs=dm.GatherMetrics())
        with distributed(learn), counted_collectives() as calls:
            values = list(learn.validate()[1:])
        curve = learn.metrics[-1]
        return values, curve.error_bound, curve.pr_curve(0).to_dict(), calls.count("all_reduce")

    for *got, sums in run_ranks(size, run):
        assert got == list(run(0)[:3]) and sums == 1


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
        for cls in (dm.StreamF1, *CURVES):
            on_gpu = pred.cuda(), y.cuda()
            torch.cuda.set_sync_debug_mode("default" if device else "error")
            try:
                metric = fed(cls(device=device), *on_gpu)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            assert metric.counts.is_cuda == (device is None)
            assert metric.value == pytest.approx(fed(cls(), pred, y).value, abs=1e-5)


def test_a_replayed_subclass_does_not_share_a_merged_metrics_counts():
    class Own(dm.StreamF1):
        def reset(self):
            super().reset()

    def run(rank):
        with distributed(classifier(metrics=[dm.StreamPrecision(), Own()], cbs=dm.GatherMetrics())) as learn:
            return learn.validate()[2]

    assert run_ranks(2, run) == [pytest.approx(classifier(metrics=fm.F1Score(average="macro")).validate()[1])] * 2
