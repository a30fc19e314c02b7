"""Names of release 0.2 that the package no longer needs, imported and called as they were then."""

from pathlib import Path

import pytest
import torch
from fastai.callback.training import GradientAccumulation
from fastai.metrics import Dice
from learners import classifier
from resumable import Break, noisy_learner, run_script

from fastai_distmetrics.control.checkpoint_file import CheckpointFile
from fastai_distmetrics.control.learner_state import callback_state, load_callback_state, not_finite
from fastai_distmetrics.control.metric_state import load_metric_state, metric_state
from fastai_distmetrics.control.saved_fit import SavedFit
from fastai_distmetrics.control.script import Script, position_of, script_of
from fastai_distmetrics.diagnostics.stacks import Place
from fastai_distmetrics.diagnostics.verdict import Report, verdict

FILE = Path("models/checkpoint.pth")


def at_start_of_fit(seed):
    learn = noisy_learner(".", seed=seed, wd=0.1)
    learn.create_opt()
    learn.opt.set_hypers(wd=0.1)
    learn.n_epoch = 1
    return learn


def test_a_script_plans_and_a_saved_fit_loads():
    stopped, _ = run_script(".", lambda learn: [learn.fit(1), learn.fit(1)], Break(14), wd=0.1)
    assert len(script_of(stopped, FILE).descriptions()) == 2

    learn, script = at_start_of_fit(seed=1), Script(CheckpointFile(FILE))
    first = script.plan(learn, True, 1, None)
    assert (first.is_skipped, first.is_superseded, first.is_stand_in) == (True, True, False)
    assert position_of(first.state).stage == "finished" and "fit 1, epoch 0, step 3" in first.news
    script.is_interrupted = False
    fit = SavedFit(learn, script, True, None)
    fit.load_weights()
    assert fit.key("end") == (first.seed, 1, "end") and learn.model[0].weight.equal(stopped.model[0].weight)
    assert Script(CheckpointFile(FILE), is_behind=False).plan(learn, True, 1, None).state is None


def test_a_callbacks_state():
    before, after = GradientAccumulation(), GradientAccumulation()
    before.count = 24
    load_callback_state(after, callback_state(before))
    assert after.count == 24


def test_a_metrics_state():
    before, after = Dice(), Dice()
    before.inter, before.union = 3, 8
    load_metric_state(classifier(), after, metric_state(before, set()))
    assert after.value == 0.75


def test_the_phrases_for_what_is_not_finite():
    learn = classifier()
    name, weight = next(learn.model.named_parameters())
    weight.data.fill_(torch.inf)
    assert not_finite(learn) == {f"{name} is infinite"}


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"run": 1, "idle": 9, "place": Place("the loader")}, "Rank 1 has been in the loader for 9 s."),
        ({"run": 1, "silent": True}, "Rank 1 does not answer: it is frozen or dead."),
        ({"run": 1, "gone": True, "exits": {"1": ["at epoch 2", "Stay."]}}, "Rank 1 has left the fit at epoch 2."),
        ({}, "Rank 1 has never reported: not there yet, or without a DistWatchdog."),
    ],
)
def test_a_verdict_from_reports(fields, said):
    reports = [Report(0, run=1, place=Place("the model", collective="barrier")), Report(1, **fields)]
    reports = [Report.loads(report.dumps()) for report in reports]
    assert verdict(reports).splitlines()[0] == f"{said} Rank 0 waits for it in barrier."
    assert [report.answers for report in reports] == [True, "place" in fields]
