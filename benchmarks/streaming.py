"""The streaming metrics beside fastai, torchmetrics and torcheval, inside `Learner.validate`."""

from collections.abc import Callable
from typing import Any

import fastai.metrics as fm
import numpy as np
import torch
import torcheval.metrics as te
import torchmetrics.classification as tm
from common import alternating, replaying, seconds, show, verdict
from fastai.learner import Metric
from harness import run_ranks
from sklearn import metrics as skm
from torch import Tensor
from torchmetrics import MetricCollection

from fastai_distmetrics import all as dm
from fastai_distmetrics.diagnostics.probes import Window, kernel_gauge

Batch = tuple[Tensor, Tensor]
Contenders = dict[str, Callable[[], list[Any]]]


class Peer(Metric):
    """The thinnest way to run other libraries' metrics in fastai. They share one `prepare` of the batch."""

    def __init__(self, metrics: list[Any], prepare: Callable[..., Batch] | None = None, rows: int = 2**62) -> None:
        self.metrics, self.prepare, self.rows = metrics, prepare, rows

    def reset(self) -> None:
        for metric in self.metrics:
            metric.reset()

    def accumulate(self, learn: Any) -> None:
        pred, y = self.prepare(learn.pred, learn.y) if self.prepare else (learn.pred, learn.y)
        for metric in self.metrics:
            if learn.iter == 0:
                metric.to(pred.device)
            for part in zip(pred.split(self.rows), y.split(self.rows), strict=True):
                metric.update(*part)

    @property
    def value(self) -> Any:
        return [metric.compute() for metric in self.metrics]


def torchmetrics(classes: list[Any], **options: Any) -> list[Metric]:
    """With no checks of the input, and with one update for metrics that have the same state."""
    collection = MetricCollection([cls(validate_args=False, **options) for cls in classes])
    # It compares every score with every threshold. A whole batch at once takes over 20 GiB, and longer.
    return [Peer([collection], rows, 1024) if "thresholds" in options else Peer([collection])]


def one_read(pred: Tensor, y: Tensor) -> Tensor:
    return pred.sum()


def rows(pred: Tensor, y: Tensor) -> Batch:
    """Classes last, as torcheval and scikit-learn need."""
    flat = pred.movedim(1, -1).reshape(-1, pred.shape[1])
    return flat, y.reshape(-1) if y.ndim < pred.ndim else y.movedim(1, -1).reshape(flat.shape)


def probabilities(pred: Tensor, y: Tensor) -> Batch:
    return rows(pred.sigmoid(), y)


def many_classes() -> tuple[Callable[[], Batch], Contenders]:
    options = {"num_classes": 10_000, "average": "macro"}
    return lambda: (torch.randn(128, 10_000), torch.randint(10_000, (128,))), {
        "ours": lambda: [dm.StreamPrecision(), dm.StreamRecall(), dm.StreamF1()],
        "fastai": lambda: [metric(average="macro") for metric in (fm.Precision, fm.Recall, fm.F1Score)],
        "torchmetrics": lambda: torchmetrics(
            [tm.MulticlassPrecision, tm.MulticlassRecall, tm.MulticlassF1Score], **options
        ),
        # Its macro recall fails when a class is absent; the work on each batch is the same without an average.
        "torcheval": lambda: [
            Peer(
                [
                    te.MulticlassPrecision(**options),
                    te.MulticlassRecall(num_classes=10_000, average=None),
                    te.MulticlassF1Score(**options),
                ]
            )
        ],
    }


def segmentation() -> tuple[Callable[[], Batch], Contenders]:
    options = {"num_classes": 21, "average": "macro"}
    return lambda: (torch.randn(8, 21, 256, 256), torch.randint(21, (8, 256, 256))), {
        "ours": lambda: [dm.StreamDice(), dm.StreamJaccard()],
        "fastai": lambda: [fm.DiceMulti(), fm.JaccardCoeffMulti()],
        "torchmetrics": lambda: torchmetrics([tm.MulticlassF1Score, tm.MulticlassJaccardIndex], **options),
        # It has neither metric: Dice is F1, and Jaccard follows from the confusion matrix.
        "torcheval": lambda: [Peer([te.MulticlassF1Score(**options), te.MulticlassConfusionMatrix(21)], rows)],
    }


def masks() -> Batch:
    y = (torch.rand(4, 4, 512, 512) < 0.1).long()
    return 2 * torch.randn(y.shape) + 3 * y - 2, y


def curves(flat: bool) -> tuple[Callable[[], Batch], Contenders]:
    pair = [tm.MultilabelAUROC, tm.MultilabelAveragePrecision]
    contenders: Contenders = {
        "ours": lambda: [dm.StreamRocAuc(), dm.StreamAveragePrecision()],
        "torchmetrics, exact": lambda: torchmetrics(pair, num_labels=4),
        "torchmetrics, 200 thresholds": lambda: torchmetrics(pair, num_labels=4, thresholds=200),
        "torcheval, exact": lambda: [
            Peer([te.BinaryAUROC(num_tasks=4)], by_label),
            Peer([te.MultilabelAUPRC(num_labels=4)], rows),
        ],
        # Its binned AUROC keeps every score and compares it with every threshold. This gives counts for both curves.
        "torcheval, 200 thresholds": lambda: [
            Peer([te.MultilabelBinnedAUPRC(num_labels=4, threshold=200, optimization="memory")], probabilities)
        ],
    }
    if flat:  # scikit-learn takes only two axes
        contenders["fastai"] = lambda: [fm.RocAucMulti(), fm.APScoreMulti()]
    return (lambda: rows(*masks())) if flat else masks, contenders


def by_label(pred: Tensor, y: Tensor) -> Batch:
    return pred.transpose(0, 1).reshape(4, -1), y.transpose(0, 1).reshape(4, -1)


WORK = {
    "Macro precision, recall and F1; 10,000 classes, batches of 128": (many_classes, 200, 10),
    "Macro Dice and Jaccard; 21 classes, batches of 8x256x256": (segmentation, 12, 20),
    "ROC AUC and average precision; batches of 4x4x512x512": (lambda: curves(flat=False), 12, 15),
    "The same, flattened to two axes": (lambda: curves(flat=True), 12, 15),
}


def per_batch(make: Callable[[], list[Any]], batches: list[Batch], device: str) -> Callable[[], float]:
    """Milliseconds a batch, less the same loop with no metric."""
    with_metrics, without = replaying(batches, make(), device), replaying(batches, [], device)
    return lambda: 1000 * (seconds(with_metrics.validate) - seconds(without.validate)) / len(batches)


def speed(device: str) -> None:
    for title, (work, n_batches, target) in WORK.items():
        torch.manual_seed(0)
        make_batch, contenders = work()
        distinct = [tuple(t.to(device) for t in make_batch()) for _ in range(min(n_batches, 20) // 3)]
        batches: list[Any] = [distinct[i % len(distinct)] for i in range(n_batches)]
        # A peer that is far behind on two batches is not run on all of them, which would take many minutes.
        times = {name: per_batch(make, batches[:2], device)() for name, make in contenders.items() if name != "ours"}
        close = {name: contenders[name] for name, ms in times.items() if ms < 3 * min(times.values())}
        close |= {"ours": contenders["ours"], "one read": lambda: [one_read]}
        times |= alternating({name: per_batch(make, batches, device) for name, make in close.items()}, 5)
        ratio = min(ms for name, ms in times.items() if name not in ("ours", "one read")) / times["ours"]
        table = [
            (name, f"{ms:.2f}", f"{ms / times['ours']:.2f}") for name, ms in sorted(times.items(), key=lambda t: t[1])
        ]
        show(title, ["", "ms a batch", "times ours"], table)
        print(f"\n{ratio:.1f} times as fast as the fastest peer. Target {target}: {verdict(ratio >= target)}.")


def memory(device: str) -> None:
    def peak(make: Callable[[], list[Any]], n_images: int) -> str:
        def measure(rank: int) -> float:
            gauge, learn = kernel_gauge(), replaying([masks()] * (n_images // 4), make())
            assert gauge is not None, "this benchmark needs Linux's high-water mark"
            window = Window(gauge)
            learn.validate()
            return window.close()["max_used"]

        return f"{run_ranks(1, measure, timeout=600)[0]:,.0f}"

    contenders = curves(flat=False)[1]
    ours, exact = contenders["ours"], contenders["torchmetrics, exact"]
    table = [
        ("ours", "", peak(ours, 100), peak(ours, 1000)),
        ("torchmetrics, exact", peak(exact, 20), peak(exact, 100), "not run"),
    ]
    show(
        "Peak CPU memory of the curves over 512x512 masks, MiB", ["", "20 images", "100 images", "1,000 images"], table
    )


def accuracy(device: str) -> None:
    torch.manual_seed(0)
    table = []
    for title, rate, scale in (("ordinary", 0.3, 1), ("rare positives", 0.001, 1), ("saturated", 0.3, 20)):
        y = (torch.rand(1_000_000) < rate).long()
        scores = scale * (torch.randn(len(y)) + 2 * y - 1)
        metrics = [dm.StreamRocAuc(), dm.StreamAveragePrecision()]
        values = replaying([(scores.to(device), y.to(device))], metrics, device).validate()[1:]
        errors = np.abs(np.subtract(values, [skm.roc_auc_score(y, scores), skm.average_precision_score(y, scores)]))
        table.append(
            [title, *[f"{x:.1e}" for error, m in zip(errors, metrics, strict=True) for x in (error, m.error_bound)]]
        )
    show("Distance from scikit-learn, a million scores", ["", "AUC error", "AUC bound", "AP error", "AP bound"], table)
