"""The table of runs, and its plot, against rows that are written by hand."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fastai.callback.progress import CSVLogger
from fastai.metrics import accuracy
from learners import caught_warnings, classifier, scripted

from fastai_distmetrics.all import HistoryLogger, NamedRun, dist_report, plot_history, read_runs

FIXTURE = Path(__file__).parents[1] / "fixtures/0.3/run.json"


def plant(name, /, losses=(), status="finished", **params):
    """A run whose epochs took 2 seconds each."""
    folder = Path("runs", name)
    folder.mkdir(parents=True)
    record = {"format": 1, "name": name, "params": params, "fits": [{"settings": {}, "status": status}]}
    (folder / "run.json").write_text(json.dumps(record))
    if losses:
        lines = [f"{epoch},{loss},{epoch / 10},00:02\n" for epoch, loss in enumerate(losses)]
        (folder / "history.csv").write_text("epoch,valid_loss,dice,time\n" + "".join(lines))
    return folder


def test_the_last_and_the_best_rows():
    plant("fold=10", [3, 1, 1, 2], fold=10)
    plant("fold=9", ["nan", 5, 6], "stopped", fold=9, layers=[8, 4])
    Path("runs/empty").mkdir()
    Path("runs/notes.txt").touch()
    with caught_warnings() as said:
        last, best = read_runs("runs"), read_runs("runs", "valid_loss")
    assert not said and list(last)[:9] == [
        "name",
        "fold",
        "layers",
        "status",
        "epochs",
        "seconds",
        "epoch",
        "valid_loss",
        "dice",
    ]
    assert last.values[:, :8].tolist() == [
        ["fold=9", 9, (8, 4), "stopped", 3, 6.0, 2, 6],
        ["fold=10", 10, None, "finished", 4, 8.0, 3, 2],
    ]
    assert best[["epochs", "epoch", "valid_loss"]].values.tolist() == [[3, 1, 5], [4, 1, 1]]
    assert list(read_runs("runs", "dice").epoch) == [2, 3] and list(read_runs("runs/fold=9").name) == ["fold=9"]


def test_runs_that_lack_the_monitor():
    Path("runs").mkdir()
    assert list(read_runs("runs", "dice")) == ["name", "status", "epochs", "seconds"]
    plant("a", [1, 2])
    plant("b", ["nan"])
    plant("c", status="running")
    with pytest.warns(UserWarning, match=r"\['b'\] have no value"):
        assert list(read_runs("runs", "valid_loss").dice.isna()) == [False, True, True]
    with pytest.raises(ValueError, match=r"named 'Dice'; there are.*'dice'"):
        read_runs("runs", "Dice")
    with pytest.raises(FileNotFoundError, match=r"learn.path.parent"):
        read_runs("runs/a/runs")


def test_params_and_metrics_that_are_named_like_a_column():
    run = NamedRun("a", name="n", epochs=7, status="s", valid_loss="focal", param_name=1, fit=5, lr=0.1)
    scripted(classifier(cbs=[run, HistoryLogger()]), [9], "seconds").fit(1)
    row = read_runs("runs").iloc[0].to_dict()
    assert row.items() >= {"name": "a", "epochs": 1, "status": "finished", "fit": 0, "seconds_2": 9, "lr": 0.1}.items()
    params = [value for name, value in row.items() if name.startswith("param_")]
    assert params == ["n", 7, "s", "focal", 1, 5] and row["param_epochs"] == 7 and row["valid_loss"] > 0


def test_a_metric_says_which_way_is_better():
    learn = scripted(classifier(cbs=[NamedRun("a"), HistoryLogger("logs/own.csv")]), [2, 1, 3], "regret")
    learn.metrics[-1].higher_is_better = False
    learn.fit(3)
    assert read_runs("runs", "regret").regret.item() == 1


@pytest.mark.parametrize("logger", [HistoryLogger, lambda: HistoryLogger(append=False), CSVLogger, lambda: None])
@pytest.mark.filterwarnings("ignore:No run in")  # one of the cases has no logger
def test_a_run_that_starts_over_does_not_get_its_earlier_result(logger):
    for series in ([9, 8, 7], [1, 2]):
        cbs = [cb for cb in (NamedRun("a"), logger()) if cb is not None]
        scripted(classifier(n_valid=4, n_train=4, cbs=cbs), series).fit(len(series))
    row = read_runs("runs", "score").iloc[0]
    assert row.epochs == 2 and (row.score == 2 if len(cbs) == 2 else row.seconds > 0)


def test_a_damaged_run_does_not_hide_the_others():
    good = json.loads((plant("good", [1]) / "run.json").read_text())
    records = ["", "[]", "null", '{"format": 1}', '{"format": 2}', "[" * 100_000]
    for change in ({"params": []}, {"fits": [3]}, {"fits": [{"settings": {}, "status": "?"}]}, {"writer": {"pid": 1}}):
        records.append(json.dumps(good | change))
    for i, content in enumerate(records):
        (plant(f"record{i}", [1]) / "run.json").write_text(content)
    (plant("no record", [1]) / "run.json").unlink()
    (plant("history") / "history.csv").write_bytes(b"\xff\x00\x81")
    with caught_warnings() as said:
        table = read_runs("runs")
    assert list(table.name) == ["good", "history"] and list(table.valid_loss.isna()) == [False, True]
    assert {text.split("'")[1] for text in said} == {path.name for path in Path("runs").iterdir()} - {"good"}


def test_the_record_of_0_3_is_read_and_its_run_is_not_overwritten():
    folder = Path("runs/dropout=0.1,fold=2")
    folder.mkdir(parents=True)
    shutil.copy(FIXTURE, folder)
    with caught_warnings():
        row = read_runs("runs").iloc[0]
    assert list(row[:5]) == ["dropout=0.1,fold=2", 2, 0.1, "finished", 6] and row.seconds > 0
    with pytest.raises(ValueError, match="optimizer was 'Adam' and is 'SGD'"):
        classifier(cbs=[NamedRun(fold=2, dropout=0.1), HistoryLogger()]).fit(1)
    assert (folder / "run.json").read_bytes() == FIXTURE.read_bytes()


def lines(*args, **kwargs):
    (ax,) = plot_history(*args, columns="valid_loss", **kwargs).axes
    labels = [text.get_text() for text in ax.figure.legends[0].get_texts()]
    return ax, dict(zip(labels, (line.get_ydata().tolist() for line in ax.lines), strict=True))


def test_the_plot_overlays_runs_or_draws_each_groups_mean_and_spread():
    plant("a", [1, 2, 9], epochs=3, wd=None)
    plant("b", [3, 6], epochs=3, wd=0.5)
    plant("c", [7, 8], epochs=2, wd=None)
    plant("d", status="running", epochs=1)
    table = read_runs("runs")
    assert lines("runs")[1] == {"a": [1, 2, 9], "b": [3, 6], "c": [7, 8]}
    assert list(lines(table[table.name != "a"].sort_values("valid_loss", ascending=False))[1]) == ["c", "b"]
    assert list(lines(table, by=["wd", "status"])[1]) == [
        "wd=None, status=finished (mean ± sd, 1 to 2 runs)",
        "wd=0.5, status=finished (1 run)",
    ]

    ax, means = lines("runs", by="epochs")
    assert means == {"epochs=3 (mean ± sd, 1 to 2 runs)": [2, 4, 9], "epochs=2 (1 run)": [7, 8]}
    assert ax.get_title() == "valid_loss"
    x, y = ax.collections[0].get_paths()[0].vertices.T
    spread = np.std([2, 6], ddof=1)
    assert [y[x == 1].min(), y[x == 1].max()] == pytest.approx([4 - spread, 4 + spread])

    for arguments, by, message in [
        (["runs"], "dropout", "no column named"),
        (["runs/a/history.csv"], "wd", "groups the runs of NamedRun"),
        ([pd.DataFrame(table.to_dict())], None, "no longer knows its folder"),
    ]:
        with pytest.raises(ValueError, match=message):
            plot_history(*arguments, by=by)


def test_a_groups_mean_has_every_run_where_their_rows_are_at_other_places():
    (plant("a", p=1) / "history.csv").write_text("epoch,valid_loss\n0,0\n1,2\n2,4\n")
    (plant("b", p=1) / "history.csv").write_text("epoch,valid_loss\n0,10\n2,14\n")
    assert plot_history("runs", by="p").axes[0].lines[0].get_ydata().tolist() == [5, 7, 9]


@pytest.mark.slow
def test_one_legend_names_each_run_and_covers_no_panel():
    for fold in range(12):
        (plant(f"fold={fold}") / "history.csv").write_text(f"epoch,train_loss,valid_loss,dice\n0,{fold},2,3\n")
    figure = plot_history("runs")
    figure.draw_without_rendering()
    (legend,) = figure.legends
    loss, dice = figure.axes
    assert [text.get_text() for text in legend.get_texts()] == [f"fold={fold}" for fold in range(12)]
    colours = [line.get_color() for line in dice.lines]
    assert [key.get_color() for key in legend.get_lines()] == colours and len(set(colours)) == 12
    assert [text.get_text() for text in loss.get_legend().get_texts()] == ["train_loss", "valid_loss"]
    box = legend.get_window_extent()
    assert box.x0 >= 0 and 0 <= box.y0 < box.y1 <= loss.get_tightbbox().y0 and dice.get_legend() is None


def test_the_wrong_folder_and_a_missing_logger_are_named():
    (learn := classifier(metrics=accuracy, cbs=NamedRun("a"))).fit(1)
    with pytest.raises(FileNotFoundError, match=r"There are no runs in .*Did you mean .*/runs\?"):
        read_runs(".")
    with pytest.warns(UserWarning, match=r"No run in .*runs has a history.*Add HistoryLogger"):
        table = read_runs("runs")
    with pytest.raises(ValueError, match=r"No run in .*runs has a history.*Add HistoryLogger"):
        plot_history(table)
    dist_report(learn, save_as="test")  # a study may need no history
    with caught_warnings() as said:
        assert "test_accuracy" in read_runs("runs")
    assert not said
