"""Reports that runs save, and pooled ones: against scikit-learn and SciPy's t intervals."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.callback.core import CancelBackwardException
from fastai.metrics import accuracy
from harness import distributed, run_ranks
from learners import On, classifier, raising
from reporting import assert_close, classes, given, quick
from scipy import stats
from sklearn.metrics import f1_score
from torch.utils.data import Subset

from fastai_distmetrics.all import (
    DistCheckpoint,
    HistoryLogger,
    NamedRun,
    StreamF1,
    ValidateOn,
    dist_report,
    read_report,
    read_runs,
)


def save_run(folder, pred, y, rows=None, metrics=accuracy, **params):
    """A finished run whose model gives `pred`. With `rows`, its items are those of a larger, named set."""
    learn = given(pred, y, metrics, bs=500)
    learn.dls.train = learn.dls.train.new(learn.dls.train.dataset[:2])
    if rows is not None:
        learn.dls.valid = learn.dls.valid.new(Subset(learn.dls.valid.dataset, rows))
    learn.path = folder
    learn.add_cbs([NamedRun(**params), HistoryLogger()]).fit(
        1, cbs=On(before_backward=raising(CancelBackwardException))
    )
    return dist_report(learn, save_as="valid")


def rows_of(fold):
    return list(range(fold, 150, 3))


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Two recipes, three folds and two seeds, with each run's own report."""
    folder, reports = tmp_path_factory.mktemp("study"), {}
    for skill, fold, seed in product([1, 3], range(3), range(2)):
        pred, y = classes(150, skill=skill, seed=10 * skill + seed)
        params = {"skill": skill, "fold": fold, "seed": seed}
        reports[skill, fold, seed] = save_run(folder, pred, y, rows_of(fold), [accuracy, StreamF1()], **params)
    return read_runs(folder / "runs"), reports


@pytest.mark.slow
def test_a_value_is_the_mean_of_scikit_learns_over_the_runs(study):
    runs, _ = study
    report, site = read_report(runs), pd.Series(["a", "b"] * 75)
    assert len(report.items) == 600 and report.items.run.nunique() == 12
    items = report.items.assign(site=site)
    assert (items.site == np.where(items["item"] % 2, "b", "a")).all()
    of_runs = items.groupby(["skill", "site", "run"], observed=True)[["target", "prediction"]].apply(
        lambda part: f1_score(part.target, part.prediction, average="macro")
    )
    summary = quick(report, ["skill", site]).xs("f1", level="metric")
    assert_close(summary.value, of_runs.groupby(["skill", "site"]).mean())
    assert list(summary.n) == [75] * 4 and list(summary.runs) == [6] * 4
    assert_close(quick(report, "run").xs("accuracy", level="metric").value, runs.accuracy)


@pytest.mark.slow
def test_the_other_methods_take_params_and_columns(study):
    runs, reports = study
    report = read_report(runs[runs.skill == 1])
    assert report.worst(1).loss.item() == max(each.items.loss.max() for key, each in reports.items() if key[0] == 1)
    report.items.sort_values("loss", inplace=True)
    report.add(hard=report.items.loss > 1, third=lambda item: item % 3)
    assert (report.items.third == report.items.fold).all() and (report.items.hard == (report.items.loss > 1)).all()
    assert len(report.plot("seed", n_resamples=40).axes) == 3
    assert "single run" in quick(read_report(runs.iloc[0])).note["loss"]
    with pytest.raises(ValueError, match="pooled"):
        report.save("never.report")


@pytest.mark.slow
def test_seeds_share_the_items_and_folds_do_not(tmp_path):
    pred, y = classes(400)
    for i in range(4):
        single = save_run(tmp_path / "seeds", pred, y, seed=i)
        save_run(tmp_path / "folds", pred.repeat(4, 1), y.repeat(4), list(range(400 * i, 400 * i + 400)), fold=i)

    def width(report, **options):
        row = report.summary(**options).loc["accuracy"]
        return row.high - row.low

    assert width(read_report(tmp_path / "seeds/runs")) == pytest.approx(width(single))
    folds = read_report(tmp_path / "folds/runs")
    assert width(folds) == pytest.approx(width(single) / 2, rel=0.06)
    assert width(folds, clusters=lambda item: item % 400) == pytest.approx(width(single), rel=0.06)


@pytest.mark.slow
def test_where_the_seed_matters_most_the_intervals_are_students(tmp_path):
    noise, y = classes(4000, skill=0)
    losses = {}
    for recipe, seed, skill in [
        *zip("aaa", range(3), [0, 3, 1], strict=True),
        *zip("bbb", range(3), [1, 5, 4], strict=True),
    ]:
        report = save_run(
            tmp_path, noise / 9 + skill * torch.eye(3)[y] - 9 * torch.eye(3)[y], y, recipe=recipe, seed=seed
        )
        losses.setdefault(recipe, []).append(report.items.loss.mean())
    runs = read_runs(tmp_path / "runs")
    a, b = (read_report(runs[runs.recipe == recipe]) for recipe in "ab")

    def bounds(table):
        return table.loc["loss", ["low", "high"]]

    assert_close(bounds(a.summary()), stats.ttest_1samp(losses["a"], 0).confidence_interval(), 0.01)
    assert_close(bounds(a.compare(b)), stats.ttest_rel(losses["a"], losses["b"]).confidence_interval(), 0.01)
    fewer = read_report(runs[(runs.recipe == "b") & (runs.seed < 2)])
    welch = stats.ttest_ind(losses["a"], losses["b"][:2], equal_var=False)
    assert_close(bounds(a.compare(fewer)), welch.confidence_interval(), 0.01)


@pytest.mark.slow
def test_compare_pairs_folds_and_seeds(study):
    runs, reports = study
    weak, strong = (read_report(runs[runs.skill == skill]) for skill in (1, 3))
    assert strong.compare(weak, n_resamples=200).low["accuracy"] > 0
    got = strong.compare(weak, by=["fold", "seed"], n_resamples=40).xs("accuracy", level="metric")
    assert_close(got.other, runs[runs.skill == 1].accuracy)
    with pytest.raises(ValueError, match="no run of the other has the items and targets of fold=2,seed=0,skill=3"):
        strong.compare(read_report(runs[(runs.skill == 1) & (runs.fold < 2)]))
    of_fold = read_report(runs[(runs.skill == 3) & (runs.fold == 1)])
    assert "single run" in of_fold.compare(reports[1, 1, 0], n_resamples=200).note["loss"]


@pytest.mark.slow
def test_a_missing_run_does_not_tilt_a_comparison_and_two_seeds_count(tmp_path):
    for fold, seed in product(range(3), range(2)):
        pred, y = classes(150, skill=fold)
        single = save_run(tmp_path / "folds", pred, y, rows_of(fold), [accuracy, StreamF1()], fold=fold, seed=seed)
        save_run(tmp_path / "seeds", *classes(150, skill=1 + 2 * seed), rows_of(fold), fold=fold, seed=seed)
    runs = read_runs(tmp_path / "folds/runs")
    assert_close(read_report(runs).compare(read_report(runs[1:]), n_resamples=40).difference, [0, 0, 0])
    with pytest.raises(ValueError, match="these runs have different items"):
        read_report(runs).add(hard=single.items.loss > 1)
    with pytest.raises(ValueError, match="one fold after another"):
        quick(read_report(runs[runs.seed == 0]), np.arange(150) % 2)
    report = read_report(tmp_path / "seeds/runs")
    assert report.summary(n_resamples=200).low["accuracy"] < quick(report, "seed").value[0, "accuracy"]


# What a run's folder holds


def test_a_difference_of_shares_stays_within_one(tmp_path):
    for recipe, skill in [("a", 0), ("a", 9), ("b", 1), ("b", 3)]:
        save_run(tmp_path, *classes(60, skill=skill), recipe=recipe, skill=skill)
    runs = read_runs(tmp_path / "runs")
    first, second = (read_report(runs[runs.recipe == recipe]) for recipe in "ab")
    assert list(first.compare(second, n_resamples=200).loc["accuracy", ["low", "high"]]) == [-1, 1]


def run_in(folder, *cbs):
    return classifier(metrics=accuracy, path=folder, cbs=[NamedRun(lr=1), HistoryLogger(), *cbs])


def scores(folder):
    return read_runs(folder / "runs").filter(regex="_(loss|accuracy)").drop(columns=["train_loss", "valid_loss"])


@pytest.mark.slow
def test_the_table_has_the_scores_of_the_present_model(tmp_path):
    learn = run_in(tmp_path)
    test_dl = classifier(seed=1).dls.valid
    learn.fit(1)
    dist_report(learn, save_as="valid")
    dist_report(learn, test_dl, save_as="test")
    assert list(scores(tmp_path)) == ["test_loss", "test_accuracy"]
    assert_close(scores(tmp_path).iloc[0], learn.validate(dl=test_dl))
    learn.fit(1, cbs=ValidateOn("test", learn.dls.valid))
    assert_close(scores(tmp_path).iloc[0], learn.validate())
    with pytest.raises(ValueError, match=r"\['lr=1'\] have a report 'test' that is not of their present model"):
        read_report(tmp_path / "runs", name="test")
    dist_report(learn, test_dl, save_as="test")
    assert_close(scores(tmp_path)[["test_loss_2", "test_accuracy_2"]].iloc[0], learn.validate(dl=test_dl))
    with pytest.raises(ValueError, match=r"\['lr=1'\] have no report 'other'"):
        read_report(tmp_path / "runs", name="other")
    with pytest.raises(KeyboardInterrupt):
        learn.fit(1, cbs=On(after_step=raising(KeyboardInterrupt)))
    dist_report(learn, save_as="valid")
    with pytest.raises(ValueError, match="have not finished"):
        read_report(tmp_path / "runs")


@pytest.mark.slow
def test_a_restart_that_skips_its_fits_shows_only_the_last_models_reports(tmp_path):
    for _ in range(2):
        learn = run_in(tmp_path, DistCheckpoint())
        dist_report(learn, save_as="untrained")
        for name in ("first", "last"):
            learn.fit(1)
            dist_report(learn, save_as=name)
        assert list(scores(tmp_path)) == ["last_loss", "last_accuracy"]
    learn = run_in(tmp_path, DistCheckpoint())
    dist_report(learn, save_as="untrained")
    learn.fit(1), learn.fit(1)
    assert list(scores(tmp_path)) == ["last_loss", "last_accuracy"]


def test_a_loaded_model_is_scored_later_and_an_ousted_one_is_refused(tmp_path):
    first = run_in(tmp_path)
    first.fit(1)
    first.save("model")
    dist_report(run_in(tmp_path).load("model"), save_as="test")
    assert_close(scores(tmp_path).iloc[0], first.validate())
    run_in(tmp_path).fit(2)
    assert scores(tmp_path).empty
    with pytest.raises(ValueError, match="has started the run"):
        dist_report(first, save_as="test")


@pytest.mark.parametrize("name", ["", "../test", True])
def test_a_bad_name(name):
    with pytest.raises(ValueError, match="save_as"):
        dist_report(classifier(), save_as=name)


@pytest.mark.slow
def test_a_failed_save_is_raised_on_all_ranks(tmp_path):
    (tmp_path / "valid.report").mkdir()

    def run(rank):
        with distributed(classifier(path=tmp_path)) as learn, pytest.raises(OSError, match=r"valid\.report"):
            dist_report(learn, save_as="valid")

    run_ranks(2, run)
