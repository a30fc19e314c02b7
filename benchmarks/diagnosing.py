"""What the diagnostics cost: the watchdog on each step, and `memory_holders` beside a large dataset."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from common import alternating, replaying, seconds, show
from fastai.callback.core import Callback
from fastai.data.load import DataLoader

from fastai_distmetrics.all import DistWatchdog, LoopCallback, memory_holders

STEPS, ITEMS = 1000, 1_000_000


def _watchdog(device: str) -> None:
    batches = [(torch.ones(1, 1, device=device, requires_grad=True), torch.ones(1, device=device))] * STEPS

    def ms_a_step(kind: type[Callback]) -> float:
        learn = replaying(batches, [], device)
        learn.dls.loaders[1], learn.loss_func = batches[:1], lambda pred, y: pred.sum()
        return 1000 * seconds(partial(learn.fit, 1, cbs=kind())) / STEPS

    kinds = {"an empty Callback": Callback, "an empty LoopCallback": LoopCallback, "DistWatchdog": DistWatchdog}
    taken = alternating({name: partial(ms_a_step, kind) for name, kind in kinds.items()}, 7)
    rows = [[name, f"{ms:.3f}", f"{taken['DistWatchdog'] - ms:+.3f}"] for name, ms in taken.items()]
    show("A training step with the watchdog", ["with", "ms a step", "DistWatchdog's, less that"], rows)


def _holders(device: str) -> None:
    datasets: dict[str, Callable[[], Any]] = {
        "(file name, label) pairs": lambda: [(f"{i}.jpg", i % 10) for i in range(ITEMS)],
        "dicts of a text and a label": lambda: [{"text": str(i), "label": i % 10} for i in range(ITEMS)],
        "rows of a DataFrame": lambda: pd.DataFrame({"name": map(str, range(ITEMS)), "x": np.zeros(ITEMS)}),
        "arrays": lambda: [np.zeros(4) for _ in range(ITEMS)],
        "pairs of views of two tensors": lambda: list(zip(torch.zeros(ITEMS, 4), torch.zeros(ITEMS), strict=True)),
        "(tensor, label) pairs": lambda: [(torch.zeros(4), i % 10) for i in range(ITEMS)],
    }
    rows = []
    for name, make in datasets.items():
        learn = replaying([], [], device)
        learn.dls.loaders[0] = DataLoader(make(), bs=64)
        rows.append([name, f"{seconds(partial(memory_holders, learn)):.2f}"])
    show(f"memory_holders beside {ITEMS:,} items", ["items", "seconds"], rows)


def diagnosing(device: str) -> None:
    _watchdog(device)
    _holders(device)
