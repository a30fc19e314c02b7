"""The streaming counts against scikit-learn."""

import pytest
import torch
from fastai.vision.all import TensorImage, TensorMask
from feeding import AVERAGED, FLOATS, WHOLE, fed, rows, seeds
from hypothesis import given, settings
from hypothesis import strategies as st
from learners import assert_same
from sklearn import metrics as skm

from fastai_distmetrics import all as dm

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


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


def test_100_000_classes_and_names_from_the_vocab():
    torch.manual_seed(0)
    pred, y = torch.randn(40, 100_000), torch.randint(100_000, (40,))
    y[::2] = pred[::2].argmax(1)
    metric = fed(dm.StreamF1(), pred, y, vocab=[["a", "word"], [f"c{i}" for i in range(100_000)]])
    assert metric.value == pytest.approx(skm.f1_score(y, pred.argmax(1), average="macro"))
    assert metric.counts.nbytes == 24 * 100_000 and metric.per_class().loc[f"c{y[0]}"].tolist() == [1, 1, 1, 1]
