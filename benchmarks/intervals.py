"""How often a report's 95% interval holds the truth.

Each case is a large population of items, on which the metric's value is the truth. Validation sets are drawn from it.
"""

import io
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from common import replaying, show
from fastai.metrics import Perplexity, accuracy
from torch import Tensor
from torch.nn import functional as F

from fastai_distmetrics import all as dm
from fastai_distmetrics.reports.file import Contents
from fastai_distmetrics.reports.labels import Member
from fastai_distmetrics.reports.report import ItemReport

N, N_TRIALS, N_RESAMPLES = 40_000, 400, 200
EACH = 4  # items of a patient


class Case(NamedTuple):
    title: str
    population: Any  # a report, whose last metric is the one to score
    sizes: tuple[int, ...]
    is_clustered: bool = False  # whole patients are drawn
    is_paired: bool = False  # the difference between two equally good models, which is 0


def report(pred: Tensor, y: Tensor, metric: Any, loss: Any = F.binary_cross_entropy_with_logits) -> Any:
    learn = replaying(list(zip(pred.split(500), y.split(500), strict=True)), [metric] if metric else [])
    learn.loss_func = loss
    return dm.dist_report(learn)


@cache
def binary(share: float, gap: float, shape: tuple[int, ...] = (N,), shift: float = 0) -> tuple[Tensor, Tensor]:
    """`share` of positives, whose logits lie `gap` above the negatives'. The items of a patient are alike."""
    torch.manual_seed(0)
    y = (torch.rand(shape) < share * (2 * torch.rand(shape[0], 1, 1) if len(shape) > 1 else 1)).float()
    patients = torch.randn(shape[0] // EACH).repeat_interleave(EACH).view(-1, *[1] * (len(shape) - 1))
    return 0.8 * torch.randn(shape) + (y - 0.5) * (gap + 1.2 * patients) + shift, y


@cache
def classes(n_classes: int, skill: float, sharpness: float = 1) -> tuple[Tensor, Tensor]:
    """Calibrated logits, unless `sharpness` says otherwise."""
    torch.manual_seed(0)
    y = torch.randint(n_classes, (N,))
    return sharpness * skill * (torch.randn(N, n_classes) + skill * torch.eye(n_classes)[y]), y


def cases() -> Iterator[Case]:
    entropy, point = F.cross_entropy, dm.StreamOperatingPoint
    rare, common, masks = binary(1 / 30, 2), binary(0.3, 2), binary(0.1, 2, (4000, 1, 256))
    truth = torch.randn(N, 3)
    numbers = truth + 0.5 * torch.randn(N, 3), truth
    yield Case("Loss", report(*classes(5, 2), None, entropy), (30, 200, 2000))
    yield Case("Perplexity", report(*classes(5, 2), Perplexity(), entropy), (30, 2000))
    yield Case("Accuracy of 0.79", report(*classes(5, 2), accuracy, entropy), (10, 30, 2000))
    yield Case("Accuracy of 0.98", report(*classes(2, 2.9), accuracy, entropy), (100, 2000))
    recall = binary(0.2, 3.3)
    yield Case("Recall of 0.95, a fifth positive", report(*recall, dm.StreamRecall()), (100, 2000))
    yield Case("F1, 1 in 30 positive", report(*rare, dm.StreamF1()), (300, 3000))
    yield Case("Macro F1 of 5 classes", report(*classes(5, 2), dm.StreamF1(), entropy), (30, 2000))
    yield Case("Macro F1 of 200 classes", report(*classes(200, 3.3), dm.StreamF1(), entropy), (400, 1000, 5000))
    yield Case("Macro F1 of 1,000 classes", report(*classes(1000, 3.8), dm.StreamF1(), entropy), (5000,))
    yield Case("Macro F1 of 30 classes", report(*classes(30, 2.7), dm.StreamF1(), entropy), (60, 150))
    yield Case("MCC", report(*common, dm.StreamMCC()), (30, 2000))
    yield Case("Quadratic kappa", report(*classes(5, 2), dm.StreamKappa(weights="quadratic"), entropy), (30, 2000))
    yield Case("AUC of 0.92, 1 in 30 positive", report(*rare, dm.StreamRocAuc()), (150, 300, 3000))
    yield Case("AUC of 0.99", report(*binary(0.3, 3.3), dm.StreamRocAuc()), (100, 2000))
    yield Case("Average precision, 1 in 30 positive", report(*rare, dm.StreamAveragePrecision()), (300, 3000))
    yield Case("Macro AP of 50 classes", report(*classes(50, 2.5), dm.StreamAveragePrecision(), entropy), (250, 2000))
    yield Case("Recall at a specificity of 0.9", report(*common, point(specificity=0.9)), (30, 100, 2000))
    yield Case("The same, of a weak model", report(*binary(0.1, 0.5), point(specificity=0.9)), (100, 2000))
    yield Case("Precision at a recall of 0.95", report(*common, point(recall=0.95)), (100, 400, 2000))
    yield Case("Recall at a precision of 0.9", report(*common, point(precision=0.9)), (100, 400, 2000))
    yield Case("Brier score", report(*classes(5, 2), dm.StreamBrier(), entropy), (30, 2000))
    yield Case("ECE of a calibrated model", report(*classes(5, 2), dm.StreamECE(), entropy), (100, 2000))
    yield Case("ECE of 0.02", report(*classes(5, 2, 1.09), dm.StreamECE(), entropy), (100, 500, 5000))
    yield Case("ECE of 0.1", report(*classes(5, 2, 1.85), dm.StreamECE(), entropy), (100, 5000))
    yield Case("RMSE", report(*numbers, dm.StreamRMSE(), F.mse_loss), (10, 30, 2000))
    yield Case("R² of 3 outputs", report(*numbers, dm.StreamR2(), F.mse_loss), (10, 30, 2000))
    yield Case("Dice of masks", report(*masks, dm.StreamDice()), (10, 30, 500))
    yield Case("AUC of pixels", report(*masks, dm.StreamRocAuc()), (10, 30, 200))
    yield Case("AUC, 4 items a patient", report(*common, dm.StreamRocAuc()), (40, 2000), is_clustered=True)
    yield Case("Difference in accuracy", report(*classes(2, 2.3), accuracy, entropy), (30, 100, 2000), is_paired=True)
    yield Case("Difference in AUC, 1 in 30 positive", report(*rare, dm.StreamRocAuc()), (300, 3000), is_paired=True)


def drawn(case: Case, rows: np.ndarray) -> ItemReport:
    """The report that a validation of those items would give."""
    statistic = list(case.population._members[0].contents.statistics.values())[-1].take(rows)
    table = {name: column.to_numpy()[rows] for name, column in case.population.items.filter(["target"]).items()}
    return ItemReport(
        [Member(Contents(np.arange(len(rows)), None, np.zeros(len(rows)), False, table, {"metric": statistic}))]
    )


def twins(case: Case, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """An equally good model scores half of the items alike, and the rest as it does others with the same target."""
    targets, others = case.population.items.target.to_numpy(), rows.copy()
    for target in set(targets):
        chosen = (targets[rows] == target) & (rng.random(len(rows)) < 0.5)
        others[chosen] = rng.choice(np.flatnonzero(targets == target), chosen.sum())
    return others


def trial(case: Case, size: int, rng: np.random.Generator) -> tuple[float, float]:
    each = EACH if case.is_clustered else 1
    units = rng.integers(len(case.population.items) // each, size=size // each)
    rows = (each * units[:, None] + np.arange(each)).ravel()
    options = {"by": np.zeros(size), "clusters": np.arange(size) // each, "n_resamples": N_RESAMPLES}
    options["seed"] = int(rng.integers(2**31))
    # One more item in a group of its own, so that the value is that of the drawn items, and not the population's.
    options |= {name: np.append(options[name], size) for name in ("by", "clusters")}
    own = drawn(case, np.append(rows, 0))
    if case.is_paired:
        table = own.compare(drawn(case, np.append(twins(case, rows, rng), 0)), **options)
    else:
        table = own.summary(**options)
    return table.low.iloc[0], table.high.iloc[0]


def coverage(device: str) -> None:
    table, rng = [], np.random.default_rng(0)
    for case in cases():
        truth = 0 if case.is_paired else list(case.population._members[0].contents.statistics.values())[-1].value
        cells = []
        for size in case.sizes:
            with redirect_stdout(io.StringIO()):  # the progress bar
                low, high = np.array([trial(case, size, rng) for _ in range(N_TRIALS)]).T
            n_given, n_covered = np.isfinite(low).sum(), ((low <= truth) & (truth <= high)).sum()
            share = f"{n_covered / n_given:.0%}" if n_given else "none"
            cells.append(
                f"{size:,}: {share}" + f" ({n_given / N_TRIALS:.0%} given)" * int(0 < n_given < 0.95 * N_TRIALS)
            )
        table.append([case.title, f"{truth:.2f}", "; ".join(cells)])
        print(*table[-1], flush=True)
    show(f"Coverage of 95% intervals, in {N_TRIALS} validation sets each", ["case", "truth", "items: coverage"], table)
