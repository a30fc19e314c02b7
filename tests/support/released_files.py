"""The exports, reports, named runs and checkpoints in `fixtures/`: how they were made, and what is read from them.

`released_runs.py` calls each `pin_` function in an empty folder. Nothing here draws a random number, and all train with
SGD, which does not scale up rounding errors. So the pinned values hold for any torch, on any processor.
"""

import json
import shutil
import sys
import tempfile
from contextlib import chdir, contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import torch
from fastai.callback.core import Callback
from fastai.callback.progress import ProgressCallback
from fastai.callback.training import GradientClip
from fastai.data.core import DataLoaders, Datasets, TfmdDL
from fastai.data.transforms import Categorize, ItemGetter
from fastai.learner import Learner, ValueMetric, load_learner
from fastai.losses import BCEWithLogitsLossFlat, CrossEntropyLossFlat, MSELossFlat
from fastai.metrics import DiceMulti, F1Score, accuracy, accuracy_multi, mae
from fastai.optimizer import SGD
from fastcore.imports import noop
from harness import distributed, run_ranks
from learners import On, raising, weights
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

from fastai_distmetrics import all as dm

VOCAB = ["ant", "bee", "cat"]
N_TRAIN, N_VALID = 16, 30


def write_json(path, content):
    Path(path).write_text(json.dumps(content) + "\n")


@contextmanager
def in_empty_folder():
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        yield Path(folder)


def copy_folder(source, target):
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.lock"))


def as_lists(frame):
    """A table with its index, as JSON gives it back."""
    return json.loads(frame.reset_index().to_json(orient="split", index=False, double_precision=15))


# Learners


def data(task):
    """The items' five features, and their targets."""
    x = (torch.arange(1.0, 1 + N_TRAIN + N_VALID)[:, None] * torch.tensor([1.0, 2.3, 3.7, 5.1, 7.9])).sin()
    scores = x[:, :3] + 0.5 * x[:, 2:]
    return x, {"classes": scores.argmax(1), "labels": (scores > 0).float(), "numbers": scores}[task]


def loaders(task="classes"):
    x, y = data(task)
    target = [ItemGetter(1)]
    if task == "classes":
        y, target = [VOCAB[label] for label in y], [ItemGetter(1), Categorize(VOCAB)]
    splits = [list(range(N_TRAIN)), list(range(N_TRAIN, len(x)))]
    items = Datasets(list(zip(x, y, strict=True)), [[ItemGetter(0)], target], splits=splits)
    return items.dataloaders(bs=4, shuffle=False, num_workers=0, device="cpu")


def learner(task="classes", start=0, dls=None, **kwargs):
    """Another `start` gives other first weights."""
    model = nn.Sequential(nn.Linear(5, 6), nn.LeakyReLU(0.1), nn.Linear(6, 3))
    for i, parameter in enumerate(model.parameters(), start):
        parameter.data = 0.4 * (torch.arange(parameter.numel()) ** 2 + i).sin().view_as(parameter)
    loss = {"classes": CrossEntropyLossFlat, "labels": BCEWithLogitsLossFlat, "numbers": MSELossFlat}[task]()
    learn = Learner(loaders(task) if dls is None else dls, model, loss, opt_func=SGD, lr=0.2, **kwargs)
    learn.logger = noop
    return learn.remove_cb(ProgressCallback)


def is_measured(column):
    """Whether it is a time or an amount of memory, which no two runs share."""
    return column in ("started", "time", "seconds") or column.endswith("_s") or column.startswith(("cpu_", "py_"))


def history(path):
    table = dm.read_history(path)
    return as_lists(table[[column for column in table if not is_measured(column)]])


# Exports


def class_metrics():
    """Each public metric for classes, with arguments that are not the defaults."""
    return [
        dm.StreamPrecision("weighted"),
        dm.StreamRecall(classes=["ant", "cat"]),
        dm.StreamF1(),
        dm.StreamFBeta(2, ignore_index=[1, 7]),
        dm.StreamDice("micro"),
        dm.StreamJaccard(task="multi-class"),
        dm.StreamBalancedAccuracy(),
        dm.StreamMCC(),
        dm.StreamKappa(weights="linear"),
        dm.StreamConfusion(),
        dm.StreamRocAuc(),
        dm.StreamAveragePrecision("weighted"),
        dm.StreamOperatingPoint("precision", recall=0.7),
        dm.StreamBrier(),
        dm.StreamECE(n_bins=5),
        dm.TorchMetric(MulticlassAccuracy(3, top_k=2, average="micro"), name="top2"),
    ]


def number_metrics():
    rmse, *others = (
        make(multioutput="pooled") for make in (dm.StreamRMSE, dm.StreamExplainedVariance, dm.StreamPearson)
    )
    return [rmse, dm.StreamR2(multioutput=[1, 2, 3]), *others]


def classifier():
    """It has every public callback."""
    learn = learner()
    learn.metrics = [*class_metrics(), *dm.metric_columns(dm.StreamF1(None), learn.dls.vocab)]
    cbs = [
        dm.NamedRun(fold=1),
        dm.GatherMetrics(),
        dm.CacheValidation(),
        dm.ValidateEvery(3),
        dm.ValidateOn("extra", loaders().valid),
        dm.DistEarlyStopping("roc_auc", patience=20, restore_best=True),
        dm.DistSaveModel(),
        dm.DistReduceLROnPlateau(min_delta=1, patience=3, factor=2),
        dm.DistTerminateOnNaN(),
        dm.DistStop(),
        dm.DistCheckpoint(),
        dm.RankZero(GradientClip(0.5)),
        dm.PeakMem(),
        dm.TraceMalloc(),
        dm.EpochTimer(),
        dm.DistWatchdog(),
        dm.HistoryLogger(),
        dm.LogRows(noop, safe_names=True),
    ]
    return learn.add_cbs(cbs)


def export_classifier(file):
    """Its trackers' best values come from this fit, from `load_state_dict`, and from no fit at all."""
    learn = classifier()
    learn.fit(2)
    plateau = learn.dist_reduce_lr_on_plateau
    plateau.load_state_dict(plateau.state_dict())
    learn.add_cb(dm.DistEarlyStopping("f1", patience=20)).export(file)


def export_regressor(file):
    cosines = dm.metric_columns(partial(torch.cosine_similarity, dim=0), {"first_cosine": 0, "last_cosine": 2})
    learn = learner("numbers", metrics=number_metrics() + cosines, cbs=[dm.GatherMetrics(), dm.HistoryLogger()])
    learn.fit(2)
    learn.export(file)


def export_subclasses(file):
    user = {"__name__": "__main__"}
    exec(compile(Path(__file__).with_name("released_subclasses.py").read_text(), "train.py", "exec"), user)
    metrics = [user[name]() for name in ("Hits", "StreamHits", "FirstLogitMSE")]
    cbs = [user[name]() for name in ("CountSteps", "StepsColumn", "RankTimer")]
    learn = learner(metrics=metrics, cbs=[*cbs, dm.GatherMetrics(), dm.HistoryLogger()])
    learn.fit(2)
    learn.export(file)


class ExportAfterEpoch(Callback):
    """It takes itself out of the export, whose reader would otherwise need this module."""

    order = 70

    def __init__(self, file):
        self.file = file

    def after_epoch(self):
        if self.epoch == 1:
            self.learn.remove_cb(self).export(self.file)


def export_in_mid_fit(file):
    """On 2 ranks, inside `distrib_ctx`. After an epoch's row, `EpochTimer` holds keys of private classes."""

    def fit(rank):
        with distributed(classifier().remove_cb(dm.RankZero).add_cb(GradientClip(0.5))) as learn:
            learn.add_cb(ExportAfterEpoch(file)).fit(3)

    run_ranks(2, fit)


EXPORTS = {
    "classifier": (export_classifier, "classes"),
    "regressor": (export_regressor, "numbers"),
    "subclasses": (export_subclasses, "classes"),
    "mid_fit": (export_in_mid_fit, "classes"),
}


def load_export(file):
    learn = load_learner(file)
    learn.dls = loaders(EXPORTS[file.stem][1])
    return learn


def validated(learn):
    names = ["loss", *learn.metrics.attrgot("name")]
    return dict(zip(names, map(float, learn.validate()), strict=True))


def trackers(learn):
    kinds = dm.DistEarlyStopping, dm.DistSaveModel, dm.DistReduceLROnPlateau
    return [[cb.best, cb.best_epoch, cb.wait] for cb in learn.cbs if isinstance(cb, kinds)]


def trained(learn):
    learn.fit(2)
    rows = history(learn.path / "history.csv")
    return {"history": rows, "weights": weights(learn).tolist(), "trackers": trackers(learn)}


def pin_exports(target):
    target.mkdir()
    for name, (export, _) in EXPORTS.items():
        file = target / f"{name}.pkl"
        with in_empty_folder():
            export(file)
        with in_empty_folder():
            learn = load_export(file)
            values = {"python": sys.version_info[:2], "trackers": trackers(learn), "validated": validated(learn)}
            write_json(file.with_suffix(".json"), values | {"trained": trained(learn)})


# Reports


def report_metrics(task):
    """Between them, they have each of the six kinds of statistic, and each metric that a report's file rebuilds."""
    if task == "classes":
        return [accuracy, *class_metrics(), DiceMulti(), F1Score(average="macro"), ValueMetric(lambda: 7, "seven")]
    if task == "labels":
        return [accuracy_multi, dm.StreamF1("samples", thresh=0.45), dm.StreamMCC(), dm.StreamRocAuc("micro")]
    return [mae, *number_metrics(), dm.StreamR2(name="pooled_r2", multioutput="pooled")]


REPORTS = ["classes", "labels", "numbers"]
SITES = pd.Categorical(["north", "south"] * (N_VALID // 2))


def reported_learner(task):
    learn = learner(task)
    learn.fit(3)
    learn.metrics = report_metrics(task)
    return learn


def read_with_metrics(file):
    """With the metrics whose code the file cannot hold."""
    replayed = "top2", "f1_score", "r2"
    return dm.read_report(file, [m for m in report_metrics(file.stem) if getattr(m, "name", "") in replayed])


def report_tables(report):
    """Without the notes, whose wording may change."""
    summaries = {"all": report.summary(n_resamples=40), "by_site": report.summary("site", "patient", n_resamples=40)}
    tables = {name: summary.drop(columns="note") for name, summary in summaries.items()}
    return {name: as_lists(table) for name, table in (tables | {"items": report.items}).items()}


def pin_reports(target):
    for task in REPORTS:
        report = dm.dist_report(reported_learner(task))
        report.add(site=SITES, patient=np.arange(N_VALID) // 3)
        report.save(target / f"{task}.report")
        write_json(target / f"{task}.json", report_tables(report))


# Named runs


def named_run(status, *cbs):
    """`status` is only a param here. `cbs` bring it about."""
    run = dm.NamedRun(end=status, widths=[5, 6], lr=0.2)
    return learner(metrics=[accuracy, dm.StreamBrier()], cbs=[run, dm.HistoryLogger(), dm.DistStop(every=1), *cbs])


def is_at(learn, epoch, step):
    return learn.training and (learn.epoch, learn.iter + 1) == (epoch, step)


def stop_at(epoch, step):
    return On(after_batch=lambda learn: is_at(learn, epoch, step) and learn.dist_stop.request())


def runs_tables(folder):
    return {monitor or "last": as_lists(dm.read_runs(folder, monitor)) for monitor in (None, "accuracy", "brier")}


def pin_runs(target):
    def copy_as_a_kill_leaves_it(learn):
        if is_at(learn, 1, 2):
            copy_folder(learn.path, target / learn.path.name)

    with mock.patch("socket.gethostname", return_value="node1"):
        learn = named_run("finished")
        learn.fit(2)
        learn.fit(3, lr=2)
        named_run("stopped", stop_at(3, 2)).fit(5)
        fail = raising(ZeroDivisionError("planted"), lambda learn: is_at(learn, 2, 2))
        with suppress(ZeroDivisionError):
            named_run("failed", On(after_batch=fail)).fit(5)
        copy_folder("runs", target)
        named_run("running", On(after_batch=copy_as_a_kill_leaves_it)).fit(2)
    write_json(target / "tables.json", runs_tables(target))


# Checkpoints


class RotatingDL(TfmdDL):
    """Each pass starts 3 items further on. Only its own state says where."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.n_passes = 0

    def get_idxs(self):
        self.n_passes += 1
        return np.roll(np.arange(self.n), -3 * self.n_passes).tolist()

    def state_dict(self):
        return {"n_passes": self.n_passes}

    def load_state_dict(self, state):
        self.n_passes = state["n_passes"]


class Steepen(Callback):
    """Sets a switch in epoch 1 alone, so a run that resumes later has it only from the checkpoint."""

    def before_epoch(self):
        if self.epoch == 1:
            self.learn.model[1].negative_slope = 0.6


def checkpointed(folder, *cbs, start=0):
    """One start of a script with 4 epochs of 4 steps. Returns the learner, and the steps that it has trained."""
    dls = loaders()
    dls = DataLoaders(RotatingDL(dls.train_ds, bs=4, num_workers=0), dls.valid, device="cpu")
    steps = []
    ours = [dm.DistCheckpoint(), dm.DistStop(every=1), dm.GatherMetrics(), dm.HistoryLogger(), dm.DistSaveModel()]
    ours += [dm.DistEarlyStopping(patience=9), dm.DistReduceLROnPlateau(min_delta=1, factor=1.5)]
    noting = On(after_step=lambda learn: steps.append((learn.epoch, learn.iter)))
    learn = learner(start=start, dls=dls, path=folder, cbs=[*ours, Steepen(), noting, *cbs])
    columns = dm.metric_columns(dm.StreamF1(None), VOCAB)
    rmse = dm.StreamRMSE(inputs=lambda pred, y: (pred[:, 0], y))
    learn.metrics = [accuracy, F1Score(average="macro"), *class_metrics(), *columns, rmse]
    learn.opt_func = partial(SGD, mom=0.9)
    learn.recorder.train_metrics = True
    learn.fit(4)
    return learn, steps


def run_outcome(learn):
    return {
        "weights": weights(learn).tolist(),
        "slope": learn.model[1].negative_slope,
        "losses": torch.stack(learn.recorder.losses).tolist(),
        "lrs": list(learn.recorder.lrs),
        "rows": [list(map(float, row)) for row in learn.recorder.values],
        "history": history(learn.path / "history.csv"),
        "trackers": trackers(learn),
    }


def pin_checkpoints(target):
    unbroken, _ = checkpointed("finished")
    checkpointed("stopped", stop_at(2, 2))
    for name in ("finished", "stopped"):
        copy_folder(name, target / name)
    write_json(target / "unbroken.json", run_outcome(unbroken))
