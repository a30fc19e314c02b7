"""Files of releases 0.1 and 0.2, and what we rely on in fastai and torch."""

import inspect
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from accelerate.state import AcceleratorState
from fastai.callback.core import Callback
from fastai.callback.progress import ProgressCallback
from fastai.learner import Learner, load_learner
from learners import classifier, scripted, weights
from sklearn import metrics as skm
from torch.nn.parallel import DistributedDataParallel

from fastai_distmetrics import all as dm

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:load_learner")
def test_a_learner_exported_by_release_0_1_validates_and_trains():
    """It has every callback and metric of that release, and was trained for two epochs."""
    learn = load_learner(FIXTURES / "0.1/learner.pkl")
    learn.dls = classifier().dls
    loss, *values = learn.validate()
    values = dict(zip(learn.metrics.attrgot("name"), values, strict=True))
    scores, y = learn.get_preds()
    guess = scores.argmax(1)
    assert len(values) == 12 and loss == pytest.approx(torch.nn.functional.nll_loss(scores.log(), y).item(), 1e-5)
    assert values["f1"] == pytest.approx(skm.f1_score(y, guess, average="macro"))
    assert values["mcc"] == pytest.approx(skm.matthews_corrcoef(y, guess))
    assert values["kappa"] == pytest.approx(skm.cohen_kappa_score(y, guess))
    assert values["roc_auc"] == pytest.approx(skm.roc_auc_score(y, scores, multi_class="ovr"), abs=1e-3)
    assert values["top1"] == pytest.approx(skm.accuracy_score(y, guess))
    learn.fit(2)
    history = dm.read_history("history.csv")
    assert history.valid_loss[1] < loss and {"cpu_max", "py_used", "train_s", "kappa"} <= set(history)
    assert learn.dist_save_model.best == history.roc_auc.max()


def test_a_history_of_release_0_1_opens_whole_and_takes_more_rows():
    Path("history.csv").write_bytes((FIXTURES / "0.1/history.csv").read_bytes())
    before = dm.read_history("history.csv")
    assert before[["epoch", "fit"]].values.tolist() == [[0, 0], [1, 0], [2, 0], [0, 1], [1, 1], [2, 1]]
    assert list(before.value) == ["007", "=1+1", 'a,"b"\nc', [1.5, None], {0: (1, "é")}, True]
    np.testing.assert_array_equal(before.score, [np.nan] * 3 + [5e-324, 0.1 + 0.2, -np.inf])
    classifier(cbs=dm.HistoryLogger()).fit(1)
    assert dm.read_history("history.csv")[:6].equals(before)


def test_tracker_states_of_release_0_1_resume():
    """They were saved after the scores 1, 5, 4, 4, with these arguments."""
    cbs = [
        dm.DistEarlyStopping("score", patience=4, restore_best=True),
        dm.DistSaveModel("score"),
        dm.DistReduceLROnPlateau("score", patience=2),
    ]
    states = torch.load(FIXTURES / "0.1/trackers.pt", weights_only=True)
    for cb, state in zip(cbs, states, strict=True):
        cb.load_state_dict(state)
    assert [(cb.best, cb.best_epoch, cb.wait) for cb in cbs] == [(5, 1, 2), (5, 1, 2), (5, 1, 0)]
    classifier().save("model", with_opt=False)  # the file that the second state names
    learn = scripted(classifier(cbs=cbs), [4] * 9)
    learn.fit(9, start_epoch=4)
    assert cbs[0].stopped_epoch == 5 and learn.opt.hypers[0]["lr"] == pytest.approx(0.001)
    assert weights(learn).tolist() == torch.cat([t.flatten() for t in states[0]["best_weights"].values()]).tolist()


def test_the_private_parts_that_we_rely_on():
    assert list(inspect.signature(Learner._with_events).parameters) == ["self", "f", "event_type", "ex", "final"]
    learn, kinds = classifier(4, n_train=4), []
    with_events, call_one = learn._with_events, learn._call_one
    learn._with_events = lambda f, kind, *rest: (kinds.append(kind), with_events(f, kind, *rest))
    learn._call_one = lambda event: (event.endswith("_fit") and kinds.append(event), call_one(event))
    learn.fit(1)
    learn.validate()
    fit = ["fit", "before_fit", "epoch", "train", "batch", "backward", "step", "validate", "batch", "after_fit"]
    assert kinds == [*fit, "before_fit", "validate", "batch", "after_fit"]
    assert callable(Learner._end_cleanup) and callable(ProgressCallback._write_stats) and "_metrics" in vars(learn)
    assert torch.ones(1).add_(1)._version == 1
    assert learn.dls.valid.fake_l.d is learn.dls.valid
    assert all(hasattr(DistributedDataParallel, name) for name in ("will_sync_module_buffers", "_sync_buffers"))
    assert "reset_partial_state" in inspect.signature(AcceleratorState._reset_state).parameters
    assert {"before_fit", "after_cancel_batch"} <= set(Callback._methods)
    assert Callback.__call__.__code__.co_varnames[:2] == ("self", "event_name")
    assert {"_forkserver_pid", "_preload_modules"} <= set(vars(forkserver._forkserver))
    with mock.patch("fastai.torch_core.maybe_gather") as gather:
        learn.to_detach(torch.ones(1))
    gather.assert_called_once()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:load_learner")
def test_a_learner_exported_by_release_0_2_validates_and_trains():
    """It has every callback of that release and its metrics for classes, and was trained for two epochs."""
    learn = load_learner(FIXTURES / "0.2/learner.pkl")
    learn.dls = classifier().dls
    loss, *values = learn.validate()
    values = dict(zip(learn.metrics.attrgot("name"), values, strict=True))
    scores, y = learn.get_preds()
    assert values["f1"] == pytest.approx(skm.f1_score(y, scores.argmax(1), average="macro"))
    assert values["roc_auc"] == pytest.approx(skm.roc_auc_score(y, scores, multi_class="ovr"))
    assert values["top1"] == pytest.approx(skm.accuracy_score(y, scores.argmax(1)))
    learn.fit(2)
    history = dm.read_history("history.csv")
    assert history.valid_loss.min() < loss and {"cpu_max", "py_used", "train_s", "step", "ece"} <= set(history)
    assert learn.dist_save_model.best == history.roc_auc.max() and learn.dist_checkpoint.file.exists()
