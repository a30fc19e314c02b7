"""The history file loses nothing."""

import csv
import errno
import os
import signal
import time
from array import array
from collections import deque
from dataclasses import make_dataclass
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from applications import seeded
from fastai.callback.core import CancelFitException
from fastai.callback.progress import CSVLogger
from fastai.callback.tracker import EarlyStoppingCallback
from fastai.callback.training import ShortEpochCallback
from fastai.learner import load_learner
from fastai.metrics import F1Score, accuracy, error_rate
from fastcore.foundation import L
from harness import CONTEXT, distributed, run_ranks
from hypothesis import given, settings
from hypothesis import strategies as st
from learners import Fixed, On, caught_warnings, classifier, raising, scripted, table
from scipy.sparse import csr_matrix

from fastai_distmetrics.all import (
    DistSaveModel,
    EpochTimer,
    GatherMetrics,
    HistoryError,
    HistoryLogger,
    PeakMem,
    RankZero,
    read_history,
)
from fastai_distmetrics.recording.store import Fit, HistoryFile

FILE = Path("history.csv")
STARTED = "2030-01-01T09:00:00+01:00"
TEXTS = [
    "007",
    "-3",
    "NA",
    "nan",
    "[1, 2]",
    "",
    " ",
    "True",
    "None",
    "1e5",
    "1,5",
    "'",
    '"q"',
    "a,b;c\t",
    "a\r\nb",
    "\0",
]
TEXTS += [
    "=1+1",
    "+1",
    "@SUM(A1)",
    " =1",
    "\t=1",
    "\uff1d1",
    "#na#",
    "日本語 🙂",
    "\ud800",
    "epoch",
    "a;=1",
    "{",
    "[a",
    "00:05",
]
VALUES = [*TEXTS, None, True, False, 5e-324, 0.1 + 0.2, -0.0, 2**70, float("inf"), float("nan"), [], {}, (1, "a")]
VALUES += [[1.5, [None, "x\n"]], {"a": {"b": float("nan")}}, {0: 0.5, (1, 2): None}, {"$tuple": [1]}]


def logged(**kwargs):
    return classifier(**{"metrics": accuracy, "cbs": HistoryLogger(), **kwargs})


def test_a_row_has_every_column_at_full_precision():
    learn = logged(metrics=[accuracy, F1Score(average=None), accuracy])
    learn.fit(2)
    df = read_history(FILE)
    names = [
        "epoch",
        "train_loss",
        "valid_loss",
        "accuracy",
        "f1_score",
        "accuracy_2",
        "time",
        "epoch_s",
        "fit",
        "started",
    ]
    assert list(df) == names and df.equals(learn.history_logger.df)
    for name, i in (("train_loss", 0), ("valid_loss", 1), ("accuracy_2", 4)):
        assert list(df[name]) == [row[i] for row in learn.recorder.values]
        np.testing.assert_allclose(pd.read_csv(FILE)[name], df[name], rtol=1e-14)
    assert df.f1_score[1] == learn.final_record[3].tolist()
    assert 0 < df.epoch_s[0] < 60 and datetime.fromisoformat(df.started[0]).utcoffset() is not None


@pytest.mark.slow
def test_every_value_comes_back_and_none_is_a_formula():
    cells = {
        "long": torch.arange(8000) / 7,
        "other": Path("a/b"),
        "=name": 1,
        "a\nb": 2,
        "007": 3,
        " pad": 4,
        "Time": 5,
    }
    learn = scripted(logged(cbs=[HistoryLogger(), Fixed(**cells)], n_valid=2, n_train=2), VALUES, "value")
    learn.fit(len(VALUES), 1e-3)
    df = read_history(FILE)
    assert repr(list(df.value)) == repr(VALUES)
    assert [df[name][0] for name in cells] == [cells["long"].tolist(), "a/b", 1, 2, 3, 4, 5]
    with open(FILE, newline="", encoding="utf-8") as file:
        limit = csv.field_size_limit(2**24)
        rows = list(csv.reader(file))
        csv.field_size_limit(limit)
    assert len(rows) == len(FILE.read_bytes().splitlines()) == len(VALUES) + 1
    texts = [*rows[0], *[row[4] for row in rows[1 : len(TEXTS) + 1]]]
    assert not [text for text in texts if text.lstrip().startswith(("=", "+", "-", "@", "\uff1d"))]


LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()) | st.text("01,.-e '\"[]")
NESTS = st.recursive(
    LEAVES, lambda part: st.lists(part) | st.dictionaries(st.text() | st.integers(), part), max_leaves=6
)


@pytest.mark.slow
@settings(max_examples=40)
@given(st.lists(NESTS, max_size=5))
def test_any_value_comes_back(values):
    values = ["keeps the column one of objects", *values]
    rows = [{"epoch": 0, "x": 0.5, "value": value, "started": STARTED} for value in values]
    HistoryFile(FILE).add(Fit(0, rows), fresh=True)
    assert repr(list(read_history(FILE).value)) == repr(values)


def test_a_value_too_long_for_a_cell_does_not_spoil_the_file():
    logged(cbs=[HistoryLogger(), Fixed(text="x" * (2**24 + 1))]).fit(1)
    assert read_history(FILE).text[0] == "too long, see history.csv.aside"
    assert Path("history.csv.aside").read_text().count("x") == 2**24 + 1


def test_columns_merge_and_append_false_starts_afresh_once():
    logged().fit(1)
    learn = scripted(logged(metrics=error_rate), [None, 2.5])
    learn.fit(2)
    df = read_history(FILE)
    assert list(df.fit) == [0, 1, 1] and list(df.accuracy.isna()) == [False, True, True]
    assert df.score.dtype == float and list(df.score.isna()) == [True, True, False]
    learn = logged(cbs=HistoryLogger(append=False))
    learn.validate()
    assert len(read_history(FILE)) == 3
    learn.fine_tune(2)
    df = read_history(FILE)
    assert list(zip(df.fit, df.epoch, strict=True)) == [(0, 0), (1, 0), (1, 1)] and "score" not in df


def test_only_training_writes():
    learn = seeded("vision").add_cb(HistoryLogger(append=False))
    for loader in learn.dls.loaders:
        loader.fake_l.num_workers = 0
    learn.validate()
    assert not FILE.exists()
    learn.fit(1)
    before = FILE.read_bytes()
    learn.validate(), learn.get_preds(), learn.predict(0), learn.tta(n=1), learn.summary()
    learn.lr_find(num_it=20, show_plot=False, suggest_funcs=None)
    assert FILE.read_bytes() == before and len(learn.history_logger.df) == 1


@pytest.mark.slow
def test_a_callbacks_own_evaluation_leaves_the_row_right():
    calls = {
        "validate": lambda learn, dl: learn.validate(dl=dl),
        "get_preds": lambda learn, dl: learn.get_preds(dl=dl),
        "inner": lambda learn, dl: learn.get_preds(dl=dl, inner=True),
    }

    def history(event="after_fit", call=None):
        busy = []

        def evaluate(learn):
            if call and not busy:
                busy.append(True)
                calls[call](learn, learn.dls.valid.new(learn.dls.valid.dataset[:7]))
                busy.pop()

        with distributed(logged(cbs=[HistoryLogger(), GatherMetrics(), PeakMem(), On(**{event: evaluate})])) as learn:
            learn.fit(2)
        df = learn.history_logger.df
        assert df.notna().all(axis=None) and len(learn.recorder.values) == 2
        return df.loc[:, :"accuracy"].to_dict()

    def run(rank):
        cases = [(event, call) for event in ("after_train", "after_validate", "after_epoch") for call in calls]
        want = history()
        return [case for case in cases if case != ("after_validate", "validate") and history(*case) != want]

    assert run_ranks(2, run) == [[], []]


def test_cancelled_skipped_and_stopping_epochs():
    learn = scripted(logged(), [1] * 9)
    learn.fit(1, cbs=ShortEpochCallback(short_valid=False))
    learn.fit(3, start_epoch=2)
    learn.fit(9, cbs=EarlyStoppingCallback("score"))
    learn.fit(9, cbs=On(after_epoch=raising(CancelFitException())))
    df = read_history(FILE)
    assert list(zip(df.fit, df.epoch, strict=True)) == [(0, 0), (1, 2), (2, 0), (2, 1), (3, 0)]
    assert list(df.train_loss.isna()) == [True, False, False, False, False] and list(df.score) == [1] * 5


@pytest.mark.slow
def test_a_file_cut_at_any_byte_gives_only_whole_rows(recwarn):
    logged(cbs=[HistoryLogger(), Fixed(note='é, "x"')]).fit(2)
    data, whole = FILE.read_bytes(), read_history(FILE)
    start = data.rindex(b"\n", 0, -1) + 1
    for end in range(start + 1, len(data)):
        FILE.write_bytes(data[:end])
        recwarn.clear()
        is_whole = end == len(data) - 1
        assert read_history(FILE).equals(whole if is_whole else whole[:1])
        assert ["torn" in str(w.message) for w in recwarn] == [True] * (not is_whole)
    FILE.write_bytes(data[:-9])
    logged().fit(1)
    assert list(read_history(FILE).fit) == [0, 1] and Path("history.csv.aside").read_bytes() == data[start:-9] + b"\n"


def write_for_ever(path, done):
    file = HistoryFile(path)
    fit = Fit(0)
    for epoch in range(10**6):  # every third row widens the header
        fit.waiting.append({"epoch": epoch, f"m{epoch // 3}": 0.5, "started": STARTED})
        file.add(fit)
        done.value = epoch + 1


@pytest.mark.slow
def test_kill_9_at_any_moment(tmp_path, recwarn):
    for attempt in range(4):
        path, done = tmp_path / f"{attempt}.csv", CONTEXT.Value("i", 0, lock=False)
        writer = CONTEXT.Process(target=write_for_ever, args=(path, done))
        writer.start()
        while done.value < 5 and writer.is_alive():
            time.sleep(0.002)
        time.sleep(0.007 * attempt)
        os.kill(writer.pid, signal.SIGKILL)
        writer.join()
        epochs = list(read_history(path).epoch)
        assert epochs == list(range(len(epochs))) and len(epochs) >= done.value >= 5


def test_a_file_system_without_locks():
    with mock.patch("filelock.FileLock", side_effect=NotImplementedError):
        logged().fit(2)
    assert len(read_history(FILE)) == 2


@pytest.mark.parametrize("failing", [{0}, {1, 2}, {3}])
def test_a_failed_write_goes_out_with_the_next(failing):
    learn, fsync, on_disk = logged(), os.fsync, []

    def flaky(fd):
        if learn.epoch in failing and len(on_disk) == learn.epoch:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(fd)

    learn.add_cb(On(after_epoch=lambda learn: on_disk.append(len(read_history(FILE)) if FILE.exists() else 0)))
    with mock.patch("os.fsync", flaky), pytest.warns(UserWarning, match="No space left.*try again"):
        learn.fit(4)
    assert [n == epoch + 1 for epoch, n in enumerate(on_disk)] == [epoch not in failing for epoch in range(4)]
    assert read_history(FILE).equals(learn.history_logger.df) and not list(Path().glob(".*.tmp"))


def test_after_ctrl_c_the_next_fit_and_export_work():
    learn = seeded("tabular").add_cbs([HistoryLogger(), Fixed(a=1)])
    with pytest.raises(KeyboardInterrupt):
        learn.fit(3, cbs=On(after_batch=raising(KeyboardInterrupt(), lambda learn: learn.epoch == 1)))
    learn.export()
    learn.fit(1, cbs=On(after_epoch=lambda learn: learn.export("during.pkl")))
    assert list(read_history(FILE).fit) == [0, 1]
    for name in ("export.pkl", "during.pkl"):
        with pytest.warns(UserWarning, match="pickle"):
            loaded = load_learner(name)
        assert loaded.history_logger.df.empty and "_run" not in vars(loaded)
        assert len(loaded.predict(learn.dls.items.iloc[0][["a", "b"]])[2]) == 2


def test_it_appends_to_csvloggers_file_and_to_one_a_spreadsheet_saved():
    old = classifier(metrics=[accuracy, F1Score(average=None)], cbs=CSVLogger(append=True))
    old.fit(1), old.fit(2)
    logged().fit(1)
    df = read_history(FILE)
    assert list(df.fit) == [0, 1, 1, 2] and list(df.valid_loss[1:3]) == [row["valid_loss"] for row in table(old)]
    saved = df.to_csv(sep=";", decimal=",", index=False, lineterminator="\r\n")
    FILE.write_bytes(("My run\r\n" + saved).encode("utf-8-sig"))
    logged().fit(1)
    assert read_history(FILE)[:4].equals(df) and len(pd.read_csv(FILE)) == 5
    assert Path("history.csv.aside").read_text() == "My run\n"


@pytest.mark.slow
def test_ranks_share_one_history_and_one_refusal(tmp_path):
    (tmp_path / "prices.csv").write_text("item,price\ntea,3\n")

    def run(rank):
        folder = tmp_path / f"node{rank}"
        with distributed(logged(path=folder, cbs=[HistoryLogger(), GatherMetrics()])) as learn:
            learn.fine_tune(1)
        for name, error, cause in (
            ("prices.csv", HistoryError, "not a history"),
            ("prices.csv/x.csv", OSError, "cannot write"),
        ):
            cbs = [HistoryLogger(name, append=False), On(before_batch=raising(AssertionError("a batch ran")))]
            with distributed(logged(path=tmp_path, cbs=cbs)) as refused, pytest.raises(error, match=cause):
                refused.fit(1)
        return learn.history_logger.df

    for df in run_ranks(2, run):
        assert df.equals(read_history(tmp_path / "node0/history.csv")) and list(df.fit) == [0, 1]
    assert not (tmp_path / "node1").exists() and (tmp_path / "prices.csv").read_text() == "item,price\ntea,3\n"


def test_no_container_is_cut_to_text():
    long = [i / 7 for i in range(2000)]
    lists = [pd.Index(long), pd.array(long), pd.Categorical(long), set(long), deque(long), array("d", long), L(long)]
    lists += [dict(enumerate(long)).values(), dict.fromkeys(long).keys(), torch.tensor(long, dtype=float).to_sparse()]
    cases = [(value, long) for value in lists]
    cases += [
        (range(2000), list(range(2000))),
        (csr_matrix([long]), [long]),
        (pd.Series(long), dict(enumerate(long))),
        (pd.Series([1, None], ["a", "a"], "Int64"), [("a", 1), ("a", None)]),
        (pd.DataFrame({"f1": long}), {"f1": dict(enumerate(long))}),
        (make_dataclass("Scores", ["each"])(np.array(long)), {"each": long}),
        (SimpleNamespace(each=pd.Series({"cat": 0.5})), {"each": {"cat": 0.5}}),
    ]
    logged(cbs=[HistoryLogger(), Fixed(**{f"c{i}": value for i, (value, _) in enumerate(cases)})]).fit(1)
    row = read_history(FILE).iloc[0]
    assert [i for i, (_, want) in enumerate(cases) if row[f"c{i}"] != want] == []


@pytest.mark.parametrize(("wrap", "fname"), [(lambda cb: cb, "history.csv"), (RankZero, "logs/../history.csv")])
def test_a_csv_logger_on_the_same_file_is_refused_before_it_empties_that(wrap, fname):
    Path("logs").mkdir()
    learn = classifier(4, cbs=[HistoryLogger(), wrap(CSVLogger("log.csv"))])
    learn.fit(1)
    before = FILE.read_bytes()
    learn.add_cb(wrap(CSVLogger(fname))).validate()
    with pytest.raises(ValueError, match="would both write"):
        learn.fit(1)
    assert FILE.read_bytes() == before


def test_a_file_that_it_cannot_read_is_refused_before_training():
    FILE.write_bytes("epoch,потери\n0,0.5\n".encode("cp1251"))
    with pytest.raises(HistoryError, match="UTF-8"):
        (learn := logged()).fit(1)
    assert not learn.recorder.losses and read_history(FILE, encoding="cp1251")["потери"][0] == 0.5


@pytest.mark.slow
def test_rows_that_stay_unwritten_raise_on_all_ranks_once_the_model_is_safe():
    def run(rank):
        learn = classifier(cbs=[HistoryLogger(), saver := DistSaveModel(comp=np.greater)])
        with distributed(learn), caught_warnings():
            with mock.patch.object(HistoryFile, "add", side_effect=OSError("full")):
                with pytest.raises(OSError, match=r"could not write 3 row\(s\)"):
                    learn.fit(3)
            assert learn.validate()[0] == pytest.approx(saver.best)
            learn.fit(1)
        assert list(read_history(FILE).fit) == [0, 0, 0, 1]

    run_ranks(2, run)


def test_the_profilers_frames_join_the_history():
    logged().fit(1)
    learn = logged().add_cbs([PeakMem(), EpochTimer()])
    learn.metrics = accuracy
    learn.fit(2), learn.fit(1)
    for frame in (learn.peak_mem.df, learn.epoch_timer.df):
        joined = frame.merge(read_history(FILE), on=["fit", "epoch"])
        assert len(joined) == len(frame) and sorted(set(zip(frame.fit, frame.epoch, strict=True))) == [
            (1, 0),
            (1, 1),
            (2, 0),
        ]
