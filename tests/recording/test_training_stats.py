"""TrainingStats, against torch's own norm of the gradients."""

import numpy as np
import pytest
import torch
from fastai.callback import schedule  # noqa: F401  It gives Learner `fit_one_cycle`.
from fastai.callback.core import Callback, CancelStepException
from fastai.callback.training import GradientAccumulation, GradientClip
from harness import distributed, run_ranks
from learners import On, assert_same, classifier, table
from torch import nn

from fastai_distmetrics.all import HistoryLogger, NamedRun, TrainingStats, read_runs


def halves(model):
    return [list(model[0].parameters()), list(model[-1].parameters())]


def fit_and_watch(*cbs):
    """The table, and each epoch's mean of what `clip_grad_norm_` finds just before it clips."""
    learn, norms = classifier(n_train=48, splitter=halves, cbs=[TrainingStats(), *cbs]), [[], []]

    def clip(learn):
        norms[learn.epoch].append(nn.utils.clip_grad_norm_(learn.model.parameters(), 0.01).item())

    with distributed(learn):
        learn.fit_one_cycle(2, slice(0.01, 0.1), cbs=On(GradientClip.order, before_step=clip))
    rates = learn.recorder.lrs
    assert [row["lr"] for row in table(learn)] == [rates[len(rates) // 2 - 1], rates[-1]]
    assert_same([row["grad_norm"] for row in table(learn)], np.mean(norms, 1))
    return table(learn)


class Scaled(Callback):
    """As `MixedPrecision` is on a GPU, with an overflow in every third step."""

    order = 10

    def before_fit(self):
        self.learn.scaler = torch.amp.GradScaler("cpu")

    def before_backward(self):
        self.learn.loss_grad = self.scaler.scale(self.loss_grad) * (torch.inf if self.iter % 3 == 0 else 1)

    def before_step(self):
        self.scaler.unscale_(self.opt)
        if self.iter % 3 == 0:
            raise CancelStepException

    def after_step(self):
        self.scaler.update()


@pytest.mark.parametrize("cbs", [[], [GradientAccumulation(12)], [Scaled()]], ids=str)
def test_the_norm_is_of_the_steps_taken_before_clipping_and_unscaled(cbs):
    fit_and_watch(*cbs)


def test_a_param_lr_keeps_its_name(tmp_path):
    learn = classifier(path=tmp_path, cbs=[NamedRun(lr=0.1), HistoryLogger(), TrainingStats()])
    learn.fit_one_cycle(1, 0.1)
    run = read_runs(tmp_path / "runs").iloc[0]
    assert (run.lr, run.last_lr) == (0.1, learn.recorder.lrs[-1])


@pytest.mark.slow
def test_all_ranks_have_the_norm_of_the_averaged_gradients():
    first, second = run_ranks(2, lambda rank: fit_and_watch(GradientAccumulation(8)))
    assert first == second
