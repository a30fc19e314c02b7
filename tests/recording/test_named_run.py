"""Each run has a folder of its own, and its record says what has happened there."""

import enum
import errno
import json
import math
import os
import signal
import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from itertools import permutations
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from fastai.callback.progress import CSVLogger
from fastai.callback.tracker import SaveModelCallback
from fastai.learner import load_learner
from harness import distributed, run_ranks
from hypothesis import given, settings
from hypothesis import strategies as st
from learners import On, caught_warnings, classifier, raising

from fastai_distmetrics.all import (
    CheckpointError,
    DistCheckpoint,
    DistEarlyStopping,
    DistSaveModel,
    DistStop,
    DistTerminateOnNaN,
    GatherMetrics,
    HistoryLogger,
    NamedRun,
    RankZero,
    ValidateEvery,
    plot_history,
    read_history,
    read_report,
    read_runs,
)

small = partial(classifier, n_valid=4, n_train=8)


def record(name="a"):
    return json.loads(Path("runs", name, "run.json").read_text())


def statuses(name="a"):
    return [fit["status"] for fit in record(name)["fits"]]


def files():
    return {path: path.read_bytes() for path in Path("runs").rglob("*") if path.is_file()}


def resumable(*cbs):
    return small(cbs=[NamedRun("a"), HistoryLogger(), DistCheckpoint(every=1), *cbs])


# The path


@pytest.mark.slow
@pytest.mark.parametrize("way", ["Learner", "add_cbs", "fit"])
def test_all_files_land_in_the_runs_folder(way):
    for number, order in enumerate([(0, 1, 2, 3), (3, 2, 1, 0)]):
        made = [NamedRun(fold=number), HistoryLogger(), SaveModelCallback(), CSVLogger("log.csv")]
        cbs = [made[i] for i in order]
        learn = small(path="out", cbs=cbs if way == "Learner" else None).add_cbs(cbs if way == "add_cbs" else [])
        learn.fit(1, cbs=cbs if way == "fit" else None)
        folder = Path("out/runs", f"fold={number}")
        assert all((folder / name).exists() for name in ("history.csv", "log.csv", "models/model.pth", "run.json"))
        assert learn.path == (Path("out") if way == "fit" else folder) and made[0].run_path == folder
    assert os.listdir("out") == ["runs"]


def test_the_last_one_acts_and_removing_gives_the_path_back():
    for order in permutations(range(3)):
        cbs = [NamedRun("a"), NamedRun("a"), NamedRun("b")]
        learn = small(path="out", cbs=cbs)
        left = list(cbs)
        for i in order:
            assert learn.path == Path("out/runs", left[-1].run_name)
            learn.remove_cb(cbs[i])
            left.remove(cbs[i])
        assert learn.path == Path("out")
    learn = small(cbs=[NamedRun("a"), NamedRun("a")])
    learn.fit(1)
    learn.fit(1, cbs=NamedRun("b"))
    learn.fit(2)
    assert statuses("a") == ["finished"] * 2 and statuses("b") == ["finished"]
    assert learn.remove_cb(NamedRun).path == Path()


def test_a_path_that_is_set_later_gets_the_runs_folder_too(tmp_path):
    learn = small(cbs=[NamedRun("a"), HistoryLogger()])
    learn.path = Path("later")
    learn.fit(1)
    assert Path("later/runs/a/history.csv").exists()
    assert small(cbs=NamedRun("a", folder=tmp_path / "all")).path == tmp_path / "all/a"


@pytest.mark.parametrize(
    ("setting", "options"),
    [
        ("model_dir", lambda shared: {"model_dir": shared}),
        ("model_dir", lambda shared: {"model_dir": "../../shared"}),
        ("DistCheckpoint's fname", lambda shared: {"cbs": DistCheckpoint(shared / "last")}),
        ("DistSaveModel's fname", lambda shared: {"cbs": DistSaveModel(fname=shared / "best")}),
        ("SaveModelCallback's fname", lambda shared: {"cbs": SaveModelCallback(fname="../../best")}),
        ("CSVLogger's fname", lambda shared: {"cbs": RankZero(CSVLogger(shared / "log.csv"))}),
    ],
)
def test_a_file_that_all_runs_would_share_is_refused(setting, options, tmp_path):
    with pytest.raises(ValueError, match=f"{setting} leads to .* outside this run's folder.*folder="):
        small(**options(tmp_path / "shared")).fit(1, cbs=NamedRun("a"))
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_place_that_is_called_after_the_run_and_a_shared_history_are_taken(tmp_path):
    cbs = [
        NamedRun(lr=0.5),
        DistCheckpoint(),
        CSVLogger(tmp_path / "lr=0.5.csv", append=True),
        HistoryLogger(tmp_path / "all.csv"),
    ]
    small(model_dir=tmp_path / "big/lr=0.5", cbs=cbs).fit(1)
    assert statuses("lr=0.5") == ["finished"] and Path("big/lr=0.5/checkpoint.pth").exists()


class Exportable(list):
    def new_empty(self):
        return Exportable()


def test_an_exported_learner_predicts_without_touching_the_run(tmp_path, monkeypatch):
    learn = small(cbs=NamedRun("a", fold=1))
    for dl in learn.dls.loaders:
        dl.dataset = Exportable(dl.dataset)
    learn.export("untrained.pkl")
    learn.fit(1, cbs=On(after_train=lambda learn: learn.export("mid_fit.pkl")))
    learn.export()
    before = files()
    (tmp_path / "server").mkdir()
    monkeypatch.chdir("server")
    for name in ("mid_fit.pkl", "export.pkl"):
        with caught_warnings():
            loaded = load_learner(tmp_path / "runs/a" / name)
        assert loaded.get_preds(dl=learn.dls.valid)[0].equal(learn.get_preds()[0]) and not os.listdir()
        assert loaded.path == Path("runs/a") and loaded.named_run.params == {"fold": 1}
    assert loaded.remove_cb(NamedRun).path == Path()
    monkeypatch.chdir(tmp_path)
    assert files() == before


# Names and params


class Size(enum.Enum):
    BIG = 1


@pytest.mark.parametrize(
    ("params", "name"),
    [
        ({"fold": 2, "dropout": 0.1}, "dropout=0.1,fold=2"),
        ({"dropout": np.float32(0.1), "fold": np.int64(2)}, "dropout=0.1,fold=2"),
        ({"dropout": torch.tensor(0.1, requires_grad=True), "fold": 2.0}, "dropout=0.1,fold=2"),
        ({"wd": None, "mixup": np.True_, "lr": 1e-5, "clip": math.inf}, "clip=inf,lr=1e-05,mixup=True,wd=None"),
        ({"name": "x", "self": -1, "data": Path("pets"), "act": torch.relu}, "act=relu,data=pets,name=x,self=-1"),
        ({"arch": "timm/ViT", "layers": (8, 4), "size": Size.BIG}, "arch=timm_ViT,layers=8_4,size=BIG-146e9e0f"),
    ],
)
def test_names_are_readable_and_never_change(params, name):
    assert NamedRun(**params).run_name == name


AWKWARD = [
    "a/b",
    "a_b",
    "a\\b",
    "..",
    ".",
    "",
    " ",
    "A",
    "a",
    "a.",
    "None",
    "none",
    "1",
    "true",
    "a,q=1",
    "é",
    "e\u0301",
]
AWKWARD += ["x" * 500, "y" + "x" * 500, "\0", "\n", "\udc80", "-rf", None, True, 1, 0.5, [1], [[1]], {"a": 1}, math.nan]


@pytest.mark.slow
def test_awkward_params_get_folders_of_their_own_and_come_back():
    runs = [NamedRun(p=value) for value in AWKWARD] + [NamedRun(P="a"), NamedRun(p="a", q=1), NamedRun(**{"../p": 1})]
    runs.append(NamedRun(**{f"param_{i}": "long" * 8 for i in range(40)}))
    assert len({run.run_name.lower() for run in runs}) == len(runs)
    learn = small()
    for run in runs:
        assert run.run_name.isascii() and len(run.run_name) < 120 and not run.run_name.endswith((".", " "))
        with learn.added_cbs(run):
            assert learn.path.resolve().parent == Path("runs").resolve()
    for value in ("a/b", "\udc80", None, math.nan, {"a": [1, 2]}):
        for _ in range(2):  # the second time, it is compared with the record
            learn.fit(1, cbs=(run := NamedRun(p=value)))
        assert repr(record(run.run_name)["params"]) == repr({"p": value})


PARAMS = st.dictionaries(st.sampled_from("aAb"), st.text("aAb=,1_.", max_size=5) | st.integers(-1, 1), min_size=1)


@settings(max_examples=40)
@given(st.lists(PARAMS, min_size=8, max_size=8, unique_by=lambda params: repr(sorted(params.items()))))
def test_other_params_never_give_the_same_name(many):
    assert len({NamedRun(**params).run_name.lower() for params in many}) == len(many)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: NamedRun(), "needs a name or some params"),
        (lambda: NamedRun(3), "name must be a string"),
        *[(partial(NamedRun, name), "that of one folder") for name in ("", "..", "a/b", "../a", "x" * 256)],
        (lambda: NamedRun("a", folder=None), "folder must be"),
        (lambda: NamedRun(act=lambda x: x), "param act must be"),
        (lambda: NamedRun(layers=[torch.nn.ReLU()]), "param layers must be"),
        (lambda: read_runs(None), "folder must be"),
        (lambda: read_runs(".", monitor=1), "monitor must be"),
        (lambda: HistoryLogger(None), "fname must be"),
        (lambda: HistoryLogger(append="False"), "append must be"),
        (lambda: plot_history(small(), ncols=0), "ncols must be"),
        (lambda: plot_history(small(), columns=3), "columns must be"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_name_with_other_params_is_refused_before_any_file_is_touched():
    small(cbs=[NamedRun("a", dropout=0, fold=1), CSVLogger()]).fit(1)
    before = files()
    learn = small(cbs=[CSVLogger(), NamedRun("a", dropout=0.5, seed=2)])
    with pytest.raises(ValueError, match=r"dropout was 0 and is 0.5; fold was 1 and is not given; seed was not given"):
        learn.fit(1)
    assert len(learn.remove_cb(CSVLogger).validate()) == 1 and files() == before
    small(cbs=NamedRun("a", fold=np.int64(1), dropout=0.0)).fit(1)

    Path("runs/a").rename("runs/b")
    small(cbs=NamedRun("b", dropout=0, fold=1)).fit(1)
    if not Path("runs/B").exists():
        Path("runs/B").symlink_to("b")  # as where the file system ignores case
    with pytest.raises(ValueError, match="the name was 'b'"):
        small(cbs=NamedRun("B", dropout=0, fold=1)).fit(1)


# The record


def test_the_record(tmp_path):
    seen = []
    git = partial(subprocess.run, check=True, capture_output=True, text=True)
    with mock.patch.dict(sys.modules, __main__=SimpleNamespace(__file__=str(tmp_path / "code/train.py"))):
        Path("code").mkdir()
        small(cbs=NamedRun("b")).fit(1)
        git(["git", "init", "code"])
        git(
            ["git", "-C", "code", "-c", "user.name=a", "-c", "user.email=a@b", "commit", "--allow-empty", "-m", "first"]
        )
        learn = small(cbs=NamedRun("a", fold=1))
        learn.fit(2, 0.05, wd=0.25, cbs=On(after_epoch=lambda learn: seen.append(record()["status"])))
        learn.fit_one_cycle(1, 0.5)
    got = record()
    assert seen == ["running"] * 2 and record("b")["git_commit"] is None
    assert got["git_commit"] == git(["git", "-C", "code", "rev-parse", "HEAD"]).stdout.strip()
    assert (got["format"], got["status"], got["params"], got["ranks"]) == (1, "finished", {"fold": 1}, 1)
    assert got["versions"]["torch"] == torch.__version__
    first, second = (fit["settings"] for fit in got["fits"])
    assert first.items() >= {"epochs": 2, "lr": "0.05", "wd": "0.25", "optimizer": "SGD", "batch_size": 4}.items()
    assert "reaches 0.5" in second["lr"] and [fit["epochs_done"] for fit in got["fits"]] == [2, 1]


def ask_to_stop(learn):
    learn.dist_stop.request()


def spoil_the_loss(learn):
    learn.loss = learn.loss_grad = learn.loss_grad * math.nan


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cbs", "raised", "status"),
    [
        (lambda: [DistEarlyStopping(min_delta=9)], None, "finished"),
        (lambda: [DistStop(), On(after_epoch=ask_to_stop)], None, "stopped"),
        (lambda: [DistStop(), On(before_fit=ask_to_stop)], None, "stopped"),
        (lambda: [DistStop(exit=True), On(after_batch=ask_to_stop)], SystemExit, "stopped"),
        (lambda: [On(after_batch=raising(KeyboardInterrupt()))], KeyboardInterrupt, "stopped"),
        (lambda: [On(after_batch=raising(KeyError("oops")))], KeyError, "failed"),
        (lambda: [On(999, after_fit=raising(KeyError("oops")))], KeyError, "failed"),
        (lambda: [DistTerminateOnNaN(), On(-20, after_loss=spoil_the_loss)], None, "failed"),
    ],
)
def test_the_status(cbs, raised, status):
    learn = small(cbs=[NamedRun("a"), *cbs()])
    with pytest.raises(raised) if raised else nullcontext():
        learn.fit(9)
    assert record()["status"] == status and statuses() == [status]
    assert ("oops" in record()["fits"][0]["error"]) == (raised is KeyError)


def test_a_retry_inside_an_except_finishes():
    learn = small(cbs=NamedRun("a"))
    try:
        learn.fit(1, cbs=On(after_batch=raising(MemoryError("full"))))
    except MemoryError:
        learn.fit(1)
    assert statuses() == ["finished"]


def script(learn):
    learn.fit(1)
    learn.fit(2)


@pytest.mark.slow
def test_a_start_that_trains_nothing_leaves_a_finished_record_as_it_is():
    script(resumable())
    before = Path("runs/a/run.json").read_bytes()
    script(resumable())
    script(resumable(DistStop(), On(before_fit=ask_to_stop)))
    learn = resumable()
    with pytest.raises(CheckpointError):
        learn.fit(1, 0.123)
    script(learn)
    learn.validate()
    assert Path("runs/a/run.json").read_bytes() == before
    learn.fit(3)
    assert [fit["epochs_done"] for fit in record()["fits"]] == [1, 2, 3]


@pytest.mark.slow
def test_a_signal_between_two_fits_leaves_the_run_stopped_until_it_is_started_again():
    def signalled():
        with pytest.raises(SystemExit, match="143"):
            script(resumable(DistStop(exit=True), On(after_fit=lambda learn: signal.raise_signal(signal.SIGTERM))))
        return statuses()

    assert signalled() == ["stopped"]
    assert signalled() == ["stopped"]  # that fit was skipped this time
    script(resumable())
    assert statuses() == signalled() == ["finished"] * 2


def test_a_job_that_was_killed_after_its_last_checkpoint_is_finished_by_the_next():
    script(resumable())
    killed = record()
    killed["status"] = killed["fits"][1]["status"] = "running"
    Path("runs/a/run.json").write_text(json.dumps(killed))
    learn = resumable()
    learn.fit(1)
    assert record()["status"] == "running"
    learn.fit(2)
    assert statuses() == ["finished"] * 2


@pytest.mark.slow
@pytest.mark.parametrize(("same_learner", "n_epochs"), [(False, 2), (True, 1), (True, 2)])  # of the interrupted fit
def test_a_resumed_run_has_the_entries_and_rows_of_an_unbroken_one(same_learner, n_epochs):
    crash = On(before_batch=raising(KeyError("oops"), lambda learn: learn.n_epoch == n_epochs and learn.train_iter))
    learn = resumable(ValidateEvery(1), crash)
    with pytest.raises(KeyError):
        script(learn)
    assert statuses() == ["finished", "failed"][-n_epochs:]
    script(learn.remove_cb(crash) if same_learner else resumable(ValidateEvery(1)))
    assert statuses() == ["finished"] * 2 and record()["earlier_fits"] == []
    assert read_runs("runs").epochs.item() == 3


def test_a_record_that_cannot_be_written_or_read():
    Path("file").touch()
    with pytest.raises(OSError, match="NamedRun cannot write to file/runs/a"):
        small(path="file", cbs=NamedRun("a")).fit(1)

    learn = small(cbs=NamedRun("a"))
    learn.fit(1)
    with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space")):
        with pytest.raises(OSError, match=r"has ended, and its model is safe\. But NamedRun could not update"):
            learn.fit(2)
    assert len(learn.recorder.values) == 2 and statuses() == ["finished"]

    for content, message in [("{", "is damaged"), ('{"format": 2}', "has format 2")]:
        Path("runs/a/run.json").write_text(content)
        with pytest.raises(ValueError, match=message):
            learn.fit(1)
        assert Path("runs/a/run.json").read_text() == content


def test_one_learner_and_logger_for_several_runs_resume_without_a_warning():
    for _ in range(2):
        learn = small(cbs=HistoryLogger())
        with caught_warnings() as said:
            learn.fit(1, cbs=NamedRun("a"))
            learn.fit(2, cbs=[NamedRun("b"), DistCheckpoint()])
        assert not said
    assert len(read_history("runs/b/history.csv")) == 2


# Several ranks


@pytest.mark.slow
def test_every_rank_gets_the_error_and_a_late_signal_on_another_rank_is_recorded_before_any_exits():
    def run(rank):
        errors = []
        with distributed(learn := small(cbs=NamedRun("a", lr=1))):
            learn.fit(1)
        ranks = record()["ranks"]
        for cbs in (
            [NamedRun(lr=rank)],
            [NamedRun(f"job{rank}")],
            [NamedRun("a", lr=2, folder=["runs", "this node's disk"][rank])],
            [GatherMetrics(), *[NamedRun("b")][:rank]],
            [NamedRun("b")][rank:],
        ):
            with pytest.raises(ValueError) as error, distributed(learn := small(cbs=cbs)):
                learn.fit(1)
            errors.append(str(error.value))
        late = On(after_fit=lambda learn: rank == 1 and signal.raise_signal(signal.SIGTERM))
        cbs = [NamedRun("late"), HistoryLogger(), DistCheckpoint(every=1), DistStop(exit=True), late]
        with pytest.raises(SystemExit, match="143"), distributed(learn := small(cbs=cbs)):
            script(learn)
        assert statuses("late") == ["stopped"]
        return ranks, errors

    causes = ['rank 1 has \'{"lr":1}', "rank 1 has 'job1'", "lr was 1 and is 2", "on every rank", "on every rank"]
    for ranks, errors in run_ranks(2, run):
        assert ranks == 2 and all(cause in error for cause, error in zip(causes, errors, strict=True)), errors


@pytest.mark.slow
def test_folds_that_are_killed_and_started_again_give_the_unbroken_table(tmp_path):
    def job(out, *argv):
        import folds

        folds.DROPOUTS = folds.DROPOUTS[-1:]  # three runs: one is finished, one is killed, and one has not begun
        folds.train_folds(folds.options(["--out", str(tmp_path / out), "--tiny", "--folds=3", "--epochs=2", *argv]))

    with pytest.raises(AssertionError, match="hung or died"):
        run_ranks(2, lambda rank: job("broken", "--kill-in-fold", "1"))
    with pytest.warns(UserWarning, match=r"fold=1.*killed"):
        killed = read_runs("broken/runs")
    assert list(killed.status) == ["finished", "running"] and list(killed.epochs) == [3, 2]

    def restart(rank):
        with caught_warnings() as said:
            job("broken")
            job("whole")
        return said

    assert run_ranks(2, restart) == [[], []]
    resumed, whole = read_runs("broken/runs"), read_runs("whole/runs")
    clocks = ["seconds", "time", "epoch_s", "started"]
    assert resumed.drop(columns=clocks).equals(whole.drop(columns=clocks))
    assert list(whole.fold) == [0, 1, 2] and set(whole.status) == {"finished"} and set(whole.epochs) == {3}
    assert whole.test_accuracy.notna().all()
    assert read_report(resumed).summary("dropout").equals(read_report(whole).summary("dropout"))
    assert whole.valid_loss.nunique() == 3 and resumed.seconds[0] == killed.seconds[0]
