"""A run's row is what `validate()` gives for the model that the run kept, and no other run takes its place."""

import os
import signal
from functools import partial
from pathlib import Path

import cloudpickle
import fastai.layers
import fastai.optimizer
import numpy as np
import pytest
import torch
from fastai.callback.progress import CSVLogger
from fastai.callback.tracker import SaveModelCallback
from fastai.metrics import accuracy
from harness import distributed, run_ranks
from learners import On, caught_warnings, classifier, scripted
from torchvision.models import resnet18

from fastai_distmetrics import all as dm
from fastai_distmetrics.core import files

# The worst loss counts as the best, so that the kept model is not the last.
KEEPERS = {
    "none": list,
    "saver": lambda: [dm.DistSaveModel(comp=np.greater)],
    "across fits": lambda: [dm.DistSaveModel(comp=np.greater, reset_on_fit=False)],
    "min_delta": lambda: [dm.DistSaveModel(min_delta=9)],
    "fastai's": lambda: [SaveModelCallback(comp=np.greater)],
    "fastai's across fits": lambda: [SaveModelCallback(comp=np.greater, reset_on_fit=False)],
    "restored": lambda: [dm.DistEarlyStopping(comp=np.greater, patience=9, restore_best=True)],
    "in mid-epoch": lambda: [dm.DistSaveModel(comp=np.greater), dm.ValidateEvery(3)],
    "fastai's beside steps": lambda: [SaveModelCallback(comp=np.greater), dm.ValidateEvery(3)],
    "at the end": lambda: [dm.DistSaveModel(at_end=True)],
}
KILLED = ["across fits", "in mid-epoch", "fastai's"]  # these are also killed and resumed, which covers their plain case


def learner(*cbs, logger=dm.HistoryLogger):
    return classifier(metrics=accuracy, cbs=[dm.NamedRun("a"), logger(), *cbs])


def row(**options):
    with caught_warnings():
        return dm.read_runs("runs", **options).iloc[0]


def assert_describes(learn, n_epochs):
    assert [row().valid_loss, row().accuracy] == pytest.approx(list(learn.validate()))
    assert (row().status, row().epochs) == ("finished", n_epochs)


def killed(script):
    """Run `script(kill)` in a process of its own."""

    def run(rank):
        if (pid := os.fork()) == 0:
            script(lambda *args: os.kill(os.getpid(), signal.SIGKILL))
        assert os.waitpid(pid, 0)[1] == signal.SIGKILL

    folder = os.getcwd()
    run_ranks(1, lambda rank: (os.chdir(folder), run(rank)))


@pytest.mark.slow
@pytest.mark.parametrize("keepers", [name for name in KEEPERS if name not in KILLED])
def test_after_fine_tune_and_after_a_second_start(keepers):
    for _ in range(2):
        learn = learner(*KEEPERS[keepers]())
        learn.fine_tune(3, 0.1, freeze_epochs=2)
        assert_describes(learn, 5)


@pytest.mark.slow
@pytest.mark.parametrize("keepers", KILLED)
def test_after_a_kill_a_restart_and_a_fit_that_is_taken_out(keepers):
    def script(n_fits, kill=None):
        learn = learner(*KEEPERS[keepers](), dm.DistCheckpoint())
        for i in range(n_fits):
            dies = On(
                after_batch=lambda learn, i=i: kill and (i, learn.epoch, learn.train_iter) == (1, 1, 8) and kill()
            )
            learn.fit(2, 0.1, cbs=dies)
        return learn

    killed(partial(script, 3))
    assert (row().status, row().epochs) == ("running", 3)
    for n_fits in (3, 2, 3):
        assert_describes(script(n_fits), 2 * n_fits)


@pytest.mark.slow
def test_a_kill_between_the_fits_of_fine_tune():
    def script(kill):
        learn = classifier(cbs=dm.NamedRun("a"))
        learn.unfreeze = kill
        learn.fine_tune(2)

    killed(script)
    assert (row().status, row().epochs) == ("running", 1)


def test_with_a_monitor_it_is_the_best_row_that_the_run_could_have_kept():
    learn, series = learner(dm.DistSaveModel("train_loss")), [0.9]
    scripted(learn, series).fit(1)
    series[:] = 0.5, 0.7, 0.6
    learn.fit(3)
    assert row(monitor="score").score == 0.7 and row(monitor="score", comp=np.less).score == 0.5


@pytest.mark.slow
@pytest.mark.parametrize("reset_on_fit", [True, False])
@pytest.mark.parametrize("saver", [dm.DistSaveModel, partial(SaveModelCallback, comp=np.greater)])
def test_it_is_the_model_in_the_file_after_a_tie_and_after_a_fit_that_saved_none(saver, reset_on_fit):
    series = [0.9, 0.5]
    learn = scripted(learner(saver("score", reset_on_fit=reset_on_fit)), series)
    learn.add_cb(dm.DistEarlyStopping(patience=9, restore_best=True))
    for first_score in (0.9, 0.9, np.nan):
        series[:] = first_score, min(first_score, 0.5)
        learn.fit(2, 0.1)
        assert row().valid_loss == pytest.approx(
            classifier().load(learn.path.absolute() / "models/model").validate()[0]
        )


def test_a_history_that_a_spreadsheet_has_sorted_and_respelled():
    learn, file = learner(), Path("runs/a/history.csv")
    learn.fit(2, 0.1), learn.fit(3, 0.1)
    saved = dm.read_history(file)[::-1].assign(started="12/31/2026 10:39")
    file.write_text(saved.to_csv(index=False).rstrip())
    assert_describes(learn, 5)
    assert list(dm.plot_history(file, columns="accuracy").axes[0].lines[0].get_xdata()) == [0, 1, 2, 3, 4]


def test_a_tracker_that_is_down_for_the_first_fit_of_fine_tune_or_refuses_one_row():
    rows, learn = [], classifier()
    with caught_warnings():
        learn.fine_tune(2, cbs=dm.LogRows(lambda row: rows.append(row["epoch"] / (learn.n_epoch - 1))))
        assert rows == [0, 0, 1]
        seen = On(after_epoch=lambda learn: rows.append("ended"))
        with pytest.raises(OSError, match="1 row"):
            learn.fit(2, cbs=[dm.LogRows(lambda row: rows.append(1 / row["epoch"])), seen])
    assert rows[3:] == ["ended", 1, "ended"]


def test_a_trackers_direction_is_recorded_and_an_unknown_one_is_refused():
    learn = scripted(
        scripted(learner(dm.DistEarlyStopping("hd95", np.less, patience=9)), [3, 1, 2], "hd95"), [1] * 3, "x"
    )
    learn.fit(3)
    assert row(monitor="hd95").hd95 == 1
    with pytest.raises(ValueError, match="comp="):
        row(monitor="x")


def test_fastais_logger_and_saver():
    learn = learner(SaveModelCallback(comp=np.greater), logger=CSVLogger)
    learn.fit(3, 0.1)
    learn.remove_cb(CSVLogger)
    assert_describes(learn, 3)


@pytest.mark.parametrize("more", [list, lambda: [dm.DistCheckpoint()]])
def test_a_new_learner_with_another_rate_is_refused(more):
    learner(dm.DistSaveModel(), *more()).fit(2, 0.1)
    before = row(), Path("runs/a/models/model.pth").read_bytes()
    with pytest.raises(ValueError, match=r"0\.1.*0\.01"):
        learner(dm.DistSaveModel(), *more()).fit(2, 0.01)
    assert row().equals(before[0]) and Path("runs/a/models/model.pth").read_bytes() == before[1]


def test_what_goes_on_with_a_run_or_loses_nothing_is_not():
    with pytest.raises(ZeroDivisionError):
        learner(On(after_batch=lambda learn: 1 / 0)).fit(2, 0.5)
    learner().fit(2, 0.1)
    learn = learner()
    learn.fit(1, 0.1)
    learn = cloudpickle.loads(cloudpickle.dumps(learn))  # as `dist_launch` returns it
    learn.fit(2, 0.01)
    assert_describes(learn, 3)
    with caught_warnings():
        learner(dm.DistCheckpoint(resume=False)).fit(1, 0.3)
    assert row().epochs == 1


def test_two_live_jobs_with_one_name(monkeypatch):
    monkeypatch.setattr(files, "_WAIT_S", 0.01)

    def second_job(learn):
        with pytest.raises(ValueError, match="Another job is training"):
            learner().fit(1)

    first = learner(On(after_epoch=second_job))
    first.fit(1)
    learner().fit(1)  # between the first one's fits
    with pytest.raises(ValueError, match="has started it over"):
        first.fit(1)


@pytest.mark.slow
def test_on_ranks():
    def run(rank):
        with distributed(learner(*KEEPERS["saver"]())) as learn:
            learn.fine_tune(2, 0.1)
            learn.validate()  # so that rank 0 has written the record
            assert_describes(learn, 3)
        with pytest.raises(ValueError, match="would overwrite"), distributed(learner()) as learn:
            learn.fit(1)

    run_ranks(2, run)


def test_functions_and_classes_as_params():
    assert dm.NamedRun(arch=resnet18).run_name == "arch=resnet18"
    for opt in (fastai.optimizer.Adam, torch.optim.Adam):
        classifier(cbs=[dm.NamedRun(opt=opt), dm.HistoryLogger()]).fit(1)
    assert sorted(dm.read_runs("runs").opt) == ["Adam", "torch.optim.Adam"]
    classifier(cbs=dm.NamedRun(layer=torch.nn.Flatten)).fit(1)
    with pytest.raises(ValueError, match="layer was from torch and is from fastai"):
        classifier(cbs=dm.NamedRun(layer=fastai.layers.Flatten)).fit(1)
