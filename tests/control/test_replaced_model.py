"""`DistSaveModel`, when someone else writes to its file."""

from pathlib import Path
from unittest import mock

import pytest
import torch
from fastai.torch_core import rank_distrib
from harness import distributed, run_ranks
from learners import On, caught_warnings, classifier, raising, scripted, weights

from fastai_distmetrics.all import DistCheckpoint, DistSaveModel, GatherMetrics

FILE = Path("models/model.pth")


def write_over():
    torch.save(classifier(seed=1).model.state_dict(), FILE)


def rename_over():
    FILE.unlink()
    write_over()


def make(*cbs, meddle=None, **options):
    """A learner whose best epoch is the first, and the list of its weights after each."""
    seen = []

    def after_train(learn):
        seen.append(weights(learn))
        if meddle and learn.epoch == 2 and rank_distrib() == 0:
            meddle()

    cbs = [DistSaveModel("score", **options), GatherMetrics(), On(after_train=after_train), *cbs]
    return scripted(classifier(4, cbs=cbs), [9, 1, 1]), seen


@pytest.mark.slow
def test_all_ranks_end_with_their_own_best_or_raise():
    def run(rank):
        for meddle in (None, write_over, rename_over, FILE.unlink):
            learn, seen = make(meddle=meddle)
            with distributed(learn), caught_warnings() as said:
                learn.fit(3)
            assert (weights(learn) == seen[0]).all()
            assert sum("model.pth has been" in text for text in said) == (rank == 0 and meddle is not None)

        with mock.patch("fastai_distmetrics.control.best_model.TemporaryFile", side_effect=OSError("No space left")):
            learn, seen = make()
            with distributed(learn):
                learn.fit(3)
            assert (weights(learn) == seen[0]).all()
            learn, seen = make(meddle=write_over)
            with pytest.raises(RuntimeError, match="has been replaced"), distributed(learn):
                learn.fit(3)
            assert (weights(learn) == seen[-1]).all()

    run_ranks(2, run)


def test_the_best_of_an_earlier_fit_is_kept_too_and_the_other_file_is_left():
    learn, seen = make(meddle=write_over, reset_on_fit=False)
    learn.fit(1)
    with pytest.warns(UserWarning, match="has been replaced"):
        learn.fit(3)
    assert (weights(learn) == seen[0]).all()
    assert (weights(learn.load("model", with_opt=False)) == weights(classifier(seed=1))).all()


def test_a_loaded_state_knows_its_file():
    first, _ = make()
    first.fit(1)
    write_over()
    second, _ = make()
    second.save_model.load_state_dict(first.save_model.state_dict())
    with pytest.raises(RuntimeError, match="has been replaced"):
        second.fit(2, start_epoch=1)


@pytest.mark.slow
def test_a_resumed_run_ends_with_its_own_best():
    first, seen = make(DistCheckpoint(), On(before_train=raising(OSError("x"), lambda learn: learn.epoch == 2)))
    with pytest.raises(OSError):
        first.fit(3)
    write_over()
    second, _ = make(DistCheckpoint(), On(before_train=lambda learn: None), meddle=write_over)
    with pytest.warns(UserWarning, match="has been replaced"):
        second.fit(3)
    assert (weights(second) == seen[0]).all()
