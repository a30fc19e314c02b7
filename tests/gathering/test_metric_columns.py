"""Each column is one number of a metric that does its work once."""

import copy
import pickle
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.callback.progress import CSVLogger
from fastai.data.transforms import CategoryMap
from fastai.learner import Metric, ValueMetric
from fastai.metrics import F1Score, accuracy
from harness import distributed, run_ranks
from learners import On, Trail, assert_same, caught_warnings, classifier, scripted
from sklearn import metrics as skm
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassHammingDistance, MulticlassRecall

from fastai_distmetrics.all import DistEarlyStopping, GatherMetrics, MergeableMetric, StreamF1, metric_columns

CALLS = Counter()


def _added(a, b):
    CALLS["merged"] += 1
    return a + b


class Tallies(MergeableMetric):
    states = {"hits": (0, _added), "labels": ([], "cat")}

    def accumulate(self, learn):
        CALLS["accumulated"] += 1
        self.hits += int((learn.pred.argmax(1) == learn.y).sum())
        self.labels.append(learn.y)

    @property
    def value(self):
        CALLS["computed"] += 1
        y = torch.cat(self.labels)
        return {"hits": torch.tensor(self.hits), "n": len(y), "ends": y[[0, -1]], "note": "text"}


class Trails(Trail):
    @property
    def value(self):
        return self.total, -self.total


def rates(pred, y):
    return {"right": accuracy(pred, y), "zeros": float((y == 0).float().mean())}


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 3])
def test_every_kind_of_metric_gives_the_numbers_of_one_process(size):
    def run(rank):
        metrics = [
            *metric_columns(Tallies, ["hits", "n", ("ends", 1)]),
            *metric_columns(F1Score(average=None), ["cat", "dog", "owl"]),
            *metric_columns(StreamF1(average=None, name="f1"), [2, 0]),
            *metric_columns(MulticlassRecall(3, average=None), {"dog_recall": 1}),
            *metric_columns(rates, ["right", "zeros"]),
            *metric_columns(Trails(), range(2)),
        ]
        with distributed(classifier(metrics=metrics, cbs=GatherMetrics())) as learn, caught_warnings() as said:
            return learn.validate()[1:], list(learn.metrics.attrgot("name")), said

    scores, y = classifier().get_preds()
    guess, trail = scores.argmax(1), classifier(metrics=Trail()).validate()[1]
    f1 = skm.f1_score(y, guess, average=None)
    want = [(guess == y).sum(), 23, y[-1], *f1, f1[2], f1[0], skm.recall_score(y, guess, average=None)[1]]
    want += [skm.accuracy_score(y, guess), (y == 0).float().mean(), trail, -trail]
    ranks = run_ranks(size, run)
    for values, names, _ in ranks:
        assert_same(values, want)
        assert {type(value) for value in values} == {int, float}
        assert " ".join(names) == "hits n ends_1 cat dog owl f1_2 f1_0 dog_recall right zeros trails_0 trails_1"
    if size > 1:
        assert len(ranks[0][2]) == 1 and "batches for trails_0, trails_1," in ranks[0][2][0]


@pytest.mark.slow
def test_the_metric_is_accumulated_merged_and_computed_once():
    def run(rank):
        learn = classifier(24, metrics=metric_columns(Tallies(), ["hits", "n", ("ends", 0)]), cbs=GatherMetrics())
        with distributed(learn):
            learn.validate()
        calls = Tallies.accumulate.__globals__["CALLS"]
        return dict(calls)

    assert run_ranks(2, run) == [{"accumulated": 3, "merged": 1, "computed": 1}] * 2


@pytest.mark.slow
def test_columns_can_be_left_out_moved_repeated_and_read_early():
    def run(rank):
        def n_items(arrange, cbs=()):
            whole = Tallies()
            learn = classifier(metrics=arrange(whole, *metric_columns(whole, ["hits", "n"])), cbs=GatherMetrics())
            with distributed(learn.add_cbs(cbs)):
                learn.validate()
                values = dict(zip(learn.metrics.attrgot("name"), learn.validate()[1:], strict=True))
            return values["n"], len(torch.cat(whole.labels))

        early = On(70, after_batch=lambda learn: learn.metrics[1].value)
        return [
            n_items(lambda whole, hits, n: [n]),
            n_items(lambda whole, hits, n: [n, accuracy, hits]),
            n_items(lambda whole, hits, n: [whole, hits, n]),
            n_items(lambda whole, hits, n: [hits, n, whole]),
            n_items(lambda whole, hits, n: [hits, *metric_columns(whole, "n")]),
            n_items(lambda whole, hits, n: [hits, n], [early]),
        ]

    assert [run(0), *run_ranks(2, run)] == [[(23, 23)] * 6] * 3


@pytest.mark.slow
def test_mistakes_are_named_on_every_rank():
    def run(rank):
        for metric, keys, error, cause in (
            (Tallies(), ["hits", "hist"], KeyError, r"no key .*hist.*Its keys are .*hits.*n.*ends.*note"),
            (Tallies(), ["ends"], TypeError, r"is a list, not one number; a key such as \('ends', 0\)"),
            (Tallies(), ["note"], TypeError, "is a str, not one number"),
            (Trails(), [2], KeyError, "positions 0 to 1"),
            (Trails(), ["a", "b", "c"], KeyError, "vector of 2 values"),
            (accuracy, [0], TypeError, "needs a dict or a vector"),
        ):
            learn = classifier(4, metrics=metric_columns(metric, keys), cbs=GatherMetrics())
            with pytest.raises(error, match=cause), distributed(learn):
                learn.validate()

    run_ranks(2, run)
    for metric, keys, error in ((Tallies(), [], ValueError), (Tallies(), 3, TypeError), ("map", ["a"], TypeError)):
        with pytest.raises(error, match=r"key|takes a metric"):
            metric_columns(metric, keys)


def test_trackers_and_csv_logger_take_them():
    class Declares(Metric):
        higher_is_better, value = {"a": False, "b": True}, {"a": 1.0, "b": 2.0, "c_mae": 3.0}

    metrics = metric_columns(Declares(), ["a", "b", "c_mae"])
    metrics += metric_columns(ValueMetric(lambda: torch.ones(2), "mae"), ["x", "y"])
    both = MetricCollection({"off": MulticlassHammingDistance(3), "lossless": MulticlassRecall(3)}, prefix="my_")
    metrics += metric_columns(both, ["my_off", "my_lossless"])
    trackers = [DistEarlyStopping(metric.name) for metric in metrics]
    classifier(metrics=metrics, cbs=[*trackers, CSVLogger()]).fit(1)
    assert [tracker.minimises for tracker in trackers] == [True, False, True, True, True, True, False]
    assert pd.read_csv("history.csv").iloc[0, 3:8].tolist() == [1, 2, 3, 1, 1]


def test_a_whole_dict_shows_no_tensor_and_a_tracker_names_the_cure(capsys):
    value = {"map": torch.tensor(0.1), "per_class": torch.tensor([0.5, 1.0])}
    scripted(classifier(quiet=False, cbs=DistEarlyStopping()), [value], "det").fit(1)
    assert "{'map': 0.1, 'per_class': [0.5, 1.0]}" in capsys.readouterr().out
    with pytest.raises(TypeError, match=r"is a dict.*metric_columns\(metric, \['map', 'per_class'\]\)"):
        scripted(classifier(cbs=DistEarlyStopping("det", np.greater)), [value], "det").fit(1)


@pytest.mark.parametrize("twin", [copy.deepcopy, lambda metrics: pickle.loads(pickle.dumps(metrics))])
def test_copies_still_share_one_metric(twin):
    learn = classifier(metrics=metric_columns(Tallies(), ["hits", "n"]))
    assert learn.validate() == classifier(metrics=twin(list(learn.metrics))).validate()


def columns_of(value, keys):
    return {column.name: column.value for column in metric_columns(ValueMetric(lambda: value, "f1"), keys)}


@pytest.mark.parametrize("labels", [[-1, 0, 1], [1, 2, 3], [2, 0, 1], [False, True], [0.5, 1.5]])
def test_a_vocab_names_the_positions_in_order(labels):
    scores, vocab = [10, 20, 30][: len(labels)], CategoryMap(labels, sort=False)
    want = {f"f1_{label}": score for label, score in zip(labels, scores, strict=True)}
    assert columns_of(torch.tensor(scores), vocab) == want == columns_of(dict(zip(labels, scores, strict=True)), vocab)
    with pytest.raises(KeyError, match=f"4 values, but the vocab has {len(labels)} classes"):
        columns_of(torch.ones(4), vocab)


def test_no_label_is_taken_for_a_position():
    assert columns_of([10, 20], [True, False]) == {"f1_True": 10, "f1_False": 20}
    assert columns_of([10, 20], {"last": -1}) == {"last": 20}
    for keys in ([-1, 0], [1, 2], [True], {"yes": True, "no": False}, {"Dog": "dog", "Cat": "cat"}):
        with pytest.raises(KeyError, match=r"positions 0 to 1.*pass dls\.vocab itself"):
            columns_of([10, 20], keys)
