"""The streaming counts against scikit-learn."""

import numpy as np
import pytest
import torch
from fastai.vision.all import (
    CategoryMap,
    DataBlock,
    ImageBlock,
    IndexSplitter,
    Learner,
    MaskBlock,
    TensorImage,
    TensorMask,
)
from fastcore.foundation import L
from feeding import AVERAGED, FLOATS, WHOLE, fed, rows, seeds, validated
from harness import distributed, run_ranks
from hypothesis import given, settings
from hypothesis import strategies as st
from learners import assert_same, caught_warnings
from sklearn import metrics as skm

from fastai_distmetrics import all as dm

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


@pytest.mark.slow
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
    labels = range(shape[axis]) if average is None else None
    want = [score(truth, guess, average=average, labels=labels) for score in AVERAGED.values()] + [
        score(truth, guess) for score in WHOLE.values()
    ]
    assert_same([metric.value for metric in metrics], want, rtol=1e-12)


@pytest.mark.slow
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


def test_100_000_classes_and_names_from_the_vocab():
    torch.manual_seed(0)
    pred, y = torch.randn(40, 100_000), torch.randint(100_000, (40,))
    y[::2] = pred[::2].argmax(1)
    metric = fed(dm.StreamF1(), pred, y, vocab=[["a", "word"], [f"c{i}" for i in range(100_000)]])
    assert metric.value == pytest.approx(skm.f1_score(y, pred.argmax(1), average="macro"))
    assert metric.counts.nbytes == 24 * 100_000 and metric.per_class().loc[f"c{y[0]}"].tolist() == [1, 1, 1, 1]


def graded(n=200, classes=5, absent=None):
    """Predictions and labels, in which the class `absent` never occurs."""
    torch.manual_seed(0)
    y = torch.randint(classes, (n,))
    pred = torch.randn(n, classes) + torch.eye(classes)[y]
    if absent is not None:
        pred[:, absent], y[y == absent] = -9, 0
    return pred, y


@pytest.mark.parametrize(
    ("classes", "average"),
    [
        (range(1, 5), "macro"),
        ([2], "weighted"),
        *[([4, 2, 0], each) for each in ("micro", "weighted", None, "samples")],
    ],
)
def test_classes_are_scikit_learns_labels(classes, average):
    pred, y = graded(absent=2)
    marks = torch.rand(pred.shape) < 0.3
    for target, guess in ((marks, pred >= 0), (y, pred.argmax(1)))[: 1 if average == "samples" else 2]:
        metrics = fed([cls(average=average, classes=classes) for cls in AVERAGED], pred, target)
        want = [score(target, guess, labels=list(classes), average=average) for score in AVERAGED.values()]
        assert_same([metric.value for metric in metrics], want, rtol=1e-12)
        assert list(metrics[0].per_class().index) == list(classes)


def test_classes_by_name_and_bad_classes():
    pred, y = graded()
    vocab = CategoryMap(list("abcde"))
    for classes, labels in ((["d", 1], [3, 1]), ("e", [4]), (0, [0]), (torch.tensor([1, 2]), [1, 2])):
        metric = fed(dm.StreamF1(None, classes=classes), pred, y, vocab=vocab)
        assert_same(metric.value, skm.f1_score(y, pred.argmax(1), labels=labels, average=None))
    for classes in ([5], [-1], ["f"], ["b", 1], [], [0.5], [True]):
        with pytest.raises(ValueError, match="classes"):
            _ = fed(dm.StreamF1(classes=classes), pred, y, vocab=vocab).value
    with pytest.raises(ValueError, match="takes no classes"):
        dm.StreamF1("binary", classes=[0])


def test_a_head_is_named_only_from_a_vocab_that_must_be_its_own():
    pred, y = graded(classes=2)
    for vocab, names in (([["a", "b"], list("xyz")], ["a", "b"]), ([["a", "b"], ["x", "y"]], [0, 1])):
        assert list(fed(dm.StreamF1(inputs=lambda *pair: pair), pred, y, vocab=vocab).per_class().index) == names


def test_a_vocab_of_any_kind_gives_names_or_numbers():
    pred, y = graded(classes=2)
    for vocab in (CategoryMap(["a", "b"]), np.array(["a", "b"]), [None, L("a", "b")]):
        assert list(fed(dm.StreamF1(), pred, y, vocab=vocab).per_class().index) == ["a", "b"]
    for vocab in ({"b": 1, "a": 0}, object(), [], ["a", "b", "c"]):
        assert list(fed(dm.StreamF1(), pred, y, vocab=vocab).per_class().index) == [0, 1]


@pytest.mark.slow
def test_masks_are_named_from_their_codes_also_on_ranks():
    def segmenter():
        masks = np.random.RandomState(0).randint(0, 3, (8, 6, 6)).astype(np.uint8)
        getters = {"get_x": lambda i: np.dstack([100 * masks[i]] * 3), "get_y": lambda i: masks[i]}
        block = DataBlock((ImageBlock, MaskBlock(["void", "car", "road"])), **getters, splitter=IndexSplitter(range(4)))
        dls = block.dataloaders(range(8), bs=2, num_workers=0, device="cpu")
        torch.manual_seed(0)
        return Learner(dls, torch.nn.Conv2d(3, 3, 1), metrics=dm.StreamDice(None, classes=["road", "car"]))

    def run(rank):
        with distributed(segmenter().add_cb(dm.GatherMetrics())) as learn:
            learn.validate()
        return learn.metrics[0].value, list(learn.metrics[0].per_class().index)

    scores, y = segmenter().get_preds()
    want = skm.f1_score(y.flatten(), scores.argmax(1).flatten(), labels=[2, 1], average=None)
    for value, names in (run(0), *run_ranks(3, run)):
        assert_same(value, want)
        assert names == ["road", "car"]


def test_an_absent_class_keeps_its_place():
    pred, y = graded(absent=1)
    metric, names = dm.StreamF1(None), list("abcde")
    columns = validated(dm.metric_columns(metric, names), [(pred, y)])
    assert_same(columns, skm.f1_score(y, pred.argmax(1), labels=range(5), average=None, zero_division=0))
    want = skm.f1_score(y, pred.argmax(1), labels=range(5), average=None, zero_division=np.nan)
    assert np.isnan(want[1])
    assert_same(metric.per_class()[metric.name], want)


@pytest.mark.parametrize("weights", [None, "linear", "quadratic"])
@pytest.mark.parametrize(("classes", "absent"), [(None, None), (None, 2), ([3, 0, 4], None), ([3, 0, 4], 4)])
def test_kappa(weights, classes, absent):
    pred, y = graded(absent=absent)
    with caught_warnings() as said:
        value = fed(dm.StreamKappa(weights=weights, classes=classes), pred, y).value
    labels = list(classes or range(5))
    assert value == pytest.approx(skm.cohen_kappa_score(y, pred.argmax(1), labels=labels, weights=weights))
    assert not said


def test_scores_of_the_whole_table_with_classes():
    pred, y = graded()
    guess = pred.argmax(1)
    balanced, mcc = fed([dm.StreamBalancedAccuracy(classes=[1, 2, 3]), dm.StreamMCC(classes=[1, 2, 3])], pred, y)
    assert balanced.value == pytest.approx(skm.recall_score(y, guess, labels=[1, 2, 3], average="macro"))
    keep = (y % 4 > 0) & (guess % 4 > 0)
    assert mcc.value == pytest.approx(skm.matthews_corrcoef(y[keep], guess[keep]))
    assert_same(mcc.per_class().recall, skm.recall_score(y, guess, labels=[1, 2, 3], average=None))
    assert not isinstance(mcc, dm.StreamRecall)


@pytest.mark.parametrize("classes", [None, [0, 2]])
def test_only_mcc_takes_multi_label(classes):
    torch.manual_seed(0)
    y = torch.randint(-1, 2, (50, 3, 4))
    pred = torch.randn(y.shape) + y
    value = fed(dm.StreamMCC(axis=1, ignore_index=-1, classes=classes), pred, y).value
    truth, guess = (t[:, classes or slice(None)] for t in (y, pred >= 0))
    assert value == pytest.approx(skm.matthews_corrcoef(truth[truth >= 0], guess[truth >= 0]))
    for metric in (dm.StreamKappa(), dm.StreamKappa(weights="linear"), dm.StreamBalancedAccuracy(classes=classes)):
        with pytest.raises(ValueError, match="not defined for multi-label"):
            _ = fed(metric, pred[..., 0], y[..., 0] > 0).value
