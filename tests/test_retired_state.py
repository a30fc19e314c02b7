"""The functions for a learner's state that release 0.2 had."""

import torch
from fastai.callback.training import GradientAccumulation
from fastai.metrics import Dice
from learners import classifier

from fastai_distmetrics.retired_state import (
    callback_state,
    load_callback_state,
    load_metric_state,
    metric_state,
    not_finite,
)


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
