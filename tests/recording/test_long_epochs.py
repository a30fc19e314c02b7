"""Validation by steps together with resuming, and the guide's EMA."""

import json
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from fastai.callback.core import Callback
from fastai.learner import ValueMetric
from fastai.torch_core import get_model
from harness import distributed, run_ranks
from learners import On, caught_warnings, classifier, weights
from resumable import Break, Items, assert_resumes_exactly, crash, outcome, run_script
from torch import nn

from fastai_distmetrics.all import (
    CacheValidation,
    DistEarlyStopping,
    DistSaveModel,
    GatherMetrics,
    HistoryLogger,
    ValidateEvery,
    ValidateOn,
    read_history,
)

GUIDE = Path(__file__).parents[2] / "nbs/guides/long_epochs.ipynb"


@pytest.mark.slow
def test_the_guides_ema_saves_the_average_that_scored():
    (cell,) = [cell for cell in json.loads(GUIDE.read_text())["cells"] if "class WithEMA" in "".join(cell["source"])]

    def run(rank):
        guide = {"nn": nn, "deepcopy": deepcopy, "Callback": Callback, "get_model": get_model}
        exec("".join(cell["source"]), guide)

        def make():
            learn = classifier(n_train=40, norm=True)
            learn.model = guide["WithEMA"](learn.model, decay=0.5)
            return learn

        learn, saver = make(), DistSaveModel()
        averages = [learn.model.live[0].weight.detach().clone()]
        follow = On(
            after_step=lambda learn: averages.append((averages[-1] + get_model(learn.model).live[0].weight) / 2)
        )
        with distributed(learn), caught_warnings() as said:
            learn.fit(2, 3.0, cbs=[guide["UpdateEMA"](), GatherMetrics(), ValidateEvery(2), saver, follow])
        torch.testing.assert_close(learn.model.ema[0].weight, averages[saver.best_step])
        plain = classifier(n_train=40, norm=True)
        plain.model.load_state_dict(learn.model.ema.state_dict())
        assert plain.validate()[0] == pytest.approx(saver.best) and not said
        return weights(learn).tolist()

    first, second = run_ranks(2, run)
    assert first == second


@pytest.mark.slow
def test_a_resumed_run_has_the_rows_and_the_early_stop_of_the_unbroken_one(tmp_path):
    """An epoch has 7 steps. The frozen epoch scores higher than the rest, and must be forgotten all the same."""
    scores = {3: 1, 6: 2, 7: 3, 9: 5, 12: 4, 14: 4, 15: 4}

    def fits(learn):
        learn.metrics = ValueMetric(lambda: scores[learn.train_iter] + 9 * (learn.n_epoch == 1), "score")
        learn.fine_tune(5, 0.02)

    def cbs():
        other = ValidateOn("other", [(Items(6).x, Items(6).y)])
        trackers = [DistEarlyStopping("score", patience=3), DistSaveModel("score")]
        return [ValidateEvery(3), other, GatherMetrics(), HistoryLogger(), *trackers]

    def run(rank):
        # At a validation's step, before the second fit's first row, after a row that is not saved, and in a validation.
        breaks = Break(3), Break(5), Break(9, how=crash), Break(2, training=False)
        unbroken, resumed, _ = assert_resumes_exactly(tmp_path, fits, *breaks, cbs=cbs, every=4, n=56)
        for learn in (unbroken, resumed):
            assert (learn.dist_early_stopping.best_step, learn.dist_early_stopping.stopped_step) == (9, 15)

    run_ranks(2, run)
    want, got = (
        read_history(tmp_path / name / "history.csv").drop(columns=["time", "epoch_s", "started"])
        for name in ("unbroken", "broken")
    )
    assert list(want.step) == [3, 6, 7, *scores] and got.equals(want)


@pytest.mark.slow
def test_under_a_checkpoint_too_the_weights_are_those_of_a_run_without_it(tmp_path):
    def trained(name, *more):
        script = run_script(tmp_path / name, lambda learn: learn.fit(2), cbs=lambda: [CacheValidation(), *more], n=20)
        return outcome(script[0])["weights"]

    assert trained("with", ValidateEvery(2)) == trained("without")
