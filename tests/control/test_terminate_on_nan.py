"""A loss that is not finite on one rank."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch
from accelerate import DistributedDataParallelKwargs
from fastai.callback import core, fp16
from fastai.callback.fp16 import MixedPrecision
from fastai.callback.training import GradientAccumulation
from gpus import GPU
from harness import counted_collectives, distributed, run_ranks
from learners import On, classifier, raising, weights
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

from fastai_distmetrics.all import (
    DistStop,
    DistTerminateOnNaN,
    GatherMetrics,
)


def poison(when, value=float("nan")):
    def event(learn):
        if when(learn):
            learn.xb = (learn.xb[0] * value,)

    return On(before_batch=event)


def stopped_by_nan(rank, extra, device="cpu"):
    before = []
    cbs = [On(-20, before_batch=lambda learn: before.append(weights(learn))), DistTerminateOnNaN(), *extra]
    cbs.append(poison(lambda learn: rank == 1 and learn.training and learn.train_iter == 3))
    with distributed(classifier(n_train=96, norm=True, cbs=cbs, device=device)) as learn:
        learn.fit(2)
        steps, after = len(before), weights(learn)
        learn.remove_cb(cbs[-1]).fit(1)
    assert np.isfinite(after).all() and np.isfinite(weights(learn)).all()
    assert (after[:48] == before[3][:48]).all()  # the first layer, as it was before that step
    return steps


def half_precision_with_accumulation():
    """fastai asks for CUDA's autocast and scaler, which do nothing without a GPU. The CPU's are real."""
    fp16.autocast = lambda device, dtype: torch.autocast("cpu", dtype)
    fp16.GradScaler = lambda device, **options: torch.GradScaler("cpu", init_scale=2.0**20, **options)  # it overflows
    return [GradientAccumulation(8), MixedPrecision()]


@pytest.mark.slow
def test_nan_on_one_rank_stops_all_before_the_step():
    def run(rank):
        return stopped_by_nan(rank, []), stopped_by_nan(rank, half_precision_with_accumulation())

    assert run_ranks(3, run) == [(4, 4)] * 3


@pytest.mark.cuda
def test_nan_on_gpus():
    assert run_ranks(2, lambda rank: stopped_by_nan(rank, [], GPU), backend="gpu") == [4, 4]


@pytest.mark.cuda(real="mixed precision")
def test_nan_with_mixed_precision_on_gpus():
    assert run_ranks(2, lambda rank: stopped_by_nan(rank, [MixedPrecision()], GPU), backend="gpu") == [4, 4]


@pytest.mark.slow
def test_the_rank_is_named_and_validation_counts():
    def run(rank):
        reasons = []
        for training in (True, False):
            bad = On(
                after_loss=lambda learn, t=training: rank == 1 and learn.training == t and learn.loss.mul_(torch.inf)
            )
            with distributed(classifier(cbs=[DistTerminateOnNaN(), GatherMetrics()])) as learn:
                bad.order = -20
                learn.fit(3, cbs=bad)
                learn.validate(cbs=bad)
            reasons.append(learn.dist_terminate_on_nan.reason)
        return reasons

    said = "the loss is NaN or infinite on rank 1 at epoch 0, "
    assert run_ranks(2, run) == [[said + "step 0", said + "in validation"]] * 2


def test_lazy_batch_norm():
    learn = classifier(cbs=DistTerminateOnNaN())
    learn.model[1] = torch.nn.LazyBatchNorm1d(affine=False)
    learn.fit(2)
    assert len(learn.recorder.values) == 2


def bad_loss(rank, step):
    """Infinite on rank 1, with gradients that are all finite."""

    def event(learn):
        if rank == 1 and learn.training and learn.train_iter == step:
            learn.loss, learn.loss_grad = learn.loss + torch.inf, learn.loss_grad + torch.inf

    return On(-20, after_loss=event)


def without_sync():
    stack = ExitStack()
    return On(
        before_batch=lambda learn: stack.enter_context(learn.model.no_sync()), after_pred=lambda learn: stack.close()
    )


def freezing_the_last_bias():
    return On(-20, before_fit=lambda learn: learn.model[-1].bias.requires_grad_(False))


def thawing_it_behind_ddps_back():
    return On(20, before_fit=lambda learn: learn.model.module[-1].bias.requires_grad_(True))


@pytest.mark.slow
def test_the_check_makes_a_collective_only_where_ddp_may_not_carry_the_news():
    def run(rank):
        unused = {"kwargs_handlers": [DistributedDataParallelKwargs(find_unused_parameters=True)]}
        comm_hook = On(20, before_fit=lambda learn: learn.model.register_comm_hook(None, noop_hook))
        cancel = raising(core.CancelBackwardException())
        cases = {
            "usual": ([], {}),
            "accumulation": ([GradientAccumulation(8)], {}),
            "frozen": ([freezing_the_last_bias()], {}),
            "thawed": ([freezing_the_last_bias(), thawing_it_behind_ddps_back()], {}),
            "no_sync": ([without_sync()], {}),
            "comm hook": ([comm_hook], {}),
            "cancelled early": ([without_sync(), On(-15, before_backward=cancel)], {}),
            "cancelled late": ([On(15, before_backward=cancel)], {}),
            "unused": ([], unused),
        }
        found = {}
        for name, (cbs, options) in cases.items():
            made = []
            with counted_collectives() as calls:
                start = On(-30, before_backward=lambda learn: calls.clear())
                end = On(20, after_backward=lambda learn, made=made: made.append(list(calls)))
                learn = classifier(n_train=48, cbs=[start, bad_loss(rank, 2), DistTerminateOnNaN(), end, *cbs])
                with learn.distrib_ctx(sync_bn=False, **options):
                    learn.fit(1)
            assert learn.dist_terminate_on_nan.reason.endswith("on rank 1 at epoch 0, step 2"), name
            assert not any(parameter._backward_hooks for parameter in learn.model.parameters())
            found[name] = made
        return found

    for found in run_ranks(2, run):
        for name, made in found.items():
            is_carried = name in ("usual", "accumulation", "frozen", "thawed")
            assert made == [[] if is_carried else ["all_reduce"]] * 2, name


@pytest.mark.slow
@pytest.mark.parametrize("extra", [list, half_precision_with_accumulation])
def test_a_healthy_fit_keeps_every_bit(extra):
    def run(rank):
        ends = []
        for cbs in ([], [DistTerminateOnNaN()]):
            with distributed(classifier(n_train=192, norm=True, cbs=[*cbs, *extra()])) as learn:
                learn.fit(1)
            ends.append(weights(learn).tobytes())
        return ends[0] == ends[1], learn.dist_terminate_on_nan.reason

    assert run_ranks(2, run) == [(True, None)] * 2


@pytest.mark.slow
def test_the_statistics_are_those_from_before_the_step():
    def run(rank):
        means = []
        note = On(-20, before_batch=lambda learn: means.append(learn.model.module[1].running_mean.clone()))
        bad = poison(lambda learn: rank == 1 and learn.train_iter == 3)
        with distributed(classifier(n_train=96, norm=True, cbs=[note, DistTerminateOnNaN(), bad])) as learn:
            learn.fit(1)
        return len(means), learn.model[1].running_mean.tolist(), means[3].tolist()

    (steps, first, before), (_, second, _) = run_ranks(2, run)
    assert steps == 4 and first == second == before


def test_it_can_be_added_in_the_middle_of_an_epoch():
    add = On(after_batch=lambda learn: learn.train_iter == 1 and learn.add_cb(DistTerminateOnNaN()))
    learn = classifier(cbs=[DistStop(), add, bad_loss(1, 2)])
    learn.fit(1)
    assert learn.dist_terminate_on_nan.reason.endswith("step 2")
