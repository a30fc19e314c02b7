"""What every streaming metric promises. A metric that has no line in `cases` fails the first test."""

import copy
import gc
import importlib
import pickle
import pkgutil
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from fastai.data.core import Datasets
from fastai.learner import load_learner
from feeding import AVERAGED, CURVES, WHOLE, PassOn, fed, rows
from gpus import GPU, no_host_reads
from harness import distributed, run_ranks
from learners import assert_same, caught_warnings, make_learner
from scipy.special import expit, softmax
from scipy.stats import pearsonr
from sklearn import metrics as skm
from torchmetrics.functional import calibration_error

import fastai_distmetrics.metrics
from fastai_distmetrics import all as dm
from fastai_distmetrics.all import (
    StreamBrier,
    StreamConfusion,
    StreamECE,
    StreamExplainedVariance,
    StreamMetric,
    StreamPearson,
    StreamR2,
    StreamRMSE,
)
from fastai_distmetrics.gathering.merge import State, merge_plan, merge_states
from fastai_distmetrics.ranks import comm
from fastai_distmetrics.ranks.ranks import Ranks

KINDS = ["multi-class", "multi-label", "binary", "regression"]
VOCAB = ["a", "b", "c", "d"]
N = 23  # in batches of 6, one of five ranks has none


def data(kind, n=N):
    """Small images, with fair predictions."""
    torch.manual_seed(0)
    if kind == "multi-class":
        y = torch.randint(4, (n, 3, 5))
        return torch.randn(n, 4, 3, 5) + torch.eye(4)[y].movedim(-1, 1), y
    if kind == "regression":
        y = 100 + torch.randn(n, 3, 5)
        return (y + torch.randn(y.shape) / 2 + 0.2)[:, None], y
    y = (torch.rand(n, 4 if kind == "multi-label" else 1, 3, 5) < 0.4).long()
    return torch.randn(y.shape) + 2 * y - 1, y


def cases(kind):
    """Pairs of a maker of a metric, and its value for `data(kind)` from another library."""
    pred, y = data(kind)
    if kind == "regression":
        flat = y.double().flatten(), pred.double().flatten()
        return [
            (StreamRMSE, skm.mean_squared_error(*flat) ** 0.5),
            (StreamR2, skm.r2_score(*flat)),
            (StreamExplainedVariance, skm.explained_variance_score(*flat)),
            (StreamPearson, pearsonr(*flat)[0]),
        ]
    if kind == "multi-class":
        truth, probs = y.flatten().numpy(), softmax(rows(pred), 1)
        guess, marks, spread, flat_truth = probs.argmax(1), np.eye(4)[truth], probs, truth
    else:
        marks, probs = rows(y), expit(rows(pred))
        truth, guess = marks.squeeze(), probs.squeeze() >= 0.5
        spread, flat_truth = np.stack([1 - probs.ravel(), probs.ravel()], 1), marks.ravel()
    ece = calibration_error(
        torch.tensor(spread), torch.tensor(flat_truth).long(), "multiclass", 15, num_classes=spread.shape[1]
    )
    images = list(zip(np.split(truth, N), np.split(guess, N), strict=True))
    each_image = [skm.jaccard_score(*image, average="micro") for image in images]
    found = [
        (make, score(truth, guess, average="binary" if kind == "binary" else "macro"))
        for make, score in AVERAGED.items()
    ]
    found += [(make, score(marks, probs)) for make, score in CURVES.items()]
    pooled_precision, pooled_recall, _ = skm.precision_recall_curve(marks.ravel(), probs.ravel())
    found += [
        (
            partial(dm.StreamOperatingPoint, "precision", recall=0.9, average="auto" if kind == "binary" else "micro"),
            pooled_precision[pooled_recall >= 0.9].max(),
        ),
        (partial(dm.StreamF1, None), skm.f1_score(truth, guess, average=None)),
        (partial(dm.StreamRecall, "micro", classes=[1]), skm.recall_score(truth, guess, labels=[1], average="micro")),
        (partial(dm.StreamJaccard, "micro", per_item=True), np.mean(each_image)),
        (StreamBrier, skm.brier_score_loss(flat_truth, spread if kind == "multi-class" else spread[:, 1])),
        (StreamECE, ece.item()),
    ]
    if kind == "multi-label":
        return [
            *found,
            (dm.StreamMCC, skm.matthews_corrcoef(truth.ravel(), guess.ravel())),
            (partial(dm.StreamF1, "samples"), skm.f1_score(truth, guess, average="samples", zero_division=0)),
        ]
    return [
        *found,
        *[(make, score(truth, guess)) for make, score in WHOLE.items()],
        (partial(dm.StreamKappa, weights="quadratic"), skm.cohen_kappa_score(truth, guess, weights="quadratic")),
        (StreamConfusion, skm.accuracy_score(truth, guess)),
    ]


CASES = {kind: cases(kind) for kind in KINDS}
MAKERS = {kind: [make for make, _ in pairs] for kind, pairs in CASES.items()}


def made(kind, **options):
    return [make(**options) for make in MAKERS[kind]]


def assert_right(values, kind):
    assert_same(values, [want for _, want in CASES[kind]], rtol=1e-6)


def learner(kind, metrics, model=None):
    pred, y = (torch.cat([t[:4], t]) for t in data(kind))
    learn = make_learner(pred, y, model or PassOn(), no_loss, 4, 6, metrics=metrics, cbs=dm.GatherMetrics())
    learn.dls.train.vocab = VOCAB
    return learn


def no_loss(pred, y):
    return torch.zeros(())


def test_every_metric_has_a_case_a_name_and_a_direction():
    package = fastai_distmetrics.metrics
    modules = [importlib.import_module(f"{package.__name__}.{m.name}") for m in pkgutil.iter_modules(package.__path__)]
    public = {getattr(module, name) for module in modules for name in module.__all__ if name.startswith("Stream")}
    metrics = [metric for kind in KINDS for metric in made(kind)]
    assert {type(metric) for metric in metrics} == public - {StreamMetric}
    assert {type(m) for m in metrics if m.higher_is_better is not True} == {StreamRMSE, StreamBrier, StreamECE}
    assert all(len({metric.name for metric in made(kind)}) == len(MAKERS[kind]) for kind in KINDS)
    assert all(metric.value is None for metric in metrics)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 5])
def test_the_reference_value_on_any_number_of_ranks(size):
    def run(rank, makers=MAKERS):
        values, names = {}, set()
        for kind in KINDS:
            with distributed(learner(kind, [make() for make in makers[kind]])) as learn, caught_warnings() as said:
                learn.validate()  # must leave no trace
                learn.validate()
            assert not [text for text in said if any(metric.name in text for metric in learn.metrics)]
            values[kind] = [np.asarray(metric.value).tolist() for metric in learn.metrics]
            if kind == "multi-class":
                names = {tuple(m.per_class().index) for m in learn.metrics if hasattr(m, "per_class")}
        return values, names

    first, *others = run_ranks(size, run)
    for kind in KINDS:
        assert_right(first[0][kind], kind)
    assert first[1] == {tuple(VOCAB), ("b",)} and others == [first] * (size - 1)


@pytest.mark.slow
def test_a_merge_of_any_split():
    """Each rank takes some items in batches of odd sizes, and rank 0 or the last may take none."""
    splits = [[[], [1], [22]], [[20, 1, 1], [1], []], [[2, 7], [3], [1, 5, 5]], [[], [23], []]]

    def run(rank, makers=MAKERS):
        values = []
        for kind in KINDS:
            for seed, split in enumerate(splits):
                pred, y = data(kind)
                order = torch.randperm(N, generator=torch.Generator().manual_seed(seed))
                metrics = [make() for make in makers[kind]]
                states = [State(metric.name, *merge_plan(metric)) for metric in metrics]
                for items in order.split([sum(sizes) for sizes in split])[rank].split(split[rank]):
                    fed(metrics, pred[items], y[items], 1)
                    for state in states:
                        state.end_batch()
                merge_states(states, Ranks(*comm.place()))
                values.append((kind, [np.asarray(metric.value).tolist() for metric in metrics]))
        return values

    first, *others = run_ranks(3, run)
    for kind, values in first:
        assert_right(values, kind)
    assert others == [first] * 2


@pytest.mark.parametrize("kind", KINDS)
def test_each_alone_and_a_deep_copy(kind):
    metrics = [fed(metric, *data(kind), 4) for metric in made(kind)]
    assert_right([metric.value for metric in metrics], kind)
    assert_right([metric.value for metric in copy.deepcopy(metrics)], kind)


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_dict_goes_on_counting_in_other_metrics(kind):
    """The first metrics share their states. Two sets load them, and must not count into the same tensors."""
    pred, y = data(kind)
    states = [metric.state_dict() for metric in fed(made(kind), pred[:9], y[:9])]
    for _ in range(2):
        metrics = made(kind)
        for metric, state in zip(metrics, states, strict=True):
            metric.load_state_dict(state)
        assert_right([metric.value for metric in fed(metrics, pred[9:], y[9:])], kind)
    torch.save(states, "states.pth")
    assert len(torch.load("states.pth", weights_only=True)) == len(metrics)


def test_an_empty_state_dict_and_one_of_another_metric():
    auc = fed(dm.StreamRocAuc(), *data("binary"))
    auc.load_state_dict(dm.StreamRocAuc().state_dict())
    assert auc.value is None
    with pytest.raises(ValueError, match="what state_dict of a StreamRocAuc gives"):
        auc.load_state_dict(dm.StreamF1().state_dict())


class InDict(PassOn):
    def forward(self, x):
        return {"other": -x, "logits": x}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:load_learner")
@pytest.mark.parametrize("kind", KINDS)
def test_export_keeps_the_arguments_and_not_the_state(kind):
    learn = learner(kind, made(kind, inputs=lambda pred, y: (pred["logits"], y)), InDict())
    assert_right(learn.validate()[1:], kind)
    assert all(metric.merge_plan() for metric in learn.metrics)
    dls, learn.dls = learn.dls, Datasets([0, 1], splits=[[0], [1]]).dataloaders(1)  # lists of items cannot be exported
    learn.export("learner.pkl")
    loaded = load_learner("learner.pkl")
    assert all(metric.value is None for metric in loaded.metrics)
    loaded.dls = dls
    assert_right(loaded.validate()[1:], kind)
    assert all(len(pickle.dumps(metric)) < 2000 for metric in fed(made(kind), *data(kind)))


@pytest.mark.parametrize("kind", KINDS)
def test_no_batch_is_kept_or_changed(kind):
    pred, y = data(kind)
    pred = pred.double().requires_grad_()
    before = pred.detach().clone(), y.clone()
    metrics = fed(made(kind), pred, y, 2)
    assert torch.equal(pred, before[0]) and torch.equal(y, before[1])
    storages = [weakref.ref(t.untyped_storage()) for t in (pred, y)]
    del pred, y
    gc.collect()
    assert [ref() for ref in storages] == [None, None]
    assert_right([metric.value for metric in metrics], kind)


@pytest.mark.parametrize("kind", KINDS)
def test_the_state_stops_growing(kind):
    """The curves keep scores only while those take less room than their histogram, which is made small here."""
    metrics = [make(max_mib=0.01) if hasattr(make(), "max_mib") else make() for make in MAKERS[kind]]
    sizes = []
    for _ in range(2):
        fed(metrics, *data(kind, 500))
        sizes.append([len(pickle.dumps({name: getattr(m, name) for name in m.states})) for m in metrics])
    assert sizes[1] == pytest.approx(sizes[0], abs=64)


@pytest.mark.parametrize("kind", KINDS)
def test_ignored_items_and_empty_batches_change_nothing(kind):
    pred, y = data(kind)
    metrics = made(kind, ignore_index=[-1, 255])
    for label in (255, -1):
        fed(metrics, pred[:0], y[:0], 1)
        fed(metrics, pred * torch.nan, torch.full_like(y, label))
    assert_right([metric.value for metric in fed(metrics, pred, y)], kind)


@pytest.mark.parametrize("kind", KINDS)
def test_a_nan_prediction_gives_nan_and_a_warning(kind):
    pred, y = data(kind)
    pred[7, 0, 1, 1] = torch.nan
    for metric in fed(made(kind), pred, y):
        with pytest.warns(UserWarning, match="is NaN, because"):
            assert np.isnan(metric.value)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", KINDS)
def test_on_a_gpu_with_no_wait(kind):
    metrics, batch = made(kind), [t.to(GPU) for t in data(kind)]
    with no_host_reads():
        fed(metrics, *batch)
    assert_right([metric.value for metric in metrics], kind)
    assert_right([metric.value for metric in fed(made(kind, device="cpu"), *batch)], kind)
