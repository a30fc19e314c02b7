"""What `DistCheckpoint` costs: to resume, on each step between saves, and for a large model."""

import io
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pandas as pd
import torch
from common import alternating, quiet, seconds, show
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.tabular.all import Categorify, TabularDataLoaders, tabular_learner
from harness import distributed, run_ranks
from torch import nn

from fastai_distmetrics.all import DistCheckpoint, DistStop, PeakMem
from fastai_distmetrics.profiling.probes import MIB, Window, kernel_gauge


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
    empty, ours = (1000 * taken for taken in times.values())
    return [size, f"{empty:.3f}", f"{ours:.3f}", f"{ours - empty:.3f}"]


LAYERS = 24  # of 1,500 by 1,500: 54 million parameters


def large_learner(folder: Path, cbs: list[Callback], layers: int, size: int = 1) -> Learner:
    """With Adam, and two steps an epoch, so that little training hides the cost of saving."""
    torch.manual_seed(0)
    sets = [torch.utils.data.TensorDataset(torch.randn(8 * n, 1500), torch.arange(8 * n)) for n in (2 * size, size)]
    dls = DataLoaders(DataLoader(sets[0], 8), DataLoader(sets[1], 8), device="cpu")
    model = nn.Sequential(*(nn.Linear(1500, 1500) for _ in range(layers)))
    return quiet(Learner(dls, model, CrossEntropyLossFlat(), path=folder, cbs=cbs, lr=1e-5))


class PlainSave(Callback):
    """What one would write by hand."""

    def after_epoch(self) -> None:
        with (self.path / "plain.pth").open("wb") as file:
            torch.save({"model": self.model.state_dict(), "opt": self.opt.state_dict()}, file)
            file.flush()
            os.fsync(file.fileno())


def four_epochs(make_cbs: Callable[[], list[Callback]], layers: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return seconds(partial(large_learner(Path(folder), make_cbs(), layers).fit, 4))


def new_window() -> Window:
    gauge = kernel_gauge()
    assert gauge is not None, "this benchmark needs Linux's high-water mark"
    return Window(gauge)


class WhileSaving(Callback):
    """The most memory from an epoch's last step to the next one's first, over that at the last step."""

    order = 0

    def before_fit(self) -> None:
        self.window: Window | None = None
        self.extras: list[float] = []

    def after_batch(self) -> None:
        if self.training and self.iter == self.n_iter - 1:
            self.window = new_window()

    def before_train(self) -> None:
        if self.window is not None:
            self.extras.append(self.window.close()["max_used"])


def large_memory(folder: Path, layers: int, size: int, saves: bool, rank: int) -> list[float]:
    """MiB: extra while saving, and what `PeakMem` saw a typical epoch keep. The run ends in its fifth epoch."""
    saving, peak = WhileSaving(), PeakMem()
    cbs = [saving, peak, DistStop(), DistCheckpoint(every=9) if saves else Callback(), HaltAt(9)]
    with suppress(Halt), distributed(large_learner(folder, cbs, layers, size)) as learn:
        learn.fit(5)
    kept = peak.df.query(f"phase == 'epoch' and rank == {rank} and epoch > 0").cpu_used.median()
    return [max(saving.extras), kept]


class FromStart(Callback):
    order = 20  # DDP has made its buckets by now

    def before_fit(self) -> None:
        self.window = new_window()


def resuming_memory(folder: Path, layers: int, size: int, rank: int) -> float:
    """MiB: the most up to the first resumed step, over the learner with its gradients and Adam's two tensors."""
    start = FromStart()
    cbs = [start, DistStop(), DistCheckpoint(), HaltAt(9)]
    with suppress(Halt), redirect_stdout(io.StringIO()), distributed(large_learner(folder, cbs, layers, size)) as learn:
        learn.fit(5)
    return start.window.close()["max_used"] - 3 * weights_mib(layers)


def weights_mib(layers: int) -> float:
    return layers * 1501 * 1500 * 4 / MIB


def large_model(device: str, layers: int = LAYERS) -> None:
    state = 3 * weights_mib(layers)
    model = f"{layers * 1501 * 1500 / 1e6:.0f} million parameters and Adam, a state of {state:.0f} MiB, on the CPU"
    ways: dict[str, Callable[[], list[Callback]]] = {
        "torch.save and fsync": lambda: [PlainSave()],
        "DistCheckpoint": lambda: [DistCheckpoint()],
        "DistCheckpoint and DistStop": lambda: [DistCheckpoint(), DistStop()],
    }
    times = alternating({name: partial(four_epochs, cbs, layers) for name, cbs in ways.items()}, 3)
    plain = times["torch.save and fsync"]
    table = [[name, f"{taken:.2f}", f"{taken / plain:.2f}"] for name, taken in times.items()]
    show(f"Four epochs of two steps; {model}", ["saved by", "seconds", "times the first"], table)

    table = []
    for size in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            unsaved = run_ranks(size, partial(large_memory, Path(folder), layers, size, False), 600)
            saved = run_ranks(size, partial(large_memory, Path(folder), layers, size, True), 600)
            resumed = run_ranks(size, partial(resuming_memory, Path(folder), layers, size), 600)
        for rank in range(size):
            saving, kept = saved[rank]
            extras = [f"{saving / state:.2f}", f"{resumed[rank] / state:.2f}"]
            table.append([f"{rank} of {size}", *extras, f"{kept:.0f}", f"{unsaved[rank][1]:.0f}"])
    header = ["rank", "extra while saving, in states", "extra while resuming, in states"]
    header += ["PeakMem's cpu_used, MiB an epoch", "the same without DistCheckpoint"]
    show(f"Memory with DistCheckpoint and DistStop; {model}", header, table)


def resuming(device: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        starts = {f"{step:,}": partial(time_to_reach, step, Path(folder), device) for step in (10, 10_000)}
        alternating(starts, 1)  # these train up to the step, and save it
        times = alternating(starts, 15)
    table = [[step, f"{1000 * taken:.0f}", f"{taken / times['10']:.2f}"] for step, taken in times.items()]
    title = "From the call of `fit_one_cycle` to the first resumed step; a linear model, 10,100 batches an epoch"
    show(title, ["resumed at step", "ms", "times that at step 10"], table)

    table = [step_costs(1, device), run_ranks(2, partial(step_costs, 2, "cpu"), 600)[0]]
    header = ["ranks", "with an empty callback, ms", "with DistCheckpoint, ms", "added, ms"]
    show("One training step between saves; the 2 ranks are on the CPU", header, table)


def tiny_epochs(n: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return seconds(partial(learner(Path(folder), 1, [DistCheckpoint()]).fit, n))


def short_fits(folder: Path, n: int) -> float:
    """The first call trains them, and any later one skips them."""
    learn = learner(folder, 1, [DistCheckpoint(f"{n}_fits")])
    with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        return seconds(lambda: [learn.fit(1) for _ in range(n)])


def first_step_on_a_table(rows: int, cbs: Callable[[], list[Callback]]) -> Callable[[], float]:
    chance = np.random.RandomState(0)
    frame = pd.DataFrame(chance.randn(rows, 20)).add_prefix("x").assign(shop=chance.choice(list("abc"), rows))
    columns = {"cat_names": ["shop"], "cont_names": list(frame.columns[1:20]), "y_names": "x0"}
    dls = TabularDataLoaders.from_df(frame, procs=[Categorify], valid_idx=range(rows // 5), device="cpu", **columns)

    def timed() -> float:
        with tempfile.TemporaryDirectory() as folder, suppress(Halt):
            halt = HaltAt(1)
            learn = quiet(tabular_learner(dls, path=folder, cbs=[*cbs(), halt]))
            start = time.perf_counter()
            learn.fit(1)
        return halt.reached - start

    return timed


def long_runs(device: str) -> None:
    table = []
    with tempfile.TemporaryDirectory() as folder:
        for n in (10, 100):
            short_fits(Path(folder), n)
        for what, timed, n in (
            ("Epochs of one step", tiny_epochs, 100),
            ("Skipped fits", partial(short_fits, Path(folder)), 10),
        ):
            few, many = alternating({str(size): partial(timed, size) for size in (n, 10 * n)}, 3).values()
            table.append([what, n, f"{few:.2f}", f"{many:.2f}", f"{many / few:.1f}"])
    show("Ten times as many epochs or fits; a linear model", ["what", "n", "n, s", "10 n, s", "ratio"], table)

    ways = {"plain fastai": list, "DistCheckpoint": lambda: [DistCheckpoint()]}
    times = alternating({name: first_step_on_a_table(1_000_000, cbs) for name, cbs in ways.items()}, 3)
    title = "From the call of `fit` to its second step; a table of a million rows and 21 columns"
    show(title, ["with", "seconds"], [[name, f"{taken:.2f}"] for name, taken in times.items()])
