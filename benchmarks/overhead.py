"""Validation, predictions, the cache and the history file, beside plain fastai."""

import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import fastai.metrics as fm
import numpy as np
import torch
from common import alternating, quiet, seconds, show
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.vision import all as vision
from harness import counted_collectives, distributed, run_ranks
from learners import Trail
from torch import nn

from fastai_distmetrics import all as dm
from fastai_distmetrics.profiling.probes import Window, kernel_gauge
from fastai_distmetrics.recording.store import Fit, HistoryFile


def learner(n_train: int, n_valid: int, **kwargs: Any) -> Learner:
    """With so many batches of 8."""
    torch.manual_seed(0)
    sets = [[(torch.randn(20), torch.tensor(i % 4)) for i in range(8 * n)] for n in (n_train, n_valid)]
    dls = DataLoaders.from_dsets(*sets, bs=8, num_workers=0, device="cpu")
    return quiet(Learner(dls, nn.Linear(20, 4), CrossEntropyLossFlat(), **kwargs))


class Laps(Callback):
    """The length of each epoch's validation."""

    order = -100

    def before_fit(self) -> None:
        self.validations: list[float] = []

    def after_train(self) -> None:
        self.trained = time.perf_counter()

    def after_epoch(self) -> None:
        self.validations.append(time.perf_counter() - self.trained)


def lap(learn: Learner, epochs: int) -> float:
    laps = Laps()
    with distributed(learn):
        learn.fit(epochs + 1, 1e-3, cbs=laps)
    return median(laps.validations[1:])


def gather(device: str) -> None:
    def four() -> list[Any]:
        return [fm.accuracy, fm.error_rate, fm.F1Score(average="macro"), fm.Recall(average="macro")]

    def run(rank: int) -> list[list[Any]]:
        table = []
        for n in (2, 20, 200):
            learners = {
                "plain": learner(2, n, metrics=four()),
                "merged": learner(2, n, metrics=four(), cbs=dm.GatherMetrics()),
                "replayed": learner(2, n, metrics=[*four()[:3], Trail()], cbs=dm.GatherMetrics()),
            }
            times = alternating({k: partial(lap, learn, max(1, 40 // n)) for k, learn in learners.items()}, 5)
            row: list[Any] = [n]
            for name, learn in learners.items():
                with distributed(learn), counted_collectives() as calls:
                    learn.validate()
                row.append(f"{len(calls)} in {1000 * times[name]:.1f} ms")
            ratio = times["plain"] / times["merged"]
            table.append([*row, f"{ratio:.2f}"])
        return table

    header = [
        "batches",
        "plain fastai",
        "GatherMetrics",
        "with one metric replayed",
        "plain / GatherMetrics",
    ]
    show("Collectives and time of one validation; 4 metrics, 2 ranks", header, run_ranks(2, run, 600)[0])


def predictions(device: str) -> None:
    def run(rank: int) -> float:
        batches = [(torch.full((256, 1), float(i)),) for i in range(100)]
        learn = learner(1, 1, cbs=dm.GatherMetrics())
        learn.model, learn.loss_func = nn.Linear(1, 1024), nn.MSELoss()
        gauge = kernel_gauge()
        assert gauge is not None, "this needs Linux's high-water mark"
        with distributed(learn):
            learn.get_preds(dl=batches[:2])
            window = Window(gauge)
            learn.get_preds(dl=batches)
            return window.close()["max_used"]

    table = [[size, f"{max(run_ranks(size, run)):.0f}"] for size in (1, 2, 4)]
    show("Peak CPU memory of `get_preds` for 100 MiB of predictions", ["ranks", "MiB on the worst rank"], table)


def history(device: str) -> None:
    row = {"epoch": 0, "train_loss": 0.1, "valid_loss": 0.2, "accuracy": 0.9, "note": "text", "time": "00:01"}
    row |= {"epoch_s": 1.5, "started": "2030-01-01T09:00:00+00:00"}
    with tempfile.TemporaryDirectory() as folder:
        files = {n: HistoryFile(Path(folder, f"{n}.csv")) for n in (10, 10_000, 100_000)}
        for n, file in files.items():
            file.add(Fit(0, [row] * n))
        reads = alternating({str(n): lambda f=f: seconds(lambda: dm.read_history(f.path)) for n, f in files.items()}, 3)
        adds = alternating({str(n): lambda f=f: seconds(lambda: f.add(Fit(0, [row]))) for n, f in files.items()}, 50)
    table = [
        (f"{n:,}", f"{1000 * adds[str(n)]:.2f}", f"{adds[str(n)] / adds['10']:.2f}", f"{reads[str(n)]:.3f}")
        for n in files
    ]
    show("The history file", ["rows", "one append, ms", "times that at row 10", "read_history, s"], table)


class Waiting(Callback):
    """The time between validation batches, for each epoch."""

    order, run_train = -100, False

    def before_fit(self) -> None:
        self.waits: list[float] = []

    def before_validate(self) -> None:
        self.waits.append(0.0)
        self.since = time.perf_counter()

    def before_batch(self) -> None:
        self.waits[-1] += time.perf_counter() - self.since

    def after_batch(self) -> None:
        self.since = time.perf_counter()


def cache(device: str) -> None:
    table, random = [], np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        for i in range(528):
            path = Path(folder, "train" if i < 16 else "valid", str(i % 2), f"{i}.jpg")
            path.parent.mkdir(parents=True, exist_ok=True)
            vision.Image.fromarray(random.integers(0, 255, (24, 32, 3), np.uint8)).resize((500, 375)).save(path)
        for workers in (0, 2):
            waits = []
            for cbs in ([], [dm.CacheValidation()]):
                options = {"bs": 16, "val_bs": 32, "item_tfms": vision.Resize(128), "num_workers": workers}
                dls = vision.ImageDataLoaders.from_folder(folder, device=torch.device(device), **options)
                model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
                learn = quiet(Learner(dls, model, cbs=[Waiting(), *cbs]))
                learn.fit(4)
                waits.append(median(learn.waiting.waits[1:]))
            ratio = waits[0] / waits[1]
            table.append([workers, *[f"{1000 * wait:.0f}" for wait in waits], f"{ratio:.0f}"])
    title = "Waiting for validation batches from the second epoch on; 512 JPEGs of 500x375, resized to 128"
    show(title, ["workers", "plain, ms", "CacheValidation, ms", "ratio"], table)
