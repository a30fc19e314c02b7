"""Metrics, models and columns whose value sharding would change, against one plain process."""

import pytest
import torch
import torch.distributed as dist
import torchmetrics as tm
from fastai.callback import core
from fastai.callback.core import Callback
from fastai.data.core import TfmdDL
from fastai.learner import AvgLoss, Metric, ValueMetric
from fastai.metrics import F1Score, accuracy
from harness import distributed, run_ranks
from learners import On, Trail, assert_same, caught_warnings, classifier, make_learner, raising, table
from torch import nn
from torchmetrics import wrappers

from fastai_distmetrics import all as dm
from fastai_distmetrics.core.nested import leaves


def uneven_errors(metrics):
    """Its squared errors are 0 in even batches, and so on rank 0, and 4 in odd ones."""
    x = torch.tensor([0.0] * 8 + ([0.0] * 4 + [2.0] * 4) * 2)[:, None].repeat(1, 2)
    return make_learner(x, torch.zeros_like(x), nn.PReLU(), nn.MSELoss(), 8, 4, metrics=metrics, lr=0.0)


def as_tasks(pred, y):
    return {"a": pred[:, 0]}, {"a": y[:, 0]}


def as_classes(pred, y):
    return (pred[:, 0] > 1).long(), y[:, 0].long()


def all_wrappers():
    mse, tracker = tm.MeanSquaredError, wrappers.MetricTracker(tm.MeanSquaredError(), maximize=False)
    tracker.increment()
    plain = [wrappers.BootStrapper(mse()), wrappers.MultioutputWrapper(mse(), 2), wrappers.MinMaxMetric(mse())]
    plain += [wrappers.Running(mse(), window=3), mse() * 2 + tm.MeanAbsoluteError(), tracker]
    plain += [wrappers.LambdaInputTransformer(mse(), torch.square), wrappers.BinaryTargetTransformer(mse())]
    plain += [tm.MetricCollection({"outputs": wrappers.MultioutputWrapper(mse(), 2), "mse": mse()})]
    by_class = wrappers.ClasswiseWrapper(tm.Recall("multiclass", num_classes=2, average=None))
    with_inputs = [(wrappers.MultitaskWrapper({"a": mse()}), as_tasks), (by_class, as_classes)]
    return [*map(dm.TorchMetric, plain), *[dm.TorchMetric(metric, inputs=inputs) for metric, inputs in with_inputs]]


@pytest.mark.slow
def test_each_of_torchmetrics_wrappers():
    def values(rank):
        learn = uneven_errors(all_wrappers())
        torch.manual_seed(rank)
        with distributed(learn), caught_warnings() as said:
            return leaves(list(learn.validate())), [text for text in said if "whole" in text]

    want, _ = values(0)
    for got, said in run_ranks(2, values):
        assert_same(got, want)
        assert not said


class Count(Metric):
    def __init__(self, reduces_in):
        self.reduces_in = reduces_in

    def _total(self, n, where):
        n = torch.tensor(n)
        if where == self.reduces_in and dist.is_initialized():
            dist.all_reduce(n)
        return int(n)

    def reset(self):
        self.n = 0

    def accumulate(self, learn):
        self.n += self._total(len(learn.y), "accumulate")

    @property
    def value(self):
        return self._total(self.n, "value")


@pytest.mark.slow
@pytest.mark.parametrize("split", [True, False])
def test_a_metric_that_combines_the_ranks_itself(split):
    def run(rank):
        learn = classifier(24, metrics=Count("value"), cbs=dm.GatherMetrics(split=split))
        with distributed(learn):
            counts = [learn.validate()[1], learn.validate()[1]]
        learn = classifier(24, metrics=Count("value"), cbs=dm.GatherMetrics(split=split))
        learn.recorder.train_metrics = True
        with distributed(learn):
            learn.fit(2)
        counts += [str(row[name]) for row in table(learn) for name in ("train_count", "valid_count")]
        with distributed(classifier(24, metrics=Count("accumulate"), cbs=dm.GatherMetrics(split=split))) as learn:
            with pytest.raises(RuntimeError, match=r"'count'.*collective.*local=\['count'\]"):
                learn.validate()
            return [*counts, learn.validate(cbs=dm.GatherMetrics(local="count"))[1]]

    assert run_ranks(2, run, timeout=30) == [[24, 24, "", "24", "16", "24", 24]] * 2


SO_FAR = 0.0


def in_a_global(pred, y):
    global SO_FAR
    SO_FAR = SO_FAR / 2 + float(pred.sum())
    return SO_FAR


def in_a_default(pred, y, seen=[]):  # noqa: B006
    seen.append(float(pred.sum()))
    return max(seen)


def in_a_closure():
    total = torch.zeros(())

    def running(pred, y):
        return total.add_(pred.sum()).clone()

    return running


class Remembering(nn.Sequential):
    last = 0.0

    def forward(self, x):
        self.last = max(self.last, float(x.sum()))
        return super().forward(x) * (1 + self.last)


class Noting(nn.Sequential):
    def forward(self, x):
        self.last = super().forward(x)
        return self.last


def with_model(kind):
    learn = classifier()
    learn.model = kind(*learn.model)
    return learn


@pytest.mark.slow
def test_a_function_or_a_model_that_remembers_is_evaluated_whole():
    def run(rank):
        results = []
        learners = [classifier(metrics=func) for func in (in_a_global, in_a_default, in_a_closure())]
        learners.append(classifier(metrics=dm.metric_columns(lambda *batch, f=in_a_closure(): [f(*batch)], [0])))  # noqa: B008
        for learn in (*learners, with_model(Remembering), with_model(Noting)):
            with distributed(learn.add_cb(dm.GatherMetrics())), caught_warnings() as said:
                values = [*learn.validate(), *learn.validate(), learn.get_preds()[0]]
            results.append((values, len(said)))
        return results

    (want,) = run_ranks(1, run)
    ranks = run_ranks(2, run)
    assert [n_warnings for _, n_warnings in ranks[0]] == [1, 1, 1, 1, 1, 0]
    for results in ranks:
        for (got, _), (expected, _) in zip(results, want, strict=True):
            assert_same(got, expected)


class Rows(Trail):
    def accumulate(self, learn):
        self.total += float(learn.pred.sum() + learn.x.sum())


@pytest.mark.slow
@pytest.mark.parametrize(("size", "n", "bs"), [(2, 23, 4), (3, 22, 7), (3, 4, 1)])
def test_training_metrics_leave_the_padding_out(size, n, bs):
    def run(rank):
        metrics = [accuracy, F1Score(average="macro"), dm.StreamRocAuc(), Rows(), AvgLoss()]
        learn = classifier(n_train=n, lr=0.0, metrics=metrics)
        learn.dls.loaders[0] = TfmdDL(learn.dls.train.dataset, bs=bs, shuffle=True, num_workers=0)
        learn.recorder.train_metrics = True
        with distributed(learn):
            learn.fit(1)
        return learn.recorder.values[0][1:6], learn.validate(0)[1:]

    for got, want in run_ranks(size, run):
        assert_same(got, want)


class Seen(dm.ColumnsCallback):
    def __init__(self, columns, training):
        self.columns, self.in_training = columns, training

    def before_epoch(self):
        self.count = 0

    def after_batch(self):
        if self.training == self.in_training:
            self.count += len(self.y)

    def column_values(self):
        return {"seen": self.count}


class Rate(dm.ColumnsCallback):
    columns = ["rate"]

    def after_step(self):
        self.last_rate = self.opt.hypers[0]["lr"]

    def column_values(self):
        return {"rate": self.last_rate}


@pytest.mark.slow
def test_a_column_with_no_rule():
    def last_cell(cb):
        with distributed(classifier(24, cbs=cb)) as learn, caught_warnings() as said:
            learn.fit(1)
        return learn.final_record[-1], len(said)

    def run(rank):
        with pytest.raises(ValueError, match=r"Seen reads the training batches.*'seen': 'sum'"):
            last_cell(Seen(["seen"], True))
        return [last_cell(cb) for cb in (Seen(["seen"], False), Seen({"seen": "sum"}, True), Rate())]

    assert run_ranks(2, run)[0] == [(24, 1), (16, 0), (0.1, 0)]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["a signal", "a row in mid-epoch", "no validation"])
def test_after_a_stop_in_mid_epoch_all_ranks_predict_alike(how):
    def run(rank):
        cbs = {
            "a signal": [dm.DistStop(every=1), On(after_step=lambda learn: learn.dist_stop.request())],
            "a row in mid-epoch": [dm.ValidateEvery(1), dm.DistEarlyStopping(min_delta=9)],
            "no validation": [dm.GatherMetrics(), On(99, before_validate=raising(core.CancelValidException()))],
        }[how]
        with distributed(classifier(n_train=40, norm=True)) as learn:
            learn.fit(1, cbs=cbs)
        return learn.get_preds()[0].tolist()

    first, second = run_ranks(2, run)
    assert first == second


class Reducing(Callback):
    def before_validate(self):
        self.n = torch.tensor(0)

    def after_batch(self):
        self.n += len(self.y)

    def after_validate(self):
        dist.all_reduce(self.n)


@pytest.mark.slow
def test_what_adds_the_ranks_up_is_exact_or_refused_where_each_evaluates_the_whole_set():
    def run(rank):
        cb = Reducing()
        with distributed(classifier(24, metrics=ValueMetric(lambda: int(cb.n), "n"), cbs=cb)) as learn:
            with pytest.raises(RuntimeError, match=r"count each once for every rank.*local="):
                learn.validate(cbs=dm.GatherMetrics())
            count = learn.validate(cbs=dm.GatherMetrics(local="n"))[1]
        with distributed(classifier(cbs=[Seen({"seen": "sum"}, False), dm.GatherMetrics(split=False)])) as learn:
            learn.fit(1)
        return count, learn.final_record[-1]

    assert run_ranks(2, run, timeout=30) == [(24, 23)] * 2


@pytest.mark.slow
def test_a_callable_object_with_no_name():
    def run(rank):
        with distributed(classifier(metrics=[tm.Accuracy("multiclass", num_classes=3), dm.StreamF1()])) as learn:
            return list(learn.validate())

    assert_same(run_ranks(2, run), [run(0)] * 2)
