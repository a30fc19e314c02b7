"""Rank 0 hands each row on as numbers, and nothing that happens there stops the fit."""

import pickle

import pytest
import torch
from fastai.metrics import accuracy
from harness import distributed, run_ranks
from learners import Fixed, caught_warnings, classifier, scripted, table

from fastai_distmetrics.all import DistEarlyStopping, GatherMetrics
from fastai_distmetrics.recording.log_rows import LogRows


def test_a_row_is_flat_and_holds_only_numbers():
    rows = []
    nested = {"map": torch.tensor(0.5), "per_class": torch.tensor([0.25, 1.0]), "by": {3: (1, None, "x")}}
    learn = classifier(metrics=accuracy, cbs=[LogRows(rows.append), Fixed(note="a", flag=True, **{"det/map": 7})])
    scripted(learn, [nested], "det").fit(1)
    want = {name: table(learn)[0][name] for name in ("train_loss", "valid_loss", "accuracy")}
    want |= {"det/map": 0.5, "det/per_class/0": 0.25, "det/per_class/1": 1.0, "det/by/3/0": 1, "flag": 1}
    assert rows == [want | {"det/map_2": 7, "epoch": 0, "epoch_s": rows[0]["epoch_s"]}]
    assert {type(value) for value in rows[0].values()} == {int, float}


@pytest.mark.parametrize("others", [[], [GatherMetrics], [GatherMetrics, DistEarlyStopping]])
def test_it_works_on_every_rank_or_on_rank_0_alone_and_a_failure_warns(others):
    def run(rank):
        outcomes = []
        for is_added in (True, rank == 0):
            rows = []

            def flaky(row, rows=rows):
                if row["epoch"] == 1:
                    raise ConnectionError("the server is down")
                rows.append(row["valid_loss"])

            learn = classifier(cbs=[*others, *[LogRows(flaky)] * is_added])
            with distributed(learn), caught_warnings() as said:
                learn.fit(3)
            assert rows == [row["valid_loss"] for row in table(learn)[::2]] * (rank == 0)
            outcomes.append(said)
        return outcomes

    warning = "LogRows could not log the row of epoch 1: ConnectionError: the server is down"
    assert run_ranks(2, run) == [[[warning]] * 2, [[]] * 2]


def test_the_function_is_checked_and_not_exported():
    with pytest.raises(TypeError, match="func must be a function, not None"):
        LogRows(None)
    with caught_warnings() as said:
        classifier(cbs=pickle.loads(pickle.dumps(LogRows(lambda row: None)))).fit(2)
    assert len(said) == 1 and "has no function" in said[0]
