import random
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from fastai.callback import core
from fastai.callback.core import Callback, FetchPredsCallback
from fastai.callback.schedule import ParamScheduler, SchedLin
from fastai.callback.tracker import EarlyStoppingCallback, ReduceLROnPlateau, SaveModelCallback
from fastai.callback.training import GradientClip
from fastai.learner import load_learner
from fastai.metrics import accuracy
from fastai.optimizer import OptimWrapper
from fastai.test_utils import synth_learner
from fastai.torch_core import num_distrib
from gpus import GPU
from harness import counted_collectives, distributed, run_ranks
from learners import On, Trail, assert_same, classifier, raising, scripted, table, weights
from torch import nn
from torch.utils.data import TensorDataset

from fastai_distmetrics.all import (
    DistCheckpoint,
    DistEarlyStopping,
    DistStop,
    DistTerminateOnNaN,
    GatherMetrics,
    PeakMem,
    RankZero,
)

OUTER = [f"{side}_{part}" for side in ("before", "after") for part in ("fit", "epoch", "train", "validate")]


def fitted(*cbs, epochs=2, **kwargs):
    learn = classifier(norm=True, metrics=[accuracy, Trail()], cbs=list(cbs), **kwargs)
    learn.model.insert(3, nn.Dropout(0.3))
    assert learn.dls.n_inp == 1  # finding it out draws random numbers, once
    with distributed(learn):
        learn.fit(epochs)
    return learn


def cancelling(part):
    return raising(getattr(core, f"Cancel{part}Exception")())


class Nosy(Callback):
    """Does in `event` all that a logger for one process may."""

    order, is_busy = 51, False

    def __init__(self, event):
        self.seen, self.draws = [], []
        setattr(self, event, self.look)

    def look(self):
        if Nosy.is_busy or len(self.seen) == 4:
            return
        Nosy.is_busy, learn = True, self.learn
        self.draws.append((random.random(), np.random.rand(), torch.rand(1).item()))
        sizes = num_distrib(), len(learn.dls.train), len(learn.get_preds()[0])
        self.seen.append((type(learn.model), sizes, learn.validate(), weights(learn)))
        Nosy.is_busy = False


@pytest.mark.slow
@pytest.mark.parametrize("gathers", [True, False])
def test_it_sees_one_process_and_leaves_the_fit_as_it_was(gathers):
    def run(rank):
        def others():
            return [GatherMetrics()] * gathers + [DistTerminateOnNaN(), DistStop(every=1)]

        events = ["before_fit", "before_validate", "after_batch", "after_epoch", "after_fit"]
        plain, nosy = fitted(*others()), [Nosy(event) for event in events]
        learn = fitted(*others(), *map(RankZero, nosy))
        assert (weights(learn) == weights(plain)).all() and table(learn) == table(plain)
        return [(cb.seen[-1:], cb.draws) for cb in nosy]

    first, second = run_ranks(2, run)
    assert all(looks == ([], []) for looks in second)
    for [(kind, sizes, values, seen_weights)], draws in first:
        assert kind is nn.Sequential and sizes == (1, 4, 23) and len(set(draws)) == len(draws)
        alone = classifier(norm=True, metrics=[accuracy, Trail()])
        state = alone.model.state_dict().values()
        for tensor, part in zip(state, torch.tensor(seen_weights).split([t.numel() for t in state]), strict=True):
            tensor.copy_(part.view(tensor.shape))
        assert_same(values, alone.validate())


@pytest.mark.slow
def test_a_sample_batch_reaches_neither_the_metrics_nor_the_next_shuffle():
    def sample(learn):
        learn.dls.one_batch()
        learn.one_batch(0, learn.dls.valid.one_batch())

    def run(rank):
        plain, learn = fitted(GatherMetrics()), fitted(GatherMetrics(), RankZero(On(51, after_epoch=sample)))
        assert (weights(learn) == weights(plain)).all()
        assert [metric.value for metric in learn.metrics] == [metric.value for metric in plain.metrics]

    run_ranks(2, run)


@pytest.mark.slow
def test_an_exception_in_any_event_is_raised_on_all_ranks_and_the_learner_works_on():
    def run(rank):
        cases = [(event, lambda learn: True) for event in [*OUTER, "after_backward"]]
        for event, when in [*cases, ("after_pred", lambda learn: not learn.training)]:
            cb = RankZero(On(51, **{event: raising(KeyError("planted"), when)}))
            learn = classifier(n_valid=9, metrics=Trail(), cbs=[GatherMetrics(), cb])
            with distributed(learn):
                with pytest.raises(KeyError, match="planted"):
                    learn.fit(1)
                if "fit" in event or "validate" in event:
                    with pytest.raises(KeyError, match="planted"):
                        learn.validate()
                learn.remove_cb(cb).fit(1)
                learn.validate()
        with pytest.raises(RuntimeError, match="CancelBatchException, which only a callback on every rank"):
            fitted(RankZero(On(after_loss=cancelling("Batch"))))

    run_ranks(2, run)


@pytest.mark.slow
def test_a_cancel_reaches_all_ranks_at_the_same_step():
    steps_and_validations = {
        ("before_fit", "Fit"): (0, 0),
        ("after_epoch", "Fit"): (8, 1),
        ("after_batch", "Fit"): (3, 0),
        ("after_batch", "Epoch"): (6, 0),
        ("after_step", "Train"): (6, 2),
        ("before_validate", "Valid"): (16, 0),
    }

    def run(rank):
        for (event, cancel), expected in steps_and_validations.items():
            ends = []
            cb = RankZero(On(51, **{event: cancelling(cancel)}, after_fit=ends.append), every=3)
            learn = fitted(GatherMetrics(), PeakMem(), cb, n_train=64)
            losses = [row["valid_loss"] for row in table(learn)]
            assert len(ends) == (rank == 0) and (learn.train_iter, np.isfinite(losses).sum()) == expected, event
            yield weights(learn).tolist()

    first, second = run_ranks(2, lambda rank: list(run(rank)))
    assert first == second


@pytest.mark.slow
def test_a_cancel_is_dropped_if_its_phase_has_ended_meanwhile():
    def run(rank):
        ender = On(60, after_batch=cancelling("Epoch"))
        return fitted(ender, RankZero(On(after_step=cancelling("Train")))).train_iter

    assert run_ranks(2, run) == [2, 2]


@pytest.mark.slow
def test_steps_make_no_exchange():
    def run(rank):
        counts = []
        for n in (16, 48):
            with counted_collectives() as calls:
                fitted(RankZero(On(after_batch=len_of_batch)), epochs=1, n_train=n)
            with counted_collectives() as without:
                fitted(epochs=1, n_train=n)
            counts.append(len(calls) - len(without))
        return counts

    def len_of_batch(learn):
        return len(learn.to_detach(learn.pred))

    short, long = run_ranks(2, run)[0]
    assert short == long > 0


@pytest.mark.slow
def test_fastais_trackers_decide_for_all_ranks():
    def run(rank):
        ends = []

        def note(learn):
            ends.append(weights(learn)[:40].tolist())

        for wrap in (RankZero, lambda cb: cb):
            trackers = (
                SaveModelCallback("score"),
                ReduceLROnPlateau("score"),
                EarlyStoppingCallback("score", patience=2),
            )
            learn = scripted(classifier(norm=True, cbs=list(map(wrap, trackers))), [1, 3, 2, 2, 9])
            learn.add_cb(On(62, after_train=note))
            with distributed(learn):
                learn.fit(5)
            ends.extend([weights(learn).tolist(), learn.opt.hypers[0]["lr"]])
        return ends

    first, second = run_ranks(2, run)
    assert first == second and len(first) == 12 and first[:6] == first[6:]
    assert first[4][:40] == first[1]


@pytest.mark.slow
def test_one_that_changes_a_step_is_refused_by_the_end_of_the_first():
    def run(rank):
        halving = On(after_step=lambda learn: learn.model[0].weight.data.mul_(0.5))
        for cb, steps in ((halving, 1), (ParamScheduler({"lr": SchedLin(1, 0)}), 1), (GradientClip(1e9), 0)):
            with distributed(classifier(cbs=RankZero(cb))) as learn:
                with pytest.raises(ValueError, match=f"Add {cb!r} on every rank, without RankZero"):
                    learn.fit(1)
            assert learn.train_iter == steps
            yield weights(learn).tolist()

    first, second = run_ranks(2, lambda rank: list(run(rank)))
    assert first == second
    classifier(cbs=RankZero(GradientClip())).fit(1)  # one process has nobody to drift from


class Fetching(Callback):
    order, remove_on_fetch = 51, True

    def before_fit(self):
        self.sizes = []
        self.learn.add_cb(FetchPredsCallback())

    def after_epoch(self):
        self.sizes.append(len(self.learn.fetch_preds.preds[0]))

    def after_fit(self):
        self.learn.remove_cb(FetchPredsCallback)


@pytest.mark.slow
def test_callbacks_that_it_adds_stay_on_rank_0():
    def run(rank):
        learn = classifier(cbs=[GatherMetrics(), DistEarlyStopping(patience=9), PeakMem()])
        before, cb = list(learn.cbs), Fetching()
        with distributed(learn):
            for _ in range(2):
                learn.fit(2, cbs=RankZero(cb))
        assert learn.cbs[: len(before)] == before and not {"fetch_preds", "fetching"} & set(vars(learn))
        return vars(cb).get("sizes")

    assert run_ranks(2, run) == [[23, 23], None]


class Exporting(Callback):
    order, epochs = 70, 0

    def after_epoch(self):
        self.epochs += 1
        self.learn.export()


@pytest.mark.slow
def test_what_it_exports_loads_in_one_process(tmp_path, monkeypatch):
    def run(rank):
        learn = synth_learner(cbs=[GatherMetrics(), RankZero(Exporting)], path=tmp_path)
        with distributed(learn), mock.patch.object(TensorDataset, "new_empty", lambda self: self, create=True):
            learn.fit(2)
        return weights(learn)

    final, learn = run_ranks(2, run)[0], load_learner(Path("export.pkl"))
    assert (weights(learn) == final).all()
    monkeypatch.setattr(learn, "export", list)
    learn.fit(1)
    assert learn.exporting.epochs == 3


@pytest.mark.slow
def test_a_rate_that_it_sets_reaches_all_ranks_with_torchs_optimiser_too():
    def run(rank):
        halve = On(after_epoch=lambda learn: learn.opt.set_hyper("lr", learn.opt.hypers[0]["lr"] / 2))
        adam = partial(OptimWrapper, opt=torch.optim.Adam)
        assert (weights(fitted(RankZero(halve), opt_func=adam)) == weights(fitted(halve, opt_func=adam))).all()

    run_ranks(2, run)


@pytest.mark.slow
def test_a_checkpoint_keeps_its_state():
    def run(rank):
        for stop_at in (5, None):
            stop = On(after_batch=lambda learn, at=stop_at: learn.train_iter == at and learn.dist_stop.request())
            cbs = [RankZero(EarlyStoppingCallback("score", patience=2)), DistCheckpoint(), DistStop(every=1), stop]
            with distributed(scripted(classifier(cbs=cbs), [3, 2, 1, 0, 0, 0])) as learn:
                learn.fit(6)
        return learn.epoch

    assert run_ranks(2, run) == [2, 2]


@pytest.mark.slow
def test_on_rank_0_alone_it_is_named():
    def run(rank):
        with pytest.raises(ValueError, match="every rank"):
            fitted(*[RankZero(On())] * (rank == 0))

    run_ranks(2, run)


def test_bad_arguments():
    with pytest.raises(TypeError, match="takes one callback"):
        RankZero([On()])
    with pytest.raises(TypeError, match="Add it without RankZero"):
        RankZero(GatherMetrics())


@pytest.mark.cuda
@pytest.mark.parametrize("event", ["after_step", "after_train"])
def test_it_may_call_the_model_in_training_mode_under_sync_batch_norm(event):
    def run(rank):
        outputs, validated = [], []

        def call_the_model(learn):
            x = torch.arange(20.0).view(4, 5).to(GPU)
            linear, norm = learn.model[:2]
            assert isinstance(norm, nn.SyncBatchNorm) and norm.training
            with torch.no_grad():
                learn.model(x)
                own = nn.functional.batch_norm(linear(x), None, None, norm.weight, norm.bias, training=True)
                outputs.append(torch.allclose(norm(linear(x)), own, atol=1e-5))

        note = On(after_pred=lambda learn: learn.training or validated.append(weights(learn).tolist()))
        learn = classifier(norm=True, device=GPU, cbs=[RankZero(On(**{event: call_the_model})), note])
        with learn.distrib_ctx():
            learn.fit(2)
        return outputs, validated, weights(learn).tolist()

    first, second = run_ranks(2, run, backend="gpu")
    assert first[0] and all(first[0]) and not second[0]
    assert first[1] and first[1:] == second[1:]  # the weights, with the running statistics


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2])
def test_a_bare_assert_arrives_as_itself(size):
    def run(rank):
        for event in ("after_batch", "after_epoch"):
            with pytest.raises(AssertionError):
                fitted(RankZero(On(**{event: raising(AssertionError())})))

    run_ranks(size, run)
