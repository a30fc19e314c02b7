"""A user's own classes. `released_files.py` runs this file as `__main__`, so that an export holds them by value."""

import torch

from fastai_distmetrics.all import ColumnsCallback, EpochTimer, LoopCallback, MergeableMetric, StreamMetric, StreamRMSE


class Hits(MergeableMetric):
    """The accuracy."""

    states = {"hits": (0, "sum"), "seen": (0, "sum")}

    def accumulate(self, learn):
        self.hits += int((learn.pred.argmax(1) == learn.y).sum())
        self.seen += len(learn.y)

    @property
    def value(self):
        return self.hits / self.seen


class StreamHits(StreamMetric):
    """The accuracy again. Its `states` hold the base class's merge rules, so the pickle names those."""

    states = {**StreamMetric.states, "seen": (None, "sum")}
    _name = "stream_hits"

    def __init__(self):
        super().__init__("macro", None, None, True, None, None)

    def _start(self, task, pred, device):
        self.counts = torch.zeros(task.size, dtype=torch.int64, device=device)
        self.seen = torch.zeros(1, dtype=torch.int64, device=device)
        return task

    def _count(self, task, pred, target):
        labels = target.flatten()
        self.counts += labels[pred.argmax(1).flatten() == labels].bincount(minlength=task.size)
        self.seen += len(labels)

    def _compute(self, task):
        return int(self.counts.sum()) / int(self.seen)


class FirstLogitMSE(StreamRMSE):
    """Its pickle names the merge rules of the regression metrics."""

    states = {**StreamRMSE.states}

    def __init__(self):
        super().__init__(inputs=lambda pred, y: (pred[:, 0], y), name="first_logit_mse")

    def _compute(self, task):
        return super()._compute(task) ** 2


class CountSteps(LoopCallback):
    n_steps = 0

    def before_training(self):
        self.n_steps = 0

    def around_step(self, work):
        work()
        self.n_steps += self.phase == "train"


class StepsColumn(ColumnsCallback):
    columns = {"steps": "sum"}
    higher_is_better = {"steps": True}

    def column_values(self):
        return {"steps": self.learn.count_steps.n_steps * self.ranks.size}


class RankTimer(EpochTimer):
    """Its pickle names the rules of the timer's columns."""

    columns = {**EpochTimer.columns, "last_rank": "max"}

    def column_values(self):
        return super().column_values() | {"last_rank": self.ranks.rank}
