"""What the examples share. Each runs with `python`, or with `torchrun --standalone --nproc_per_node 2`."""

import argparse
import os
from pathlib import Path

import torch
from fastai.callback.core import Callback
from fastai.torch_core import default_device, num_distrib, rank_distrib

from fastai_distmetrics.all import (
    CacheValidation,
    DistEarlyStopping,
    DistReduceLROnPlateau,
    DistSaveModel,
    DistStop,
    DistTerminateOnNaN,
    EpochTimer,
    GatherMetrics,
    HistoryLogger,
    PeakMem,
    TraceMalloc,
)


def parser(name: str, epochs: int) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser()
    options.add_argument("--out", type=Path, default=Path("out", name), help="where the history and the models go")
    options.add_argument("--epochs", type=int, default=epochs)
    options.add_argument("--tiny", action="store_true", help="little data, for a quick check")
    options.add_argument("--trace", action="store_true", help="add TraceMalloc, which is slow")
    return options


def use_gpus() -> bool:
    """Give each rank a GPU if there are enough, and otherwise put all on the CPU."""
    device = default_device()
    gpus = torch.get_device_module(device)  # such as torch.cuda
    if device.type not in ("cpu", "mps") and gpus.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        gpus.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        return num_distrib() > 1  # `sync_bn` needs several GPUs
    os.environ["ACCELERATE_USE_CPU"] = "1"
    default_device(False)
    return False


def callbacks(monitor: str, trace: bool) -> list[Callback]:
    """All of them. `models/best.pth` gets the best weights, and `models/last.pth` those of the last row."""
    return [
        *(GatherMetrics(), CacheValidation(), HistoryLogger(), PeakMem(), EpochTimer()),
        *([TraceMalloc()] if trace else []),
        *(DistEarlyStopping(monitor, patience=3), DistReduceLROnPlateau(monitor, patience=2)),
        *(DistSaveModel(monitor, fname="last", at_end=True), DistSaveModel(monitor, fname="best", reset_on_fit=False)),
        *(DistTerminateOnNaN(), DistStop()),
    ]


def say(*what: object) -> None:
    if rank_distrib() == 0:
        print(*what, flush=True)
