"""Rows in mid-epoch are those of one process, and leave the training as it was."""

import contextlib
import io
from pathlib import Path

import pandas as pd
import pytest
import torch
from fastai.callback.core import CancelTrainException
from fastai.callback.progress import CSVLogger
from fastai.callback.training import GradientAccumulation
from fastai.learner import ValueMetric
from fastai.metrics import accuracy
from harness import distributed, run_ranks
from learners import On, Trail, assert_same, caught_warnings, classifier, raising, table, weights
from sklearn import metrics as skm
from torch import nn

from fastai_distmetrics.all import (
    CacheValidation,
    DistEarlyStopping,
    DistReduceLROnPlateau,
    DistSaveModel,
    EpochTimer,
    GatherMetrics,
    HistoryLogger,
    LogRows,
    PeakMem,
    StreamF1,
    TraceMalloc,
    ValidateEvery,
    ValidateOn,
    read_history,
)


def places(own, epochs=2, **kwargs):
    """The epoch and the step of each row, with 5 steps an epoch."""
    rows = []
    classifier(4, n_train=20, cbs=[*own, LogRows(rows.append)]).fit(epochs, **kwargs)
    return [(row["epoch"], row["step"]) for row in rows]


def test_which_steps_get_a_row():
    assert places([ValidateEvery(2)]) == [(0, 2), (0, 4), (0, 5), (1, 6), (1, 8), (1, 10)]
    assert places([ValidateEvery(5)]) == places([ValidateEvery(99)]) == [(0, 5), (1, 10)]
    assert places([ValidateEvery(2)], start_epoch=1) == [(1, 6), (1, 8), (1, 10)]
    assert places([ValidateEvery(2)], 1, cbs=ValidateEvery(1)) == [(0, step) for step in range(1, 6)]
    for steps in (0, -1, 0.5, True, "9"):
        with pytest.raises(ValueError, match="whole number"):
            ValidateEvery(steps)


@pytest.mark.parametrize("quiet", [False, True])
def test_an_epoch_that_is_cut_short_after_a_validation_gets_no_second_row(quiet, capsys):
    cut = On(before_batch=raising(CancelTrainException, lambda learn: learn.training and learn.iter == 2))
    cbs = [ValidateEvery(2), cut, HistoryLogger(), CSVLogger("fastais.csv"), DistSaveModel(every_epoch=True)]
    learn = classifier(4, n_train=20, quiet=quiet, cbs=cbs)
    learn.logger = print
    learn.fit(2)
    assert list(read_history("history.csv").step) == list(pd.read_csv("fastais.csv").step) == [2, 4]
    assert sorted(path.name for path in Path("models").iterdir()) == ["model_0.pth", "model_1.pth"]
    if not quiet:
        assert sum(line.startswith(("0  ", "1  ")) for line in capsys.readouterr().out.splitlines()) == 2


@pytest.mark.slow
def test_the_rows_are_those_of_one_process():
    size = 3

    def make():
        return classifier(n_train=36, norm=True, metrics=[accuracy, Trail(), StreamF1()])

    def run(rank):
        states = {}

        def keep(learn):
            if learn.training:
                states[learn.train_iter] = {k: v.clone() for k, v in learn.model.state_dict().items()}

        learn = make().add_cbs([HistoryLogger(), ValidateEvery(2), GatherMetrics(), On(70, after_batch=keep)])
        with distributed(learn):
            learn.fit(2)
        return learn.history_logger.df, states, [float(loss) for loss in learn.recorder.losses]

    ranks, plain = run_ranks(size, run), make()
    for history, _, losses in ranks:
        assert list(history.step) == sorted({*range(2, 72 // (4 * size) + 1, 2), 36 // (4 * size)})
        for row in history.itertuples():
            plain.model.load_state_dict({k.removeprefix("module."): v for k, v in ranks[0][1][row.step].items()})
            assert_same([row.valid_loss, row.accuracy, row.trail, row.f1], plain.validate())
            assert row.train_loss == losses[row.step - 1]


@pytest.mark.slow
@pytest.mark.parametrize(("size", "cache_mib"), [(1, 0), (2, None), (2, 9)])
def test_weights_and_fastais_rows_are_those_of_a_run_without_it(size, cache_mib):
    def outcome(more):
        cbs = [GatherMetrics(), GradientAccumulation(12)] + ([] if cache_mib is None else [CacheValidation(cache_mib)])
        learn = classifier(9, n_train=40, norm=True, metrics=[accuracy, Trail(), StreamF1()], cbs=cbs)
        learn.model.insert(3, nn.Dropout(0.3))
        learn.recorder.train_metrics = True
        with distributed(learn.add_cbs(more(learn))):
            learn.fit_one_cycle(2, 0.1)
        return weights(learn).tolist(), [list(row)[:8] for row in learn.recorder.values], learn.recorder.lrs

    def run(rank):
        assert outcome(lambda learn: [ValidateEvery(2), ValidateOn("seen", learn.dls.train)]) == outcome(lambda _: [])

    run_ranks(size, run)


def test_the_screen_has_every_row_and_fastais_callbacks_one_an_epoch(capsys):
    ends = []
    cbs = [CSVLogger("fastais.csv"), ValidateEvery(3), On(60, after_epoch=lambda learn: ends.append(learn.epoch))]
    learn = classifier(quiet=False, metrics=accuracy, cbs=cbs)
    learn.fit(2)
    lines = [line.split() for line in capsys.readouterr().out.splitlines() if line.startswith(("epoch", "0 ", "1 "))]
    assert lines[0] == ["epoch", "train_loss", "valid_loss", "accuracy", "step", "time"]
    assert [(line[0], line[4], len(line)) for line in lines[1:]] == [(e, s, 6) for e, s in ("03", "04", "16", "18")]
    assert list(pd.read_csv("fastais.csv").step) == [row["step"] for row in table(learn)] == [4, 8] and ends == [0, 1]
    with learn.no_logging():
        learn.fit(1)
    assert not [line for line in capsys.readouterr().out.splitlines() if line.startswith("0 ")]


@pytest.mark.parametrize(("train", "valid"), [(True, True), (True, False), (False, False)])
def test_every_setting_of_the_recorder(train, valid):
    rows = []
    learn = classifier(metrics=accuracy, cbs=[ValidateEvery(3), LogRows(rows.append)])
    learn.recorder.train_metrics, learn.recorder.valid_metrics, learn.recorder.add_time = train, valid, False
    learn.fit(1)
    assert set(rows[0]) == {"epoch", "step", "epoch_s", "train_loss"} | (
        {"valid_loss", "valid_accuracy"} if valid else set()
    )


@pytest.mark.slow
def test_trackers_decide_on_every_row():
    size = 2
    scores = {2: 1, 4: 2, 5: 3, 6: 9, 8: 4, 10: 4, 12: 4}

    def run(rank):
        states, lrs, f1 = {}, {}, StreamF1()

        def keep(learn):
            if learn.training:
                states[learn.train_iter], lrs[learn.train_iter] = weights(learn), learn.opt.hypers[0]["lr"]

        stopper = DistEarlyStopping("score", patience=3)
        cbs = [stopper, DistSaveModel("score"), DistReduceLROnPlateau("score", patience=2), HistoryLogger()]
        learn = classifier(
            n_train=20 * size, cbs=[*cbs, ValidateEvery(2), GatherMetrics("score"), On(after_batch=keep)]
        )
        learn.metrics = [f1, ValueMetric(lambda: scores[learn.train_iter], "score")]
        with distributed(learn), contextlib.redirect_stdout(io.StringIO()) as out, caught_warnings() as said:
            learn.fit(9, cbs=GradientAccumulation(20))
        history = learn.history_logger.df
        assert list(history.step) == list(scores) and len(learn.recorder.values) == 2 and not said
        assert (stopper.stopped_epoch, stopper.stopped_step, stopper.best_step) == (2, 12, 6)
        assert (weights(learn) == states[6]).all() and [lrs[10], lrs[11]] == pytest.approx([0.1, 0.01])
        assert all(p.grad is None or not p.grad.any() for p in learn.model.parameters())
        told = "step 12: no improvement of score (maximised) for 3 validations; the best was 9 at epoch 1, step 6"
        assert (told in out.getvalue()) == (rank == 0)

    run_ranks(size, run)


@pytest.mark.parametrize("train_metrics", [False, True])
def test_after_a_stop_the_metrics_describe_the_last_validation(train_metrics):
    f1 = StreamF1()
    learn = classifier(metrics=f1, cbs=[ValidateEvery(2), DistEarlyStopping(good_enough=99)])
    learn.recorder.train_metrics = train_metrics
    learn.fit(1, cbs=ValidateOn("few", learn.dls.valid.new(learn.dls.valid.dataset[:3])))
    got = f1.value
    scores, y = learn.get_preds()
    assert got == pytest.approx(skm.f1_score(y, scores.argmax(1), average="macro"))


@pytest.mark.slow
def test_with_the_cache_and_the_profilers():
    def run(rank):
        profilers, reads = [PeakMem(), EpochTimer(), TraceMalloc()], []
        learn = classifier(n_train=40, cbs=[ValidateEvery(2), CacheValidation(), GatherMetrics(), HistoryLogger()])
        other = learn.dls.valid.new(learn.dls.valid.dataset[:7])
        learn.dls.valid.after_item = other.after_item = lambda item: reads.append(1) or item
        with distributed(learn):
            learn.fit(2, cbs=[*profilers, ValidateOn("other", other)])
        history = learn.history_logger.df
        assert len(history) == 6 and history[["cpu_max", "py_used", "items_per_s", "other_loss"]].notna().all(axis=None)
        assert (history.valid_s > 0).all() and (history.train_s + history.valid_s <= 2 * history.epoch_s.max()).all()
        return len(reads)

    assert sum(run_ranks(2, run)) == 23 + 7


def test_other_runs_make_no_rows():
    rows = []
    learn = classifier(cbs=[ValidateEvery(1), LogRows(rows.append)])
    assert learn.validate() == classifier().validate() and torch.equal(
        learn.get_preds()[0], classifier().get_preds()[0]
    )
    learn.lr_find(num_it=20, show_plot=False, suggest_funcs=None)
    assert rows == []


@pytest.mark.slow
def test_ranks_that_would_validate_apart_get_an_error():
    def run(rank):
        for cbs, cause in (
            ([ValidateEvery(1 + rank)], "how often ValidateEvery validates"),
            ([ValidateEvery(1)] * (rank == 0), "ValidateEvery"),
            ([ValidateOn("a", classifier().dls.valid)] * (rank == 0), "ValidateOn"),
        ):
            with pytest.raises(ValueError, match=cause), distributed(classifier(cbs=cbs)) as learn:
                learn.fit(1)

    run_ranks(2, run)


@pytest.mark.slow
def test_only_rank_0_prints_the_rows():
    def run(rank):
        learn = classifier(quiet=False, cbs=ValidateEvery(1))
        with contextlib.redirect_stdout(io.StringIO()) as out, distributed(learn):
            learn.fit(1)
        return out.getvalue()

    first, second = run_ranks(2, run)
    assert "valid_loss" in first and not second
