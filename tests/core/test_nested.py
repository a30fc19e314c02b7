"""The one walk over nested values keeps every container's type."""

from collections import OrderedDict, defaultdict, namedtuple

import pytest
import torch
from fastai.learner import Metric
from fastcore.basics import fastuple
from fastcore.foundation import L
from harness import distributed, run_ranks
from learners import assert_same, caught_warnings, classifier

from fastai_distmetrics.all import CacheValidation, GatherMetrics
from fastai_distmetrics.core.combining import combine
from fastai_distmetrics.core.nested import leaves, map_leaves

Pair = namedtuple("Pair", "a b")
CONTAINERS = [
    lambda a, b: (a, b),
    lambda a, b: [a, b],
    L,
    fastuple,
    Pair,
    lambda a, b: torch.Size([a, b]),
    lambda a, b: torch.return_types.topk([a, b]),
    lambda a, b: OrderedDict(b=a, a=b),
    lambda a, b: defaultdict(list, x=a, y=b),
]


@pytest.mark.parametrize("make", CONTAINERS)
def test_a_container_comes_back_as_its_own_type(make):
    (mapped,) = map_leaves(lambda leaf: leaf + 10, [make(1, 2)])
    assert type(mapped) is type(make(1, 2)) and mapped == make(11, 12) and leaves(mapped) == [11, 12]


def test_what_topk_returns_can_be_combined():
    parts = [torch.tensor([1.0, 5.0]).topk(1), torch.tensor([7.0, 2.0]).topk(1)]
    assert combine("max", parts).values == 7


@pytest.mark.slow
def test_a_replayed_metric_of_a_model_that_returns_topk():
    class Best(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).topk(1)

    class Hits(Metric):
        def reset(self):
            self.total = 0.0

        def accumulate(self, learn):
            self.total = 0.9 * self.total + float((learn.pred.indices[:, 0] == learn.y).sum() + learn.pred.values.sum())

        value = property(lambda self: self.total)

    def make(*cbs):
        learn = classifier(metrics=Hits(), cbs=cbs)
        learn.model, learn.loss_func = Best(5, 3), lambda pred, y: pred.values.mean()
        return learn

    def run(rank):
        with caught_warnings() as said, distributed(make(GatherMetrics(), CacheValidation())) as learn:
            values = learn.validate()
        assert rank or [text for text in said if "replay" in text], said
        return values

    for values in run_ranks(2, run):
        assert_same(values, make().validate())
