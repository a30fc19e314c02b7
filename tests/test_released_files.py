"""The files that a release has stored still open, and give the values that it got from them.

`support/released_files.py` made them. These tests use only public names, so that they outlast any rewrite.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import released_files as files
import torch
from learners import On, caught_warnings, weights
from sklearn import metrics as skm

from fastai_distmetrics import all as dm

FIXTURES = Path(__file__).parent / "fixtures"
pytestmark = pytest.mark.filterwarnings("ignore:load_learner", "ignore:.*learn.export.. leaves that out")


@pytest.fixture(params=["0.3", "0.4"])
def release(request):
    return FIXTURES / request.param


def pinned(file):
    return json.loads(file.read_text())


def assert_matches(got, want, place=""):
    """Nests of plain values are equal, but for rounding, which differs by processor."""
    if isinstance(want, dict):
        assert got.keys() == want.keys(), place
        for key in want:
            assert_matches(got[key], want[key], f"{place}[{key!r}]")
    elif isinstance(want, list):
        assert len(got) == len(want), place
        for i, (part, wanted) in enumerate(zip(got, want, strict=True)):
            assert_matches(part, wanted, f"{place}[{i}]")
    elif isinstance(want, float):
        assert got == pytest.approx(want, rel=1e-4, abs=1e-5, nan_ok=True), place
    else:
        assert got == want, place


def predictions(learn, task):
    """On the validation set, from the bare model."""
    x, y = (tensor[files.N_TRAIN :] for tensor in files.data(task))
    with torch.no_grad():
        return learn.model(x).double(), y


def by_sklearn(task, pred, y):
    """The values of `released_files`' metrics, by their names."""
    if task == "numbers":
        return {
            "loss": skm.mean_squared_error(y, pred),
            "rmse": skm.mean_squared_error(y, pred) ** 0.5,
            "r2": skm.r2_score(y, pred, multioutput=[1, 2, 3]),
            "explained_variance": skm.explained_variance_score(y.flatten(), pred.flatten()),
            "pearson": np.corrcoef(y.flatten(), pred.flatten())[0, 1],
        }
    if task == "labels":
        return {
            "f1_samples": skm.f1_score(y, pred.sigmoid() >= 0.45, average="samples", zero_division=0),
            "roc_auc_micro": skm.roc_auc_score(y, pred, average="micro"),
        }
    guess, probs = pred.argmax(1), pred.softmax(1)
    return {
        "loss": skm.log_loss(y, probs),
        "precision_weighted": skm.precision_score(y, guess, average="weighted", zero_division=0),
        "recall": skm.recall_score(y, guess, labels=[0, 2], average="macro"),
        "f1": skm.f1_score(y, guess, average="macro"),
        "jaccard": skm.jaccard_score(y, guess, average="macro"),
        "balanced_acc": skm.balanced_accuracy_score(y, guess),
        "mcc": skm.matthews_corrcoef(y, guess),
        "kappa_linear": skm.cohen_kappa_score(y, guess, weights="linear"),
        "confusion_acc": skm.accuracy_score(y, guess),
        "roc_auc": skm.roc_auc_score(y, probs, multi_class="ovr"),
        "top2": skm.top_k_accuracy_score(y, probs, k=2),
    }


def assert_has(values, want):
    assert_matches({name: values[name] for name in want}, want)


# Exports


def load_export(release, name):
    values = pinned(release / f"exports/{name}.json")
    if name == "subclasses" and values["python"] != list(sys.version_info[:2]):
        pytest.skip("a class that is pickled by value holds the bytecode of one version of Python")
    return files.load_export(release / f"exports/{name}.pkl"), values


@pytest.mark.slow
@pytest.mark.parametrize("name", files.EXPORTS)
def test_an_export_validates_and_trains_as_it_did(release, name):
    learn, want = load_export(release, name)
    assert_matches(files.trackers(learn), want["trackers"])
    assert_matches(files.validated(learn), want["validated"])
    assert_matches(files.trained(learn), want["trained"])


@pytest.mark.parametrize("name", ["classifier", "regressor", "mid_fit"])
def test_an_exports_metrics_agree_with_sklearn(release, name):
    (learn, _), (_, task) = load_export(release, name), files.EXPORTS[name]
    assert_has(files.validated(learn), by_sklearn(task, *predictions(learn, task)))


def test_a_users_exported_classes_are_still_subclasses_of_ours(release):
    learn, _ = load_export(release, "subclasses")
    pred, y = predictions(learn, "classes")
    accuracy, mse = skm.accuracy_score(y, pred.argmax(1)), skm.mean_squared_error(y, pred[:, 0])
    assert_has(files.validated(learn), {"hits": accuracy, "stream_hits": accuracy, "first_logit_mse": mse})
    assert all(isinstance(metric, dm.MergeableMetric) for metric in learn.metrics)
    assert isinstance(learn.steps_column, dm.ColumnsCallback) and isinstance(learn.rank_timer, dm.EpochTimer)


# fastai is slow to import, so it is imported once. Each export then gets a fork that has not seen our package.
SERVER = """
import json, multiprocessing, pathlib, sys, types
import torch, torchmetrics
from fastai.data.core import TfmdDL
from fastai.learner import load_learner

sys.modules["learners"] = types.SimpleNamespace(ignore=print)  # the logger of 0.2's; the real module imports ours

def serve(number, file):
    assert "fastai_distmetrics" not in sys.modules
    learn = load_learner(file)
    dl = TfmdDL(list(zip(*torch.load("items.pt"))), bs=4, num_workers=0)
    values = dict(zip(["loss", *learn.metrics.attrgot("name")], map(float, learn.validate(dl=dl))))
    pred = learn.model(torch.load("items.pt")[0]).tolist()
    pathlib.Path(f"{number}.json").write_text(json.dumps({"values": values, "pred": pred}))

torch.set_num_threads(1)
for arguments in enumerate(sys.argv[1:]):
    process = multiprocessing.get_context("fork").Process(target=serve, args=arguments)
    process.start()
    process.join()
    assert process.exitcode == 0, arguments
"""


@pytest.mark.slow
def test_each_releases_export_validates_in_a_process_that_only_calls_load_learner():
    exports = [*sorted(FIXTURES.glob("*/learner.pkl")), *sorted(FIXTURES.glob("*/exports/classifier.pkl"))]
    x, y = (tensor[files.N_TRAIN :] for tensor in files.data("classes"))
    torch.save((x, y), "items.pt")
    server = subprocess.run([sys.executable, "-c", SERVER, *exports], capture_output=True, text=True, timeout=120)
    assert server.returncode == 0, server.stderr
    served = [json.loads(Path(f"{number}.json").read_text()) for number in range(len(exports))]
    for answer in served:
        want = by_sklearn("classes", torch.tensor(answer["pred"], dtype=torch.float64), y)
        assert_has(answer["values"], {name: want[name] for name in ("loss", "f1", "mcc")})
    for export, answer in list(zip(exports, served, strict=True))[2:]:
        assert_matches(answer["values"], pinned(export.with_suffix(".json"))["validated"])


# Reports


@pytest.mark.parametrize("task", files.REPORTS)
def test_a_report_gives_the_items_and_values_that_it_gave(release, task):
    report = files.read_with_metrics(release / f"reports/{task}.report")
    got, want = files.report_tables(report), pinned(release / f"reports/{task}.json")
    for table in (got["all"], want["all"], got["by_site"], want["by_site"]):  # the bounds follow today's method
        low = table["columns"].index("low")
        table["data"] = [row[:low] + row[low + 2 :] for row in table["data"]]
    assert_matches(got, want)
    assert report.summary(n_resamples=40).low.notna().any()


@pytest.mark.parametrize("task", files.REPORTS)
def test_a_reports_groups_agree_with_sklearn_and_it_compares_with_a_new_one(release, task):
    saved, learn = files.read_with_metrics(release / f"reports/{task}.report"), files.reported_learner(task)
    (pred, y), is_north = predictions(learn, task), torch.tensor(files.SITES == "north")
    north = saved.summary("site", level=0.5, n_resamples=3).value["north"]
    assert_has(north, by_sklearn(task, pred[is_north], y[is_north]))

    comparison = dm.dist_report(learn).compare(saved, level=0.5, n_resamples=3)
    assert list(comparison.index) == list(north.index) and (comparison.difference.abs() < 1e-4).all()
    assert not comparison.note.str.contains("not the same metric").any()


# Named runs


def test_a_folder_of_runs_gives_the_tables_that_it_gave(release):
    shutil.copytree(release / "runs", "runs")
    assert_matches(files.runs_tables("runs"), pinned(release / "runs/tables.json"))
    runs = dm.read_runs("runs")
    assert list(runs.status) == list(runs.end) == ["failed", "finished", "running", "stopped"]
    assert list(runs.epochs) == [2, 5, 1, 3]


@pytest.mark.parametrize("status", ["failed", "finished", "running", "stopped"])
def test_the_same_params_lead_to_a_runs_old_folder(release, status):
    shutil.copytree(release / "runs", "runs")
    before = dm.read_runs("runs").set_index("end")
    files.named_run(status).fit(1)
    after = dm.read_runs("runs").set_index("end")
    assert list(after.name) == list(before.name) and after.status[status] == "finished"
    assert after.fit[status] == before.fit[status] + 1
    assert after.drop(status).equals(before.drop(status))


# Checkpoints


def started_again(release, name):
    """With other first weights, so that all must come from the file."""
    shutil.copytree(release / "checkpoints" / name, "run")
    with caught_warnings() as warned:
        learn, steps = files.checkpointed("run", start=7)
    assert not warned
    return files.run_outcome(learn), steps


def test_a_run_that_was_stopped_in_mid_epoch_ends_as_the_unbroken_run(release):
    outcome, steps = started_again(release, "stopped")
    assert steps == [(2, 2), (2, 3), (3, 0), (3, 1), (3, 2), (3, 3)]
    assert_matches(outcome, pinned(release / "checkpoints/unbroken.json"))
    assert_matches(outcome, files.run_outcome(files.checkpointed("unbroken")[0]))


def test_a_finished_run_is_skipped_and_gives_its_weights(release):
    outcome, steps = started_again(release, "finished")
    assert steps == []
    assert_matches(outcome, pinned(release / "checkpoints/unbroken.json"))


def test_load_checkpoint_opens_a_finished_run(release):
    learn = dm.load_checkpoint(files.learner(start=7), release / "checkpoints/finished/models/checkpoint.pth")
    assert_matches(weights(learn).tolist(), pinned(release / "checkpoints/unbroken.json")["weights"])


def test_load_checkpoint_opens_a_stopped_run_with_its_optimiser(release):
    file = release / "checkpoints/stopped/models/checkpoint.pth"
    learn = dm.load_checkpoint(files.learner(start=7), file, with_opt=True)
    after_each_step = []
    files.checkpointed("unbroken", On(after_step=lambda learn: after_each_step.append(weights(learn).tolist())))
    assert learn.opt.hypers[0]["lr"] == pytest.approx(0.2 / 1.5)
    assert_matches(weights(learn).tolist(), after_each_step[4 + 4 + 1])
