"""What the benchmarks share."""

import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

import torch
from fastai.callback.progress import ProgressCallback
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastcore.imports import noop


def seconds(work: Callable[[], Any]) -> float:
    """The wall time of `work`, with whatever it queued on a GPU."""
    start = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def alternating(works: dict[str, Callable[[], float]], repeats: int) -> dict[str, float]:
    """The median of each measurement. They take turns, so that a drift of the machine hits all alike."""
    rounds = [{name: work() for name, work in works.items()} for _ in range(repeats)]
    return {name: median(times[name] for times in rounds) for name in works}


def quiet(learn: Learner) -> Learner:
    learn.remove_cb(ProgressCallback)
    learn.logger = noop
    return learn


class PassOn(torch.nn.Linear):
    """A model whose predictions are its inputs."""

    def __init__(self) -> None:
        super().__init__(1, 1)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return input


def replaying(batches: Sequence[Any], metrics: Any, device: str = "cpu") -> Learner:
    """A learner whose validation does nothing but hand `batches` to `metrics`."""
    dls = DataLoaders(batches, batches)
    dls._device = torch.device(device)
    return quiet(Learner(dls, PassOn(), lambda pred, y: torch.zeros(()), metrics=metrics))


def show(title: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Print a Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    print(f"\n### {title}\n\n" + "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines), flush=True)
