"""The streaming metrics beside fastai, torchmetrics, torcheval, adeval and fast-stats, inside `Learner.validate`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import fastai.metrics as fm
import numpy as np
import torch
import torcheval.metrics as te
import torchmetrics.classification as tm
from common import alternating, replaying, seconds, show
from fastai.learner import Metric
from harness import run_ranks
from scipy.integrate import trapezoid
from sklearn import metrics as skm
from torch import Tensor
from torchmetrics import MetricCollection

from fastai_distmetrics import all as dm
from fastai_distmetrics.profiling.probes import Window, kernel_gauge

Batch = tuple[Tensor, Tensor]
Contenders = dict[str, Callable[[], list[Any]]]
ABSENT = [name for name in ("adeval", "fast-stats") if not find_spec(name.replace("-", "_"))]  # the `bench` extra


class Peer(Metric):
    """The thinnest way to run other libraries' metrics in fastai. They share one `prepare` of the batch."""

    def __init__(self, metrics: list[Any], prepare: Callable[..., Batch] | None = None, rows: int = 0) -> None:
        self.metrics, self.prepare, self.rows = metrics, prepare, rows

    def reset(self) -> None:
        for metric in self.metrics:
            metric.reset()

    def accumulate(self, learn: Any) -> None:
        pred, y = self.prepare(learn.pred, learn.y) if self.prepare else (learn.pred, learn.y)
        for metric in self.metrics:
            if learn.iter == 0:
                metric.to(pred.device)
                if isinstance(getattr(metric, "threshold", None), Tensor):  # torcheval's `to` leaves these behind
                    metric.threshold = metric.threshold.to(pred.device)
            for part in zip(pred.split(self.rows), y.split(self.rows), strict=True) if self.rows else [(pred, y)]:
                metric.update(*part)

    @property
    def value(self) -> Any:
        return [metric.compute() for metric in self.metrics]


class AdEval(Metric):
    """Both areas from 1,000 bins a label. This skips the weighing and resizing that `add_anomap` would do."""

    def reset(self) -> None:
        self.labels: dict[int, Any] = {}

    def accumulate(self, learn: Any) -> None:
        import adeval

        for label, (pred, y) in enumerate(zip(learn.pred.unbind(1), learn.y.unbind(1), strict=True)):
            if label not in self.labels:
                self.labels[label] = (adeval.EvalAccumulatorCuda if pred.is_cuda else adeval.EvalAccumulator)(-12, 12)
            self.labels[label]._pixel_acc.accum(*((pred, y) if pred.is_cuda else (pred.numpy(), y.numpy())))

    @property
    def value(self) -> Any:
        """Its own `summary` needs `np.trapz`, which NumPy 2.4 lacks."""
        pixels = [label._pixel_acc for label in self.labels.values()]
        return [-trapezoid(y, x) for counts in pixels for x, y, _ in (counts.roc(), counts.pr())]


class FastStats(Metric):
    """Dice and Jaccard from its confusion matrix. It takes classes, which `max` finds faster than `argmax`."""

    def reset(self) -> None:
        self.matrix: Any = 0

    def accumulate(self, learn: Any) -> None:
        import fast_stats

        y, guess = (t.reshape(-1).cpu().numpy() for t in (learn.y, learn.pred.max(1)[1]))
        self.matrix += fast_stats.confusion_matrix(y, guess, np.arange(learn.pred.shape[1]))

    @property
    def value(self) -> Any:
        hits, both = self.matrix.diagonal(), self.matrix.sum(0) + self.matrix.sum(1)
        return [np.mean(2 * hits / both), np.mean(hits / (both - hits))]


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
        "fast-stats": lambda: [FastStats()],
    }


def masks(labels: int = 4) -> Batch:
    y = (torch.rand(16 // labels, labels, 512, 512) < 0.1).long()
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
        "adeval": lambda: [AdEval()],
    }
    if flat:  # scikit-learn takes only two axes
        contenders["fastai"] = lambda: [fm.RocAucMulti(), fm.APScoreMulti()]
    return (lambda: rows(*masks())) if flat else masks, contenders


def by_label(pred: Tensor, y: Tensor) -> Batch:
    return pred.transpose(0, 1).reshape(4, -1), y.transpose(0, 1).reshape(4, -1)


def binary_curves() -> tuple[Callable[[], Batch], Contenders]:
    def flat(pred: Tensor, y: Tensor) -> Batch:
        return pred.reshape(-1).sigmoid(), y.reshape(-1)

    return partial(masks, labels=1), {
        "ours": lambda: [dm.StreamRocAuc(), dm.StreamAveragePrecision()],
        "torchmetrics, exact": lambda: torchmetrics([tm.BinaryAUROC, tm.BinaryAveragePrecision]),
        "torcheval, 200 thresholds": lambda: [Peer([te.BinaryBinnedAUPRC(threshold=200)], flat)],
        "adeval": lambda: [AdEval()],
    }


def softmax(pred: Tensor, y: Tensor) -> Batch:
    return (pred.softmax(1), y) if pred.ndim == 2 else rows(pred.softmax(1), y)


def second_class(pred: Tensor, y: Tensor) -> Batch:
    return pred[:, 1] - pred[:, 0], y


def class_curves(*shape: int) -> tuple[Callable[[], Batch], Contenders]:
    """ROC AUC of one class against the rest, from a model that is often right."""
    size = shape[1]

    def batch() -> Batch:
        y = torch.randint(size, (shape[0], *shape[2:]))
        return (2 * torch.randn(shape)).scatter_add_(1, y[:, None], torch.full(y[:, None].shape, 4.0)), y

    binned = partial(te.MulticlassBinnedAUPRC, num_classes=size, threshold=200, optimization="memory")
    contenders: Contenders = {
        "ours": lambda: [dm.StreamRocAuc()],
        "torchmetrics, exact": lambda: torchmetrics([tm.MulticlassAUROC], num_classes=size),
        "torcheval, exact": lambda: [Peer([te.MulticlassAUROC(num_classes=size)], softmax)],
        "torcheval, 200 thresholds": lambda: [Peer([binned()], softmax)],
    }
    if len(shape) == 2:
        contenders["fastai"] = lambda: [fm.RocAucBinary() if size == 2 else fm.RocAuc()]
    if size == 2:
        contenders["torchmetrics, exact"] = lambda: [Peer([tm.BinaryAUROC(validate_args=False)], second_class)]
        contenders["torcheval, exact"] = lambda: [Peer([te.BinaryAUROC()], second_class)]
    return batch, contenders


@dataclass
class Work:
    title: str
    make: Callable[[], tuple[Callable[[], Batch], Contenders]]
    n_batches: int
    repeats: int = 5
    n_trial: int = 1  # the batches on which a peer is first tried; all, where its final computation is most of its time
    margin: float = 1.5  # how far behind the best it may be in that trial, to be timed in full


WORK = [
    Work("Macro precision, recall and F1; 10,000 classes, batches of 128", many_classes, 200, n_trial=2, margin=4),
    Work("Macro Dice and Jaccard; 21 classes, batches of 8x256x256", segmentation, 12),
    Work("ROC AUC and average precision; 4 labels, batches of 4x4x512x512", partial(curves, flat=False), 12),
    Work("The same, flattened to two axes", partial(curves, flat=True), 12),
    Work("ROC AUC and average precision; binary, batches of 16x512x512", binary_curves, 12),
    Work("ROC AUC; 2 classes, 100 batches of 64", partial(class_curves, 64, 2), 100, 15, n_trial=100),
    Work("ROC AUC; 10 classes, 100 batches of 64", partial(class_curves, 64, 10), 100, 15, n_trial=100),
    Work("ROC AUC; 1,000 classes, 40 batches of 256", partial(class_curves, 256, 1000), 40, 3, n_trial=40),
    Work("ROC AUC; 21 classes, batches of 4x21x256x256", partial(class_curves, 4, 21, 256, 256), 12, 3),
]


def per_batch(make: Callable[[], list[Any]], batches: list[Batch], device: str) -> Callable[[], float]:
    """Milliseconds a batch, less the same loop with no metric."""
    with_metrics, without = replaying(batches, make(), device), replaying(batches, [], device)
    return lambda: 1000 * (seconds(with_metrics.validate) - seconds(without.validate)) / len(batches)


def timed(work: Work, device: str) -> dict[str, float]:
    """Milliseconds a batch of each contender, and of one read."""
    torch.manual_seed(0)
    make_batch, contenders = work.make()
    contenders = {name: make for name, make in contenders.items() if name not in ABSENT}
    distinct = [tuple(t.to(device) for t in make_batch()) for _ in range(max(work.n_trial, 4, work.n_batches // 33))]
    batches: list[Any] = [distinct[i % len(distinct)] for i in range(work.n_batches)]
    # A peer that is far behind in a trial is not run again, which would take many minutes.
    trials = {name: per_batch(make, batches[: work.n_trial], device) for name, make in contenders.items()}
    del trials["ours"]
    for name in trials if device != "cpu" else {"adeval", "fast-stats"} & set(trials):
        trials[name]()  # a GPU loads each kernel when it is first used, and these two are imported then
    times = alternating(trials, 1)
    close = {name: contenders[name] for name, ms in times.items() if ms < max(1, work.margin * min(times.values()))}
    close |= {"ours": contenders["ours"], "one read": lambda: [one_read]}
    return times | alternating({name: per_batch(make, batches, device) for name, make in close.items()}, work.repeats)


def speed(device: str) -> None:
    summary = []
    if ABSENT:
        print(f"Not installed, and so left out: {', '.join(ABSENT)}")
    for work in WORK:
        times = dict(sorted(timed(work, device).items(), key=lambda item: item[1]))
        ours, peer = times["ours"], next(name for name in times if name not in ("ours", "one read"))
        table = [(name, f"{ms:.3f}", f"{ms / ours:.2f}") for name, ms in times.items()]
        show(work.title, ["", "ms a batch", "times ours"], table)
        summary.append((work.title, peer, f"{times[peer] / ours:.1f}", f"{ours / times['one read']:.1f}"))
    show("Against the fastest peer", ["", "fastest peer", "its time / ours", "our time / one read"], summary)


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
