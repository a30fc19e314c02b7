"""A resumed run against the unbroken one, with no tolerance."""

import math
import operator
from fractions import Fraction
from functools import partial

import pytest
import torch
from fastai.callback import fp16
from fastai.callback.core import Callback
from fastai.callback.data import WeightedDL
from fastai.callback.mixup import MixUp
from fastai.callback.progress import ProgressCallback
from fastai.callback.tracker import EarlyStoppingCallback, ReduceLROnPlateau, SaveModelCallback
from fastai.callback.training import GradientAccumulation, ShortEpochCallback
from fastai.data.core import TfmdDL
from fastai.data.transforms import Normalize
from fastai.metrics import F1Score, accuracy
from fastai.optimizer import OptimWrapper, ranger
from fastai.torch_core import TensorImage
from harness import run_ranks
from learners import On, Trail, assert_same, caught_warnings, scripted, weights
from resumable import Break, Crash, Items, assert_resumes_exactly, crash, noisy_learner, outcome, run_script, sigterm

import fastai_distmetrics.all as library
from fastai_distmetrics.all import (
    DistCheckpoint,
    DistEarlyStopping,
    DistReduceLROnPlateau,
    DistSaveModel,
    DistTerminateOnNaN,
    HistoryLogger,
    MergeableMetric,
    StreamF1,
    StreamRocAuc,
    metric_columns,
    read_history,
)
from fastai_distmetrics.metrics.regression import RegressionMetric

FITS = {
    "fine_tune": lambda learn: learn.fine_tune(2, 0.02),
    "fit_flat_cos": lambda learn: learn.fit_flat_cos(3, 0.02),
    "fit_sgdr": lambda learn: learn.fit_sgdr(2, 1, 0.02),
    "three fits": lambda learn: [learn.fit(1), learn.freeze(), learn.fit(1, wd=0.1), learn.fit(1)],
}


def history(folder):
    rows = read_history(folder / "history.csv")
    return rows[[name for name in rows if name not in ("time", "started") and not name.endswith("_s")]]


@pytest.mark.slow
def test_the_script_is_random(tmp_path):
    first, second = (run_script(tmp_path / str(seed), FITS["fit_sgdr"], seed=seed)[0] for seed in (0, 1))
    assert outcome(first)["losses"][-1] != outcome(second)["losses"][-1]
    epochs = first.dls.train.dataset.log["loaded"][-3 * 46 :]
    assert epochs[:46] != epochs[46:92] and sorted(epochs[:46]) == list(range(46))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fine_tune", "fit_flat_cos", "three fits"])
def test_each_kind_of_fit_stopped_and_crashed(name, tmp_path):
    breaks = Break(4), Break(3, training=False), Break(5, how=crash), Break(9), Break(1, "after_epoch", crash, False)
    options = {"cbs": lambda: [MixUp(), GradientAccumulation(12), HistoryLogger()], "every": 3}
    unbroken, resumed, said = assert_resumes_exactly(tmp_path, FITS[name], *breaks, **options)
    assert said.count("Resuming") == 1
    assert history(tmp_path / "broken").equals(history(tmp_path / "unbroken"))
    assert len(resumed.history_logger.df) == 3

    again, said = run_script(tmp_path / "broken", FITS[name], seed=5, **options)
    assert outcome(again) == outcome(unbroken) and said.count("it has finished") == len(said.splitlines()) > 0
    assert history(tmp_path / "broken").equals(history(tmp_path / "unbroken"))
    assert len(again.dls.train.dataset.log["loaded"]) <= 1  # fastai's look at the first item; the probe leaves no trace


@pytest.mark.slow
def test_ranks_and_workers(tmp_path):
    def run(rank):
        def cbs():
            return [MixUp(), GradientAccumulation(12), HistoryLogger(), DistTerminateOnNaN()]

        one_rank = sigterm if rank == 1 else bool
        breaks = Break(2, how=one_rank), Break(1, how=one_rank, training=False), Break(5, how=crash)
        options = {"cbs": cbs, "workers": 2, "every": 3}
        assert_resumes_exactly(tmp_path / str(rank), FITS["fine_tune"], *breaks, **options)

    run_ranks(2, run)
    assert history(tmp_path / "0/broken").equals(history(tmp_path / "0/unbroken"))
    assert not (tmp_path / "1").exists()  # no disk is shared


@pytest.mark.slow
def test_three_ranks_up_to_the_order_of_summation(tmp_path):
    def run(rank):
        fit = partial(run_script, fits=lambda learn: learn.fit(3), opt_func=partial(OptimWrapper, opt=torch.optim.SGD))
        run_script(tmp_path / "broken", fit.keywords["fits"], Break(5), opt_func=fit.keywords["opt_func"])
        assert_same(weights(fit(tmp_path / "broken")[0]), weights(fit(tmp_path / "unbroken")[0]), rtol=1e-4)

    run_ranks(3, run)


@pytest.mark.slow
def test_the_number_of_workers_may_change(tmp_path):
    def run(rank):
        run_script(tmp_path / "broken", FITS["fit_sgdr"], Break(14), workers=2)
        resumed, _ = run_script(tmp_path / "broken", FITS["fit_sgdr"], workers=1)
        assert outcome(resumed) == outcome(run_script(tmp_path / "unbroken", FITS["fit_sgdr"])[0])

    run_ranks(1, run)


@pytest.mark.slow
def test_skipped_batches_are_never_loaded(tmp_path):
    unbroken, resumed, said = assert_resumes_exactly(tmp_path, lambda learn: learn.fit(2), Break(11 + 7))
    rest = unbroken.dls.train.dataset.log["loaded"][-46 + 7 * 4 :]
    assert resumed.dls.train.dataset.log["loaded"] in (rest, [0, *rest])
    assert said == f"Resuming from {tmp_path}/broken/models/checkpoint.pth at fit 0, epoch 1, step 7.\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    "loader",
    [
        lambda: torch.utils.data.DataLoader(Items(44), 4, shuffle=True),
        lambda: torch.utils.data.DataLoader(Items(44), 4, shuffle=True, generator=torch.Generator()),
        lambda: WeightedDL(Items(44), 4, wgts=range(44), shuffle=True, num_workers=0),
        lambda: list(zip(Items(44).x.split(4), Items(44).y.split(4), strict=True)),
    ],
)
def test_other_loaders(loader, tmp_path):
    def fits(learn):
        learn.dls.loaders[0] = loader()
        learn.fit(2)

    assert "epoch 1, step 3" in assert_resumes_exactly(tmp_path, fits, Break(14))[2]


@pytest.mark.slow
@pytest.mark.parametrize("opt_func", [ranger, partial(OptimWrapper, opt=torch.optim.AdamW)])
def test_other_optimisers(opt_func, tmp_path):
    assert_resumes_exactly(tmp_path, FITS["fine_tune"], Break(4), Break(4), opt_func=opt_func, n=20)


@pytest.mark.slow
def test_a_gradient_scaler_in_the_middle_of_an_accumulation(tmp_path, monkeypatch):
    scaler = torch.GradScaler("cpu", enabled=False).__class__  # fastai asks for CUDA's, which does nothing here
    monkeypatch.setattr(fp16, "autocast", lambda device, dtype: torch.autocast("cpu", dtype))
    monkeypatch.setattr(fp16, "GradScaler", lambda device, **_: scaler("cpu", init_scale=2.0**20, growth_interval=2))
    scales = []

    def cbs():
        scales.append([])
        note = On(after_batch=lambda learn: scales[-1].append(learn.scaler.get_scale()) if learn.training else None)
        return [fp16.MixedPrecision(), GradientAccumulation(8), note]

    assert_resumes_exactly(tmp_path, lambda learn: learn.fit(3), Break(3), Break(16), cbs=cbs)
    assert scales[0] == [scale for start in scales[1:] for scale in start] and len(set(scales[0])) > 2


class Averaged(Callback):
    """A user's callback: it validates an average of the last layer's bias, and counts the events."""

    def __init__(self):
        self.mean, self.events = torch.zeros(3), []

    def _bias(self):
        return getattr(self.model, "module", self.model)[-1].bias

    def after_step(self):
        self.mean.lerp_(self._bias().detach(), 0.5)

    def _swap(self):
        self._bias().data, self.mean = self.mean, self._bias().data

    before_validate = after_validate = _swap

    def before_epoch(self):
        self.events.append((self.epoch, torch.rand(1).item()))

    before_train = after_train = after_epoch = before_epoch

    def state_dict(self):
        return {"mean": self.mean, "events": self.events}

    def load_state_dict(self, state):
        self.mean, self.events = state["mean"], state["events"]


@pytest.mark.slow
def test_a_users_callback_on_each_rank_and_a_stop_in_validation(tmp_path):
    def run(rank):
        breaks = Break(7), Break(1, training=False)
        runs = assert_resumes_exactly(tmp_path, lambda learn: learn.fit(3), *breaks, cbs=lambda: [Averaged()], n=40)
        assert runs[0].averaged.events == runs[1].averaged.events
        return runs[1].averaged.events, runs[2]

    (first, said), (second, _) = run_ranks(2, run)
    assert first != second and "epoch 1, validation" in said


@pytest.mark.slow
def test_a_stop_in_the_validation_of_a_short_epoch(tmp_path):
    breaks = Break(2, training=False), Break(2)
    assert_resumes_exactly(tmp_path, lambda learn: learn.fit(2), *breaks, cbs=lambda: [ShortEpochCallback(0.4, False)])


@pytest.mark.slow
def test_a_callback_that_freezes_in_an_earlier_epoch(tmp_path):
    def cbs():
        return [On(before_epoch=lambda learn: learn.epoch == 1 and learn.freeze())]

    assert_resumes_exactly(tmp_path, lambda learn: learn.fit(3), Break(5), Break(3), cbs=cbs, n=12)


def ours():
    return [DistEarlyStopping("score", patience=3), DistSaveModel("score"), DistReduceLROnPlateau("score", patience=2)]


def ours_in_memory():
    return [DistEarlyStopping("score", patience=3, restore_best=True), DistReduceLROnPlateau("score", patience=2)]


def fastais():
    return [
        EarlyStoppingCallback("score", patience=3),
        SaveModelCallback("score"),
        ReduceLROnPlateau("score", patience=2),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("cbs", [ours, ours_in_memory, fastais])
def test_it_stops_early_and_picks_the_same_best_model(cbs, tmp_path):
    def fits(learn):
        series = [9, 1, 1]
        scripted(learn, series).fit(3)
        series[:] = [2, 3, 1, 1, 1, 1, 1]
        learn.fit(7)

    breaks = Break(5), Break(2, "before_epoch", crash, False), Break(7), Break(9), Break(1, "after_epoch", crash, False)
    unbroken, resumed, _ = assert_resumes_exactly(tmp_path, fits, *breaks, Break(7), cbs=cbs, n=16)
    assert len(resumed.recorder.values) == 5 and resumed.recorder.lrs[-1] == pytest.approx(0.002)
    assert outcome(run_script(tmp_path / "broken", fits, cbs=cbs, n=16)[0]) == outcome(unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("saver", [DistSaveModel, SaveModelCallback])
def test_a_best_model_that_was_written_after_the_checkpoint(saver, tmp_path):
    first_epoch = []
    keep = On(after_validate=lambda learn: first_epoch.append(weights(learn)))
    lost = Break(2, "after_epoch", crash, False)
    run_script(tmp_path, lambda learn: scripted(learn, [1, 2]).fit(2), keep, lost, saver("score"))
    resumed, _ = run_script(tmp_path, lambda learn: scripted(learn, [1, 0]).fit(2), saver("score"))
    assert (weights(resumed) == first_epoch[0]).all()


@pytest.mark.slow
def test_training_metrics_in_mid_epoch_on_two_ranks(tmp_path):
    def fits(learn):
        learn.metrics = [accuracy, F1Score(average="macro"), StreamF1(), Trail(), StreamRocAuc()]
        learn.metrics += metric_columns(StreamF1(average=None), range(3))
        learn.recorder.train_metrics = True
        learn.fit(2)

    run_ranks(2, lambda rank: assert_resumes_exactly(tmp_path, fits, Break(3), Break(1, training=False)) and 0)


@pytest.mark.slow
def test_every_streaming_metric_and_columns_in_mid_epoch(tmp_path):
    def regression(pred, y):
        return pred[:, 0], y.float()

    def fits(learn):
        kinds = [getattr(library, name) for name in library.__all__ if name.startswith("Stream")]
        kinds.remove(library.StreamMetric)
        options = {library.StreamFBeta: {"beta": 2}, library.StreamOperatingPoint: {"recall": 0.5}}
        options |= {kind: {"inputs": regression} for kind in kinds if issubclass(kind, RegressionMetric)}
        learn.metrics = [
            *(kind(**options.get(kind, {})) for kind in kinds),
            StreamRocAuc(max_mib=0.001, name="binned"),  # it has a histogram by the second break
            *metric_columns(lambda pred, y: {"top": pred.max(), "low": pred.min()}, ["top", "low"]),
            *metric_columns(StreamRocAuc(average=None), range(3)),
        ]
        learn.recorder.train_metrics = True
        learn.fit(1)

    with caught_warnings() as texts:
        said = assert_resumes_exactly(tmp_path, fits, Break(2), Break(4), n=80, bs=10)[2]
    assert "step 6" in said and not [text for text in texts if "heckpoint" in text]


def test_a_declared_state_that_cannot_be_stored_leaves_its_cell_empty(tmp_path):
    class Odd(MergeableMetric):
        states, value = {"_total": (Fraction(0), operator.add)}, 0

    def fits(learn):
        learn.metrics, learn.recorder.train_metrics = [Odd()], True
        learn.fit(1)

    run_script(tmp_path, fits, Break(1), n=8)
    row = run_script(tmp_path, fits, n=8)[0].recorder.values[0]
    assert math.isnan(row[1]) and row[3] == 0


@pytest.mark.slow
def test_the_statistics_that_normalize_took_from_a_random_batch(tmp_path):
    def fits(learn):
        items = [(TensorImage(x), y) for x, y in zip(Items(16).x, Items(16).y, strict=True)]
        train = TfmdDL(items, 4, shuffle=True, num_workers=0, after_batch=Normalize(axes=0))
        learn.dls.loaders = [train, train.new(shuffle=False)]
        learn.fit(2)

    unbroken = assert_resumes_exactly(tmp_path, fits, Break(3))[0]
    complete, said = run_script(tmp_path / "broken", fits, seed=5)
    assert "it has finished" in said and complete.validate() == unbroken.validate()


@pytest.mark.slow
def test_code_between_fits_sees_what_it_did_in_the_unbroken_run(tmp_path):
    seen = []

    def fits(learn):
        learn.fit(1)
        if learn.dist_stop.reason is None:
            seen.append((outcome(learn), list(learn.validate()), torch.rand(1).item()))
            learn.model[3] = torch.nn.Linear(8, 4)
            learn.fit(2, reset_opt=True)

    assert_resumes_exactly(tmp_path, fits, Break(3), Break(12))
    assert seen == [seen[0]] * 3


@pytest.mark.slow
def test_each_fit_may_bring_its_own_callback_and_a_progress_bar(tmp_path):
    def script(folder, *breaks):
        learn = noisy_learner(folder, [ProgressCallback(), *breaks])
        learn.logger = print
        for _ in range(2):
            learn.fit(2, cbs=DistCheckpoint(every=1))
        return outcome(learn)

    with pytest.raises(Crash):
        script(tmp_path / "broken", Break(41, how=crash))
    assert script(tmp_path / "broken") == script(tmp_path / "unbroken") == script(tmp_path / "broken")
