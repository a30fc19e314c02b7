"""What later releases must keep, and what we rely on in fastai and torch."""

import importlib
import inspect
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from fastai.learner import Learner
from learners import classifier, scripted, weights
from torch.nn.parallel import DistributedDataParallel

from fastai_distmetrics import all as dm

FIXTURES = Path(__file__).parent / "fixtures"
HOOKS = ("column_values", "rank_report", "after_reports", "state_dict", "load_state_dict", "request", "reset", "df")
READERS = ("top_lines", "per_class", "error_bound", "pr_curve", "roc_curve", "best_threshold", "plot")


def signature(func):
    if isinstance(func, property):
        return ""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(func).parameters.values()]
    return re.sub(r"<function (\w+) at \w+>|<Signals\.(\w+): \d+>", r"\1\2", str(inspect.Signature(parameters)))


def signatures():
    for name in dm.__all__:
        public = getattr(dm, name)
        if inspect.isfunction(public):
            yield name + signature(public)
            continue
        yield name
        for member in ("__init__", *HOOKS, *READERS):
            owner = next((cls for cls in public.__mro__ if member in vars(cls)), object)
            if owner.__module__.startswith("fastai_distmetrics"):
                yield f"{name}.{member}{signature(getattr(public, member))}"


def test_the_public_names_and_signatures():
    assert list(signatures()) == (FIXTURES / "signatures.txt").read_text().splitlines()


@pytest.mark.parametrize("module", ["vision.all", "text.all", "tabular.all", "collab", "distributed"])
def test_no_name_of_fastai_is_shadowed(module):
    assert not set(dm.__all__) & set(vars(importlib.import_module(f"fastai.{module}")))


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
    assert learn.dls.valid.fake_l.d is learn.dls.valid
    assert all(hasattr(DistributedDataParallel, name) for name in ("will_sync_module_buffers", "_sync_buffers"))
