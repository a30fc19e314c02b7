"""Plant a leak, a failed allocation and a hang on the last rank, and see each named."""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from common import say, use_gpus
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders, TfmdDL
from fastai.learner import Learner
from fastai.losses import MSELossFlat
from fastai.metrics import rmse
from fastai.torch_core import default_device, num_distrib, rank_distrib, set_seed

from fastai_distmetrics.all import DistWatchdog, GatherMetrics, PeakMem


class Keeper(Callback):
    """Keeps one number an epoch, but with its graph, which has saved 40 MiB."""

    def __init__(self) -> None:
        self.penalties: list[torch.Tensor] = []

    def after_train(self) -> None:
        weight = next(self.model.parameters()).sum()
        self.penalties.append((weight * torch.ones(10 * 2**20, device=weight.device)).mean())


class Greedy(Callback):
    """Asks for more memory than any machine has."""

    def after_pred(self) -> None:
        if self.epoch == 1 and not self.training and self.iter == self.n_iter - 1:
            torch.empty(2**60, dtype=torch.uint8, device=self.pred.device)


class Upload(Callback):
    """Waits for a server that answers only once the watchdog has written its verdict."""

    def __init__(self, for_ever: bool) -> None:
        self.for_ever = for_ever

    def after_batch(self) -> None:
        if self.training and (self.epoch, self.iter) == (1, 2):
            earlier = set(self.path.glob("hang-*.txt"))
            while self.for_ever or set(self.path.glob("hang-*.txt")) == earlier:
                time.sleep(0.1)


def train(args: argparse.Namespace, epochs: int, watcher: Callback, fault: Callback) -> None:
    several_gpus = use_gpus()
    is_last = rank_distrib() >= num_distrib() - 1
    set_seed(0)
    x = torch.randn(1280, 8)
    items = list(zip(x, x[:, :1].expand(-1, 1024), strict=True))
    loaders = TfmdDL(items[:256], bs=16, shuffle=True, num_workers=0), TfmdDL(items[256:], bs=128, num_workers=0)
    dls = DataLoaders(*loaders, device=default_device())
    learn = Learner(dls, torch.nn.Linear(8, 1024), MSELossFlat(), metrics=rmse, path=args.out)
    with learn.distrib_ctx(sync_bn=several_gpus), learn.no_bar(), learn.no_logging():
        faults = [fault] if is_last else []
        learn.fit(epochs, cbs=[GatherMetrics(), watcher, *faults])


def options(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out", "diagnose"), help="where the verdict goes")
    parser.add_argument("--timeout", type=float, default=5, help="the watchdog's, in seconds")
    parser.add_argument("--abort", action="store_true", help="hang for ever, and have the watchdog end the job")
    return parser.parse_args(argv)


def main(args: argparse.Namespace) -> None:
    say("\n1. A leak. PeakMem warns after five epochs.")
    train(args, 5, PeakMem(), Keeper())

    say("\n2. A failed allocation. PeakMem adds a note to the exception.")
    try:
        train(args, 2, PeakMem(), Greedy())
    except RuntimeError as error:  # in validation, GatherMetrics raises it on every rank
        for note in getattr(error, "__notes__", ()):
            print(note, flush=True)

    say(f"\n3. A hang. DistWatchdog gives its verdict after {args.timeout:g} s.")
    train(args, 2, DistWatchdog(args.timeout, args.abort), Upload(for_ever=args.abort and num_distrib() > 1))


if __name__ == "__main__":
    main(options())
