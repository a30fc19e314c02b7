"""Scripts as people write them, on real ranks against one plain process."""

import os
import random
import warnings
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from accelerate import DistributedDataParallelKwargs
from applications import seeded
from fastai.callback import core
from fastai.callback.core import Callback
from fastai.callback.hook import hook_output
from fastai.callback.training import ShortEpochCallback
from fastai.data.load import DataLoader
from fastai.learner import Learner, Metric, ValueMetric, load_learner
from fastai.metrics import accuracy, mae
from fastai.torch_core import to_detach
from fastai.vision import all as vision
from gpus import GPU
from harness import distributed, run_ranks
from learners import On, Trail, assert_same, caught_warnings, classifier, make_learner, table, weights
from torch import nn
from torch.utils import data as tud

from fastai_distmetrics.all import GatherMetrics, StreamF1, dist_evaluate
from fastai_distmetrics.gathering.data import are_alike, digest
from fastai_distmetrics.ranks import comm


def passing_on(values, bs=4, **kwargs):
    """Its predictions are `values`, and its loss is their distance from 0."""
    x = torch.tensor([0.0] * 8 + [float(value) for value in values])[:, None]
    return make_learner(x, torch.zeros_like(x), nn.PReLU(), nn.L1Loss(), 8, bs, **kwargs)


def whole(said):
    return [text for text in said if "whole" in text]


class Opaque(tud.Dataset):
    def __init__(self, rows):
        self._rows = rows

    def __len__(self):
        return len(self._rows)

    def __getitem__(self, i):
        return self._rows[i]


@pytest.mark.slow
def test_ranks_with_another_order_report_rank_0s_set():
    def run(rank):
        results = []
        for wrap in (list, Opaque, lambda items: tud.TensorDataset(*map(torch.stack, zip(*items, strict=True)))):
            learn = passing_on(random.Random(rank).sample(range(40), 40), cbs=GatherMetrics())
            learn.dls.loaders[1] = DataLoader(wrap(learn.dls.valid.dataset), bs=4)
            with distributed(learn), caught_warnings() as said:
                losses = learn.validate()[0], learn.validate()[0]
            results.append((*losses, sum("another order" in text and "sort" in text for text in said)))
        return results

    assert run_ranks(2, run) == [[(19.5, 19.5, 1)] * 3, [(19.5, 19.5, 0)] * 3]


@pytest.mark.slow
def test_an_unseeded_split():
    def make():
        block = vision.DataBlock(
            (vision.TransformBlock, vision.CategoryBlock),
            get_x=lambda i: torch.tensor([i / 9, i % 4.0]),
            get_y=lambda i: i % 2,
        )
        torch.manual_seed(0)
        return block, nn.Linear(2, 2)

    def run(rank):
        block, model = make()
        torch.manual_seed(rank)
        learn = Learner(block.dataloaders(range(80), bs=4, num_workers=0), model, metrics=[StreamF1(), Trail()])
        with distributed(learn):
            with pytest.raises(ValueError, match=r"different validation items.*seed=42"):
                learn.validate()
            assert learn.get_preds()[1].tolist() == [i % 2 for i in learn.dls.valid.items]

    run_ranks(2, run)


class Augmented(Opaque):
    def __getitem__(self, i):
        flip = random.SystemRandom().choice((-1, 1))  # as a library with a generator of its own would
        return flip * torch.ones(2), torch.rand(2) + random.random() + np.random.rand(), self._rows[i]


def test_what_upsets_a_digest_and_what_does_not():
    def alike(*datasets):
        return are_alike([digest(DataLoader(dataset, bs=2)) for dataset in datasets])

    def table(folder, rows):
        return pd.DataFrame({"file": [f"{folder}/{i}/scan.png" for i in rows], "day": "2030/01/05"})

    class Listed(Opaque):
        def __init__(self, items):
            self.items, self._rows = items, [0] * len(items)

    rows = list(range(500))
    one_other = [*rows[:123], -1, *rows[124:]]
    assert alike(*[Augmented(rows) for _ in range(4)]) and not alike(Augmented(rows), Augmented(rows[::-1]))
    assert alike(Listed(table("/node1/job7", rows)), Listed(table("/scratch", rows)))
    assert not alike(Listed(table("/a", rows)), Listed(table("/a", one_other)))
    assert not alike(rows, one_other) and not alike(np.array(rows), np.array(one_other))
    assert not alike(tud.Subset(Opaque(range(501)), rows), tud.Subset(Opaque(range(501)), one_other))
    assert not alike(Opaque([{"x": "a"}]), Opaque([{"x": "b"}])) and alike([object()], [object()])
    assert not alike([SimpleNamespace(x=1)], [SimpleNamespace(x=2)])
    assert not alike(*[[torch.eye(10_000, 1).roll(shift)] for shift in (1, 2)])
    loader = DataLoader(Augmented(rows))
    state = random.getstate()
    assert digest(loader) is digest(loader) and random.getstate() == state


@pytest.mark.slow
def test_each_rank_predicts_for_inputs_of_its_own():
    def run(rank):
        learn = seeded("vision").add_cb(GatherMetrics())

        def predictions():
            loaders = [learn.dls.test_dl(items, num_workers=0) for items in ([rank] * 9, range(3 + 7 * rank))]
            batches = [(torch.full((2, 3, 8, 8), rank / 2),)] * 3
            return [learn.predict(rank)[2], *[learn.get_preds(dl=dl)[0] for dl in (*loaders, batches)]]

        with distributed(learn), caught_warnings() as said:
            got = predictions()
        assert_same(got, predictions())
        assert not whole(said)

    run_ranks(2, run)


class Collect(Callback):
    def __init__(self, detach):
        self.detach, self.seen = detach, []

    def after_pred(self):
        if not self.training:
            self.seen.append(self.detach(self.learn))

    def mean(self):
        seen, self.seen = torch.cat(self.seen), []
        return float(seen.mean())


class Reading(Metric):
    def __init__(self, read):
        self.read = read

    def reset(self):
        self.seen = []

    def accumulate(self, learn):
        self.seen.append(float(self.read(learn).mean()))

    @property
    def value(self):
        return sum(self.seen) / len(self.seen)


class Keeping(nn.L1Loss):
    def forward(self, pred, y):
        self.kept = pred
        return super().forward(pred, y)


def collecting(detach):
    def add(learn):
        cb = Collect(detach)
        learn.add_cb(cb).metrics = ValueMetric(cb.mean, "mean")

    return add


def hooked(learn):
    hook = hook_output(learn.model)
    learn.metrics = Reading(lambda learn: hook.stored)


def hook_and_value(learn):
    cb = Collect(None)
    learn.model.register_forward_hook(lambda layer, x, out: None if layer.training else cb.seen.append(out))
    learn.metrics = ValueMetric(cb.mean, "mean")


def through_the_loss(learn):
    learn.loss_func, learn.metrics = Keeping(), Reading(lambda learn: learn.loss_func.kept)


def cancelling(learn):
    def event(learn):
        if not learn.training and learn.iter == 1:
            raise core.CancelBatchException

    learn.add_cb(On(before_batch=event)).metrics = mae


SCRIPTS = {
    "global to_detach": (collecting(lambda learn: to_detach(learn.pred)), "may collect 'mean'"),
    "learner's to_detach": (collecting(lambda learn: learn.to_detach(learn.pred)), "may collect 'mean'"),
    "no to_detach": (collecting(lambda learn: learn.pred), "may collect 'mean'"),
    "hook and a value": (hook_and_value, "a hook may collect 'mean'"),
    "hook": (hooked, "reads more than the batch"),
    "loss": (through_the_loss, "reads more than the batch"),
    "cancelled batch": (cancelling, "cancels a validation batch"),
}


@pytest.mark.slow
@pytest.mark.parametrize(("size", "n_batches", "scripts"), [(2, 6, list(SCRIPTS)), (3, 2, ["hook", "cancelled batch"])])
def test_what_cannot_be_sharded_is_evaluated_whole_with_one_warning(size, n_batches, scripts):
    def make(script):
        learn = passing_on(([1] * 4 + [9] * 4) * (n_batches // 2), lr=0.0)
        SCRIPTS[script][0](learn)
        return learn

    def run(rank):
        results = {}
        for script in scripts:
            learn, passes = make(script).add_cb(GatherMetrics()), []
            with distributed(learn.add_cb(On(before_validate=passes.append))), caught_warnings() as said:
                learn.validate()
                learn.fit(2)
                values = [*[row[1:] for row in learn.recorder.values], learn.validate()]
            results[script] = [list(row) for row in values], len(passes), said
        return results

    for rank, results in enumerate(run_ranks(size, run)):
        for script, (values, n_passes, said) in results.items():
            want = make(script).validate()
            assert script == "cancelled batch" or want == [5, 5]
            assert_same(values, [want] * 3)
            cause = SCRIPTS[script][1]
            assert n_passes == 4, script
            assert [cause in text for text in said] == [True] * (rank == 0), said


@pytest.mark.slow
def test_the_speed_comes_back_with_the_cause_gone():
    def run(rank):
        learn, steps = passing_on(range(16), cbs=GatherMetrics()), []
        hooked(learn)
        with distributed(learn.add_cb(On(after_batch=steps.append))):
            learn.validate()
            learn.metrics, steps[:] = mae, []
            learn.validate()
        return len(steps)

    assert run_ranks(2, run) == [2, 2]


@pytest.mark.slow
def test_an_evaluation_inside_a_validation_step():
    def make(cbs):
        inner = []

        def event(learn):
            if learn.iter == 1:
                inner.append(dist_evaluate(learn, [(torch.ones(2, 1), torch.zeros(2, 1))])["loss"])

        with distributed(passing_on(range(20), metrics=Trail(), cbs=[*cbs, On(after_batch=event)])) as learn:
            return list(learn.validate()), inner

    want = list(passing_on(range(20), metrics=Trail()).validate())
    assert run_ranks(2, lambda rank: make([GatherMetrics()])) == [(want, [1])] * 2


@pytest.mark.slow
def test_a_training_metric_that_reads_a_hook_is_left_empty():
    def run(rank):
        learn = classifier(cbs=GatherMetrics())
        hooked(learn)
        learn.recorder.train_metrics = True
        with distributed(learn), caught_warnings() as said:
            learn.fit(1)
        return str(table(learn)[0]["train_reading"]), [text for text in said if "left empty" in text]

    (first, (said,)), (second, _) = run_ranks(2, run)
    assert first == second == "" and "'reading'" in said and "hook" in said


@pytest.mark.slow
def test_predictions_that_are_cut_short():
    def predictions(cbs):
        with distributed(passing_on(range(40), cbs=[ShortEpochCallback(0.3), *cbs])) as learn:
            return learn.get_preds(reorder=False)[0].flatten().tolist()

    assert run_ranks(2, lambda rank: predictions([GatherMetrics()])) == [predictions([])] * 2


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"dynamo_backend": "eager"}])
def test_gradients_in_validation_and_a_compiled_model(options):
    def make():
        learn = classifier(20, n_train=8, norm=True, metrics=[accuracy, Trail()])
        return learn.add_cb(On(before_batch=lambda learn: torch.set_grad_enabled(True)))

    def run(rank):
        learn = make().add_cb(GatherMetrics())
        with learn.distrib_ctx(sync_bn=False, **options), caught_warnings() as said:
            learn.fit(2, cbs=On(after_train=lambda learn: kinds.add(type(learn.model).__name__)))
        return list(learn.final_record[1:]), learn.model.state_dict(), whole(said), kinds

    kinds = set()
    ranks, plain = run_ranks(2, run), make()
    plain.model.load_state_dict(ranks[0][1])
    for got, _, said, kinds in ranks:
        assert_same(got, plain.validate())
        assert not said and kinds == {"OptimizedModule" if options else "DistributedDataParallel"}


@pytest.mark.slow
def test_the_value_is_that_of_rank_0s_model():
    def stop(learn):
        if learn.training and learn.iter == 1:
            raise core.CancelFitException

    def run(rank):
        fitted, local = [], [DistributedDataParallelKwargs(broadcast_buffers=False)]
        for cbs in ([], [GatherMetrics()]):
            learn = classifier(norm=True, cbs=cbs)
            with learn.distrib_ctx(sync_bn=False, kwargs_handlers=local), warnings.catch_warnings(action="ignore"):
                learn.fit(2)
                values = [learn.final_record[1], learn.validate()[0]]
            fitted.append(weights(learn).tolist())
        assert fitted[0] == fitted[1]  # each rank keeps its own statistics, as it asked
        with distributed(classifier(norm=True, cbs=GatherMetrics())) as stopped:
            stopped.fit(1, cbs=On(after_batch=stop))
        after = stopped.validate()[0]
        with distributed(stopped):
            return [(values, learn.model.state_dict()), ([after, stopped.validate()[0]], stopped.model.state_dict())]

    ranks, plain = run_ranks(2, run), classifier(norm=True)
    for case, (_, state) in enumerate(ranks[0]):
        plain.model.load_state_dict(state)
        for results in ranks:
            assert_same(results[case][0], plain.validate() * 2)


@pytest.mark.slow
def test_exports_inside_the_context(tmp_path):
    def run(rank):
        fitted = []
        for exports in (False, True):
            learn = seeded("tabular").add_cb(GatherMetrics())
            learn.path, export = tmp_path, lambda name, exports=exports: exports and learn.export(name)  # noqa: B023
            with distributed(learn), learn.no_bar(), learn.no_logging():
                export("before.pkl")
                learn.fit(2, cbs=Exporting(exports))
                export("after.pkl")
                values = list(learn.validate())
            fitted.append(weights(learn).tolist())
        assert fitted[0] == fitted[1]
        return values

    values = run_ranks(2, run)
    with pytest.warns(UserWarning, match="pickle"):
        before, during, after = (load_learner(tmp_path / f"{name}.pkl") for name in ("before", "during", "after"))
    plain = seeded("tabular")
    assert_same(before.validate(dl=plain.dls.valid), plain.validate())
    for loaded in (during.remove_cb(Exporting), after):
        assert_same([loaded.validate(dl=plain.dls.valid)] * 2, values)


class Exporting(Callback):
    def __init__(self, exports):
        self.exports = exports

    def after_backward(self):
        if self.exports:
            self.learn.export("during.pkl")

    after_train = after_backward


@pytest.mark.slow
def test_batches_go_straight_to_the_models_device():
    """`cpu:7` stands for the first GPU, where loaders built before `distrib_ctx` are."""

    def run(rank):
        learn, devices, moves = classifier(device="cpu:7", cbs=GatherMetrics()), set(), []
        other, to = learn.dls.valid.new(bs=3), learn.model.to

        def look(learn):
            devices.add(learn.dl.source.device if hasattr(learn.dl, "source") else learn.dl.device)

        def evaluate(learn):
            learn.model.module.to = lambda *args: moves.append(args) or to(*args)
            learn.model.to = learn.model.module.to
            learn.validate(dl=other)
            del learn.model.module.to

        with distributed(learn):
            learn.fit(1, cbs=On(before_batch=look, after_train=evaluate))
        return devices, moves, learn.dls.valid.device, other.device

    assert run_ranks(2, run) == [({torch.device("cpu")}, [], *[torch.device("cpu:7")] * 2)] * 2


class Targets(Trail):
    def accumulate(self, learn):
        self.total = 0.9 * self.total + float(learn.pred.sum() + learn.y.sum())


class LateReader(Trail):
    def accumulate(self, learn):
        self.total = 0.9 * self.total + float(learn.pred.sum() + (learn.x.sum() if learn.iter == 3 else 0))


@pytest.mark.slow
def test_replay_sends_inputs_only_to_a_metric_that_reads_them():
    def make(metric):
        torch.manual_seed(0)
        x, model = torch.randn(60, 20_000), nn.Linear(20_000, 2)
        return make_learner(x, torch.arange(60) % 2, model, nn.CrossEntropyLoss(), 40, 4, metrics=metric(), lr=0.0)

    def run(rank):
        results = []
        for metric in (Targets, LateReader):
            learn = make(metric).add_cb(GatherMetrics())
            learn.recorder.train_metrics = True
            with distributed(learn), mock.patch.object(comm, "exchange", wraps=comm.exchange) as exchange:
                learn.fit(1)
            sent = [sum(map(len, call.args[0])) for call in exchange.call_args_list]
            results.append((learn.final_record[-1], sum(size > 80_000 for size in sent)))
        return results

    want = [make(metric).validate()[1] for metric in (Targets, LateReader)]
    for rank, results in enumerate(run_ranks(2, run)):
        assert_same([value for value, _ in results], want)
        assert [n for _, n in results] == [0, 2 + (2, 1)[rank]]  # from the step that asked, in each phase


@pytest.mark.cuda
def test_the_readmes_lines_on_gpus_need_no_set_device():
    def make(device):
        return classifier(norm=True, device=device, metrics=[accuracy, StreamF1(), Trail()])

    def run(rank):
        peek = On(after_train=dist_evaluate)
        with make(f"{GPU}:0").add_cbs([GatherMetrics(), peek]).distrib_ctx() as learn:
            learn.fit(2)
            values = list(learn.final_record[1:])  # `get_preds` replaces the record
            rows = learn.get_preds()[0]
        return values, rows, {k: v.cpu() for k, v in learn.model.state_dict().items()}

    ranks, plain = run_ranks(2, run, backend="gpu"), make("cpu")
    plain.model.load_state_dict(ranks[0][2])
    for values, rows, _ in ranks:
        assert_same([*values, rows], [*plain.validate(), plain.get_preds()[0]], rtol=1e-2)


@pytest.mark.slow
def test_starting_again_leaves_a_callbacks_events_in_pairs():
    class Halving(Callback):
        def before_validate(self):
            next(self.model.parameters()).data /= 2
            self.rows = []

        def after_pred(self):
            if not self.training:
                self.rows += to_detach(self.pred).flatten().tolist()

        def after_validate(self):
            next(self.model.parameters()).data *= 2

    def outcome(cbs):
        cb = Halving()
        with distributed(passing_on(range(-20, 0), metrics=[mae, Trail()], lr=0.0, cbs=[cb, *cbs])) as learn:
            with caught_warnings() as said:
                learn.fit(1)
        return list(learn.final_record[1:]), cb.rows, weights(learn), sum("calls to_detach" in text for text in said)

    want = outcome([])
    for rank, got in enumerate(run_ranks(2, lambda rank: outcome([GatherMetrics()]))):
        assert_same(got, [*want[:3], rank == 0])


@pytest.mark.slow
def test_a_model_with_hidden_state_and_a_metric_that_needs_the_graph():
    class Running(nn.PReLU):
        def reset(self):
            self.total = 0

        def forward(self, x):
            self.total = self.total + x.sum().item()
            return super().forward(x) + self.total

    def stateful():
        learn = passing_on(range(20))
        learn.model = Running()
        return learn

    def saliency():
        def with_gradients(learn):
            torch.set_grad_enabled(True)
            learn.x.requires_grad_()

        metric = Reading(lambda learn: torch.autograd.grad(learn.pred.sum(), learn.x)[0].abs())
        return classifier(20, metrics=metric, cbs=On(before_batch=with_gradients))

    def run(rank):
        results = []
        for make in (stateful, saliency):
            with distributed(make().add_cb(GatherMetrics())) as learn:
                results.append(list(learn.validate()))
        return results

    for got in run_ranks(2, run):
        assert_same(got, [stateful().validate(), saliency().validate()])


@pytest.mark.slow
def test_what_need_not_be_slow_or_hang():
    class Bootstrap(Trail):
        @property
        def value(self):
            return self.total + random.random()

    def on_first_rank(learn):
        if torch.distributed.get_rank() == 0:
            with torch.no_grad():
                learn.model(torch.ones(2, 5))

    def run(rank):
        learn = classifier(norm=True, metrics=Bootstrap(), cbs=[GatherMetrics(), On(after_epoch=on_first_rank)])
        random.seed(rank)
        rows = []
        learn.add_cb(On(after_train=lambda learn: rows.append(len(learn.get_preds(ds_idx=0)[0]))))
        with distributed(learn), caught_warnings() as said:
            learn.fit(2)
        return whole(said), rows

    assert run_ranks(2, run, timeout=40) == [([], [16, 16])] * 2


class OpensLazily(Opaque):
    opened_by = None

    def __getitem__(self, i):
        self.opened_by = self.opened_by or os.getpid()
        assert self.opened_by == os.getpid(), "a worker has inherited an open file"
        return self._rows[i]


@pytest.mark.slow
def test_a_digest_opens_no_file_that_workers_would_share():
    def run(rank):
        rows = [(torch.ones(2) * i, i) for i in range(9)]
        loaders = [kind(OpensLazily(rows), batch_size=2, num_workers=1) for kind in (DataLoader, tud.DataLoader)]
        other = digest(tud.DataLoader(OpensLazily(rows[::-1]), num_workers=1))
        prints = [digest(loader) for loader in loaders]
        return are_alike(prints), are_alike([prints[0], other]), [len(list(loader)) for loader in loaders]

    assert run_ranks(1, run) == [(True, False, [5, 5])]


@pytest.mark.slow
def test_a_sampler_for_each_rank_and_splits_of_unequal_sizes():
    def run(rank):
        with distributed(passing_on(range(16), cbs=GatherMetrics())) as learn:
            loader = tud.DataLoader(learn.dls.valid.dataset, 2, sampler=range(8 * rank, 8 * rank + 8))
            assert learn.get_preds(dl=loader)[0].flatten().tolist() == list(loader.sampler)
        with distributed(classifier(n_train=16 + rank, cbs=GatherMetrics())) as learn:
            with pytest.raises(ValueError, match=r"different .* items.*seed"):
                learn.fit(1)

    run_ranks(2, run)
