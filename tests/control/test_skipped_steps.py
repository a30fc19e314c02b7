"""DistTerminateOnNaN(skip=), against a plain fit that never sees the bad batches."""

import numpy as np
import pytest
import torch
from fastai.callback import core
from fastai.callback.training import GradientAccumulation
from fastai.metrics import accuracy
from fastai.optimizer import Adam
from harness import distributed, run_ranks
from learners import On, classifier, raising, table, weights

from fastai_distmetrics.all import DistTerminateOnNaN, StreamF1


def fit(*cbs):
    learn = classifier(n_train=48, norm=True, opt_func=Adam, metrics=[accuracy, StreamF1()], cbs=list(cbs))
    learn.recorder.train_metrics = True
    with distributed(learn):
        learn.fit(2)
    return learn


def poison(steps, is_here=True):
    def before_batch(learn):
        if learn.training and learn.train_iter in steps and is_here:
            learn.xb = (learn.x * torch.nan,)

    return On(before_batch=before_batch)


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_skipped_step_leaves_no_trace(size):
    steps = [0, 1, 4]

    def run(rank):
        learn = fit(DistTerminateOnNaN(skip=2), poison(steps, rank == size - 1))

        def hide(learn):
            learn.recorder.run_train = learn.train_iter not in steps

        leave_out = raising(core.CancelBatchException, lambda learn: learn.training and learn.train_iter in steps)
        plain = fit(On(-1, before_batch=hide), On(before_batch=leave_out))
        np.testing.assert_array_equal(weights(learn), weights(plain))
        assert table(learn) == [row | {"skipped": n} for row, n in zip(table(plain), [3, 0], strict=True)]
        assert learn.dist_terminate_on_nan.reason is None and "Skipped" not in str(learn.cbs)
        too_many = fit(DistTerminateOnNaN(skip=2), poison([2, 3, 4], rank == 0))
        assert np.isfinite(weights(too_many)).all()
        return too_many.dist_terminate_on_nan.reason

    reasons = run_ranks(size, run) if size > 1 else [run(0)]
    assert set(reasons) == {"the loss is NaN or infinite on rank 0 at epoch 0, step 4, after 2 skipped step(s)"}


def test_a_first_epoch_of_skipped_steps_has_no_train_loss():
    first, second = table(fit(DistTerminateOnNaN(skip=12), poison(range(12))))
    assert (f"{first['train_loss']}", first["skipped"]) == ("", 12) and np.isfinite(second["train_loss"])


def test_an_accumulation_starts_again():
    steps = []
    note = On(after_step=lambda learn: steps.append(learn.train_iter))
    learn = fit(DistTerminateOnNaN(skip=1), poison([4]), GradientAccumulation(12), note)
    assert steps[:3] == [2, 7, 10] and np.isfinite(weights(learn)).all()
    never_steps = fit(DistTerminateOnNaN(skip=1), poison(range(2, 24, 3)), GradientAccumulation(16))
    assert "step 5, after 1 skipped" in never_steps.dist_terminate_on_nan.reason
