"""ValidateEvery(epochs=), against the fit that validates each epoch."""

import numpy as np
import pytest
from fastai.callback.tracker import EarlyStoppingCallback, SaveModelCallback
from fastai.metrics import accuracy
from harness import distributed, run_ranks
from learners import On, caught_warnings, classifier, scripted, table

from fastai_distmetrics import all as dm


@pytest.mark.slow
def test_the_other_rows_have_empty_cells(tmp_path):
    def fit(*cbs):
        learn, batches = classifier(metrics=[accuracy, dm.StreamRocAuc()], path=tmp_path), set()
        note = On(after_pred=lambda learn: learn.training or batches.add(learn.epoch))
        with caught_warnings() as caught, distributed(learn):
            learn.fit(5, cbs=[dm.ValidateOn("other", learn.dls.valid), dm.CacheValidation(), note, *cbs])
        assert not caught
        return np.array([list(row.values()) for row in table(learn)]), batches

    def run(rank):
        (want, _), (got, validated) = fit(), fit(dm.ValidateEvery(epochs=2), dm.HistoryLogger())
        want[[0, 2], 1:] = np.nan
        np.testing.assert_array_equal(got, want)
        assert validated == {1, 3, 4}

    run_ranks(2, run)
    history = dm.read_history(tmp_path / "history.csv")
    assert list(history.accuracy.notna()) == [False, True, False, True, True] and "step" not in history
    (line,) = dm.plot_history(history, columns=["accuracy"]).axes[0].lines
    assert list(line.get_ydata()) == list(history.accuracy.dropna())


@pytest.mark.parametrize("stopping", [dm.DistEarlyStopping, EarlyStoppingCallback])
def test_trackers_count_the_validated_rows(stopping, tmp_path):
    learn = scripted(classifier(path=tmp_path), [9, 1, 9, 2, 9, 1, 9, 1, 9, 1])
    cbs = [stopping("score", patience=2), SaveModelCallback("score", every_epoch=True)]
    learn.fit(10, cbs=[dm.ValidateEvery(epochs=2), *cbs])
    assert learn.epoch == 7 and cbs[0].best == 2 and (tmp_path / "models/model_0.pth").exists()


def test_it_takes_steps_or_epochs():
    for arguments in [{}, {"steps": 2, "epochs": 2}, {"epochs": 0}]:
        with pytest.raises(ValueError, match="epochs"):
            dm.ValidateEvery(**arguments)
