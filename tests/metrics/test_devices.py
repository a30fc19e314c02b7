"""The path that an accelerator takes, on tensors with no data. `test_curves` does the same for the curves."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from feeding import fed
from operations import Operations
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from fastai_distmetrics import all as dm
from fastai_distmetrics.all import StreamBrier, StreamConfusion, StreamECE, StreamRMSE
from fastai_distmetrics.metrics.inputs import Reading, counting_device

PER_ITEM = partial(dm.StreamDice, per_item=True, classes=[1])


def measured(metric, shape, kind, dtype=torch.float32):
    """The operations of a batch that is not the first, the number of its targets, and its predictions' size."""
    pred = torch.empty(shape, device="meta", dtype=dtype)
    y = torch.empty(shape[:1] + shape[2:] if kind == "indices" else shape, device="meta", dtype=torch.int64)
    fed(metric, pred[:1], y[:1], 1)
    with Operations() as operations:
        fed(metric, pred, y, 1)
    return operations, y.numel(), pred.nbytes


def test_the_counter_sees_a_planted_temporary_and_planted_adds():
    table, index = (torch.zeros(n, dtype=torch.int64, device="meta") for n in (10, 1000))
    with Operations() as operations:
        for _ in range(3):
            table.index_add_(0, index.view(-1), index + 1)
    assert (operations.count, operations.scattered, operations.peak) == (6, 3000, 8000)


@pytest.mark.parametrize("make", [dm.StreamF1, PER_ITEM, StreamConfusion])
@pytest.mark.parametrize("shape", [(8, 2, 512, 512), (8, 4, 512, 512), (8, 21, 256, 256), (128, 2000)])
def test_one_scattered_add_an_item_and_none_for_few_classes(make, shape):
    operations, n_items, _ = measured(make(ignore_index=255), shape, "indices")
    assert operations.scattered <= (0 if shape[1] <= 4 else n_items)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "shape", "kind"),
    [
        *[(make, (8, c, 1024, 1024), "indices") for make in (dm.StreamF1, PER_ITEM) for c in (2, 4, 5)],
        *[(make, (1, 2, 256, 256, 128), "indices") for make in (PER_ITEM, StreamBrier, StreamECE)],
        *[(make, (4, 4, 1024, 1024), "marks") for make in (dm.StreamF1, PER_ITEM, StreamBrier, StreamECE, StreamRMSE)],
        (PER_ITEM, (64, 30_000), "indices"),
        (dm.StreamF1, (2048, 100_000), "indices"),
        (partial(dm.StreamF1, "samples"), (2**23, 2), "marks"),
        (partial(dm.StreamF1, task="multi-class"), (1, 2, 256, 256, 256), "marks"),
        (partial(PER_ITEM, task="multi-class"), (1, 21, 128, 128, 128), "marks"),
        (partial(dm.StreamF1, ignore_index=[7, 8]), (1, 4, 256, 256, 128), "indices"),
        (partial(dm.StreamF1, ignore_index=[7, 8, 9]), (1, 2, 256, 256, 256), "marks"),
    ],
)
def test_temporaries_stay_under_256_mib_or_the_predictions(make, shape, kind):
    operations, _, size = measured(make(), shape, kind, torch.float16)
    assert 0 < operations.peak <= max(2**28, size)


def test_batches_and_states_on_mps_go_to_the_cpu(monkeypatch):
    monkeypatch.setattr(FakeTensor, "as_subclass", lambda self, kind: self)  # torch 2.6 cannot retype one
    with FakeTensorMode():
        batch = SimpleNamespace(pred=torch.empty(4, 3, device="mps"), y=torch.empty(4, dtype=torch.int64, device="mps"))
        pair = Reading().pair(batch)
    assert [t.device.type for t in pair] == ["cpu", "cpu"] and counting_device("cuda:1") == torch.device("cuda:1")
    metrics = [cls(device="mps") for cls in (dm.StreamF1, dm.StreamRocAuc, StreamRMSE, StreamECE)]
    y = torch.tensor([0, 1, 1])
    assert [metric.value for metric in fed(metrics, 200.0 * y - 100, y)] == pytest.approx([1, 1, 99.334452, 0])
