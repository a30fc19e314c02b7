"""Other tools' files, files as people save them, and plots."""

import io
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from fastai.callback.core import CancelValidException
from fastai.callback.progress import CSVLogger
from fastai.callback.training import ShortEpochCallback
from fastai.metrics import accuracy
from learners import On, caught_warnings, classifier, raising, table

from fastai_distmetrics.all import HistoryError, HistoryLogger, plot_history, read_history

CLEAN = "epoch,train_loss,valid_loss,note,time\n0,1234.5,1.5e-05,café,00:07\n1,0.25,-0.125,b,1:02:03\n"
NAN = float("nan")


def read(content, **kwargs):
    Path("h.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_history("h.csv", **kwargs)


def test_the_clean_file():
    df = read(CLEAN)
    assert df.to_dict("list") == {
        **{"epoch": [0, 1], "train_loss": [1234.5, 0.25], "valid_loss": [1.5e-5, -0.125], "note": ["café", "b"]},
        **{"time": ["00:07", "1:02:03"], "epoch_s": [7, 3723], "fit": [0, 0]},
    }
    assert [dtype.kind for dtype in df.dtypes] == list("iffOOfi")


SAVED = {
    "semicolons": CLEAN.replace(",", ";").replace(".", ","),
    "thousands": CLEAN.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
    "quoted decimal commas": "\n".join(
        ",".join(f'"{c.replace(".", ",")}"' for c in r.split(",")) for r in CLEAN.split()
    ),
    "exponents with points": CLEAN.replace(",", ";").replace(".", ",").replace("1,5e", "1.5e"),
    "capitals": CLEAN.replace("epoch", "Epoch").replace("time", "TIME"),
    "tabs": CLEAN.replace(",", "\t"),
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "empty rows": CLEAN.replace("\n", "\n\n,,,,\n"),
    "title": 'Loss per epoch, "run 3,,,\n\n' + CLEAN,
    "padded": CLEAN.replace("\n", ",,\n"),
    "spaces": CLEAN.replace(",", " , "),
    "no last line ending": CLEAN.rstrip(),
    "minus sign": CLEAN.replace("-0.125", "\u22120.125"),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(name, recwarn):
    pd.testing.assert_frame_equal(read(SAVED[name]), read(CLEAN))
    assert not recwarn


def test_fastai_v1():
    df = read(
        "epoch,train_loss,valid_loss,auc\n1,4.5,#na#\n"
        "epoch,train_loss,valid_loss,auc,time\n0,0.5,#na#,00:03\n1,0.4,0.3,0.9,00:04\n"
    )
    np.testing.assert_array_equal(
        df[["valid_loss", "auc", "epoch_s", "fit"]], [[NAN, NAN, NAN, 0], [NAN, NAN, 3, 1], [0.3, 0.9, 4, 1]]
    )


def test_fastai_v2_with_every_kind_of_short_row():
    learn = classifier(metrics=accuracy, cbs=CSVLogger(append=True))
    learn.fit(2, start_epoch=1)
    first = learn.final_record
    learn.validate()
    learn.fit(1, cbs=ShortEpochCallback(short_valid=False))
    want = [[NAN] * 3, list(first), [NAN, *first[1:]], [NAN, *learn.final_record]]
    df = read_history("history.csv")
    np.testing.assert_array_equal(df[["train_loss", "valid_loss", "accuracy"]], want)
    assert list(df.fit) == [0, 0, 1, 2] and df.epoch_s.notna().all()


def test_a_vector_that_csvlogger_left_unquoted():
    df = read("epoch,train_loss,each,time\n0,0.5,tensor([0.1, 0.2]),00:01\n1,0.4,[1, 2],00:01\n")
    assert list(df.each) == ["tensor([0.1, 0.2])", [1, 2]]


def test_keras():
    df = read("epoch,loss,val_loss\r\n0,7.5e-05,NA\r\n1,2,3.5\r\n")
    np.testing.assert_array_equal(df, [[0, 7.5e-5, NAN, 0], [1, 2, 3.5, 0]])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("item,price\ntea,3\n", "line 1: this is not a history"),
        (b"\x89PNG\r\n\x1a\n\x81\x8d", "line 1: this is not utf-8"),
        ("epoch,loss\n0,1\n1,2,3\n", "line 3: there are 3 cells under 2 headings"),
        ('epoch,note\n0,"open\n1,b\n', "line 2: a quotation mark"),
        ("epoch,loss\n0,1\nTotal,1\n", "line 3: the epoch is 'Total'"),
        ("epoch;loss\n0;1,234\n", "line 2: '1,234' may have a decimal mark"),
        ("epoch;loss\n0;0,5\n1;0.5\n2;1.234\n", "line 3: '0.5' has another decimal mark than '0,5' on line 2"),
        ("epoch,v\n0," + "[" * 100_000 + "]" * 100_000 + "\n", "line 2: a cell is nested more than 32"),
        ("epoch,v\n0," + "x" * (2**24 + 1) + "\n", "line 2: a cell is longer"),
        ("epoch" + ",v" * 20_001 + "\n", "line 1: there are more than 20,000 columns"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_errors_name_the_line_and_the_cause(content, cause):
    with pytest.raises(HistoryError, match=cause):
        read(content)


def test_decimal_settles_a_doubt():
    assert [read("epoch;loss\n0;1,234\n", decimal=mark).loss[0] for mark in ",."] == [1.234, 1234]


def test_a_huge_file_is_refused_unread():
    with open("huge.csv", "wb") as file:
        file.truncate(2**33)
    with pytest.raises(HistoryError, match="8,192 MiB"):
        read_history("huge.csv")


def test_nothing_is_evaluated():
    code = "[__import__('pathlib').Path('ran').touch()]"
    assert read(f"epoch,v\n0,{code}\n").v[0] == code and not Path("ran").exists()


@pytest.mark.slow
def test_plots_from_every_source():
    learn = classifier(metrics=accuracy, cbs=HistoryLogger())
    learn.fine_tune(2)
    df = read_history("history.csv")
    for source in ("history.csv", df, learn):
        loss, metric, seconds = plot_history(source).axes
        assert [ax.get_title() for ax in (loss, metric, seconds)] == ["loss", "accuracy", "epoch_s"]
        assert [line.get_xydata().tolist() for line in loss.lines[:2]] == [
            [[i, value] for i, value in enumerate(df[name])] for name in ("train_loss", "valid_loss")
        ]
    plain = classifier(metrics=accuracy)
    plain.fit(2)
    figure = plot_history({"_a $b^$": learn, "plain": plain}, columns=["accuracy"])
    figure.savefig("plot.png")
    (ax,) = figure.axes
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["_a $b^$", "plain"]
    assert list(ax.lines[1].get_ydata()) == [row["accuracy"] for row in table(plain)]
    with pytest.raises(ValueError, match=r"\['acc'\]; there are.*accuracy"):
        plot_history(df, columns=["acc"])


def test_lightning():
    df = read("acc,epoch,lr-SGD,step\n,,0.1,0\n,0,,9\n0.5,0,,9\n,,0.2,9\n,,0.3,10\n0.75,1,,19\n,,0.4,20\n")
    assert list(df.epoch) == [0, 0, 0, 0, 1, 1, 1] and list(df.step) == [0, 9, 9, 9, 10, 19, 20]
    assert df.groupby("epoch").acc.last().tolist() == [0.5, 0.75]
    assert df["lr-SGD"].dropna().tolist() == [0.1, 0.2, 0.3, 0.4]
    assert plot_history(df[:-1], columns="acc").axes[0].lines[0].get_xydata().tolist() == [[0, 0.5], [1, 0.75]]
    for content in ("epoch,loss\n0,1\n,2\n", "epoch,loss,step\n0,1,1\n,2,\n"):
        with pytest.raises(HistoryError, match="line 3: the epoch is ''"):
            read(content)


@pytest.mark.parametrize("options", [{}, {"index": False}, {"sep": ";", "decimal": ","}, {"index_label": "index"}])
@pytest.mark.parametrize("names", [["loss"], ["accuracy", "loss", "val_loss"]])
def test_keras_through_pandas(names, options):
    history = pd.DataFrame({name: [0.5 + i, 0.25, NAN if i else 0.1] for i, name in enumerate(names)})
    df = read(history.to_csv(**options) * 2)
    assert list(df) == ["epoch", *names, "fit"] and df[names][:3].equals(history)
    assert list(df.epoch) == [0, 1, 2] * 2 and list(df.fit) == [0, 0, 0, 1, 1, 1]
    classifier(cbs=HistoryLogger("h.csv")).fit(1)
    assert read_history("h.csv")[list(df)][:6].equals(df)


def test_a_loss_alone_does_not_make_rows_epochs():
    with pytest.raises(HistoryError, match="not a history"):
        read("month,profit,loss\nMay,3,1\n")
    assert read("loss,step\n0.5,49\n").to_dict("list") == {"loss": [0.5], "step": [49], "fit": [0]}


TENSORBOARD = "Wall time,Step,Value\r\n1700000000.2150984,0,2.5\r\n1700000013.75,1200,nan\r\n1700000099.5,800,1e-05\r\n"
WANDB = (  # every cell is quoted, and the last line has no ending
    '"Step","a, 1 - loss","a, 1 - loss__MIN","a, 1 - loss__MAX","b - loss","b - loss__MIN","b - loss__MAX"\n'
    '"0","0.9","0.9","0.9","1.25","1.25","1.25"\n"7","","","","NaN","NaN","NaN"\n"1200","0.5","0.5","0.5","","",""'
)
BY_STEP = {
    "tensorboard": (TENSORBOARD, "Step"),
    "tensorboard, twice": (TENSORBOARD * 2, "Step"),
    "wandb": (WANDB, "Step"),
    "wandb through a spreadsheet": (WANDB.replace("a, 1", "a").replace('"', ""), "Step"),
    "wandb by lightning's step": (WANDB.replace("Step", "trainer/global_step"), "trainer/global_step"),
    "wandb's api": ("loss,_step,time\n0.5,10,1.5\n0.25,20,3.5", "_step"),
}


@pytest.mark.parametrize("name", BY_STEP)
def test_a_trackers_export_has_steps_and_no_epochs(name):
    content, step = BY_STEP[name]
    with caught_warnings() as said:
        got = read(content)
    n_fits = content.count(step)
    once = pd.read_csv(io.StringIO(content[: len(content) // n_fits]), float_precision="round_trip")
    want = pd.concat([once.rename(columns={step: "step"}).assign(fit=fit) for fit in range(n_fits)], ignore_index=True)
    pd.testing.assert_frame_equal(got, want)
    assert not said


def test_a_trackers_export_by_epoch_keeps_its_last_row_and_a_cut_one_warns():
    assert list(read(WANDB.replace("Step", "epoch")).epoch) == [0, 7, 1200]
    with pytest.warns(UserWarning, match="line 4: the last line is torn"):
        assert list(read(WANDB[:-4]).step) == [0, 7]
    with pytest.warns(UserWarning, match=r"line 2: 'about 2\.5' stands among the numbers of 'Value'"):
        read(TENSORBOARD.replace("2.5", "about 2.5"))
    with pytest.raises(HistoryError, match="line 3: the step is 'Mean', not a whole number"):
        read("Step,Value\n0,1\nMean,1\n")


@pytest.mark.parametrize(
    "content",
    [
        '"epoch","run - _step","run - loss"\n"0.25","0","0.9"\n"0.5","1","0.8"\n"1","3","0.7"',
        ",_step,epoch,loss\n0,0,0.25,0.9\n1,1,0.5,0.8\n2,2,,\n3,3,1.0,0.7\n",
    ],
    ids=["a chart", "the api"],
)
def test_wandbs_fractional_epochs(content):
    assert list(read(content.upper()).epoch.dropna()) == [0.25, 0.5, 1]
    (ax,) = plot_history(read(content)).axes
    assert ax.lines[0].get_xydata().tolist() == [[0.25, 0.9], [0.5, 0.8], [1, 0.7]] and ax.get_xlabel() == "epoch"
    with pytest.raises(HistoryError, match=r"fractions of epochs.*another fname"):
        classifier(cbs=HistoryLogger("h.csv")).fit(1)
    with pytest.raises(HistoryError, match=r"the epoch is '0\.25', not a whole number"):
        read(content.replace("_step", "other"))


@pytest.mark.parametrize(("content", "append"), [(TENSORBOARD, True), (WANDB, False)], ids=["tensorboard", "wandb"])
def test_the_logger_leaves_a_trackers_export_as_it_is(content, append):
    Path("h.csv").write_bytes(content.encode())
    learn = classifier(cbs=HistoryLogger("h.csv", append=append))
    with pytest.raises(HistoryError, match=r"steps and no epochs.*another fname"):
        learn.fit(1)
    assert Path("h.csv").read_bytes() == content.encode() and learn.train_iter == 0


def test_a_stray_cell_is_named_and_costs_one_point():
    with pytest.warns(UserWarning) as caught:
        df = read("epoch,val_loss,dice,note,loss_name\n0,0.5,#DIV/0!,1,l1\n\n1,oops,0.7,x,l1\n2,0.25,0.8,2,l2\n")
    assert [str(w.message).split(" stands")[0] for w in caught] == ["h.csv, line 4: 'oops'", "h.csv, line 2: '#DIV/0!'"]
    assert list(df.val_loss) == [0.5, "oops", 0.25]
    assert plot_history(df).axes[0].lines[0].get_xydata().tolist() == [[0, 0.5], [2, 0.25]]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_too_many_cells_are_refused(ending):
    header = "epoch" + "".join(f",c{i}" for i in range(19_999)) + ending
    with pytest.raises(HistoryError, match="there are 5,002 rows of 20,000 columns"):
        read(header + f"not a number{ending}" * 5002)
    with mock.patch("fastai_distmetrics.recording.tables._MAX_CELLS", 8):
        assert len(read('epoch,note,,\n0,"a\n\nb"\n\n,,\n1,c\n'.replace("\n", ending))) == 2


def test_other_tools_files_after_an_edit_by_hand():
    assert read("EPOCH,LR,STEP\n,0.1,0\n3,,9\n")[["epoch", "step"]].to_numpy().tolist() == [[3, 0], [3, 9]]
    assert list(read("loss,val_loss,remarks\n0.5,0.6,slow\n").iloc[0]) == [0, 0.5, 0.6, "slow", 0]
    ours = read("Epoch,Step,Epoch_s,Fit,Started\n0,1,2.5,7,2030-01-01T09:00:00+01:00\n")
    assert list(ours) == ["epoch", "Step", "epoch_s", "fit", "started"] and ours.fit[0] == 7


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "cp1252"])
def test_another_encoding_must_be_named(encoding):
    with pytest.raises(HistoryError, match="encoding="):
        read(CLEAN.encode(encoding))
    assert read(CLEAN.encode(encoding), encoding=encoding).equals(read(CLEAN))
    with pytest.raises(ValueError, match="encoding must be"):
        read(CLEAN, encoding="windows")


HEADER = "epoch,train_loss,valid_loss,time\n"


@pytest.mark.parametrize("title", ["", "Best,epoch,7\n\n", "epoch,7\n", "best,epoch\n"])
def test_a_title_with_the_word_and_a_typed_last_row(title, recwarn):
    df = read(title + HEADER + "0,0.9,0.8,01:05\n1,0.8,0.7,1:07")
    assert list(df.epoch_s) == [65, 67] and list(df.valid_loss) == [0.8, 0.7] and not recwarn


@pytest.mark.parametrize(
    ("times", "seconds"),
    [
        (["01:05:00"], [65]),
        (["00:09:00", "25:10:00"], [9, 1510]),
        (["1:05", "25:10:00"], [65, 1510]),
        (["1:05:00", "1:07:00"], [65, 67]),
        (["59:10", "1:05:00", "1:00:07"], [3550, 3900, 3607]),
        (["1:05:00"], [3900]),
        (["59:10:00", "01:05:00", "01:00:07"], [3550, -1, 3607]),
    ],
)
def test_times_that_a_spreadsheet_has_saved(times, seconds):
    df = read(HEADER + "".join(f"{i},1,1,{time}\n" for i, time in enumerate(times)))
    assert list(df.epoch_s.fillna(-1)) == seconds


@pytest.mark.parametrize(
    ("header", "epochs", "fits"),
    [
        (HEADER, [0, 1, 0, 1, 0, 1], [0, 0, 1, 1, 2, 2]),
        (HEADER, [0, 0, 1, 2], [0, 1, 1, 1]),
        (HEADER, [2, 1, 0], [0, 0, 0]),
        ("epoch,loss,val_loss,lr\n", [1, 2, 1, 2], [0, 0, 1, 1]),
        ("epoch,batch,loss,lr\n", [0, 0, 1, 1], [0, 0, 0, 0]),
    ],
)
def test_several_fits_under_one_header(header, epochs, fits):
    assert list(read(header + "".join(f"{epoch},1,1,1\n" for epoch in epochs)).fit) == fits


@pytest.mark.parametrize("train_metrics", [False, True])
@pytest.mark.parametrize("metrics", [None, accuracy])
def test_the_row_that_csvlogger_writes_for_validate(metrics, train_metrics, recwarn):
    learn = classifier(metrics=metrics, cbs=CSVLogger(append=True))
    learn.recorder.train_metrics = train_metrics
    learn.fit(1)
    loss = learn.validate()[0]
    learn.fit(2, cbs=On(before_validate=raising(CancelValidException())))
    df = read_history("history.csv")
    assert df.valid_loss[1] == pytest.approx(loss) and list(df.train_loss.isna()) == [False, True, False, False]
