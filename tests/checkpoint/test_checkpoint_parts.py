"""The parts of a checkpoint: packed values, metrics in mid-epoch, and what release 0.2 stored of them."""

import shutil
import sys
from collections import namedtuple
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.training import GradientAccumulation
from fastai.learner import Metric
from fastai.metrics import F1Score, accuracy
from harness import run_ranks
from learners import Trail, caught_warnings
from released_runs import skip_if_torch_draws_otherwise
from resumable import Break, assert_resumes_exactly, hold_idle_bias, run_script
from torchmetrics import MeanAbsoluteError

from fastai_distmetrics import all as dm
from fastai_distmetrics.checkpoint import plan
from fastai_distmetrics.checkpoint.packing import packed, unpacked

FIXTURE = Path(__file__).parents[1] / "fixtures/0.2/training_metrics.pth"
CPU = torch.device("cpu")


class Span(NamedTuple):
    low: float
    high: float

    @property
    def width(self):
        return self.high - self.low


def through_a_file(value):
    torch.save(packed(value), "value.pth")
    return unpacked(torch.load("value.pth", weights_only=True), CPU)


def test_a_namedtuple_comes_back_as_its_own_class():
    Local = namedtuple("Local", "span rest")

    class Checked(Local):
        def __new__(cls, width):
            return super().__new__(cls, Span(0, width), None)

    top = torch.tensor([1.0, 3.0, 2.0]).topk(1)
    values = [Span(1, 3), Local(Span(0, 1), [(2,)]), Checked(4), top]
    loaded = through_a_file(values)
    assert loaded == values and [type(value) for value in loaded] == [Span, Local, Checked, type(top)]
    assert loaded[1].span.width == 1 and type(loaded[1].rest[0]) is tuple and loaded[3].indices == 1


def test_a_namedtuple_whose_class_is_gone_keeps_its_fields_and_imports_nothing(monkeypatch, tmp_path):
    (tmp_path / "old_script.py").write_text("raise AssertionError('it was imported')")
    monkeypatch.syspath_prepend(tmp_path)
    saved = packed(Span(1, 3))
    saved["args"][1] = "old_script"
    first, second = unpacked([saved, saved], CPU)
    assert repr(first) == "Span(low=1, high=3)" and type(first) is type(second) is not Span
    assert "old_script" not in sys.modules


def test_a_namedtuple_whose_fields_have_changed_keeps_the_saved_ones():
    saved = packed(Span(1, 3))
    saved["args"][3] = ["start", "end"]
    assert unpacked(saved, CPU)._asdict() == {"start": 1, "end": 3}


class LossSpan(Callback):
    span = Span(np.inf, 0)

    def after_step(self):
        self.span = Span(min(self.span.low, self.loss.item()), max(self.span.high, self.loss.item()))

    def state_dict(self):
        return {"span": self.span}

    def load_state_dict(self, state):
        self.span = state["span"]


def test_a_callback_resumes_with_a_namedtuple(tmp_path):
    runs = assert_resumes_exactly(tmp_path, lambda learn: learn.fit(1), Break(2), cbs=lambda: [LossSpan()], n=16)
    assert runs[1].loss_span.span.width == runs[0].loss_span.span.width > 0


def with_training_metrics(make):
    def fits(learn):
        learn.metrics, learn.recorder.train_metrics = make(), True
        learn.fit(1)

    return fits


class ExactSum:
    def reset(self):
        self.total = Fraction(0)


class MeanLabel(Metric):
    """A checkpoint cannot hold a `Fraction`, so only its own methods can resume it."""

    def __init__(self):
        self.sum = ExactSum()

    def reset(self):
        self.sum.reset()

    def accumulate(self, learn):
        self.sum.total += Fraction(int(learn.y.sum()), len(learn.y))

    @property
    def value(self):
        return float(self.sum.total)

    def state_dict(self):
        return {"total": str(self.sum.total)}

    def load_state_dict(self, state):
        self.sum.total = Fraction(state["total"])


class CountsItems(dm.StreamF1):
    """A user's subclass that keeps more than its base knows of."""

    def reset(self):
        super().reset()
        self.n_items = 0

    def accumulate(self, learn):
        super().accumulate(learn)
        self.n_items += len(learn.y)

    @property
    def value(self):
        return super().value + self.n_items


def first_score(pred, y):
    return pred[:, 0], y.float()


def test_metrics_with_a_state_dict_of_their_own_or_an_inherited_one(tmp_path):
    def metrics():
        return [MeanLabel(), dm.StreamF1(), CountsItems(), dm.TorchMetric(MeanAbsoluteError(), inputs=first_score)]

    assert "step 2" in assert_resumes_exactly(tmp_path, with_training_metrics(metrics), Break(2), n=16)[2]


def test_a_state_dict_that_cannot_be_stored_does_not_fail_the_checkpoint():
    class Odd(MeanLabel):
        def state_dict(self):
            return {"total": self.sum.total}

    run_script(".", with_training_metrics(Odd), Break(1), n=8)
    learn, said = run_script(".", with_training_metrics(Odd), n=8)
    assert "step 1" in said and "odd is left empty" in said and np.isnan(learn.recorder.values[0][1])


def script_with_training_metrics(folder, *breaks):
    def fits(learn):
        hold_idle_bias(learn)
        learn.metrics = [
            accuracy,
            F1Score(average="macro"),
            Trail(),
            dm.StreamF1(),
            dm.StreamRecall(),
            CountsItems(name="counts_items"),
            dm.StreamRocAuc(),
            dm.StreamAveragePrecision(max_mib=0.001, tolerance=1),
            dm.StreamR2(inputs=first_score),
            *dm.metric_columns(dm.StreamPrecision(average=None), range(2)),
        ]
        learn.recorder.train_metrics = True
        learn.fit_one_cycle(3, 0.02)

    def cbs():
        trackers = [dm.DistEarlyStopping(patience=5), dm.DistSaveModel()]
        return [dm.GatherMetrics(), GradientAccumulation(32), *trackers]

    return run_script(folder, fits, *breaks, cbs=cbs, n=160, bs=20, width=4, valid_bs=2)


@pytest.mark.slow
def test_training_metrics_that_release_0_2_saved_in_mid_epoch(tmp_path):
    """The fixture is the file of `script_with_training_metrics(Path(), Break(7))` on 2 ranks."""
    (tmp_path / "old/models").mkdir(parents=True)
    shutil.copy(FIXTURE, tmp_path / "old/models/checkpoint.pth")

    def run(rank):
        plan._draw_seed = lambda *args: torch.load(FIXTURE, weights_only=True)["seed"]  # 0.2 drew it otherwise
        with caught_warnings() as texts:
            unbroken, _ = script_with_training_metrics(tmp_path / "unbroken")
            resumed, said = script_with_training_metrics(tmp_path / "old")
        assert rank or "epoch 1, step 3" in said
        assert not [text for text in texts if "heckpoint" in text]
        return [
            [np.array(getattr(learn.recorder, name), float) for learn in (resumed, unbroken)]
            for name in ("values", "losses", "lrs")
        ]

    ranks = run_ranks(2, run)
    skip_if_torch_draws_otherwise()
    for pairs in ranks:
        for got, expected in pairs:  # another CPU may round otherwise than the fixture's did
            np.testing.assert_allclose(got, expected, rtol=1e-5)
