"""Streaming metrics together: in one learner, and on several ranks."""

import copy
from unittest import mock

import fastai.metrics as fm
import pytest
import torch
from feeding import AVERAGED, CURVES, WHOLE
from harness import counted_collectives, distributed, run_ranks
from learners import classifier

from fastai_distmetrics import all as dm
from fastai_distmetrics.all import StreamMetric
from fastai_distmetrics.metrics import tally

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


def test_metrics_of_one_learner_share_the_work():
    metrics = [cls() for cls in (dm.StreamPrecision, dm.StreamMCC, *CURVES)] + [dm.StreamF1(ignore_index=0)]
    learn = classifier(metrics=metrics)
    with mock.patch.object(tally, "tally_classes", wraps=tally.tally_classes) as argmax:
        together = learn.validate()[1:]
    assert argmax.call_count == 12
    assert list(together) == [classifier(metrics=copy.deepcopy(metric)).validate()[1] for metric in metrics]
    assert (
        len({metric.name for metric in (*[cls() for cls in (*AVERAGED, *WHOLE, *CURVES)], dm.StreamF1("micro"))}) == 12
    )


@pytest.mark.slow
@pytest.mark.parametrize(("size", "n"), [(2, 61), (4, 7)])
def test_ranks_give_the_bits_of_one_process(size, n):
    def run(rank):
        learn = classifier(n, metrics=[cls() for cls in (*AVERAGED, *WHOLE, *CURVES)], cbs=dm.GatherMetrics())
        with distributed(learn), counted_collectives() as calls:
            values = list(learn.validate()[1:])
        curve = learn.metrics[-1]
        return values, curve.error_bound, curve.pr_curve(0).to_dict(), calls.count("all_reduce")

    for *got, sums in run_ranks(size, run):
        assert got == list(run(0)[:3]) and sums == 0  # the curves still keep their scores


@pytest.mark.slow
def test_a_replayed_subclass_does_not_share_a_merged_metrics_counts():
    class Own(dm.StreamF1):
        def reset(self):
            super().reset()

    def run(rank):
        with distributed(classifier(metrics=[dm.StreamPrecision(), Own()], cbs=dm.GatherMetrics())) as learn:
            return learn.validate()[2]

    assert run_ranks(2, run) == [pytest.approx(classifier(metrics=fm.F1Score(average="macro")).validate()[1])] * 2


def test_two_instances_of_a_users_subclass_each_count_for_themselves():
    class Above(StreamMetric):
        def __init__(self, limit):
            super().__init__("macro", None, None, True, None, f"above_{limit}")
            self.limit = limit

        def _start(self, task, pred, device):
            self.counts = torch.zeros(1, dtype=torch.int64)
            return task

        def _count(self, task, pred, target):
            self.counts += (target > self.limit).sum()

        def _compute(self, task):
            return int(self.counts)

    learn = classifier(metrics=[Above(0), Above(1)])
    labels = learn.get_preds()[1]
    assert learn.validate()[1:] == [int((labels > 0).sum()), int((labels > 1).sum())]
