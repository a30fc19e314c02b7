"""Random small scripts with any of the callbacks, on 1 to 3 ranks, against four promises.

RANDOM_SCRIPTS=0:300 pytest tests/test_random_scripts.py    # more seeds
RANDOM_SCRIPTS=17 pytest tests/test_random_scripts.py       # the script of one seed
"""

import os
import warnings
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
from fastai.callback.core import Callback
from fastai.optimizer import Optimizer
from harness import run_ranks
from random_scripts import CALLBACKS, FITS, METRICS, TRACKERS, draw_script, other_loader, plain_learner, run_every_way

from fastai_distmetrics import all as dm
from fastai_distmetrics.gathering.gather import Gathering
from fastai_distmetrics.loop.hooks import Hooks

USUAL = [draw_script(seed) for seed in (0, 1, 3, 4, 5, 6, 7, 9, 10, 11, 13)]  # few, with every feature among them
VALID_COLUMNS = ["valid_loss", *METRICS[1:]]
OTHER_COLUMNS = [f"other_{name}" for name in METRICS]
OWN_COLUMNS = ["norm", "lr", "grad_norm", "skipped"]
REPEATABLE = ["fit", "epoch", "step", "train_loss", *OWN_COLUMNS, *VALID_COLUMNS, *OTHER_COLUMNS]  # no clock, no memory


def chosen_scripts():
    if "RANDOM_SCRIPTS" not in os.environ:
        return USUAL
    first, _, end = os.environ["RANDOM_SCRIPTS"].partition(":")
    return [draw_script(seed) for seed in range(int(first), int(end or int(first) + 1))]


def assert_close(got, want, what, tolerance=0.0):
    np.testing.assert_allclose(np.asarray(got, float), np.asarray(want, float), tolerance, tolerance, err_msg=what)


def assert_same_weights(got, want, tolerance=0.0):
    for name in want.state:
        assert_close(got.state[name], want.state[name], name, tolerance)


def assert_same_rows(got, want, columns, tolerance=0.0):
    assert [list(row) for row in got] == [list(row) for row in want], "the rows or their columns differ"
    for name in columns:
        if want and name in want[0]:
            assert_close([row[name] for row in got], [row[name] for row in want], name, tolerance)


def ranks_agree(script, by_rank):
    columns = ["step", *OWN_COLUMNS, *OTHER_COLUMNS, *VALID_COLUMNS]
    for runs in by_rank[1:]:
        for got, want in [(runs.whole, by_rank[0].whole), (runs.resumed, by_rank[0].resumed)]:
            if want is not None:
                assert_same_weights(got, want)
                assert_same_rows(got.recorded, want.recorded, columns)
                assert_same_rows(got.history, want.history, REPEATABLE)
                assert not got.logged, "LogRows has logged off rank 0"


def metrics_equal_one_process(script, by_rank):
    whole, plain = by_rank[0].whole, plain_learner(script)
    plain.dls.valid.fake_l.num_workers = 0
    # With ValidateEvery, the history and LogRows have a row for each validation, in order.
    places, rows = list(whole.validated), list(whole.epoch_rows)
    for every_row in (whole.history, whole.logged):
        if every_row:
            assert len(every_row) == len(places), f"{len(every_row)} rows for {len(places)} validations"
            rows += [{"fit": fit, "step": step} | row for (fit, step), row in zip(places, every_row, strict=True)]
    later = {(row["fit"], row["epoch"] > 0) for row in rows}
    for place, state in whole.validated.items():
        plain.model.load_state_dict(state)
        want = dict(zip(VALID_COLUMNS, plain.validate(), strict=True))
        if "ValidateOn" in script.callbacks:
            want |= zip(OTHER_COLUMNS, plain.validate(dl=other_loader(script)), strict=True)
        for row in rows:
            if (row["fit"], row["step"]) != place:
                continue
            if script.skips_validations and row["epoch"] == 0 and (place[0], True) in later:
                assert np.isnan(np.array([row[name] for name in want], float)).all(), f"{place} was validated"
            else:
                assert_close([row[name] for name in want], list(want.values()), f"{list(want)} at {place}", 1e-5)


def a_resumed_run_ends_as_the_whole_one(script, by_rank):
    tolerance = 1e-4 if script.ranks > 2 else 0.0  # a new DDP adds three ranks' gradients in another order
    for runs in by_rank:
        if runs.resumed is not None:
            assert_same_weights(runs.resumed, runs.whole, tolerance)
            assert_same_rows(runs.resumed.recorded, runs.whole.recorded, REPEATABLE, tolerance)
            assert_same_rows(runs.resumed.history, runs.whole.history, REPEATABLE, tolerance)
            assert runs.resumed.run_record == runs.whole.run_record
            assert runs.resumed.models == runs.whole.models


def observers_change_no_weight(script, by_rank):
    for runs in by_rank:
        assert_same_weights(runs.whole, runs.unobserved)


PROMISES = (ranks_agree, metrics_equal_one_process, a_resumed_run_ends_as_the_whole_one, observers_change_no_weight)


def described(script):
    return f"{script}\nTo run it alone: RANDOM_SCRIPTS={script.seed} pytest tests/test_random_scripts.py"


def broken_promises(scripts, folder, fault=nullcontext):
    """Run scripts of one size in one set of ranks, inside `fault()`. Returns a text for each broken promise."""
    under_way = folder / "under way"

    def run(rank):
        runs = []
        with fault():
            for script in scripts:
                if rank == 0:
                    under_way.write_text(described(script))
                runs.append(run_every_way(script, folder / str(script.seed), rank))
        return runs

    under_way.write_text("No script had started.")
    try:
        by_script = zip(*run_ranks(scripts[0].ranks, run, timeout=90 + 20 * len(scripts)), strict=True)
    except AssertionError as error:  # a rank has raised, hung or died
        error.add_note(under_way.read_text())
        raise
    broken = []
    for script, by_rank in zip(scripts, by_script, strict=True):
        for promise in PROMISES:
            try:
                with warnings.catch_warnings(action="ignore"):
                    promise(script, by_rank)
            except AssertionError as error:
                broken.append(f"Not true: {promise.__name__}\n{described(script)}\n{by_rank[0].interruptions}\n{error}")
    return broken


@pytest.mark.slow
@pytest.mark.parametrize("ranks", sorted({script.ranks for script in chosen_scripts()}))
def test_random_scripts(ranks, tmp_path):
    broken = broken_promises([script for script in chosen_scripts() if script.ranks == ranks], tmp_path)
    assert not broken, "\n\n".join(broken)


def test_the_usual_scripts_have_every_callback_and_every_kind_of_fit():
    public = [getattr(dm, name) for name in set(dm.__all__) - {"LoopCallback", "Tracker"}]  # only bases
    assert {kind.__name__ for kind in public if isinstance(kind, type) and issubclass(kind, Callback)} <= set(CALLBACKS)
    assert {name for script in USUAL if script.ranks > 1 for name in script.callbacks} == set(CALLBACKS)
    assert any(script.has_nan_steps for script in USUAL) and any(script.skips_validations for script in USUAL)
    assert {script.fit for script in USUAL} == set(FITS)
    assert {script.workers for script in USUAL} == {0, 1, 2}


class UsesRandomNumbers(dm.PeakMem):
    def column_values(self):
        torch.rand(1)
        return super().column_values()


FAULTS = {  # the promise that it breaks: which scripts can show it, and the fault
    metrics_equal_one_process: (
        lambda script: script.ranks == 2 and script.n_valid > 4 and "GatherMetrics" in script.callbacks,
        lambda: mock.patch.multiple(Gathering, around_run=Hooks.around_run, around_validate=Hooks.around_validate),
    ),
    a_resumed_run_ends_as_the_whole_one: (
        lambda script: "DistCheckpoint" in script.callbacks and not TRACKERS & set(script.callbacks),
        lambda: mock.patch.object(Optimizer, "load_state_dict", lambda self, state: None),
    ),
    observers_change_no_weight: (
        lambda script: "PeakMem" in script.callbacks and not {"DistCheckpoint", *TRACKERS} & set(script.callbacks),
        lambda: mock.patch.object(dm, "PeakMem", UsesRandomNumbers),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("promise", FAULTS, ids=lambda promise: promise.__name__)
def test_a_planted_fault_is_found(promise, tmp_path):
    can_show_it, fault = FAULTS[promise]
    script = next(script for script in map(draw_script, range(999)) if can_show_it(script) and not script.workers)
    broken = "\n".join(broken_promises([script], tmp_path, fault))
    assert f"Not true: {promise.__name__}\nScript(seed={script.seed}," in broken
    if promise is metrics_equal_one_process:
        assert "Not true: ranks_agree" in broken
