"""The report's file, and the one that release 0.3 wrote."""

import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.learner import ValueMetric
from fastai.metrics import DiceMulti, F1Score, accuracy
from reporting import assert_close, classes, given, kinds, quick, report_on
from sklearn import metrics as skm

from fastai_distmetrics import all as dm
from fastai_distmetrics.all import dist_report, read_report

FIXTURE = Path(__file__).parents[1] / "fixtures" / "0.3" / "classifier.report"
VOCAB = ["007", "NA", "größe"]


def fixture_data():
    """From no random generator, since their streams may change."""
    y = torch.arange(40) % 3
    return (torch.arange(120.0).view(40, 3) * 2.4).sin() + 0.9 * torch.eye(3)[y], y


def fixture_report():
    """It has every kind of statistic. Release 0.3 has saved it as `FIXTURE`."""
    first_logit = dm.StreamRMSE(inputs=lambda pred, y: (pred[:, 0], y))
    metrics = [accuracy, dm.StreamF1(classes=["NA", "007"]), DiceMulti(), first_logit, dm.StreamRocAuc()]
    metrics += [
        dm.StreamOperatingPoint("recall", precision=0.5),
        F1Score(average="macro"),
        ValueMetric(lambda: 7, "seven"),
    ]
    return dist_report(given(*fixture_data(), metrics, vocab=VOCAB))


def test_the_file_of_release_0_3():
    saved, (pred, y) = read_report(FIXTURE, F1Score(average="macro")), fixture_data()
    assert set(kinds(saved).values()) == {"means", "sums", "moments", "ranked", "replayed", "value"}
    assert saved.items.target.tolist() == [VOCAB[label] for label in y]
    pred, y = pred[:20].double(), y[:20]
    guess, probs = pred.argmax(1), pred.softmax(1)
    curves = [skm.precision_recall_curve(y == label, probs[:, label]) for label in range(3)]
    macro_f1 = skm.f1_score(y, guess, average="macro")
    want = [
        skm.log_loss(y, probs),
        skm.accuracy_score(y, guess),
        skm.f1_score(y, guess, labels=[1, 0], average="macro"),
    ]
    want += [macro_f1, skm.mean_squared_error(y, pred[:, 0]) ** 0.5, skm.roc_auc_score(y, probs, multi_class="ovr")]
    want += [np.mean([recall[precision >= 0.5].max() for precision, recall, _ in curves]), macro_f1, np.nan]
    assert_close(quick(saved, np.arange(40) < 20).value[True], want)
    comparison = fixture_report().compare(read_report(FIXTURE), level=0.5, n_resamples=3)
    assert (comparison.difference.abs() < 1e-6).all() and len(comparison) == 9


@pytest.mark.slow
def test_a_metric_whose_code_is_not_in_the_file(tmp_path):
    report, other = (dist_report(given(*classes(seed=seed), F1Score(average="macro"))) for seed in (0, 1))
    other.save(tmp_path / "new folder" / "other.report")
    loaded = read_report(tmp_path / "new folder" / "other.report")
    row = quick(loaded).loc["f1_score"]
    assert row.value == quick(other).value["f1_score"] and np.isnan(row.low) and "metrics=" in row.note
    assert report.compare(loaded, n_resamples=39).equals(report.compare(other, n_resamples=39))
    with pytest.raises(ValueError, match="does not give the value"):
        read_report(tmp_path / "new folder" / "other.report", F1Score(average="micro"))
    with pytest.raises(ValueError, match="no metric named 'accuracy'"):
        read_report(tmp_path / "new folder" / "other.report", accuracy)


def test_added_columns_come_back_and_text_stays_text(tmp_path):
    report = dist_report(given(*classes(4)))
    added = {"site": ["1", "nan", None, "1e3"], "age": [1.5, np.inf, np.nan, 2], "ward": pd.Categorical(list("abab"))}
    added["size"] = pd.Categorical(["small", None, "large", "small"], ["small", "medium", "large"], ordered=True)
    added |= {"id": pd.array([2**60 + 1, None, 3, 4], "Int64"), "smokes": pd.array([True, None, False, True])}
    report.add(**added, band=pd.cut([1, 20, 5, 7], [0, 2, 10, 30]))
    report.save(tmp_path / "a.report")
    loaded = read_report(tmp_path / "a.report")
    pd.testing.assert_frame_equal(
        loaded.items.drop(columns="band"), report.items.drop(columns="band"), check_exact=True
    )
    assert quick(loaded, "band").index.get_level_values(0).tolist() == ["(0, 2]", "(2, 10]", "(10, 30]"]


def rewritten(path, member, content):
    with zipfile.ZipFile(FIXTURE) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, content if name == member else old.read(name))
    return path


def test_what_is_not_a_report_is_refused(tmp_path):
    path, pickled = tmp_path / "a.report", io.BytesIO()
    with pytest.raises(FileNotFoundError):
        read_report(path)
    for content in (b"", b"epoch,loss\n", FIXTURE.read_bytes()[:-200]):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"a\.report is not a file from"):
            read_report(path)
    with pytest.raises(ValueError, match="format 2, and this release reads format 1"):
        read_report(rewritten(path, "report.json", json.dumps({"format": 2})))
    np.save(pickled, np.array([{}]), allow_pickle=True)
    with pytest.raises(ValueError, match="allow_pickle=False"):
        read_report(rewritten(path, "0.npy", pickled.getvalue()))


@pytest.mark.slow
def test_damage_anywhere_is_named_or_harmless(tmp_path):
    path = tmp_path / "a.report"
    report = report_on(*classes(12), accuracy)
    report.save(path)
    whole = path.read_bytes()
    for place in range(0, len(whole), 7):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x45]) + whole[place + 1 :])
        try:
            assert read_report(path).items.equals(report.items)
        except ValueError as error:
            assert str(path) in str(error) and "damaged" in str(error)
