"""`LogRows(step=True)` gives the batches that the learner has trained on, across fits and resumes."""

import pickle

import pytest
from learners import On, classifier, raising

from fastai_distmetrics.all import LogRows, ValidateEvery


def logging_to(steps):
    return LogRows(lambda row, step: steps.append(step), step=True)


def test_the_step_grows_across_fits_and_only_in_training():
    """An epoch has 4 batches."""
    steps = []
    learn = classifier(4, cbs=logging_to(steps))
    learn.fine_tune(2)
    learn.validate()
    learn.lr_find(num_it=6, show_plot=False, suggest_funcs=None)
    learn.fit(1, cbs=[ValidateEvery(3), On(after_epoch=lambda learn: learn.get_preds())])
    learn.fit(1)
    assert steps == [4, 8, 12, 15, 16, 20] and {type(step) for step in steps} == {int}


def test_each_fit_may_bring_its_own_callback_and_may_be_interrupted():
    steps = []
    learn = classifier(4)
    learn.fit(1, cbs=logging_to(steps))
    interrupt = On(after_batch=raising(KeyboardInterrupt, lambda learn: learn.train_iter == 6))
    with pytest.raises(KeyboardInterrupt):
        learn.fit(2, cbs=[logging_to(steps), interrupt])
    pickle.loads(pickle.dumps(learn)).fit(1, cbs=logging_to(steps))
    assert steps == [4, 8, 14]


def test_the_epochs_before_start_epoch_count_once():
    same, new = [], []
    learn = classifier(4, cbs=logging_to(same))
    learn.fit(2)
    learn.fit(3, start_epoch=2)
    classifier(4, cbs=logging_to(new)).fit(4, start_epoch=2)
    assert same == [4, 8, 12] and new == [12, 16]
