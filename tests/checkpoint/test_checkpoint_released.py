"""What each release wrote still resumes, and is still refused for other data. `released_runs.py` made the files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from harness import run_ranks
from learners import caught_warnings
from released_runs import SPLITS, described, fine_tuned, learner_on, skip_if_torch_draws_otherwise

from fastai_distmetrics.all import read_history
from fastai_distmetrics.checkpoint import fingerprint
from fastai_distmetrics.checkpoint.format1 import _fingerprint, differences_from_format_1

FIXTURES = [Path(__file__).parents[1] / "fixtures" / release for release in ("0.2", "0.3", "0.4")]


@pytest.mark.slow
@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_two_ranks_in_the_second_fit_end_as_the_unbroken_run_of_that_release(tmp_path, fixture):
    def run(rank):
        with caught_warnings() as texts:
            return *fine_tuned(tmp_path / "run", seed=7), [text for text in texts if "heckpoint" in text]

    shutil.copytree(fixture / "two_ranks", tmp_path / "run")
    ranks = run_ranks(2, run)
    assert not any(warned for _, _, warned in ranks)
    assert "fit 1, epoch 1, step 2" in ranks[0][1]
    history = read_history(tmp_path / "run/history.csv")
    assert history[["fit", "epoch"]].to_numpy().tolist() == [[0, 0], [1, 0], [1, 1], [1, 2]]

    skip_if_torch_draws_otherwise()
    unbroken = json.loads((fixture / "two_ranks/unbroken.json").read_text())
    for (resumed, _, _), expected in zip(ranks, unbroken, strict=True):
        for name in expected:  # another processor may round otherwise
            np.testing.assert_allclose(resumed[name], expected[name], rtol=1e-4, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("make", SPLITS)
@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_its_marks_know_the_same_split_and_no_other(make, fixture):
    def differences(dls):
        if fixture.name in ("0.2", "0.3"):
            return differences_from_format_1(_fingerprint(saved, 0), learner_on(dls), described(dls)).values()
        return fingerprint.differences(fingerprint.Fingerprint(**saved), described(dls)).values()

    saved = json.loads((fixture / "splits.json").read_text())[make.__name__]
    assert not differences(make(0, "/scratch/job"))
    assert sum("has other items" in phrase for phrase in differences(make(1))) == 2
