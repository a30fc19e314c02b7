"""The kernels of the streaming counts."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
from feeding import FLOATS, fed, seeds
from gpus import GPU, no_host_reads
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as skm

from fastai_distmetrics import all as dm
from fastai_distmetrics.metrics import tally

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


@pytest.mark.slow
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
        return fed([dm.StreamF1(axis=1, ignore_index=ignore)], pred, y)

    for y in (torch.randint(shape[1], (shape[0], shape[2])), torch.randint(2, shape)):
        fast = make(y)
        with mock.patch.object(torch.Tensor, "is_cpu", False):  # as on an accelerator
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


def test_the_plain_paths_never_read_from_the_device():
    """The meta device has no data, so any copy to the host raises."""
    pred = torch.empty(4, 3, 8, 8, device="meta")
    for y in (torch.empty(4, 8, 8, dtype=torch.long, device="meta"), torch.empty_like(pred)):
        metrics = fed([dm.StreamF1(ignore_index=0), dm.StreamF1("samples" if y.ndim == 4 else None)], pred, y)
        assert all(metric.counts.is_meta and metric.counts.dtype == torch.int64 for metric in metrics)


@pytest.mark.cuda
@pytest.mark.parametrize("device", [None, "cpu"])
def test_on_a_gpu(device):
    pred = torch.randn(6, 4, 32, 32).round(decimals=1)
    for y in (torch.randint(4, (6, 32, 32)), torch.randint(2, pred.shape)):
        for cls in (dm.StreamF1, dm.StreamJaccard):
            on_gpu = pred.to(GPU), y.to(GPU)
            with no_host_reads(enforce=device is None):
                metric = fed(cls(device=device), *on_gpu)
            assert metric.counts.device.type == (device or GPU)
            assert metric.value == pytest.approx(fed(cls(), pred, y).value, abs=1e-5)


@pytest.mark.parametrize("classes", [2, 4, 5, 300])  # by sums, by scattered adds and by sorting
@pytest.mark.parametrize("by_row", [False, True])
def test_the_plain_kernel(classes, by_row):
    torch.manual_seed(0)
    pred, y = torch.randn(3, classes, 200), torch.randint(-1, classes, (3, 1, 200))
    y[..., :50] = pred[..., :50].argmax(1, keepdim=True)
    got = torch.ones((3, 3, classes) if by_row else (3, classes), dtype=torch.int64)
    tally.tally_classes_plain(got, torch.zeros(2, dtype=torch.int64), pred, y, -1)
    tables = [skm.confusion_matrix(t[0], p.argmax(0), labels=range(classes)) for t, p in zip(y, pred, strict=True)]
    want = np.array([[table.diagonal(), table.sum(0), table.sum(1)] for table in tables])
    assert np.array_equal(got - 1, want if by_row else want.sum(0))


def test_an_ignored_label_that_the_targets_type_cannot_hold():
    for pred in (torch.randn(3, 2), torch.randn(3)):
        with pytest.raises(ValueError, match="1 label"):
            _ = fed(dm.StreamF1(ignore_index=-100), pred, torch.tensor([0, 1, 156], dtype=torch.uint8)).value
