"""Intervals against scipy's, their coverage in a simulation, and the edges."""

import numpy as np
import pytest
import torch
from fastai.losses import CrossEntropyLossFlat
from fastai.metrics import F1Score, RocAucBinary, accuracy
from reporting import assert_close, classes, no_loss, report_on
from scipy import stats

from fastai_distmetrics import all as dm
from fastai_distmetrics.reports.file import Contents
from fastai_distmetrics.reports.labels import Member
from fastai_distmetrics.reports.report import ItemReport

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def three_metrics():
    return [accuracy, dm.StreamF1("binary"), dm.StreamRocAuc("binary")]


def three_scores(score, y, axis=-1):
    """Written from the definitions, for many resamples at once."""
    guess, n_positives = score > 0, y.sum(axis)
    f1 = 2 * (guess & y).sum(axis) / (guess.sum(axis) + n_positives)
    above = (stats.rankdata(score, axis=axis) * y).sum(axis) - n_positives * (n_positives + 1) / 2
    return np.array([(guess == y).mean(axis), f1, above / n_positives / (~y).sum(axis)])


def assert_near(summary, reference):
    low, high = reference.confidence_interval
    assert (abs(summary.low - low) < 0.08 * (high - low)).all() and (
        abs(summary.high - high) < 0.08 * (high - low)
    ).all()


@pytest.mark.slow
def test_with_many_items_intervals_and_differences_are_scipy_s():
    (pred, y), (other, _) = classes(1500, 2, skill=1), classes(1500, 2, skill=0.5, seed=1)
    other += pred / 2
    a, b, truth = (pred[:, 1] - pred[:, 0]).numpy(), (other[:, 1] - other[:, 0]).numpy(), y.numpy() == 1
    options = {"paired": True, "method": "percentile", "n_resamples": 1500, "random_state": 1}
    report, baseline = (report_on(scores, y, three_metrics()) for scores in (pred, other))
    assert_near(
        report.summary(level=0.9).iloc[1:], stats.bootstrap((a, truth), three_scores, confidence_level=0.9, **options)
    )

    def differences(a, b, truth, axis):
        return three_scores(a, truth) - three_scores(b, truth)

    comparison = report.compare(baseline).iloc[1:]
    assert_near(comparison, stats.bootstrap((a, b, truth), differences, **options))
    assert_close(comparison[["value", "other"]].T, [three_scores(a, truth), three_scores(b, truth)])
    assert_close(comparison.difference, differences(a, b, truth, -1))
    assert list(comparison) == ["value", "other", "difference", "low", "high", "n", "note"] and not any(comparison.note)


def test_copies_of_an_item_in_one_cluster_add_nothing():
    pred, y = classes(50, 2)
    once = report_on(pred, y, three_metrics()).summary(n_resamples=200)
    thrice = report_on(pred.repeat(3, 1), y.repeat(3), three_metrics())
    clustered = thrice.summary(clusters=[f"patient {-i}" for i in range(50)] * 3, n_resamples=200)
    assert_close(clustered[["value", "low", "high"]], once[["value", "low", "high"]])
    naive = thrice.summary(n_resamples=200)
    assert (naive.high - naive.low < 0.75 * (once.high - once.low)).all()
    assert naive.equals(thrice.summary(n_resamples=200)) and not naive.equals(thrice.summary(n_resamples=200, seed=1))


def test_items_with_no_cluster_are_independent_and_one_huge_cluster_is_too_few():
    report = report_on(*classes(100, 2), accuracy)
    missing, own, huge = (
        report.summary(clusters=[*first, *np.arange(40) // 2], n_resamples=39)
        for first in ([None] * 60, range(100, 160), [99] * 60)
    )
    assert missing[["low", "high"]].equals(own[["low", "high"]]) and not any(own.note)
    assert missing.note["accuracy"].startswith("60 item(s) have no cluster")
    assert (
        huge.note["accuracy"] == f"no interval: the 21 clusters are so unequal that they count as {100**2 / 3680:.0f}"
    )


@pytest.mark.slow
def test_a_replayed_metric_has_the_interval_of_its_streaming_twin():
    summary = report_on(*classes(80, 2), [*three_metrics()[1:], F1Score(), RocAucBinary()]).summary(n_resamples=60)
    assert_close(summary[["low", "high"]].iloc[3:], summary[["low", "high"]].iloc[1:3])


def test_a_perfect_score_gets_no_interval_and_says_so():
    row = report_on(*classes(20, skill=50), accuracy).summary().loc["accuracy"]
    assert row.value == 1 and np.isnan([row.low, row.high]).all() and "no spread" in row.note


def test_nor_does_a_perfect_recall_that_a_few_resamples_have_no_case_for():
    y = (torch.arange(100) < 5).long()
    row = report_on(torch.eye(2)[y], y, dm.StreamRecall("binary")).summary().loc["recall_binary"]
    assert row.value == 1 and np.isnan([row.low, row.high]).all() and "no spread" in row.note


def test_groups_that_are_small_or_short_of_a_class():
    groups = {"tiny": (2, 2), "small": (6, 6), "one class": (30, 0), "one case": (29, 1), "three cases": (37, 3)}
    y = torch.tensor([label for counts in groups.values() for label in [0] * counts[0] + [1] * counts[1]])
    by = [name for name, counts in groups.items() for _ in range(sum(counts))]
    pred = torch.randn(len(y), 2, generator=torch.Generator().manual_seed(0))
    report = report_on(pred, y, dm.StreamRocAuc("binary", name="auc"), no_loss)
    auc = report.summary(by, n_resamples=99).xs("auc", level="metric")
    assert auc.index[auc.value.isna()].tolist() == ["one class"]
    assert auc.index[auc.low.notna()].tolist() == ["small", "three cases"]
    assert "fewer than 5 items" in auc.note["tiny"]
    assert "resamples have no value" in auc.note["one case"]
    report = report_on(pred, y, RocAucBinary(), no_loss)
    few = report.summary(by, clusters=np.arange(len(y)) % 4).xs("roc_auc_score", level="metric")
    assert np.isnan(few.value["one class"]) and "fewer than 5 clusters" in few.note["three cases"]


def test_a_group_of_one_class_says_so():
    pred, y = classes(60, 2, skill=1)
    rows = (
        report_on(pred, y, [accuracy, dm.StreamRecall("macro"), dm.StreamRocAuc()])
        .summary("target", n_resamples=39)
        .loc[1]
    )
    hits = (pred[y == 1].argmax(1) == 1).double().mean()
    assert_close(rows.value.iloc[1:], [hits, hits / 2, np.nan])
    assert rows.note.tolist()[1:] == ["", *["these items have only the class 1"] * 2]


def test_a_share_gets_wilsons_interval():
    y = (torch.arange(100) < 20).long()
    row = report_on(torch.eye(2)[y * (torch.arange(100) > 0)], y, dm.StreamRecall()).summary(n_resamples=500).iloc[1]
    assert (row.low, row.high) == pytest.approx(stats.binomtest(19, 20).proportion_ci(method="wilson"), abs=0.025)
    assert row.high < 1


def test_a_resample_that_reaches_a_point_only_at_recall_0_counts():
    y = torch.tensor([0, 0, 0, 1, 1, 1] + [0] * 30 + [1] * 3)
    report = report_on(-torch.arange(39.0), y.float(), dm.StreamOperatingPoint(specificity=0.9), no_loss)
    row = report.summary().iloc[1]
    assert row.value == 0.5 and row.low < stats.binomtest(3, 6).proportion_ci(method="wilson").low


def test_a_mean_over_classes_of_one_or_two_items_has_none():
    summary = report_on(*classes(300, 200, skill=3.3), [accuracy, dm.StreamF1()]).summary(n_resamples=200)
    assert summary.low.isna().tolist() == [False, False, True] and "only one of the items" in summary.note["f1"]


def test_an_absurd_number_of_resamples_is_refused():
    with pytest.raises(ValueError, match="at most 1,000,000"):
        report_on(*classes(20)).summary(n_resamples=10**9)


def rare_positives(n):
    y = torch.arange(n) % 30 == 0
    return torch.randn(n) + 2 * y, y.float(), dm.StreamRocAuc()


def small_classes(n):
    y = torch.randint(200, (n,))
    return torch.randn(n, 200) + 3.3 * torch.eye(200)[y], y, dm.StreamF1()


def nearly_calibrated(n):
    logits = 2 * torch.randn(n, 5)
    return 1.1 * logits, logits.softmax(1).multinomial(1)[:, 0], dm.StreamECE()


@pytest.mark.slow
@pytest.mark.parametrize(("make", "size"), [(rare_positives, 300), (small_classes, 1000), (nearly_calibrated, 500)])
def test_coverage_where_percentiles_fail(make, size):
    torch.manual_seed(0)
    population = report_on(*make(40_000), no_loss, bs=4000)._members[0].contents.statistics
    name, rows = list(population)[-1], np.random.default_rng(0).integers(40_000, size=100 * size)
    summary = drawn(population, [name], rows).summary(np.arange(len(rows)) // size, n_resamples=59)
    assert ((summary.low <= population[name].value) & (population[name].value <= summary.high)).mean() >= 0.9


def test_few_items_get_an_interval_as_wide_as_student_s():
    errors = torch.tensor(stats.norm.ppf((np.arange(12) + 0.5) / 12))
    row = report_on(errors, errors, loss=lambda pred, y: pred.mean()).summary(n_resamples=9999).loc["loss"]
    assert_close([row.low, row.high], stats.ttest_1samp(errors, 0).confidence_interval(), 0.07)


@pytest.mark.slow
def test_metrics_of_one_name_that_are_not_the_same(tmp_path):
    pred, y = classes(30, 2)
    top, bottom = (lambda pred, y: pred.amax(1).mean()), (lambda pred, y: pred.amin(1).mean())
    same = [accuracy, dm.StreamRocAuc()]
    report_on(pred, y, [dm.StreamF1(), top, F1Score(average="macro"), *same]).save(tmp_path / "a.report")
    other = dm.read_report(tmp_path / "a.report")
    metrics = [dm.StreamF1(thresh=0.8), bottom, F1Score(average="micro"), *same]
    report = report_on(pred, y, metrics, CrossEntropyLossFlat(label_smoothing=0.1))
    notes = report.compare(other, level=0.5, n_resamples=3).note
    assert notes.str.startswith("not the same metric").tolist() == [True] * 4 + [False] * 2
    assert "thresh is 0.8 here, and 0.5 in the other" in notes["f1"] and "label_smoothing is 0.1" in notes["loss"]
    again = report_on(classes(30, 2, seed=1)[0], y, metrics, CrossEntropyLossFlat(label_smoothing=0.1))
    assert not report.compare(again, level=0.5, n_resamples=3).note.str.contains("not the same").any()


def test_other_items_and_other_targets_are_refused():
    pred, y = classes(30)
    report = report_on(pred, y, accuracy)
    with pytest.raises(ValueError, match="this one has 30 and the other 29"):
        report.compare(report_on(pred[1:], y[1:]))
    with pytest.raises(ValueError, match="1 of them have other targets, such as 7"):
        report.compare(report_on(pred, torch.where(torch.arange(30) == 7, (y + 1) % 3, y)))
    with pytest.raises(TypeError, match="read_report"):
        report.compare("baseline.report")
    assert set(report.compare(report, n_resamples=39).note) == {"no interval: the two score the same on every resample"}
    row = report.compare(report_on(pred, y.int(), bs=7)).loc["accuracy"]
    assert np.isnan(row.other) and "no metric of this name" in row.note


# The simulation draws validation sets from a population of patients, on which the true values are known.
N_PATIENTS, EACH, N_TRIALS = 500, 4, 400
QUICK, SLOW = ["accuracy", "roc_auc_binary"], ["dice_binary"]  # to resample
POINT = "specificity_at_recall_80"


@pytest.fixture(scope="module")
def population():
    """The statistics of two models that are equally good: each patient has a twin, on whom the two trade places."""
    torch.manual_seed(0)
    n = N_PATIENTS * EACH // 2
    y = torch.rand(n // EACH).repeat_interleave(EACH) + 0.3 * torch.randn(n) < 0.4
    masks = torch.rand(n, 1, 8) < torch.rand(n, 1, 1)

    def of_each_patient():
        return torch.randn(n // EACH).repeat_interleave(EACH)

    shared = of_each_patient()
    scores = torch.cat([2 * y - 1 + shared * 0.6 + of_each_patient() * 0.6 + 0.8 * torch.randn(n) for _ in range(2)])
    skills = [1 + 0.6 * (shared + of_each_patient())[:, None, None] for _ in range(2)]
    pixels = torch.cat([(2 * masks - 1) * skill + torch.randn(masks.shape) for skill in skills])
    point = dm.StreamOperatingPoint("specificity", recall=0.8)
    metrics = [accuracy, dm.StreamRocAuc("binary"), point]
    rows = report_on(torch.stack([0 * scores, scores], 1), y.long().repeat(2), metrics, no_loss)
    images = report_on(pixels, masks.repeat(2, 1, 1), dm.StreamDice("binary"), no_loss)
    return rows._members[0].contents.statistics | images._members[0].contents.statistics


def drawn(population, names, rows):
    """The report that a validation of those items would give, without the time that it takes."""
    statistics = {name: population[name].take(rows) for name in names}
    return ItemReport([Member(Contents(np.arange(len(rows)), None, np.zeros(len(rows)), False, {}, statistics))])


@pytest.mark.slow
def test_coverage_and_false_differences_on_200_items_in_clusters(population):
    """Each validation set is one group of a large report."""
    rng, n, size = np.random.default_rng(0), N_PATIENTS * EACH, 200 * N_TRIALS
    patients = EACH * rng.integers(N_PATIENTS, size=size // EACH)
    rows = (patients[:, None] + np.arange(EACH)).ravel()

    def labels(size):
        return {"by": np.arange(size) // 200, "clusters": np.arange(size) // EACH}

    summary = drawn(population, [*QUICK, *SLOW, POINT], rows).summary(**labels(size), n_resamples=59)
    truth = [population[name].value for name in summary.index.get_level_values("metric")]
    coverage = ((summary.low <= truth) & (truth <= summary.high)).groupby("metric").mean()
    assert coverage.between(0.92, 0.995).all(), coverage

    for names, n_trials, bounds in (QUICK, N_TRIALS, (0.01, 0.075)), (SLOW, 80, (0, 0.11)):
        own = rows[: 200 * n_trials]
        report, twins = drawn(population, names, own), drawn(population, names, (own + n // 2) % n)
        comparison = report.compare(twins, **labels(len(own)), n_resamples=59 if names is QUICK else 39)
        false_alarms = (~((comparison.low <= 0) & (comparison.high >= 0))).groupby("metric").mean()
        assert false_alarms.between(*bounds).all(), false_alarms
