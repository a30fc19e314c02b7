"""All ranks take the decision that fastai takes in one process."""

import contextlib
import io
import math
from pathlib import Path
from unittest import mock

import fastai.callback.all  # noqa: F401  (it adds `summary` and `lr_find`)
import numpy as np
import pytest
import torch
from fastai.callback.core import CancelFitException
from fastai.callback.tracker import EarlyStoppingCallback, ReduceLROnPlateau, SaveModelCallback
from fastai.metrics import accuracy
from fastai.optimizer import Adam
from harness import distributed, run_ranks
from hypothesis import given, settings
from hypothesis import strategies as st
from learners import Fixed, On, Trail, caught_warnings, classifier, raising, scripted, weights

from fastai_distmetrics.all import DistEarlyStopping, DistReduceLROnPlateau, DistSaveModel, GatherMetrics, HistoryLogger

NAN = float("nan")


def fitted(series, cbs, name="score", **kwargs):
    """The learner after a fit, and the learning rate and weights at the end of each epoch."""
    learn, lrs, states = scripted(classifier(4, n_train=8, **kwargs), series, name), [], []
    watch = On(after_validate=lambda learn: (lrs.append(learn.opt.hypers[-1]["lr"]), states.append(weights(learn))))
    with distributed(learn.add_cbs([*cbs, watch])):
        learn.fit(len(series))
    return learn, lrs, states


@pytest.mark.slow
@settings(max_examples=12)
@given(
    series=st.lists(st.sampled_from([0.0, 0.25, 0.5, 0.625, 1.0, NAN]), max_size=7),
    name=st.sampled_from(["score", "my_loss", "error_rate"]),
    comp=st.sampled_from([None, np.less, np.greater]),
    min_delta=st.sampled_from([0.0, 0.25]),
    patience=st.integers(0, 3),
    reset_on_fit=st.booleans(),
)
def test_they_decide_as_fastais_do(series, name, comp, min_delta, patience, reset_on_fit):
    def outcome(stop, save, plateau):
        cbs = [
            stop(name, comp, min_delta, patience + 1, reset_on_fit),
            save(name, comp, min_delta, save.__name__, False, False, False, reset_on_fit),
            plateau(name, comp, min_delta, patience, 2.0, 0.02, reset_on_fit),
        ]
        learn, lrs, _ = fitted([0.5, *series], cbs, name)
        learn.fit(1 + len(series))
        return lrs, [cb.best for cb in cbs], weights(learn).tolist()

    want = outcome(EarlyStoppingCallback, SaveModelCallback, ReduceLROnPlateau)
    assert outcome(DistEarlyStopping, DistSaveModel, DistReduceLROnPlateau) == want


@pytest.mark.slow
def test_ranks_that_disagree_take_one_decision(tmp_path):
    size, mean = 3, np.array([1.0, 2, 5, 4, 3, 4, 9, 9])
    noise = np.random.default_rng(size).integers(-9, 9, (size, 8)).astype(float)
    noise[-1] = -noise[:-1].sum(0)

    def run(rank):
        cbs = [
            DistEarlyStopping("score", patience=3),
            DistSaveModel("score"),
            DistReduceLROnPlateau("score", patience=2),
            HistoryLogger(),
        ]
        with caught_warnings() as said, contextlib.redirect_stdout(io.StringIO()) as out:
            learn, lrs, states = fitted(list(mean + noise[rank]), cbs[::-1], path=tmp_path / str(rank), norm=True)
        assert (weights(learn) == states[2]).all() and len(learn.history_logger.df) == 6
        assert (cbs[0].best, cbs[0].best_epoch, cbs[0].stopped_epoch) == (5, 2, 5)
        assert not said
        assert out.getvalue().count("no improvement of score (maximised) for 3 epochs; the best was 5 at epoch 2") == (
            rank == 0
        )
        return lrs, weights(learn).tolist()

    ranks = run_ranks(size, run)
    assert ranks == [ranks[0]] * size and ranks[0][0] == pytest.approx([0.1] * 5 + [0.01])
    assert [path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.pth*")] == ["0/models/model.pth"]


@pytest.mark.slow
def test_nan_on_one_rank_restore_best_and_no_warning_with_gather():
    def run(rank):
        stopper = DistEarlyStopping("score", patience=2, restore_best=True, reduce="max")
        with caught_warnings() as said:
            learn, _, states = fitted([1, 2 + rank, NAN if rank else 9, 0, 9], [stopper, GatherMetrics()])
        return stopper.best, len(states), (weights(learn) == states[1]).all(), said

    assert run_ranks(2, run) == [(3, 4, True, [])] * 2


@pytest.mark.parametrize(
    ("names", "minimises"),
    [
        ("valid_loss error_rate mse _rmse mae msle _exp_rmspe perplexity train_mse valid__rmse", True),
        ("MSE val_mae L1Loss valMAE test-RMSE Error_Rate kl_divergence ood_WER brier top_ece mae_2 nrmse", True),
        ("power piece F1 dancer IoU", False),
        ("cpu_used gpu_peak cpu_max py_max_used workers_max train_s valid_s data_s metric_s epoch_s", True),
        ("accuracy dice items_per_s mae_rank r2_score", False),
    ],
)
def test_direction(names, minimises):
    for name in names.split():
        assert DistEarlyStopping(name).minimises == minimises
        assert DistEarlyStopping(name, np.greater_equal if minimises else np.less_equal).minimises != minimises


@pytest.mark.slow
def test_a_bad_monitor_is_an_error_on_every_rank():
    def run(rank):
        never = On(before_batch=raising(AssertionError("a batch ran")))
        with pytest.raises(ValueError, match=r"'scroe' is not a column. There are: train_loss, valid_loss, score"):
            fitted([1], [DistSaveModel("scroe"), never])
        with pytest.raises(ValueError, match="'time' is text"):
            fitted([1], [DistEarlyStopping("time"), never])
        with pytest.raises(ValueError, match="differ in the arguments of DistEarlyStopping"):
            fitted([1], [DistEarlyStopping(patience=rank), never])
        for value, kind in (("good", "text"), (torch.ones(2), "vector")):
            with pytest.raises(TypeError, match=kind):
                fitted([value if rank else 1.0], [DistEarlyStopping("score")])

    run_ranks(2, run)


@pytest.mark.parametrize(
    ("options", "series", "epoch", "reason"),
    [
        ({"patience": 2}, [3, None, None, 1, None, 1, 9], 5, "no improvement"),
        ({"patience": 2, "warmup": 3}, [3, 1, 1, 1, 1, 9], 4, "no improvement"),
        ({"good_enough": 4}, [3, 4, 5], 1, "good enough"),
        ({"patience": 9, "diverged": 1}, [3, 2, 1, 5], 2, "diverged"),
        ({"patience": 9, "diverged": 9, "comp": np.less}, [3, NAN, 1], 1, "diverged"),
    ],
)
def test_reasons_to_stop(options, series, epoch, reason):
    stopper, later = DistEarlyStopping("score", **options), []
    fitted(series, [stopper, On(99, after_epoch=lambda learn: later.append(learn.epoch))])
    assert stopper.stopped_epoch == later[-1] == epoch and reason in stopper.reason


def test_an_added_column_can_be_monitored():
    stopper = DistEarlyStopping("extra", np.greater)
    fitted([0] * 5, [stopper, Fixed(extra=1.0)])
    assert stopper.stopped_epoch == 1


def test_other_runs_change_neither_state_nor_files():
    cbs = [
        DistEarlyStopping(patience=9),
        DistSaveModel(),
        DistReduceLROnPlateau(),
        DistSaveModel(fname="end", at_end=True),
    ]
    learn = classifier(cbs=cbs)
    learn.fit(2)
    learn.model[0].weight.data += 1

    def everything():
        files = {path: path.stat().st_mtime_ns for path in Path("models").iterdir()}
        return [cb.state_dict() for cb in cbs], files, weights(learn).tolist()

    before = everything()
    learn.validate(), learn.get_preds(), learn.summary(), learn.lr_find(num_it=20, show_plot=False, suggest_funcs=None)
    assert everything() == before


@pytest.mark.parametrize("cut", [1, 3])
def test_a_resumed_run_decides_as_the_unbroken_one(cut):
    series = [1, 5, 4, 4, 4, 4, 9]

    def make():
        cbs = [
            DistEarlyStopping("score", patience=4, restore_best=True),
            DistSaveModel("score"),
            DistReduceLROnPlateau("score", patience=2),
        ]
        learn = scripted(classifier(4, n_train=4, cbs=cbs), series)
        learn.dls.train.shuffle = False
        return learn, cbs

    unbroken, want = make()
    unbroken.fit(7)
    first, cbs = make()

    def checkpoint(learn):
        if learn.epoch == cut:
            torch.save([learn.model.state_dict(), [cb.state_dict() for cb in cbs]], "state.pt")
            raise CancelFitException

    first.fit(7, cbs=On(99, after_epoch=checkpoint))
    second, got = make()
    model, states = torch.load("state.pt", weights_only=True)
    second.model.load_state_dict(model)
    for cb, state in zip(got, states, strict=True):
        cb.load_state_dict(state)
    second.validate()
    second.fit(7, start_epoch=cut + 1)
    assert got[0].stopped_epoch == want[0].stopped_epoch == 5
    assert second.opt.hypers == unbroken.opt.hypers and (weights(second) == weights(unbroken)).all()
    with pytest.raises(ValueError, match="follows valid_loss"):
        DistEarlyStopping().load_state_dict(states[0])


def test_saved_files_load_with_fastai():
    cbs = [
        DistSaveModel("score", with_opt=True),
        DistSaveModel(fname="nth", every_epoch=2),
        DistSaveModel(fname="end", at_end=True),
    ]
    learn, _, states = fitted([1, 3, 2], cbs, opt_func=Adam)
    assert sorted(path.stem for path in Path("models").iterdir()) == ["end", "model", "nth_0", "nth_2"]
    for name, epoch in (("nth_0", 0), ("end", 2)):
        assert (weights(learn.load(name, with_opt=False)) == states[epoch]).all()
    fresh = classifier(opt_func=Adam).load("model")
    assert (weights(fresh) == states[1]).all() and next(iter(fresh.opt.state.values()))["step"] == 4


def test_a_stale_file_is_not_loaded():
    classifier(seed=5).save("model", with_opt=False)
    learn, _, states = fitted([NAN, NAN], [DistSaveModel("score")])
    assert (weights(learn) == states[-1]).all()


@pytest.mark.slow
def test_a_failed_save_is_raised_on_all_ranks_and_spoils_nothing(tmp_path):
    def run(rank):
        saver, save = DistSaveModel("score"), torch.save

        def flaky(state, file, **kwargs):
            if saver.best == 2:
                file.write(b"half")
                raise OSError("No space left on device")
            save(state, file, **kwargs)

        with mock.patch("torch.save", flaky), pytest.raises(OSError, match="No space left"):
            fitted([1, 2], [saver], path=tmp_path)
        return saver.best

    assert run_ranks(2, run) == [1, 1]
    assert [path.name for path in (tmp_path / "models").iterdir()] == ["model.pth"]
    assert math.isfinite(classifier(metrics=[accuracy, Trail()]).load("model", with_opt=False).validate()[0])
