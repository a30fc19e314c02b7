"""The time and memory of a report's intervals, beside scipy with scikit-learn, and rapidstats."""

import io
import os
import pickle
import tracemalloc
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from importlib.util import find_spec
from statistics import median
from typing import Any

import numpy as np
import torch
from common import replaying, seconds, show
from fastai.losses import CrossEntropyLossFlat
from fastai.metrics import accuracy
from scipy.stats import bootstrap
from sklearn import metrics as skm

from fastai_distmetrics.all import StreamConfusion, StreamDice, StreamF1, StreamRocAuc, dist_report

N_RESAMPLES = 2000


def learner(pred: torch.Tensor, y: torch.Tensor, metrics: list[Any], bs: int = 256) -> Any:
    learn = replaying(list(zip(pred.split(bs), y.split(bs), strict=True)), metrics)
    learn.loss_func = CrossEntropyLossFlat(axis=1 if pred.ndim > 2 else -1)
    return learn


def data(*shape: int) -> tuple[torch.Tensor, torch.Tensor]:
    torch.manual_seed(0)
    y = (torch.rand(shape) < 0.3).long()
    return torch.randn(shape[0], 2, *shape[1:]) + 1.5 * torch.eye(2)[y].movedim(-1, 1), y


def with_scipy(y: np.ndarray, prob: np.ndarray, n_resamples: int) -> None:
    def scores(y: np.ndarray, prob: np.ndarray) -> list[float]:
        return [skm.accuracy_score(y, prob >= 0.5), skm.f1_score(y, prob >= 0.5), skm.roc_auc_score(y, prob)]

    bootstrap((y, prob), scores, paired=True, vectorized=False, method="percentile", n_resamples=n_resamples, batch=10)


def with_rapidstats(y: np.ndarray, prob: np.ndarray, n_resamples: int, sampling: str) -> None:
    os.environ["POLARS_MAX_THREADS"] = "1"
    import rapidstats

    resampler = rapidstats.Bootstrap(n_resamples, sampling_method=sampling, seed=0, n_jobs=1)
    resampler.confusion_matrix(y == 1, prob >= 0.5)  # which has the accuracy and F1
    resampler.roc_auc(y == 1, prob)


def peak_mib(work: Callable[[], Any]) -> float:
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def reports(device: str) -> None:
    table = []
    for n_items in (50_000, 500_000):
        pred, y = data(n_items)
        learn = learner(pred, y, [accuracy, StreamF1("binary"), StreamRocAuc("binary")])
        made: list[Any] = []
        times = [seconds(learn.validate), seconds(lambda learn=learn, made=made: made.append(dist_report(learn)))]
        with redirect_stdout(io.StringIO()):  # the progress bar
            ours = median(seconds(made[0].summary) for _ in range(3 if n_items < 100_000 else 1))
        # Every resample costs the others the same, so they make fewer, and their times are scaled.
        n_timed, arrays = 10_000_000 // n_items, (y.numpy(), pred.softmax(1)[:, 1].double().numpy())
        others = [partial(with_scipy, *arrays, n_timed)]
        others += [partial(with_rapidstats, *arrays, n_timed, sampling) for sampling in ("multinomial", "poisson")]
        cells = []
        for work in others:
            if work.func is with_rapidstats and not find_spec("rapidstats"):
                cells.append("not installed")
                continue
            work.func(*(array[:100] for array in arrays), 5, *work.args[3:])  # for its imports
            theirs = seconds(work) * N_RESAMPLES / n_timed
            cells.append(f"{theirs:.1f} ({theirs / ours:.1f}x)")
        table.append([f"{n_items:,}", *(f"{taken:.2f}" for taken in (*times, ours)), *cells])
    header = ["items", "validate", "dist_report", "summary", "scipy, scikit-learn", "rapidstats", "rapidstats, Poisson"]
    show("Seconds for 2,000 resamples of accuracy, F1 and AUC; the others' are scaled from fewer", header, table)

    report = dist_report(learner(*data(50_000), [accuracy, StreamF1("binary"), StreamRocAuc("binary")]))
    table = [[f"{n:,}", f"{peak_mib(partial(report.summary, n_resamples=n)):.1f}"] for n in (200, 2000)]
    show("The peak memory of a summary of 50,000 items", ["resamples", "MiB"], table)

    table = []
    for side in (32, 320):
        report = dist_report(learner(*data(100, side, side), [StreamDice()], bs=4))
        table.append([f"{side} x {side}", f"{len(pickle.dumps(report)) / 2**10:.1f}"])
    show("The size of a report of the loss and Dice on 100 masks", ["pixels", "KiB"], table)


def large_reports(device: str) -> None:
    table = []
    for n_items, side in ((71, 64), (1000, 512)):
        pred, y = data(min(n_items, 100), side, side)
        learn = learner(pred, y, [StreamRocAuc()], bs=4)
        batches = list(zip(pred.split(4), y.split(4), strict=True)) * max(1, n_items // 100)
        made: list[Any] = []
        times = [seconds(partial(learn.validate, dl=batches))]
        times.append(seconds(lambda learn=learn, made=made, batches=batches: made.append(dist_report(learn, batches))))
        times.append(seconds(made[0].summary))
        assert made[0].summary(n_resamples=39).low.notna().all()
        once = seconds(partial(skm.roc_auc_score, y.flatten(), (pred[:, 1] - pred[:, 0]).flatten())) * n_items / len(y)
        size = f"{len(pickle.dumps(made[0])) / 2**20:.0f}"
        table.append([f"{n_items:,} of {side} x {side}", *(f"{t:.2f}" for t in times), f"{times[2] / once:.2f}", size])
    header = ["masks", "validate", "dist_report", "summary", "in calls of scikit-learn", "MiB"]
    show("Seconds for the AUC of pixels; scikit-learn's are scaled from 100 masks", header, table)

    learn = learner(torch.randn(10_000, 2000), torch.randint(2000, (10_000,)), [StreamConfusion()])
    validating, reporting = (
        median(seconds(work) for _ in range(3)) for work in (learn.validate, partial(dist_report, learn))
    )
    cells = [
        f"{validating:.2f}",
        f"{reporting:.2f} ({reporting / validating:.1f}x)",
        f"{seconds(dist_report(learn).summary):.2f}",
    ]
    show(
        "Seconds for StreamConfusion of 2,000 classes, on 10,000 items", ["validate", "dist_report", "summary"], [cells]
    )
