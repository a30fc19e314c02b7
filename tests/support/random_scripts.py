"""Small training scripts drawn from a seed, and the ways to run one: whole, interrupted, and without its observers."""

import json
import os
import random
import signal
import warnings
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, replace
from functools import partial
from io import StringIO
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from fastai.callback import schedule  # noqa: F401  It gives Learner its other kinds of fit.
from fastai.callback.core import Callback
from fastai.callback.mixup import MixUp
from fastai.callback.progress import ProgressCallback
from fastai.callback.training import GradientAccumulation
from fastai.data.core import DataLoaders, TfmdDL
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.metrics import F1Score, accuracy
from fastai.optimizer import SGD, Adam
from fastai.torch_core import num_distrib, rank_distrib, set_seed
from harness import distributed
from learners import Trail, ignore, table
from resumable import hide_seed
from torch import nn

from fastai_distmetrics import all as dm

METRICS = ("loss", "accuracy", "f1_score", "trail", "f1", "brier")
FITS = {
    "fit": lambda learn, epochs: learn.fit(epochs),
    "fit_one_cycle": lambda learn, epochs: learn.fit_one_cycle(epochs, learn.lr),
    "fit_flat_cos": lambda learn, epochs: learn.fit_flat_cos(epochs, learn.lr),
    "fine_tune": lambda learn, epochs: learn.fine_tune(epochs - 1, learn.lr),
    "two fits": lambda learn, epochs: [learn.fit(1), learn.fit_one_cycle(epochs - 1, learn.lr, wd=0.1)],
}


class Items:
    """Rows that follow from their numbers. Training rows get noise from all three random generators."""

    def __init__(self, n, first=0, noise=0.0):
        self.x = (torch.arange(first, first + n)[:, None] * torch.tensor([1.0, 2.3, 3.7, 5.1, 7.9])).sin()
        self.y, self.noise = self.x[:, :3].argmax(1), noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        if not self.noise:
            return self.x[i], self.y[i]
        return self.x[i] + self.noise * (torch.randn(5) + random.random() + np.random.rand()), self.y[i]


class WeightNorm(dm.ColumnsCallback):
    """A user's column."""

    columns = {"norm": "mean"}

    def column_values(self):
        return {"norm": next(self.model.parameters()).norm()}


class Sampler(Callback):
    """A user's logger for one process, which uses random numbers of its own."""

    def after_step(self):
        torch.rand(3)

    after_epoch = after_step


class NaNSteps(Callback):
    """Every fourth step has a loss that is NaN, on the last rank."""

    def after_loss(self):
        if self.training and self.train_iter % 4 == 2 and rank_distrib() >= num_distrib() - 1:
            self.learn.loss_grad = self.loss_grad * torch.nan
            self.learn.loss = self.loss * torch.nan


# How to make each callback, given the script, a generator for its arguments, and a list for logged rows.
CALLBACKS = {
    "CacheValidation": lambda script, rng, rows: dm.CacheValidation(),
    "ColumnsCallback": lambda script, rng, rows: WeightNorm(),
    "DistCheckpoint": lambda script, rng, rows: dm.DistCheckpoint(every=rng.choice([None, 1, 2, 3])),
    "DistEarlyStopping": lambda script, rng, rows: dm.DistEarlyStopping(
        min_delta=rng.choice([0, 0.1]), patience=rng.randint(1, 3), restore_best=rng.random() < 0.5
    ),
    "DistReduceLROnPlateau": lambda script, rng, rows: dm.DistReduceLROnPlateau(min_delta=rng.choice([0, 0.1])),
    "DistSaveModel": lambda script, rng, rows: dm.DistSaveModel(
        min_delta=rng.choice([0, 0.1]), reset_on_fit=rng.random() < 0.5, keep=rng.randint(1, 3)
    ),
    "DistStop": lambda script, rng, rows: dm.DistStop(every=rng.choice([1, 2, 10]), exit=False),
    "DistTerminateOnNaN": lambda script, rng, rows: dm.DistTerminateOnNaN(skip=2 * script.has_nan_steps),
    "DistWatchdog": lambda script, rng, rows: dm.DistWatchdog(),
    "EpochTimer": lambda script, rng, rows: dm.EpochTimer(),
    "GatherMetrics": lambda script, rng, rows: dm.GatherMetrics(),
    "HistoryLogger": lambda script, rng, rows: dm.HistoryLogger(),
    "LogRows": lambda script, rng, rows: dm.LogRows(rows.append),
    "NamedRun": lambda script, rng, rows: dm.NamedRun(seed=script.seed, fit=script.fit),
    "PeakMem": lambda script, rng, rows: dm.PeakMem(),
    "RankZero": lambda script, rng, rows: dm.RankZero(Sampler(), every=rng.choice([2, 100])),
    "TraceMalloc": lambda script, rng, rows: dm.TraceMalloc(),
    "TrainingStats": lambda script, rng, rows: dm.TrainingStats(),
    "ValidateEvery": lambda script, rng, rows: (
        dm.ValidateEvery(epochs=2) if script.skips_validations else dm.ValidateEvery(rng.randint(2, 5))
    ),
    "ValidateOn": lambda script, rng, rows: dm.ValidateOn("other", other_loader(script)),
    "GradientAccumulation": lambda script, rng, rows: GradientAccumulation(script.bs * rng.randint(2, 3)),
    "MixUp": lambda script, rng, rows: MixUp(),
}
CHANCES = {"DistCheckpoint": 0.7, "DistStop": 0.7, "GatherMetrics": 0.7, "TraceMalloc": 0.3}  # the others have 0.45
TRACKERS = {"DistEarlyStopping", "DistReduceLROnPlateau", "DistSaveModel"}


@dataclass(frozen=True)
class Script:
    """What a user might write. The arguments of its callbacks and its interruptions follow from `seed` too."""

    seed: int
    ranks: int
    n_train: int
    bs: int
    drop_last: bool
    n_valid: int
    valid_bs: int
    workers: int
    batch_norm: bool
    optimizer: str
    fit: str
    epochs: int
    callbacks: tuple[str, ...]  # in the order of adding

    @property
    def has_nan_steps(self):
        return "DistTerminateOnNaN" in self.callbacks and random.Random(f"{self.seed} has NaNs").random() < 0.6

    @property
    def skips_validations(self):
        return "ValidateEvery" in self.callbacks and random.Random(f"{self.seed} validates").random() < 0.35

    def without_observers(self):
        """The same script, with only the callbacks that may change a weight."""
        kept = {"GatherMetrics", "DistCheckpoint", "GradientAccumulation", "MixUp", *TRACKERS}
        if self.has_nan_steps:
            kept.add("DistTerminateOnNaN")
        if TRACKERS & set(self.callbacks) or self.skips_validations:  # they decide from the rows; a loader takes a seed
            kept.add("ValidateEvery")
        if "DistCheckpoint" not in self.callbacks:  # a loader takes a seed from torch's generator, and a cache does not
            kept.add("CacheValidation")
        return replace(self, callbacks=tuple(name for name in self.callbacks if name in kept))


def draw_script(seed):
    rng, ranks = random.Random(seed), 1 + seed % 3
    bs = rng.randint(2, 5)
    # Each callback has its own generator, so that a new one leaves the rest of every script as it is.
    drawn = {name: random.Random(f"{seed} has {name}") for name in CALLBACKS}
    names = [name for name in CALLBACKS if drawn[name].random() < CHANCES.get(name, 0.45)]
    drop_last = rng.random() < 0.6 or "MixUp" in names  # fastai's MixUp fails on a batch of one item
    return Script(
        seed=seed,
        ranks=ranks,
        n_train=ranks * bs * rng.randint(2, 4) + rng.randrange(ranks * bs),
        bs=bs,
        drop_last=drop_last,
        n_valid=rng.choice([1, 2, 5, 7, 12, 13]),
        valid_bs=rng.choice([2, 3, 4, 16]),
        workers=rng.choice([0, 0, 0, 0, 0, 0, 1, 2]),
        batch_norm=drop_last and rng.random() < 0.6,
        optimizer="SGD" if ranks == 3 else rng.choice(["SGD", "Adam"]),  # Adam magnifies the order of summation
        fit=rng.choice(list(FITS)),
        epochs=rng.randint(2, 3),
        callbacks=tuple(sorted(names, key=lambda name: drawn[name].random())),
    )


def other_loader(script):
    return TfmdDL(Items(5, first=2000), script.valid_bs, num_workers=0)


def halves(model):
    return [list(model[:2].parameters()), list(model[2:].parameters())]


def plain_learner(script, folder=".", seed=0):
    """The script's learner, with none of its callbacks."""
    set_seed(seed)
    norm = nn.BatchNorm1d(8) if script.batch_norm else nn.Identity()
    model = nn.Sequential(nn.Linear(5, 8, bias=False), norm, nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 3))
    items = Items(script.n_train, noise=0.1)
    train = TfmdDL(items, script.bs, shuffle=True, drop_last=script.drop_last, num_workers=script.workers)
    valid = TfmdDL(Items(script.n_valid, first=1000), script.valid_bs, num_workers=script.workers // 2)
    learn = Learner(
        DataLoaders(train, valid, device="cpu"),
        model,
        CrossEntropyLossFlat(),
        opt_func=Adam if script.optimizer == "Adam" else partial(SGD, mom=0.9),
        lr=0.05,
        splitter=halves,
        metrics=[accuracy, F1Score(average="macro"), Trail(), dm.StreamF1(), dm.StreamBrier()],
        path=folder,
    )
    learn.logger = ignore
    return learn.remove_cb(ProgressCallback)


def model_state(learn):
    return {name: value.clone() for name, value in getattr(learn.model, "module", learn.model).state_dict().items()}


class Crash(BaseException):
    """Like Ctrl-C, it leaves no time to save."""


class Moment(NamedTuple):
    """A point of a run, which has the same name in every start of the script."""

    fit: int
    step: int  # training steps of this fit so far
    validation: int  # how many have begun since that step
    batch: int  # of that validation, on this rank
    event: str


class Interruption(NamedTuple):
    how: str  # "crash", on all ranks, or "SIGTERM", on one
    rank: int
    at: Moment


class Witness(Callback):
    """Notes a run's moments, rows and validated weights, and interrupts it if asked to."""

    order = 105
    EVENTS = ("after_backward", "after_batch", "before_validate", "after_validate")

    def __init__(self, rank, interruption):
        self.own_rank, self.interruption = rank, interruption
        self.moments, self.epoch_rows, self.validated = [], [], {}
        self.fit_number, self.step, self.n_validations, self.n_batches = -1, 0, 0, 0
        self.depth = 0  # an evaluation inside a fit fires `before_fit` to `after_fit` as well

    def __call__(self, event):
        learn = self.learn
        self.depth += {"before_fit": 1, "after_fit": -1}.get(event, 0)
        if event == "before_fit" and self.depth == 1:
            self.fit_number += 1
        elif event == "before_batch" and learn.training:
            self.step, self.n_validations, self.n_batches = learn.train_iter + 1, 0, 0
        elif event == "before_batch":
            self.n_batches += 1
        elif event == "before_validate":
            if self.depth == 1:  # a run may resume here
                self.step = learn.train_iter
            self.n_validations, self.n_batches = self.n_validations + 1, 0
            self.validated.setdefault((self.fit_number, self.step), model_state(learn))
        elif event == "after_epoch" and self.depth == 1 and len(learn.recorder.values):
            self.epoch_rows.append({"fit": self.fit_number, "step": self.step, "epoch": learn.epoch} | table(learn)[-1])
        if event in self.EVENTS or (event == "after_epoch" and self.depth == 1):
            batch = self.n_batches if event == "after_batch" else 0
            moment = Moment(self.fit_number, self.step, self.n_validations, batch, event)
            if event == "after_batch" and learn.training:
                moment = moment._replace(validation=0, batch=0)
            self.moments.append(moment)
            if self.interruption is not None and self.interruption.at == moment:
                self._interrupt()

    def _interrupt(self):
        if self.interruption.how == "crash":
            raise Crash
        if self.interruption.rank == self.own_rank:
            os.kill(os.getpid(), signal.SIGTERM)


@dataclass
class Outcome:
    """What one start of a script has left on one rank."""

    state: dict  # the model's, at the end
    recorded: list  # the Recorder's rows of the last fit
    history: list  # the rows of HistoryLogger, if the script has one
    logged: list  # the rows that LogRows has sent
    epoch_rows: list  # the Recorder's rows of all fits, each with its `fit` and `step`
    validated: dict  # the model's state at each validation, by fit and step
    moments: list
    is_stopped: bool  # by DistStop
    run_record: dict | None  # on rank 0, if the script has NamedRun
    models: list  # the files of DistSaveModel


def run_record(learn):
    """What must not depend on the interruptions."""
    record = json.loads((learn.path / "run.json").read_text())
    return {"status": record["status"], "fits": [(fit["status"], fit["settings"]["epochs"]) for fit in record["fits"]]}


def start(script, folder, rank, seed=0, interruption=None):
    """Run the script once, in `folder`."""
    logged, witness = [], Witness(rank, interruption)
    # Before the seeding, since making the loader for ValidateOn takes a number from Python's generator.
    cbs = [CALLBACKS[name](script, random.Random(f"{script.seed} makes {name}"), logged) for name in script.callbacks]
    learn = plain_learner(script, folder, seed).add_cbs([*cbs, *[NaNSteps()] * script.has_nan_steps, witness])
    if "DistCheckpoint" in script.callbacks:
        hide_seed(seed)
    with redirect_stdout(StringIO()), warnings.catch_warnings(action="ignore"), distributed(learn), suppress(Crash):
        FITS[script.fit](learn, script.epochs)
    return Outcome(
        state=model_state(learn),
        recorded=table(learn) if interruption is None else [],
        history=learn.history_logger.df.to_dict("records") if "HistoryLogger" in script.callbacks else [],
        logged=logged,
        epoch_rows=witness.epoch_rows,
        validated=witness.validated,
        moments=witness.moments,
        is_stopped="DistStop" in script.callbacks and learn.dist_stop.reason is not None,
        run_record=run_record(learn) if "NamedRun" in script.callbacks and rank == 0 else None,
        models=sorted(path.name for path in learn.path.glob("models/model*.pth")),
    )


def draw_interruptions(script, moments):
    """One or two, in the order of the run, among the moments that every rank has had."""
    by_rank = [moments] * script.ranks
    if script.ranks > 1:
        dist.all_gather_object(by_rank, moments)
    shared = [moment for moment in by_rank[0] if all(moment in theirs for theirs in by_rank)]
    rng = random.Random(f"{script.seed} is interrupted")
    ways = ["crash", "SIGTERM", "SIGTERM"] if "DistStop" in script.callbacks else ["crash"]
    places = sorted(rng.sample(range(len(shared)), rng.randint(1, 2)))
    return [Interruption(rng.choice(ways), rng.randrange(script.ranks), shared[place]) for place in places]


@dataclass
class Runs:
    """One rank's outcomes of one script."""

    whole: Outcome
    unobserved: Outcome
    resumed: Outcome | None = None  # the last start, after the interruptions; only with DistCheckpoint
    interruptions: tuple[Interruption, ...] = ()


def is_too_late(interruption, whole):
    """In the last epoch, early stopping may end the run before the ranks next check for a signal."""
    last = whole.moments[-1]
    return interruption.at.fit == last.fit and not any(
        row["fit"] == last.fit and interruption.at.step <= row["step"] < last.step for row in whole.epoch_rows
    )


def run_every_way(script, folder, rank):
    whole = start(script, folder / "whole", rank)
    runs = Runs(whole, unobserved=start(script.without_observers(), folder / "unobserved", rank))
    if "DistCheckpoint" in script.callbacks:
        runs.interruptions = tuple(draw_interruptions(script, whole.moments))
        # Later starts have other seeds, so all that they know of the run must come from its checkpoint.
        for attempt, interruption in enumerate(runs.interruptions):
            broken = start(script, folder / "broken", rank, seed=attempt, interruption=interruption)
            if attempt == 0:  # a later start may resume beyond its interruption
                assert interruption.at in broken.moments, f"{interruption} never came"
                assert interruption.how == "crash" or broken.is_stopped or is_too_late(interruption, whole), (
                    "SIGTERM had no effect"
                )
        runs.resumed = start(script, folder / "broken", rank, seed=99)
    return runs
