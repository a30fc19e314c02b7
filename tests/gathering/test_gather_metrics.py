"""Every metric on W ranks against one plain fastai process."""

import importlib
import pkgutil
import random
import warnings

import fastai
import fastai.metrics as fm
import numpy as np
import pytest
import torch
import torch.distributed as dist
from fastai.learner import AvgLoss, AvgMetric, AvgSmoothLoss, Metric, ValueMetric
from fastai.losses import BCEWithLogitsLossFlat, CrossEntropyLossFlat, MSELossFlat
from fastai.torch_core import set_seed, to_detach
from harness import counted_collectives, distributed, run_ranks
from learners import Trail, assert_same, caught_warnings, classifier, make_learner, weights
from torch import nn

from fastai_distmetrics.all import GatherMetrics, MergeableMetric
from fastai_distmetrics.gathering.merge import merge_plan


def as_float(pred, y):
    return pred.mean().item()


def as_vector(pred, y):
    return pred.mean(0)


class PartsLoss(MSELossFlat().__class__):
    def __call__(self, pred, y):
        self.part = (pred.view(-1) - y).abs().mean()
        return super().__call__(pred, y)


def single_label(n, bs):
    weight = np.linspace(0.1, 2, n)
    metrics = [fm.accuracy, fm.error_rate, fm.perplexity, as_float, as_vector, AvgLoss(), AvgSmoothLoss(0.7)]
    metrics += [fm.APScoreBinary(), fm.BalancedAccuracy(), fm.BrierScore(), fm.CohenKappa(), fm.FBeta(2)]
    metrics += [fm.F1Score(sample_weight=weight), fm.HammingLoss(), fm.Jaccard(), fm.Precision(), fm.Recall()]
    metrics += [fm.RocAucBinary(sample_weight=weight), fm.MatthewsCorrCoef(), ValueMetric(lambda: 3.0, "three")]
    x = torch.randn(n + 4, 5)
    return make_learner(x, torch.arange(n + 4) % 2, nn.Linear(5, 2), CrossEntropyLossFlat(), 4, bs, metrics=metrics)


def multi_class(n, bs):
    n = max(n, 6)
    x, y = torch.randn(n + 4, 5), torch.arange(n + 4) % 6
    metrics = [fm.top_k_accuracy, fm.RocAuc(), fm.F1Score(average=None)]
    return make_learner(x, y, nn.Linear(5, 6), CrossEntropyLossFlat(), 4, bs, metrics=metrics)


def multi_label(n, bs):
    metrics = [fm.accuracy_multi, fm.APScoreMulti(), fm.F1ScoreMulti(), fm.FBetaMulti(2), fm.HammingLossMulti()]
    metrics += [fm.JaccardMulti(), fm.PrecisionMulti(), fm.RecallMulti(), fm.RocAucMulti()]
    x, y = torch.randn(n + 4, 5), ((torch.arange(n + 4)[:, None] + torch.arange(3)) % 2).float()
    return make_learner(x, y, nn.Linear(5, 3), BCEWithLogitsLossFlat(), 4, bs, metrics=metrics)


def one_label(n, bs):
    x, y = torch.randn(n + 4, 5), (torch.arange(n + 4) % 2).float()
    model, metrics = nn.Sequential(nn.Linear(5, 1), nn.Flatten(0)), [fm.BrierScoreMulti(), fm.MatthewsCorrCoefMulti()]
    return make_learner(x, y, model, BCEWithLogitsLossFlat(), 4, bs, metrics=metrics)


def regression(n, bs):
    metrics = [fm.mse, fm.rmse, fm.mae, fm.msle, fm.exp_rmspe, fm.ExplainedVariance(), fm.R2Score()]
    metrics += [fm.PearsonCorrCoef(), fm.SpearmanCorrCoef(), *fm.LossMetrics("part")]
    model, loss = nn.Sequential(nn.Linear(5, 1), nn.Softplus()), PartsLoss(nn.MSELoss, floatify=True, is_2d=False)
    return make_learner(torch.randn(n + 4, 5), torch.rand(n + 4), model, loss, 4, bs, metrics=metrics)


def segmentation(n, bs):
    metrics = [fm.foreground_acc, fm.Dice(), fm.DiceMulti(), fm.JaccardCoeff(), fm.JaccardCoeffMulti()]
    x, y = torch.randn(n + 4, 3, 4, 4), (torch.rand(n + 4, 4, 4) < torch.rand(n + 4, 1, 1) + 0.2).long()
    return make_learner(x, y, nn.Conv2d(3, 2, 1), CrossEntropyLossFlat(axis=1), 4, bs, metrics=metrics)


def sequences(n, bs):
    x, y = torch.randn(n + 4, 6, 5), torch.randint(0, 3, (n + 4, 6))
    y[:, 0] = 1  # the rest may be ignored, so that batches' means have unequal weights
    loss = CrossEntropyLossFlat(ignore_index=0)
    return make_learner(x, y, nn.Linear(5, 3), loss, 4, bs, metrics=[fm.CorpusBLEUMetric(3)])


TASKS = [single_label, multi_class, multi_label, one_label, regression, segmentation, sequences]


def validate_all(cases, cbs):
    results = []
    for seed, n, bs in cases:
        for task in TASKS:
            set_seed(seed)
            learn = task(n, bs).add_cbs([cb() for cb in cbs])
            with distributed(learn), caught_warnings() as said:
                results.append(list(learn.validate()))
            assert not [text for text in said if "replay" in text]
    return results


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2, 5])
def test_every_fastai_metric_equals_one_process(size):
    rng = random.Random(size)
    cases = [(0, 3, 2), *[(rng.randrange(1000), rng.randint(2, 40), rng.randint(1, 9)) for _ in range(2 - size // 4)]]
    want = validate_all(cases, [])
    ranks = run_ranks(size, lambda rank: validate_all(cases, [GatherMetrics]))
    for got in ranks:
        for mine, first, plain in zip(got, ranks[0], want, strict=True):
            assert_same(mine, plain, rtol=1e-5 if size > 1 else 0)
            assert repr(mine) == repr(first)


@pytest.mark.slow
def test_the_tasks_cover_every_metric_that_fastai_ships():
    for module in pkgutil.walk_packages(fastai.__path__, "fastai."):
        path = module.module_finder.find_spec(module.name).origin
        with open(path, encoding="utf-8") as source:
            if "Metric" in source.read():
                with warnings.catch_warnings(action="ignore"):
                    try:
                        importlib.import_module(module.name)
                    except ImportError:
                        assert module.name.startswith("fastai.callback.")  # a logger's own package is missing

    def family(cls):
        return {cls}.union(*map(family, cls.__subclasses__()))

    shipped = {cls for cls in family(Metric) if cls.__module__.startswith("fastai.")} - {Metric}
    assert shipped == {type(metric) for task in TASKS for metric in task(6, 2).metrics}
    with open(__file__, encoding="utf-8") as source:
        text = source.read()
    helpers = {"AccumMetric", "skm_to_fastai", "optim_metric", "Perplexity", "LossMetric"}
    assert [name for name in set(fm.__all__) - helpers if f"fm.{name}" not in text] == []


class ViaLearner(Trail):
    def accumulate(self, learn):
        self.total = 0.5 * self.total + learn.to_detach(learn.pred, True, True).sum().item() + learn.iter / learn.n_iter


class ViaGlobal(Trail):
    def accumulate(self, learn):
        self.total = 0.5 * self.total + to_detach(learn.pred).sum().item() + to_detach(learn.loss).item()


class Longest(AvgMetric):
    def accumulate(self, learn):
        self.total, self.count = max(self.total, float(learn.pred.max())), 1


class Padded(fm.DiceMulti):
    def reset(self):
        self.inter, self.union = {0: 5.0}, {0: 10.0}


@pytest.mark.slow
@pytest.mark.parametrize(("size", "n"), [(2, 23), (4, 5)])
def test_unknown_metrics_are_replayed_with_one_warning(size, n):
    def make():
        return classifier(n, metrics=[Trail(), ViaLearner(), ViaGlobal(), Longest(fm.accuracy), Padded(), fm.accuracy])

    def run(rank):
        with distributed(make().add_cb(GatherMetrics())) as learn, caught_warnings() as said:
            learn.validate()
            return list(learn.validate()), said

    ranks = run_ranks(size, run)
    for got, _ in ranks:
        assert_same(got, make().validate())
    (text,) = [text for _, said in ranks for text in said]
    assert all(word in text for word in ("slow", "MergeableMetric", "trail"))


class Everything(MergeableMetric):
    states = {
        "count": (0, "sum"),
        "by_class": ({}, "sum"),
        "large": (None, "sum"),
        "low": (float("inf"), "min"),
        "high": (torch.full((3,), -9.0), "max"),
        "rows": ([], "cat"),
        "joined": (torch.zeros(0, 3), "cat"),
        "seen": (set(), set.union),
    }

    def accumulate(self, learn):
        self.count += len(learn.y)
        for label in learn.y.tolist():
            self.by_class[label] = self.by_class.get(label, 0) + 1
        counts = torch.bincount(learn.y, minlength=100_000)
        self.large = counts if self.large is None else self.large + counts
        self.low = min(self.low, learn.pred.min().item())
        self.high = torch.maximum(self.high, learn.pred.amax(0))
        self.rows += learn.y[learn.y > 0].tolist()
        self.joined = torch.cat([self.joined, learn.pred])
        self.seen |= set(learn.x[:, 0].tolist())

    @property
    def value(self):
        tensors = (self.large[:4], self.high, self.joined)
        return [self.count, self.by_class, self.low, list(self.rows), self.seen, *[t.tolist() for t in tensors]]


@pytest.mark.slow
@pytest.mark.parametrize(("size", "n"), [(3, 23), (4, 6)])
def test_every_rule_of_a_mergeable_metric(size, n):
    def run(rank):
        with distributed(classifier(n, metrics=Everything(), cbs=GatherMetrics())) as learn:
            return learn.validate()[1], learn.metrics[0].value

    want = classifier(n, metrics=Everything()).validate()[1]
    assert run_ranks(size, run) == [(want, want)] * size


@pytest.mark.parametrize(
    ("state", "cause"), [((1.0, "sum"), "start empty"), (([0], "cat"), "start empty"), ((0, "avg"), "rule")]
)
def test_a_state_that_cannot_merge_is_refused(state, cause):
    with pytest.raises(ValueError, match=cause):
        type("Bad", (MergeableMetric,), {"states": {"total": state}})().reset()


def test_a_subclass_that_accumulates_more_than_was_declared_is_not_merged():
    class More(Everything):
        def accumulate(self, learn):
            self.extra = 1

    assert merge_plan(Everything()) is not None
    assert merge_plan(More()) is None


class OwnReduce(Metric):
    def reset(self):
        self.n = 0

    def accumulate(self, learn):
        self.n += len(learn.y)

    @property
    def value(self):
        total = torch.tensor(self.n)
        dist.all_reduce(total)
        return [self.n, int(total)]


@pytest.mark.slow
def test_local_metrics_see_their_own_rank():
    def run(rank):
        marked = OwnReduce()
        marked.stay_local = True
        named = type("Named", (OwnReduce,), {})()
        metrics = [marked, named, ValueMetric(lambda: rank, "rank")]
        with distributed(classifier(10, metrics=metrics, cbs=GatherMetrics(local=["named"]))) as learn:
            return list(learn.validate()[1:])

    assert run_ranks(2, run) == [[[6, 10], [6, 10], 0], [[4, 10], [4, 10], 1]]


@pytest.mark.slow
def test_collectives_do_not_grow_with_batches():
    def run(rank):
        counts = []
        for n in (8, 400):
            metrics = [fm.accuracy, fm.F1Score(average="macro"), fm.DiceMulti(), as_vector]
            with (
                distributed(classifier(n, metrics=metrics, cbs=GatherMetrics())) as learn,
                counted_collectives() as calls,
            ):
                learn.validate()
            counts.append(len(calls))
        return counts

    for few, many in run_ranks(2, run):
        assert 0 < few <= many <= few + 1  # a long message takes a second collective


@pytest.mark.slow
@pytest.mark.parametrize("n_valid", [3, 23])
def test_training_is_untouched_and_the_last_row_is_that_of_one_process(n_valid):
    def make():
        return classifier(n_valid, n_train=24, norm=True, metrics=[fm.accuracy, fm.DiceMulti(), Trail()])

    def run(rank):
        fitted = []
        for cbs in ([], [GatherMetrics(), GatherMetrics()]):  # a second copy does nothing
            learn = make()
            learn.recorder.train_metrics = bool(cbs)
            with distributed(learn):
                learn.fit_one_cycle(2, cbs=cbs)
            fitted.append(weights(learn))
        return fitted, [list(row) for row in learn.recorder.values], learn.model.state_dict()

    ranks = run_ranks(3, run)
    plain = make()
    plain.model.load_state_dict(ranks[0][2])
    for (without, with_gather), rows, _ in ranks:
        np.testing.assert_array_equal(without, with_gather)
        assert rows == ranks[0][1]
        assert_same(rows[-1][4:], plain.validate())


@pytest.mark.slow
def test_training_metrics_cover_every_ranks_batches():
    class Count(Trail):
        def accumulate(self, learn):
            assert not learn.pred.requires_grad and not learn.loss.requires_grad
            self.total += len(learn.y)

    def run(rank):
        learn = classifier(n_train=24, metrics=[Count(), Everything()], cbs=GatherMetrics())
        learn.recorder.train_metrics = True
        with distributed(learn):
            learn.fit(1)
        return learn.final_record[1], learn.final_record[2][0]

    assert run_ranks(2, run) == [(24, 24)] * 2
