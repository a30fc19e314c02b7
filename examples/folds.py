"""Cross-validation that can be killed at any moment. Each fold is a run with a folder of its own.

    python examples/folds.py --kill-in-fold 2    # dies in its third fold, as if the machine had failed
    python examples/folds.py                     # skips two folds, resumes the third, and trains the rest
    python examples/folds.py --dropout 0.5       # five more runs, beside the first five

The table at the end is that of a job that was never killed, but for its times.
"""

import argparse
import os
import signal
from collections.abc import Sequence
from pathlib import Path

import fastai.distributed  # noqa: F401  It gives Learner `distrib_ctx`.
import torch
from common import say, use_gpus
from fastai import basics
from fastai.callback import schedule  # noqa: F401  It gives Learner `fine_tune`.
from sklearn.datasets import load_digits
from sklearn.model_selection import StratifiedKFold
from torch import nn

from fastai_distmetrics.all import (
    DistCheckpoint,
    DistStop,
    GatherMetrics,
    HistoryLogger,
    NamedRun,
    plot_history,
    read_runs,
)

N_FOLDS = 5


class Kill(basics.Callback):
    """Plays a failing machine: SIGKILL, in the middle of the second unfrozen epoch."""

    def __init__(self, is_armed: bool) -> None:
        self._is_armed = is_armed  # private, or DistCheckpoint would take it for a setting that the restart has changed

    def after_backward(self) -> None:
        if self._is_armed and self.epoch == 1 and self.iter == 1:
            os.kill(os.getpid(), signal.SIGKILL)


def options(argv: Sequence[str] | None = None) -> argparse.Namespace:
    known = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    known.add_argument("--out", type=Path, default=Path("out", "folds"), help="where the runs go")
    known.add_argument("--epochs", type=int, default=5)
    known.add_argument("--dropout", type=float, default=0.1)
    known.add_argument("--tiny", action="store_true", help="little data, for a quick check")
    known.add_argument("--kill-in-fold", type=int, help="die in that fold, counted from 0")
    return known.parse_args(argv)


def body_and_head(model: nn.Sequential) -> list[list[nn.Parameter]]:
    return [list(model[0].parameters()), list(model[-1].parameters())]


def make_learner(fold: int, args: argparse.Namespace) -> basics.Learner:
    basics.set_seed(fold)  # so a fold starts from the same weights, whichever folds this job has trained before it
    digits = load_digits()  # the UCI Optical Recognition of Handwritten Digits data, by E. Alpaydin and C. Kaynak
    n_items = 80 if args.tiny else None
    x, y = torch.tensor(digits.data[:n_items] / 16).float(), torch.tensor(digits.target[:n_items])
    split = list(StratifiedKFold(N_FOLDS, shuffle=True, random_state=0).split(x, y))[fold]
    train, valid = (list(zip(x[rows], y[rows], strict=True)) for rows in split)
    dls = basics.DataLoaders.from_dsets(train, valid, bs=16, num_workers=0, device=basics.default_device())
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(args.dropout), nn.Linear(64, 10))
    loss = basics.CrossEntropyLossFlat()
    return basics.Learner(dls, model, loss, splitter=body_and_head, metrics=basics.accuracy, path=args.out)


def train_folds(args: argparse.Namespace) -> None:
    sync_bn = use_gpus()
    for fold in range(N_FOLDS):
        learn = make_learner(fold, args)
        learn.add_cbs([NamedRun(fold=fold, dropout=args.dropout), GatherMetrics(), HistoryLogger()])
        learn.add_cbs([DistStop(), DistCheckpoint()])
        with learn.distrib_ctx(sync_bn=sync_bn):
            learn.fine_tune(args.epochs, 2e-2, lr_mult=2, cbs=Kill(fold == args.kill_in_fold))


def show(folder: Path) -> None:
    runs = read_runs(folder)
    say(runs[["name", "status", "epochs", "train_loss", "valid_loss", "accuracy"]].to_string(index=False))
    say(runs[runs.status == "finished"].groupby("dropout").accuracy.agg(["mean", "std", "count"]))
    plot_history(runs, columns=["valid_loss", "accuracy"], by="dropout").savefig(folder.parent / "folds.png")


if __name__ == "__main__":
    arguments = options()
    train_folds(arguments)
    if basics.rank_distrib() == 0:
        show(arguments.out / "runs")
