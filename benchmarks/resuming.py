"""What `DistCheckpoint` costs: to resume, and on each step between saves."""

import io
import tempfile
import time
from contextlib import redirect_stdout, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import torch
from common import alternating, quiet, show
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from harness import distributed, run_ranks
from torch import nn

from fastai_distmetrics.checkpoint.checkpoint import DistCheckpoint
from fastai_distmetrics.control.stop import DistStop


def learner(folder: Path, steps: int, cbs: list[Callback], device: str = "cpu") -> Learner:
    """With so many batches of 8."""
    torch.manual_seed(0)
    sets = [torch.utils.data.TensorDataset(torch.randn(8 * n, 20), torch.arange(8 * n) % 4) for n in (steps, 1)]
    dls = DataLoaders(DataLoader(sets[0], 8, shuffle=True), DataLoader(sets[1], 8), device=device)
    return quiet(Learner(dls, nn.Linear(20, 4), CrossEntropyLossFlat(), path=folder, cbs=cbs))


class Halt(BaseException):
    pass


class HaltAt(Callback):
    """Ends the script before this step, and notes when."""

    def __init__(self, step: int) -> None:
        self.step = step

    def before_batch(self) -> None:
        if self.train_iter == self.step:
            self.reached = time.perf_counter()
            raise Halt


def time_to_reach(step: int, folder: Path, device: str) -> float:
    halt = HaltAt(step)
    learn = learner(folder, 10_100, [DistCheckpoint(f"at_{step}", every=step, every_s=None), halt], device)
    start = time.perf_counter()
    with suppress(Halt), redirect_stdout(io.StringIO()):
        learn.fit_one_cycle(1, 1e-3)
    return halt.reached - start


class Steps(Callback):
    """The time from each step's start to the next one's, loading included."""

    run_valid = False

    def before_fit(self) -> None:
        self.starts: list[float] = []

    def before_batch(self) -> None:
        self.starts.append(time.perf_counter())


def step_seconds(kind: type[Callback], size: int, device: str) -> float:
    """The median over stretches of 50 steps, so that the exchanges on some steps count."""
    steps = Steps()
    with tempfile.TemporaryDirectory() as folder:
        with distributed(learner(Path(folder), 301 * size, [DistStop(), kind(), steps], device)) as learn:
            learn.fit(1, 1e-3)
    marks = steps.starts[::50]
    return median(later - earlier for earlier, later in pairwise(marks)) / 50


def step_costs(size: int, device: str, rank: int = 0) -> list[Any]:
    times = alternating(
        {kind.__name__: partial(step_seconds, kind, size, device) for kind in (Callback, DistCheckpoint)}, 7
    )
    empty, ours = (1000 * seconds for seconds in times.values())
    return [size, f"{empty:.3f}", f"{ours:.3f}", f"{ours - empty:.3f}"]


def resuming(device: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        starts = {f"{step:,}": partial(time_to_reach, step, Path(folder), device) for step in (10, 10_000)}
        alternating(starts, 1)  # these train up to the step, and save it
        times = alternating(starts, 15)
    table = [[step, f"{1000 * seconds:.0f}", f"{seconds / times['10']:.2f}"] for step, seconds in times.items()]
    title = "From the call of `fit_one_cycle` to the first resumed step; a linear model, 10,100 batches an epoch"
    show(title, ["resumed at step", "ms", "times that at step 10"], table)

    table = [step_costs(1, device), run_ranks(2, partial(step_costs, 2, "cpu"), 600)[0]]
    header = ["ranks", "with an empty callback, ms", "with DistCheckpoint, ms", "added, ms"]
    show("One training step between saves; the 2 ranks are on the CPU", header, table)
