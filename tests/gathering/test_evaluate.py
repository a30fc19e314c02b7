"""An evaluation at any moment is exact, and changes no bit of the training."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from applications import seeded
from fastai.callback.fp16 import MixedPrecision
from fastai.callback.mixup import MixUp
from fastai.callback.progress import CSVLogger
from fastai.callback.training import GradientAccumulation
from fastai.learner import Metric, Recorder
from fastai.metrics import F1Score, accuracy
from fastai.torch_core import num_distrib, set_seed
from harness import distributed, run_ranks
from learners import On, Trail, assert_same, classifier, weights
from torch import nn

from fastai_distmetrics.all import GatherMetrics, HistoryLogger, StreamF1, dist_evaluate

CALLS = {
    "dist_evaluate": dist_evaluate,
    "validate": lambda learn: learn.validate(),
    "get_preds": lambda learn: learn.get_preds(ds_idx=0),
}
MOMENTS = ["before_fit", "before_epoch", "before_batch", "after_pred", "after_backward", "after_batch", "after_train"]
MOMENTS += ["before_validate", "after_validate", "after_epoch", "after_fit"]


class InPlace(Metric):
    def __init__(self):
        self.rows, self.total = [], torch.zeros(())

    def reset(self):
        self.rows.clear()
        self.total.zero_()

    def accumulate(self, learn):
        self.rows.append(len(learn.y))
        self.total += learn.y.sum()

    @property
    def value(self):
        return float(self.total) / sum(self.rows)


def jitter(part):
    if isinstance(part, tuple):  # `dl.new` maps it over an item's parts, and the first loader does not
        return tuple(map(jitter, part))
    return part + (random.random() + np.random.rand() + torch.rand(())) / 100 if part.is_floating_point() else part


def noisy(cbs):
    """Draws from every generator, and has state in the model, the gradients, the metrics and the callbacks."""
    metrics = [accuracy, F1Score(average="macro"), Trail(), InPlace()]
    learn = classifier(9, n_train=32, norm=True, metrics=metrics, cbs=[GradientAccumulation(12), MixUp(), *cbs])
    learn.model.insert(3, nn.Dropout(0.3))
    learn.dls.train.after_item = learn.dls.valid.after_item = jitter
    learn.recorder.train_metrics = True
    return learn


def outcome(cbs):
    with distributed(noisy(cbs)) as learn:
        learn.fit_one_cycle(2, 0.1)
    recorder = learn.recorder
    rows = [list(row) for row in recorder.values]
    return weights(learn).tolist(), rows, recorder.lrs, [float(x) for x in recorder.losses], random.random()


def evaluating(call, moments, order):
    """At each of these events, and at steps 1 and 2 of a phase that is not sharded; never inside its own call."""
    busy = []

    def event(learn, moment):
        if not busy and (
            not moment.endswith(("batch", "pred", "backward"))
            or (learn.iter in (1, 2) and (learn.training or not num_distrib()))
        ):
            busy.append(1)
            try:
                call(learn)
            finally:
                busy.pop()

    return On(order, **{moment: lambda learn, moment=moment: event(learn, moment) for moment in moments})


@pytest.mark.slow
@pytest.mark.parametrize(("size", "call"), [(1, "get_preds"), (1, "validate"), (2, "dist_evaluate")])
def test_training_is_the_same_to_the_bit(size, call):
    def run(rank):
        def ours():
            return [GatherMetrics(), HistoryLogger()]

        return [outcome([*ours(), *cbs]) for cbs in ([], *[[evaluating(CALLS[call], MOMENTS, o)] for o in (20, 70)])]

    for without, *others in run_ranks(size, run):
        assert others == [without] * 2


@pytest.mark.slow
def test_it_needs_none_of_our_callbacks():
    def run(rank):
        moments = [moment for moment in MOMENTS if moment != "after_fit"]
        return outcome([]), outcome([evaluating(dist_evaluate, moments, 0)])

    for without, with_it in run_ranks(2, run):
        assert with_it == without


@pytest.mark.slow
@pytest.mark.parametrize("gathers", [False, True])
def test_the_values_in_mid_epoch_are_those_of_one_process(gathers):
    def make():
        return classifier(norm=True, metrics=[accuracy, Trail(), StreamF1(), accuracy])

    def run(rank):
        seen = []

        def look(learn):
            if learn.training and learn.iter == 0:
                state = {name: value.clone() for name, value in learn.model.module.state_dict().items()}
                seen.append((dist_evaluate(learn), dist_evaluate(learn, other), state))

        learn = make().add_cbs([On(after_batch=look)] + [GatherMetrics()] * gathers)
        other = learn.dls.valid.new(learn.dls.valid.dataset[:7])
        with distributed(learn):
            learn.fit(2)
        return seen

    ranks, plain = run_ranks(3, run), make()
    for moments in zip(*ranks, strict=True):
        plain.model.load_state_dict(moments[0][2])
        for main, other, _ in moments:
            assert list(main) == ["loss", "accuracy", "trail", "f1", "accuracy_2"]
            assert_same(list(main.values()), plain.validate())
            assert_same(list(other.values()), plain.validate(dl=plain.dls.valid.new(plain.dls.valid.dataset[:7])))


def test_outside_a_fit_it_leaves_the_records_alone():
    learn = classifier(metrics=accuracy, quiet=False, cbs=[CSVLogger("fastais.csv"), HistoryLogger()])
    learn.fit(2)
    before = list(learn.recorder.values), Path("fastais.csv").read_text(), set(vars(learn)), list(learn.cbs)
    assert list(dist_evaluate(learn).values()) == learn.final_record[1:]
    assert (learn.recorder.values, Path("fastais.csv").read_text(), set(vars(learn)), learn.cbs) == before
    assert list(dist_evaluate(learn.remove_cbs([Recorder, CSVLogger, learn.progress])).values()) == before[0][-1][1:]


@pytest.mark.slow
def test_a_language_model_keeps_its_hidden_state():
    def trained(cbs):
        learn = seeded("language model").add_cbs([GatherMetrics(), *cbs])
        learn.fit(1)
        return weights(learn).tolist()

    assert trained([evaluating(dist_evaluate, ["after_batch"], 0)]) == trained([])


def test_the_gradient_scaler_and_the_progress_bar_stay_the_fits():
    def look(learn):
        if learn.training:
            before = learn.scaler, learn.progress.pbar, learn.progress.mbar
            learn.validate()
            assert (learn.scaler, learn.progress.pbar, learn.progress.mbar) == before
            assert learn.progress.mbar.child is before[1]

    learn = classifier(quiet=False, cbs=[GatherMetrics(), MixedPrecision(), On(after_batch=look)])
    learn.fit(1)
    assert len(learn.recorder.lrs) == 4


def test_a_callback_does_not_get_the_event_that_it_evaluates_in():
    seen = []
    peek = On(after_validate=lambda learn: seen.append(dist_evaluate(learn)["loss"]))
    learn = classifier(cbs=[GatherMetrics(), peek])
    learn.fit(2)
    assert seen == [row[1] for row in learn.recorder.values]
    with pytest.raises(RuntimeError, match=r"On\.after_batch starts an evaluation that fires the same.*self\.training"):
        classifier(cbs=On(after_batch=dist_evaluate)).fit(1)


def test_repeated_random_passes_differ_as_in_plain_fastai():
    passes = []

    def sample(learn):
        passes.extend(learn.get_preds()[0].tolist() for _ in range(2))

    learn = classifier(cbs=[GatherMetrics(), On(after_epoch=sample)])
    learn.dls.valid.after_item = jitter
    learn.fit(1)
    assert passes[0] != passes[1]


@pytest.mark.slow
def test_test_time_augmentation_from_a_callback():
    def trained(cbs):
        learn = seeded("vision").add_cbs([GatherMetrics(), *cbs])
        learn.dls.train.fake_l.num_workers = learn.dls.valid.fake_l.num_workers = 0
        set_seed(0)
        learn.fit(1)
        return weights(learn).tolist()

    rows = []
    calls = evaluating(lambda learn: rows.append(len(learn.tta(n=2)[0])) or learn.summary(), ["after_batch"], 0)
    assert trained([calls]) == trained([]) and set(rows) == {23}


@pytest.mark.slow
def test_outside_a_fit_on_several_ranks():
    def run(rank):
        with distributed(classifier(norm=True, metrics=[accuracy, Trail()])) as learn:
            before = learn.model, list(learn.dls.loaders), list(learn.cbs)
            values = dist_evaluate(learn)
            assert (learn.model, learn.dls.loaders, learn.cbs) == before
            learn.fit(1)
        return list(values.values())

    assert_same(run_ranks(2, run), [classifier(norm=True, metrics=[accuracy, Trail()]).validate()] * 2)


@pytest.mark.slow
def test_a_callbacks_own_calls_keep_its_events_in_pairs_and_leave_idle_metrics_readable():
    events, busy, values = [], [], []

    def after_validate(learn):
        events.append(-1)
        if not busy:
            busy.append(1)
            learn.get_preds()
            busy.pop()

    pairs = On(before_validate=lambda learn: events.append(1), after_validate=after_validate)
    classifier(cbs=[GatherMetrics(), pairs]).fit(1)
    assert events == [1, -1, 1, -1]
    peek = On(after_train=lambda learn: values.append((learn.validate()[1], learn.metrics[0].value.item())))
    classifier(metrics=accuracy, cbs=[GatherMetrics(), peek]).fit(1)
    assert values[0][0] == values[0][1]
