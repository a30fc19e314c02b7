"""The file of a report is the same, byte for byte, on any number of ranks."""

import math
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from fastai.callback.hook import hook_output
from fastai.losses import CrossEntropyLossFlat
from fastai.metrics import AccumMetric, F1Score, accuracy
from gpus import GPU
from harness import distributed, run_ranks
from learners import classifier
from reporting import assert_close, classes, given, quick
from torch.utils import data

from fastai_distmetrics import all as dm
from fastai_distmetrics.all import dist_launch, dist_report

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def late_non_mean(pred, y):
    return (pred.amax() > 8).float()


class FailsOnLastRank:
    def __init__(self, fails):
        self.fails = fails

    def __len__(self):
        return 23

    def __iter__(self):
        if self.fails:
            raise OSError("no order here")
        return iter(range(23))


def learner(**options):
    pred, y = classes(23)
    pred[22, 0] = 9
    metrics = [accuracy, dm.StreamF1(), dm.StreamECE(), dm.StreamRocAuc(), late_non_mean]
    return given(pred, y, metrics, CrossEntropyLossFlat(weight=torch.tensor([1.0, 3.0, 2.0])), bs=4, **options)


def loaders(learn, rank, size):
    dataset = learn.dls.valid.dataset
    by_size = sorted(range(23), key=lambda i: dataset[i][0].sum())
    return {
        "fastai": None,
        "sorted": learn.dls.valid.new(get_idxs=lambda: by_size),
        "padded": data.DataLoader(dataset, 4, sampler=data.DistributedSampler(dataset, size, rank)),
        "repeating": data.DataLoader(dataset, 4, sampler=[*range(23), 0, 1], drop_last=True),
        "batch sampler": data.DataLoader(dataset, batch_sampler=[by_size[:20], by_size[19:]]),
        "list": list(learn.dls.valid),
        "one batch": learn.dls.valid.new(bs=64),
    }


def as_bytes(report, rank):
    report.save(f"{rank}.report")
    return Path(f"{rank}.report").read_bytes()


def files(rank, size):
    learn, found = learner(), {}
    with distributed(learn):
        for name, loader in loaders(learn, rank, size).items():
            found[name] = as_bytes(dist_report(learn, loader, learn.metrics[: 5 if name == "fastai" else 4]), rank)
        for split in (True, False):
            with learn.added_cbs(dm.GatherMetrics(split=split)):
                assert as_bytes(dist_report(learn), rank) == found["fastai"]
        torch.manual_seed(rank)  # so that each rank shuffles in its own way
        dataset, metrics = learn.dls.valid.dataset, [accuracy, dm.StreamRocAuc(), F1Score(average="macro")]
        shuffled = learn.dls.valid.new(shuffle=True, drop_last=True), data.DataLoader(dataset, 4, shuffle=True)
        reports = [dist_report(learn, loader, metrics) for loader in (None, *shuffled)]
        failing = data.DataLoader(dataset, 4, sampler=FailsOnLastRank(rank == size - 1))
        with pytest.raises(Exception, match="no order here"):
            dist_report(learn, failing)
        uneven = AccumMetric(lambda pred, y: pred.mean() + rank, flatten=False, name="uneven")
        row = quick(dist_report(learn, metrics=uneven)).loc["uneven"]
        assert ("on some ranks" in row.note) == math.isnan(row.low) == (size > 1)
    return found, [(report.items, quick(report, "target").drop("loss", level="metric")) for report in reports]


@pytest.mark.slow
def test_the_same_report_on_any_number_of_ranks_and_with_any_loader():
    ((want, ((items, summary), *_)),) = run_ranks(1, lambda rank: files(rank, 1))
    assert want["padded"] == want["repeating"] == want["list"] and items.target.tolist() == classes(23)[1].tolist()
    for found, tables in run_ranks(3, lambda rank: files(rank, 3)):
        assert [name for name in want if found[name] != want[name]] == []
        assert all(own.equals(items) and own_summary.equals(summary) for own, own_summary in tables)


@pytest.mark.parametrize("name", ["sorted", "padded", "repeating", "batch sampler", "list"])
def test_each_item_once_and_in_the_dataset_s_order(name):
    learn = learner()
    learn.metrics = accuracy
    assert dist_report(learn, loaders(learn, 1, 3)[name]).items.equals(dist_report(learn).items)


@pytest.mark.cuda
def test_on_gpus():
    def values(device):
        weighted = CrossEntropyLossFlat(weight=torch.tensor([1.0, 3.0, 2.0]))
        rmse = dm.StreamRMSE(inputs=lambda pred, y: (pred[:, 0], y))
        metrics = [accuracy, dm.StreamF1(), dm.StreamECE(), dm.StreamRocAuc(), rmse, lambda pred, y: pred.amax()]
        learn = classifier(device=device, metrics=metrics)
        learn.loss_func = weighted
        with distributed(learn) if device != "cpu" else nullcontext():
            return quick(dist_report(learn), by="target").value.to_numpy()

    for got in run_ranks(2, lambda rank: values(GPU), backend="gpu"):
        assert_close(got, values("cpu"), 1e-3)


def trained():
    learn = classifier(norm=True, bs=8)
    hook = hook_output(learn.model[2])
    learn.metrics = [accuracy, F1Score(average="macro"), lambda pred, y: hook.stored.mean()]
    with learn.distrib_ctx(sync_bn=False):
        learn.fit(1)
        report = dist_report(learn)
    return report, learn.add_cb(dm.GatherMetrics()).validate()


@pytest.mark.slow
def test_dist_launch_returns_the_report_of_rank_0_s_model():
    ((report, want),) = run_ranks(1, lambda rank: dist_launch(trained, 2))
    summary = report.summary(n_resamples=39)
    assert_close(summary.value, want)
    assert summary.low.isna().tolist() == [False, False, False, True]
