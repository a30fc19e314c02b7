"""More epochs for a finished fit, and what the screen shows of the epochs that do not run again."""

import re
from functools import partial
from pathlib import Path

import pytest
from fastai.callback.fp16 import MixedPrecision
from fastai.callback.progress import ProgressCallback, ShowGraphCallback
from fastai.callback.tracker import EarlyStoppingCallback
from fastai.callback.training import GradientAccumulation
from fastai.metrics import accuracy, error_rate
from fastprogress.fastprogress import ConsoleMasterBar
from learners import scripted
from resumable import Break, crash, outcome, run_script

from fastai_distmetrics.all import CheckpointError, DistEarlyStopping, DistSaveModel, HistoryLogger, read_history


def fit(epochs, *breaks, folder=".", method="fit", **options):
    return run_script(folder, lambda learn: getattr(learn, method)(epochs), *breaks, n=12, **options)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*CUDA")
@pytest.mark.parametrize("breaks", [list, lambda: [Break(4)]], ids=["finished", "stopped"])
def test_more_epochs_equal_the_unbroken_fit(breaks):
    def cbs():
        return [HistoryLogger(), GradientAccumulation(16), DistEarlyStopping(patience=9), MixedPrecision()]

    unbroken = fit(4, folder="unbroken", cbs=cbs)[0]
    fit(2, *breaks(), cbs=cbs)
    fit(4, Break(4, how=crash), cbs=cbs, seed=1)
    learn, said = fit(4, cbs=cbs, seed=2)
    assert "Resuming" in said and outcome(learn) == outcome(unbroken) and learn.pct_train == pytest.approx(1)
    assert read_history("history.csv")[["fit", "epoch"]].to_numpy().tolist() == [[0, epoch] for epoch in range(4)]


@pytest.mark.slow
def test_more_epochs_join_the_longer_schedule_only_if_that_is_meant():
    lrs = fit(4, folder="unbroken", method="fine_tune")[0].recorder.lrs
    fit(2, method="fine_tune")
    with pytest.raises(CheckpointError, match=r"in fit 1 .*epochs was 2, and is now 4.*strict=False"):
        fit(4, method="fine_tune")
    learn, said = fit(4, method="fine_tune", strict=False)
    assert learn.recorder.lrs[6:] == pytest.approx(lrs[6:]) and "fit 1, epoch 2" in said
    assert "Skipping fit 0" in said and "Skipping fit 1" not in said


@pytest.mark.slow
@pytest.mark.parametrize("stopper", [partial(DistEarlyStopping, restore_best=True), EarlyStoppingCallback])
def test_more_patience_and_more_epochs_after_a_restored_best_model_equal_the_unbroken_fit(stopper):
    def run(folder, epochs, patience):
        def fits(learn):
            scripted(learn, [5, 1, 1, 6, 1, 7, 1]).fit(epochs)

        cbs = [stopper("score", patience=patience), DistSaveModel("score"), HistoryLogger()]
        return outcome(run_script(folder, fits, *cbs, n=12)[0]), list(read_history(f"{folder}/history.csv").epoch)

    assert len(run(".", 5, 2)[1]) == 3
    assert run(".", 5, 3) == run("patient", 5, 3)
    assert run(".", 7, 3) == run("longer", 7, 3)


@pytest.mark.slow
@pytest.mark.parametrize("epochs", [2, 3])
def test_more_epochs_after_an_early_stop(epochs):
    def cbs():
        return [DistEarlyStopping(patience=1, min_delta=9)]

    fit(epochs, cbs=cbs)
    learn, said = fit(5, cbs=cbs)
    assert outcome(learn) == outcome(fit(5, folder="unbroken", cbs=cbs)[0]) and "it was ended early" in said


def shown(folder, *breaks, cbs=(), **options):
    """The table's rows without their times, in a terminal."""

    def fits(learn):
        learn.logger = print
        learn.add_cb(ProgressCallback()).fit(3, cbs=list(cbs))

    rows = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ConsoleMasterBar, "write", lambda bar, line, table=False: rows.append(line))
        run_script(Path(folder), fits, *breaks, n=12, **options)
    return [[cell for cell in row if not re.fullmatch(r"\d\d:\d\d|", cell)] for row in rows]


@pytest.mark.slow
def test_a_resumed_or_finished_fit_shows_its_rows():
    unbroken = shown("unbroken")
    shown(".", Break(7))
    assert len(unbroken) == 4 and shown(".") == unbroken and shown(".") == unbroken
    assert shown(".", metrics=[error_rate, accuracy])[1:] == unbroken[1:]  # the new column is blank


@pytest.mark.slow
@pytest.mark.parametrize("stop", [lambda: Break(5), lambda: Break(12, training=False), lambda: Break(7, how=crash)])
def test_the_graph_after_a_resume(stop, monkeypatch):
    def draw(bar, graphs, x_bounds, y_bounds):
        drawn.append([[list(map(float, axis)) for axis in graph] for graph in graphs] + [x_bounds])

    drawn = []
    monkeypatch.setattr(ConsoleMasterBar, "update_graph", draw)
    shown("unbroken", cbs=[ShowGraphCallback()])
    whole = drawn[-1]
    shown(".", stop(), cbs=[ShowGraphCallback()])
    shown(".", cbs=[ShowGraphCallback()])
    assert drawn[-1] == whole and whole[1][0] == [3, 6, 9]


def test_a_longer_schedule_does_not_get_an_early_stopped_result():
    options = {"method": "fit_one_cycle", "cbs": lambda: [DistEarlyStopping(patience=1, min_delta=9)]}
    fit(3, **options)
    with pytest.raises(CheckpointError, match="epochs was 3, and is now 30"):
        fit(30, **options)
