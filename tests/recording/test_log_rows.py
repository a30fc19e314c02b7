"""Rank 0 hands each row on as numbers, and nothing that happens there stops the fit."""

import pickle
import posixpath
import re

import pytest
import torch
from fastai.metrics import accuracy
from harness import distributed, run_ranks
from learners import Fixed, caught_warnings, classifier, scripted, table

from fastai_distmetrics.all import DistEarlyStopping, GatherMetrics, LogRows


def test_a_row_is_flat_and_holds_only_numbers():
    rows = []
    nested = {"map": torch.tensor(0.5), "per_class": torch.tensor([0.25, 1.0]), "by": {3: (1, None, "x")}}
    learn = classifier(metrics=accuracy, cbs=[LogRows(rows.append), Fixed(note="a", flag=True, **{"det/map": 7})])
    scripted(learn, [nested], "det").fit(1)
    want = {name: table(learn)[0][name] for name in ("train_loss", "valid_loss", "accuracy")}
    want |= {"det/map": 0.5, "det/per_class/0": 0.25, "det/per_class/1": 1.0, "det/by/3/0": 1, "flag": 1}
    assert rows == [want | {"det/map_2": 7, "epoch": 0, "epoch_s": rows[0]["epoch_s"]}]
    assert {type(value) for value in rows[0].values()} == {int, float}


@pytest.mark.slow
@pytest.mark.parametrize("others", [[], [GatherMetrics, DistEarlyStopping]])
def test_it_works_on_every_rank_or_on_rank_0_alone_and_no_row_is_lost(others):
    def run(rank):
        outcomes = []
        for is_added in (True, rank == 0):
            rows = []

            def flaky(row, rows=rows):
                if learn.epoch == 1:  # noqa: B023
                    raise ConnectionError("the server is down")
                rows.append(row["valid_loss"])

            learn = classifier(cbs=[*others, *[LogRows(flaky)] * is_added])
            with distributed(learn), caught_warnings() as said:
                learn.fit(3)
            assert rows == [row["valid_loss"] for row in table(learn)] * (rank == 0)
            outcomes.append(said)
            learn = classifier(cbs=[*others, *[LogRows(lambda row: 1 / 0)] * is_added])
            with distributed(learn), caught_warnings(), pytest.raises(OSError, match=r"could not log 2 row\(s\)"):
                learn.fit(2)
        return outcomes

    warning = "LogRows could not log the row of epoch 1, and will try again: ConnectionError: the server is down"
    assert run_ranks(2, run) == [[[warning]] * 2, [[]] * 2]


def like_mlflow(folder):
    """A tracker with MLflow 3's rules for names on Windows, and its store of a file for each name."""

    def log(row):
        for name in row:
            is_plain_path = posixpath.normpath(name) == name and name != "." and not name.startswith(("..", "/"))
            if not (re.fullmatch(r"[/\w.\- ]{1,250}", name) and is_plain_path) or re.search("[. ](/|$)", name):
                raise ValueError(f"Invalid name {name}")
        for name, value in row.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with open(folder / name, "a") as file:
                print(value, file=file)

    return log


def test_safe_names_lose_no_value(tmp_path):
    odd = ["recall@5", "recall#5", "recall_5", "recall_5_2", "<lambda>", "a:b", "iou", "iou/cat", "k/0", "k", "žluť"]
    odd += ["/x", "x/", "p//q", ".", "..", "../up", "end.", "line\nbreak", "é" * 200 + "1", "é" * 200 + "2"]
    cells = {name: 100 + i for i, name in enumerate(odd)}
    with caught_warnings() as said:
        classifier(4, cbs=[Fixed(**cells), LogRows(like_mlflow(tmp_path / "safe"), safe_names=True)]).fit(2)
        with pytest.raises(OSError, match="pass safe_names=True"):
            classifier(4, cbs=[Fixed(**cells), LogRows(like_mlflow(tmp_path / "as_is"))]).fit(1)
    files = [path for path in (tmp_path / "safe").rglob("*") if path.is_file()]
    logged = {path.relative_to(tmp_path / "safe").as_posix(): path.read_text().split() for path in files}
    assert len(logged) == len(cells) + 4 and all([str(value)] * 2 in logged.values() for value in cells.values())
    for name in ("recall_5", "recall_5_2", "iou", "k/0", "žluť"):
        assert logged[name][0] == str(cells[name])
    assert logged["_lambda_"][0] == str(cells["<lambda>"])
    assert len(said) == 1 and "such as 'recall@5', pass safe_names=True" in said[0]


def test_a_safe_name_does_not_depend_on_which_cells_are_empty():
    rows = []
    learn = classifier(4, cbs=LogRows(rows.append, safe_names=True))
    for name, series in {"r@5": [None, 1], "r#5": [2, 3], "by": [None, {"a": 4}]}.items():
        scripted(learn, series, name)
    learn.fit(2)
    got = [{name: value for name, value in row.items() if name[0] in "rb"} for row in rows]
    assert got == [{"r_5_2": 2}, {"r_5": 1, "r_5_2": 3, "by/a": 4}]


def test_the_function_is_checked_and_not_exported():
    with pytest.raises(TypeError, match="func must be a function, not None"):
        LogRows(None)
    with caught_warnings() as said:
        classifier(cbs=pickle.loads(pickle.dumps(LogRows(lambda row: None)))).fit(2)
    assert len(said) == 1 and "has no function" in said[0]
