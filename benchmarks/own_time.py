"""The time that is spent inside the callbacks themselves. A difference between two fits would be mostly noise."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any
from unittest import mock

from common import show
from fastai.metrics import accuracy
from harness import distributed, run_ranks
from overhead import learner

from fastai_distmetrics import all as dm
from fastai_distmetrics.all import LoopCallback
from fastai_distmetrics.loop.run import Run, current_run

STEPS, EPOCHS = 100, 8
spent: defaultdict[tuple[int, str], float] = defaultdict(float)  # by epoch and phase


def charged(learn: Any, sign: int, work: Any, *args: Any) -> Any:
    key, start = (learn.epoch, current_run(learn).now.kind), perf_counter()
    try:
        return work(*args)
    finally:
        spent[key] += sign * (perf_counter() - start)


@contextmanager
def measuring() -> Iterator[None]:
    """Charge our callbacks' batch events, and their hooks around a step less what those wrap."""
    hooks, call = Run._hooks, LoopCallback.__call__

    def between(run: Run, name: str) -> list[Any]:
        found = hooks(run, name)
        if name == "around_step":
            return [partial(charged, run.learn, 1), *found, partial(charged, run.learn, -1)]
        return found

    def timed_call(cb: LoopCallback, event_name: str) -> Any:
        return charged(cb.learn, 1, call, cb, event_name) if cb.scopes[-1:] == ["batches"] else call(cb, event_name)

    with mock.patch.object(Run, "_hooks", between), mock.patch.object(LoopCallback, "__call__", timed_call):
        yield


def callbacks() -> dict[str, list[Any]]:
    return {
        "GatherMetrics": [dm.GatherMetrics()],
        "PeakMem and EpochTimer": [dm.PeakMem(), dm.EpochTimer()],
        "DistTerminateOnNaN": [dm.DistTerminateOnNaN()],
        "DistStop": [dm.DistStop()],
        "DistCheckpoint": [dm.DistCheckpoint(resume=False)],
        "DistWatchdog": [dm.DistWatchdog()],
        "The cache, the logger and the three trackers": [
            *(dm.CacheValidation(), dm.HistoryLogger(), dm.DistEarlyStopping(patience=99)),
            *(dm.DistSaveModel(), dm.DistReduceLROnPlateau()),
        ],
    }


def on_each_rank(rank: int) -> list[list[str]]:
    table, everything = [], [cb for group in callbacks().values() for cb in group]
    for name, cbs in (callbacks() | {"All of these": everything}).items():
        spent.clear()
        learn = learner(2 * STEPS, 2 * STEPS, metrics=accuracy, cbs=cbs)
        with distributed(learn), measuring(), mock.patch.object(LoopCallback, "say"):
            learn.fit(EPOCHS, 1e-3)
        times = [median(spent[epoch, phase] for epoch in range(1, EPOCHS)) for phase in ("train", "validate")]
        table.append([name, *[f"{1000 * seconds / STEPS:.3f}" for seconds in times]])
    return table


def steps(device: str) -> None:
    header = ["", "a training step, ms", "a validation step, ms"]
    show("The callbacks' own time, on 2 ranks", header, run_ranks(2, on_each_rank, 600)[0])
