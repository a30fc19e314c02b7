"""A refusal names the arguments that were typed. The expected texts are the calls themselves."""

from functools import partial

import pytest
import torch
from fastai import optimizer
from fastai.callback.core import CancelFitException
from fastai.callback.schedule import ParamScheduler, SchedLin
from learners import On
from resumable import differences, noisy_learner

from fastai_distmetrics.checkpoint.identity import describe_fit
from fastai_distmetrics.checkpoint.setting_text import learning_rate_as_typed, optimiser_as_typed


def thirds(model):
    return [list(model[i].parameters()) for i in (0, 1, 3)]


def descriptions(call, **options):
    """One for each fit that `learn.{call}` makes."""

    def describe(learn):
        found.append(describe_fit(learn, {}))
        raise CancelFitException

    found = []
    learn = noisy_learner(".", [On(before_epoch=describe)], splitter=thirds, **options)
    eval(f"learn.{call}", {"learn": learn, "ParamScheduler": ParamScheduler, "SchedLin": SchedLin})
    return found


@pytest.mark.parametrize(
    "call",
    [
        "fit_one_cycle(lr_max=0.02)",
        "fit_one_cycle(lr_max=slice(0.009))",
        "fit_one_cycle(lr_max=slice(1e-06, 0.0003), div=10, pct_start=0.1)",
        "fit_one_cycle(lr_max=[0.001, 0.005, 0.007], div_final=100, pct_start=0.6)",
        "fit_one_cycle(lr_max=0.001234, pct_start=0.9)",
        "fit_flat_cos(lr=0.004)",
        "fit_flat_cos(lr=slice(0.0001, 0.5), pct_start=0.5)",
        "fine_tune(base_lr=0.002)",
    ],
)
def test_fastais_cycles(call):
    for fit in descriptions(call.replace("(", "(2, ", 1)):
        assert learning_rate_as_typed(fit["settings"]["the learning rate"]) == f"as in {call}"


@pytest.mark.parametrize(
    ("saved", "here", "said"),
    [
        ("fit(1, 0.01)", "fit(1, slice(1e-4, 0.03))", "was 0.01, and is now slice(0.0001, 0.03)"),
        ("fit_sgdr(2, 1, 0.05)", "fit(3, 0.05)", "was a schedule that starts at 0.05, and is now 0.05"),
        ("fine_tune(1, 0.02)", "fine_tune(1, 0.02, lr_mult=4)", "and is now as in fine_tune(base_lr=0.02, lr_mult=4)"),
        (
            "fit(1, cbs=ParamScheduler({'lr': SchedLin(0.1, 0)}))",
            "fit(1, cbs=ParamScheduler({'lr': SchedLin(0.1, 0.05)}))",
            "is still a schedule that starts at 0.1, but differs in another argument or a later digit",
        ),
    ],
)
def test_other_rates(saved, here, said):
    (phrase,) = differences(descriptions(saved)[-1], descriptions(here)[-1])
    assert phrase.startswith("the learning rate") and phrase.endswith(said)


def test_optimisers():
    names = ["SGD", "RMSProp", "Adam", "RAdam", "QHAdam", "Larc", "Lamb", "ranger"]
    funcs = {name: getattr(optimizer, name) for name in names}
    funcs["OptimWrapper(AdamW)"] = partial(optimizer.OptimWrapper, opt=torch.optim.AdamW)
    for name, func in funcs.items():
        assert optimiser_as_typed(descriptions("fit(1)", opt_func=func)[0]["settings"]["the optimiser"]) == name
