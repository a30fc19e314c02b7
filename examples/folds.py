"""Which of two recipes is better, over five folds and on a test set. The job can be killed at any moment.

    torchrun --nproc_per_node=2 examples/folds.py --kill-in-fold 2    # dies in its third run, as if the machine failed
    torchrun --nproc_per_node=2 examples/folds.py                     # skips two runs, resumes one, trains the rest

The tables at the end are those of a job that was never killed.
"""

import argparse
import os
import signal
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import fastai.distributed  # noqa: F401  It gives Learner `distrib_ctx`.
import torch
from common import say, use_gpus
from fastai import basics
from fastai.callback import schedule  # noqa: F401  It gives Learner `fine_tune`.
from sklearn.datasets import load_digits
from sklearn.model_selection import StratifiedKFold, train_test_split
from torch import nn

from fastai_distmetrics.all import (
    DistCheckpoint,
    DistStop,
    HistoryLogger,
    NamedRun,
    dist_report,
    plot_history,
    read_report,
    read_runs,
)

DROPOUTS = 0.1, 0.5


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
    known.add_argument("--folds", type=int, default=5)
    known.add_argument("--tiny", action="store_true", help="little data, for a quick check")
    known.add_argument("--kill-in-fold", type=int, help="die in that fold, counted from 0")
    return known.parse_args(argv)


def body_and_head(model: nn.Sequential) -> list[list[nn.Parameter]]:
    return [list(model[0].parameters()), list(model[-1].parameters())]


def make_learner(fold: int, dropout: float, args: argparse.Namespace) -> basics.Learner:
    """Its loaders are for training, validation and the test."""
    basics.set_seed(fold)  # so a run starts from the same weights, whichever runs this job has trained before it
    digits = load_digits()  # the UCI Optical Recognition of Handwritten Digits data, by E. Alpaydin and C. Kaynak
    n_items = 150 if args.tiny else None
    x, y = torch.tensor(digits.data[:n_items] / 16).float(), torch.tensor(digits.target[:n_items])
    rest, test = train_test_split(torch.arange(len(y)), test_size=0.2, random_state=0)
    train, valid = list(StratifiedKFold(args.folds, shuffle=True, random_state=0).split(rest, y[rest]))[fold]
    sets = [list(zip(x[rows], y[rows], strict=True)) for rows in (rest[train], rest[valid], test)]
    dls = basics.DataLoaders.from_dsets(*sets, bs=16, num_workers=0, device=basics.default_device())
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(dropout), nn.Linear(64, 10))
    loss = basics.CrossEntropyLossFlat()
    return basics.Learner(dls, model, loss, splitter=body_and_head, metrics=basics.accuracy, path=args.out)


def train_folds(args: argparse.Namespace) -> None:
    sync_bn = use_gpus()
    for dropout, fold in product(DROPOUTS, range(args.folds)):
        learn = make_learner(fold, dropout, args)
        test_dl = learn.dls[2]
        learn.add_cbs([NamedRun(dropout=dropout, fold=fold), HistoryLogger(), DistStop(), DistCheckpoint()])
        with learn.distrib_ctx(sync_bn=sync_bn):
            learn.fine_tune(args.epochs, 2e-2, lr_mult=2, cbs=Kill(fold == args.kill_in_fold))
            dist_report(learn, save_as="valid")
            dist_report(learn, test_dl, save_as="test")


def show(folder: Path) -> None:
    runs = read_runs(folder)
    say(runs[["name", "status", "epochs", "valid_loss", "accuracy", "test_accuracy"]].to_string(index=False))
    say(read_report(runs).summary(by="dropout").to_string())
    for name in ("valid", "test"):
        low, high = (read_report(runs[runs.dropout == dropout], name=name) for dropout in DROPOUTS)
        say(f"Dropout {DROPOUTS[0]} against {DROPOUTS[1]}, on the {name} items:\n{low.compare(high).to_string()}")
    plot_history(runs, columns=["valid_loss", "accuracy"], by="dropout").savefig(folder.parent / "folds.png")


if __name__ == "__main__":
    arguments = options()
    train_folds(arguments)
    if basics.rank_distrib() == 0:
        show(arguments.out / "runs")
