"""Every value stands under its own heading."""

import itertools
import math
import re

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.callback import progress
from fastai.callback.core import CancelEpochException, CancelTrainException, CancelValidException
from fastai.callback.progress import CSVLogger
from fastai.callback.tracker import EarlyStoppingCallback
from fastai.metrics import accuracy
from fastprogress import fastprogress
from harness import counted_collectives, distributed, run_ranks
from learners import Fixed, On, classifier, raising, table

from fastai_distmetrics.all import GatherMetrics


def old_style(name, value):
    """A column added as fastai's users have done it."""
    return On(
        51,
        before_fit=lambda learn: learn.recorder.metric_names.insert(-1, name),
        after_validate=lambda learn: learn.recorder.log.append(value),
    )


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0), (2, 1, 0)])
def test_any_order_of_adding(order):
    cbs = [Fixed(a=1, b=2), Fixed(c=3), old_style("d", 4)]
    learn = classifier(metrics=accuracy, cbs=[CSVLogger(), *[cbs[i] for i in order]])
    learn.fit(5, cbs=EarlyStoppingCallback("c", patience=2))
    assert learn.recorder.metric_names[-1] == "time"
    for rows in (table(learn), pd.read_csv("history.csv").to_dict("records")):
        assert [[row[name] for name in "abcd"] for row in rows] == [[1, 2, 3, 4]] * 3


def test_values_of_every_kind_and_repeated_names():
    cells = {"flag": True, "text": "hi", "none": None, "dict": {"k": [1]}, "array": np.arange(2), "score": 1}
    learn = classifier(
        cbs=[Fixed([*cells, "missing"], **cells), Fixed(score=torch.ones((), requires_grad=True) * 2, time=5)]
    )
    learn.fit(1)
    (row,) = table(learn)
    assert math.isnan(row["missing"]) and str(row["missing"]) == f"{row['missing']:.6f}" == ""
    assert {name: row[name] for name in cells} == {**cells, "array": [0, 1]}
    assert (row["score_2"], row["time_2"]) == (2.0, 5)


@pytest.mark.parametrize(
    ("event", "cancel", "empty"),
    [
        ("before_train", CancelTrainException, ["train_loss"]),
        ("before_validate", CancelValidException, ["valid_loss", "accuracy"]),
        ("before_validate", CancelEpochException, ["valid_loss", "accuracy"]),
    ],
)
def test_a_cancelled_phase_shifts_nothing(event, cancel, empty):
    learn = classifier(metrics=accuracy, cbs=[Fixed(a=7), On(**{event: raising(cancel())})])
    learn.fit(2, start_epoch=1)
    skipped, row = table(learn)
    assert all(map(math.isnan, skipped.values()))
    assert [name for name, value in row.items() if math.isnan(value)] == empty
    assert row["a"] == 7


@pytest.mark.parametrize(("train", "valid", "timed"), list(itertools.product([False, True], repeat=3)))
def test_every_setting_of_the_recorder(train, valid, timed):
    learn = classifier(metrics=accuracy, cbs=Fixed(a=7))
    vars(learn.recorder).update(train_metrics=train, valid_metrics=valid, add_time=timed)
    learn.fit(1)
    assert dict(zip(learn.recorder.metric_names, learn.recorder.log, strict=True))["a"] == 7


@pytest.mark.parametrize(
    ("cb", "cause"),
    [
        (lambda: Fixed(["a"], b=1), r"returned \['b'\].*only \['a'\]"),
        (lambda: Fixed({"a": "median"}, a=1), "rule 'median'"),
        (lambda: Fixed({"a": "mean"}, a="text"), "Column 'a': cannot take the mean of a str"),
        (lambda: type("Late", (Fixed,), {"order": 61})(a=1), "51 to 59"),
    ],
)
def test_mistakes_are_named(cb, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        classifier(cbs=cb()).fit(1)


@pytest.mark.slow
def test_ranks_combine_in_one_gather():
    def run(rank):
        rules = {rule: rule for rule in ("mean", "sum", "min", "max", "rank0", "all")} | {"own": lambda v: v[::-1]}
        cbs = [
            Fixed(rules, **dict.fromkeys(rules, rank + 1)),
            Fixed({"some": "mean"}, **({"some": [rank, 1]} if rank else {})),
        ]
        counts = []
        for added in ([GatherMetrics()], cbs):
            with distributed(classifier(cbs=added)) as learn, counted_collectives() as calls:
                learn.fit(2)
            counts.append(len(calls))
        with distributed(classifier(cbs=Fixed(["a"], **{"ab"[rank % 2]: 1}))) as bad:
            with pytest.raises(ValueError, match="failed on rank 1"):
                bad.fit(1)
        return list(learn.final_record[2:]), counts[1] - counts[0]  # one an epoch

    assert run_ranks(3, run) == [([2.0, 6, 1, 3, 1, [1, 2, 3], [3, 2, 1], [1.5, 1.0]], 2)] * 3


@pytest.mark.slow
def test_other_calls_return_what_they_do_without_it():
    def results(cbs):
        learn = classifier(metrics=accuracy, cbs=cbs)
        learn.fit(3)
        lines = [list(line.get_ydata()) for line in learn.recorder.plot_loss(skip_start=0).lines[-2:]]
        return lines, list(learn.validate()), learn.get_preds()[0].tolist(), learn.lr_find(show_plot=False).valley

    assert results([Fixed(a="text")]) == results([])


def test_the_terminal_table_lines_up(capsys):
    class Growing(Fixed):
        def column_values(self):
            return {"note": "x" * (5 + 20 * self.epoch), "big": 123456.5, "lines": "a\nb"}

    classifier(quiet=False, cbs=Growing(["note", "big", "gap", "lines"])).fit(2)
    lines = [line for line in re.split("[\r\n]", capsys.readouterr().out) if re.match(r"(epoch|\d) ", line)]
    assert len(lines) == 4
    for header, row in (lines[:2], lines[2:]):
        for name, cell in (("note", "xx"), ("big", "123456.5"), ("lines", "a\\nb"), ("time", "00:0")):
            assert header.index(name) == row.index(cell)


def test_text_in_the_notebook_table_stays_text(monkeypatch):
    monkeypatch.setattr(progress, "master_bar", fastprogress.NBMasterBar)
    monkeypatch.setattr(progress, "progress_bar", fastprogress.NBProgressBar)
    monkeypatch.setattr("IPython.display.display", lambda *args, **kwargs: set())
    monkeypatch.setattr(fastprogress.NBMasterBar, "show", lambda self: None)
    pages = []
    look = On(99, after_epoch=lambda learn: pages.append(learn.progress.mbar.text_parts[0].__html__()))
    classifier(quiet=False, cbs=[Fixed(**{"<i>": "<script>a & b</script>"}), look]).fit(1)
    assert "<th>&lt;i&gt;</th>" in pages[0] and "<td>&lt;script&gt;a &amp; b&lt;/script&gt;</td>" in pages[0]
