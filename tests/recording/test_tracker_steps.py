"""`LogRows(step=True)` gives the batches that the learner has trained on, across fits and resumes."""

import pickle
import shutil
from pathlib import Path

import pytest
from harness import run_ranks
from learners import On, caught_warnings, classifier, raising
from released_runs import fine_tuned
from resumable import Break, Crash, crash, noisy_learner, run_script

from fastai_distmetrics.all import DistCheckpoint, LogRows, ValidateEvery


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


@pytest.mark.slow
@pytest.mark.parametrize("keeps_finished_fits", [True, False])
@pytest.mark.filterwarnings("ignore:Fit . was finished and is skipped")
def test_a_script_that_is_started_again_logs_the_unbroken_runs_steps(tmp_path, keeps_finished_fits):
    """An epoch has 3 batches. The first start is killed in the second fit, and the second start in the third."""
    steps = []

    def fits(learn):
        learn.fit(1, cbs=logging_to(steps))
        learn.fit(2, cbs=logging_to(steps))
        learn.fit(2, cbs=logging_to(steps))

    for breaks in ([Break(3 + 5, how=crash)], [Break(2 + 2, how=crash)], []):
        run_script(tmp_path, fits, *breaks, every=1, n=12)
        if not keeps_finished_fits:
            shutil.rmtree(tmp_path / "models/finished_fits", ignore_errors=True)  # a run that is over has none
    assert steps == [3, 6, 9, 12, 15]


def test_a_cell_that_is_run_again_does_not_count_its_steps_twice(tmp_path):
    steps = []
    learn = noisy_learner(tmp_path, [DistCheckpoint(), logging_to(steps), Break(3 + 5, how=crash)], n=12)
    with pytest.raises(Crash):
        learn.fine_tune(2)
    learn.fine_tune(2)
    assert steps == [3, 6, 9]


@pytest.mark.slow
def test_a_checkpoint_of_0_2_has_no_count_and_needs_none(tmp_path):
    """It was saved at step 2 of the third of four epochs, which have 5 steps on 2 ranks."""

    def run(rank):
        steps = []
        with caught_warnings() as said:
            fine_tuned(tmp_path / "run", logging_to(steps))
        return steps, [text for text in said if "LogRows" in text]

    shutil.copytree(Path(__file__).parents[1] / "fixtures/0.2/two_ranks", tmp_path / "run")
    assert run_ranks(2, run) == [([15, 20], []), ([], [])]


def test_fits_count_from_before_the_callback_was_added():
    steps = []
    learn = classifier(4, cbs=ValidateEvery(9))
    learn.fit(2)
    learn.fit(1, cbs=logging_to(steps))
    assert steps == [12]
