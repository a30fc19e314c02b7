"""torchmetrics and torcheval on W ranks, against the same metrics fed by hand."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torcheval.metrics as te
import torchmetrics as tm
from gpus import GPU
from harness import distributed, run_ranks
from learners import On, assert_same, caught_warnings, classifier
from torch.overrides import TorchFunctionMode

from fastai_distmetrics.all import GatherMetrics, TorchMetric


def first_column(pred, y):
    return pred[:, 0], y.float()


def merged():
    return [
        (tm.F1Score("multiclass", num_classes=3, average="macro"), None),
        (tm.AUROC("multiclass", num_classes=3), None),
        (tm.AUROC("multiclass", num_classes=3, thresholds=10_000), None),
        (tm.CatMetric(), lambda pred, y: (pred[:, 0],)),
        (tm.MaxMetric(), lambda pred, y: (pred,)),
        (te.MulticlassF1Score(num_classes=3, average="macro"), None),
        (te.MulticlassAUROC(num_classes=3), None),
        (te.ReciprocalRank(), None),
        (te.R2Score(), first_column),
    ]


def replayed():
    return [
        (tm.PearsonCorrCoef(), first_column),
        (tm.wrappers.Running(tm.MeanAbsoluteError(), window=2), first_column),
        (1 - tm.Accuracy("multiclass", num_classes=3), None),
        (te.WindowedMeanSquaredError(max_num_updates=2, enable_lifetime=False), first_column),
    ]


def by_hand(metrics, n):
    learn, values = classifier(n), []
    for metric, inputs in metrics():
        for x, y in learn.dls.valid:
            pred = learn.model(x).detach()
            metric.update(*(inputs(pred, y) if inputs else (pred, y)))
        values.append(metric.compute())
    return values


def through_fastai(metrics, n, **kwargs):
    wrapped = [TorchMetric(metric, device="cpu", inputs=inputs) for metric, inputs in metrics()]
    return classifier(n, metrics=wrapped, cbs=GatherMetrics(), **kwargs)


@pytest.mark.slow
@pytest.mark.parametrize("metrics", [merged, replayed])
@pytest.mark.parametrize(("size", "n"), [(2, 23), (3, 7)])
def test_equals_the_metric_fed_by_hand(metrics, size, n):
    def run(rank):
        with distributed(through_fastai(metrics, n)) as learn, caught_warnings() as said:
            learn.validate()
            got = list(learn.validate()[1:])
        return got, any("replays" in text for text in said)

    ranks = run_ranks(size, run)
    for got, _ in ranks:
        assert_same(got, by_hand(metrics, n))
    assert ranks[0][1] == (metrics is replayed and size > 1)


def test_a_class_is_refused():
    with pytest.raises(TypeError, match="instance"):
        TorchMetric(tm.MeanAbsoluteError)


class OnGpu(torch.Tensor):
    """A CPU tensor that was asked to move to a GPU."""


class PretendGpu(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.to and isinstance(args[1], torch.device):
            return args[0].clone().as_subclass(OnGpu if args[1].type == "cuda" else torch.Tensor)
        return func(*args, **(kwargs or {}))


@pytest.mark.slow
def test_collectives_that_refuse_what_nccl_refuses():
    def run(rank):
        seen = set()

        def strict(name):
            real = getattr(dist, name)

            def call(*args, **options):
                for tensor in [
                    t for arg in args for t in (arg if isinstance(arg, list) else [arg]) if torch.is_tensor(t)
                ]:
                    if not isinstance(tensor, OnGpu) or not tensor.is_contiguous() or tensor.dtype == torch.int16:
                        raise RuntimeError("Tensors must be CUDA and dense")
                seen.add(name)
                return real(*args, **options)

            return call

        collectives = {name: strict(name) for name in ("all_gather", "all_reduce", "broadcast")}
        with distributed(through_fastai(merged, 23)) as learn, PretendGpu():
            with (
                mock.patch.multiple(dist, get_backend=lambda *args: "nccl", **collectives),
                mock.patch("torch.cuda.current_device", lambda: 0),
            ):
                with pytest.raises(RuntimeError, match="CUDA and dense"):
                    dist.all_reduce(torch.ones(1))
                return list(learn.validate()[1:]), seen

    for got, seen in run_ranks(2, run):
        assert_same(got, by_hand(merged, 23))
        assert {"all_gather", "all_reduce"} <= seen


@pytest.mark.cuda
def test_a_cpu_state_beside_a_gpu_model():
    def run(rank):
        with distributed(through_fastai(merged, 23, device=GPU)) as learn:
            return list(learn.validate()[1:])

    for got in run_ranks(2, run, backend="gpu"):
        assert_same(got, by_hand(merged, 23), rtol=1e-3)


@pytest.mark.slow
def test_a_value_that_was_read_during_validation_is_not_kept():
    def run(rank):
        learn = through_fastai(lambda: merged()[:1], 23).add_cb(
            On(99, after_batch=lambda learn: learn.metrics[0].value)
        )
        with distributed(learn):
            return learn.validate()[1:]

    for got in run_ranks(2, run):
        assert_same(got, by_hand(merged, 23)[:1])


class Remembering(tm.Metric):
    """As FID with `reset_real_features=False`: a part of its state survives `reset`."""

    def __init__(self):
        super().__init__()
        self.add_state("n", torch.tensor(0), "sum")
        self.add_state("rows", [], None)

    def update(self, pred, y):
        self.n += len(y)
        self.rows.append(y)

    def reset(self):
        n, rows = self.n, list(self.rows)
        super().reset()
        self.n, self.rows = n, rows

    def compute(self):
        return [int(self.n), torch.cat(self.rows).tolist()]


@pytest.mark.slow
@pytest.mark.parametrize("restarts", [False, True])
def test_state_that_survives_reset_counts_once(restarts):
    def values(cbs):
        learn = classifier(8, metrics=TorchMetric(Remembering()), cbs=cbs)
        learn.add_cb(On(after_batch=lambda learn: restarts and learn.to_detach(learn.y)))
        with distributed(learn), caught_warnings() as said:
            return [learn.validate()[1] for _ in range(3)], any("replays" in text for text in said)

    assert run_ranks(3, lambda rank: values([GatherMetrics()])) == [values([])] * 3
    assert [n for n, _ in values([])[0]] == [8, 16, 24]


@pytest.mark.slow
def test_a_collection_merges():
    def collection():
        kinds = (tm.F1Score, tm.Recall, tm.AUROC, tm.AveragePrecision)
        return [(tm.MetricCollection([kind("multiclass", num_classes=3, average="macro") for kind in kinds]), None)]

    def run(rank):
        with distributed(through_fastai(collection, 7)) as learn, caught_warnings() as said:
            return [learn.validate()[1] for _ in range(2)], any("replays" in text for text in said)

    (want,) = by_hand(collection, 7)
    for values, is_replayed in run_ranks(3, run):
        assert not is_replayed and [list(got) for got in values] == [list(want)] * 2
        assert_same([list(got.values()) for got in values], [list(want.values())] * 2)


def test_a_rank_with_no_batch_moves_its_metric_to_the_merged_state():
    metric = TorchMetric(tm.AUROC("binary", thresholds=5))
    holder, _ = metric.merge_plan()
    holder.confmat = holder.confmat.to("meta")
    with mock.patch.object(metric.metric, "compute", lambda: 0.0):
        assert metric.value == 0 and metric.metric.thresholds.is_meta


def test_it_passes_on_the_direction():
    metrics = tm.KLDivergence(), tm.R2Score(), te.R2Score()
    assert [TorchMetric(metric).higher_is_better for metric in metrics] == [False, True, None]
