"""fastai's own callbacks, with one line of ours, on real ranks against one plain process."""

import re
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
from fastai.callback.progress import CSVLogger
from fastai.callback.tracker import EarlyStoppingCallback, ReduceLROnPlateau, SaveModelCallback, TerminateOnNaNCallback
from fastai.callback.training import ShortEpochCallback
from fastai.data.core import TfmdDL
from fastai.learner import Metric, ValueMetric, load_learner
from fastai.metrics import accuracy
from fastai.torch_core import rank_distrib
from harness import counted_collectives, distributed, run_ranks
from learners import On, assert_same, caught_warnings, classifier, raising, table, weights

from fastai_distmetrics import all as dm


class Margin(Metric):
    """fastai never combines such a class over the ranks."""

    def reset(self):
        self.rows = []

    def accumulate(self, learn):
        self.rows += learn.pred.softmax(1).gather(1, learn.y[:, None]).flatten().tolist()

    @property
    def value(self):
        return sum(self.rows) / len(self.rows)


def one_batch_an_epoch(size, path=".", **kwargs):
    """All ranks together then take the very steps of one process."""
    learn = classifier(n_train=24, path=path, **kwargs)
    learn.dls.loaders[0] = TfmdDL(learn.dls.train.dataset, bs=24 // size, num_workers=0)
    return learn


def stock_script(size, path, add_ours):
    def below(learn):  # it peaks early, so that the trackers have something to decide
        return -abs(learn.metrics[1].value - 0.45)

    path.mkdir(parents=True)
    learn = one_batch_an_epoch(size, path, metrics=[accuracy, Margin()])
    learn.metrics = [*learn.metrics, ValueMetric(lambda: below(learn), "score")]
    add_ours(learn)
    trackers = [
        EarlyStoppingCallback("score", patience=4),
        SaveModelCallback("score"),
        ReduceLROnPlateau("score", factor=2),
    ]
    learn.add_cbs([*trackers, CSVLogger(), TerminateOnNaNCallback()])
    with distributed(learn):
        suggested = learn.lr_find(num_it=30, show_plot=False).valley
        sweep = [float(loss) for loss in learn.recorder.losses]
        learn.fit(40, 0.3)
    rows = [[row[name] for name in ("train_loss", "valid_loss", "accuracy", "margin")] for row in table(learn)]
    return [suggested, sweep, rows, learn.opt.hypers[0]["lr"], weights(learn)]


ONE_LINE = {
    "GatherMetrics": lambda learn: learn.add_cb(dm.GatherMetrics()),
    "a metric": lambda learn: setattr(learn, "metrics", [*learn.metrics, dm.StreamF1()]),
    "a profiler": lambda learn: learn.add_cb(dm.EpochTimer()),
    "a cache": lambda learn: learn.add_cb(dm.CacheValidation()),
    "a logger on rank 0 alone": lambda learn: rank_distrib() or learn.add_cb(dm.LogRows(len)),
}


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3])
def test_it_gives_the_numbers_and_decisions_of_one_process(size, tmp_path):
    def run(rank):
        # Each rank has a folder of its own, as on nodes with no shared disk.
        return [stock_script(size, tmp_path / f"{i}/{rank}", add) for i, add in enumerate(lines)]

    lines = list(ONE_LINE.values())[size % 2 :: 2]
    want = stock_script(1, tmp_path / "plain", id)
    assert 5 < len(want[2]) < 40 and want[3] < 0.3  # it has stopped early, and reduced the rate
    for results in run_ranks(size, run):
        for got in results:
            assert_same(got, want, rtol=2e-3)
    for i in range(len(lines)):
        assert_same([pd.read_csv(tmp_path / f"{i}/0/history.csv").margin], [[row[3] for row in want[2]]], rtol=1e-4)


@pytest.mark.slow
def test_csv_logger_has_one_writer_for_each_file(tmp_path):
    def run(rank):
        cbs = [dm.GatherMetrics(), CSVLogger(append=True), CSVLogger(f"rank{rank}.csv")]
        with distributed(classifier(path=tmp_path, cbs=cbs)) as learn:
            learn.fit(3)

    run_ranks(2, run)
    for name in ("history", "rank0", "rank1"):
        assert list(pd.read_csv(tmp_path / f"{name}.csv").epoch) == [0, 1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("training", [True, False])
def test_a_nan_on_one_rank_stops_all(training):
    def run(rank):
        def spoil(learn):
            if rank == 1 and learn.epoch == 1 and learn.training == training:
                learn.loss = learn.loss * torch.nan

        with distributed(classifier(cbs=[dm.GatherMetrics(), TerminateOnNaNCallback(), On(after_loss=spoil)])) as learn:
            learn.fit(3)
        return learn.epoch, len(learn.recorder.values)

    assert run_ranks(3, run, timeout=30) == [(1, 1)] * 3


@pytest.mark.slow
def test_trackers_decide_alike_on_a_value_that_differs_between_the_ranks():
    def run(rank):
        learn = classifier(cbs=[dm.GatherMetrics(), EarlyStoppingCallback("score")])
        learn.metrics = ValueMetric(lambda: learn.epoch * rank, "score")
        with distributed(learn):
            learn.fit(5)
        return learn.epoch

    assert run_ranks(2, run, timeout=30) == [1, 1]


@pytest.mark.slow
def test_lr_find_before_distrib_ctx_and_after_an_exception(tmp_path):
    def sweep():
        learn = classifier(path=tmp_path)
        before = weights(learn).tolist()
        return learn.lr_find(num_it=20, show_plot=False).valley, weights(learn).tolist() == before

    def run(rank):
        failing = On(after_step=raising(OSError("x"), lambda learn: learn.train_iter == 5))
        with distributed(classifier(path=tmp_path, cbs=[dm.GatherMetrics(), failing])) as learn:
            with pytest.raises(OSError, match="x"):
                learn.lr_find(start_lr=0.1, show_plot=False)
        assert weights(learn).tolist() == weights(classifier()).tolist()
        return sweep()

    assert run_ranks(2, run, timeout=30) == [sweep()] * 2
    assert not list((tmp_path / "models").iterdir())


@pytest.mark.slow
def test_a_callback_that_decides_for_all_is_refused_on_one_rank_alone():
    def run(rank):
        for kind in (
            SaveModelCallback,
            EarlyStoppingCallback,
            ReduceLROnPlateau,
            TerminateOnNaNCallback,
            ShortEpochCallback,
        ):
            steps = []
            with distributed(classifier(cbs=[dm.GatherMetrics(), On(before_batch=steps.append)])) as learn:
                with pytest.raises(ValueError, match=f"Rank 0 has {kind.__name__}, and rank 1 has not"):
                    learn.fit(1, cbs=[kind()] * (rank == 0))
            assert not steps
        with distributed(classifier(cbs=dm.GatherMetrics())) as learn:  # these do not wait for the others
            learn.fit(2, cbs=[SaveModelCallback(every_epoch=True), CSVLogger()] * (rank == 0))
        return sorted(path.name for path in Path("models").glob("*.pth")) if rank == 0 else None

    assert run_ranks(2, run, timeout=30)[0] == ["model_0.pth", "model_1.pth"]


@pytest.mark.slow
def test_gathering_lasts_until_distrib_ctx_ends_and_a_plain_learner_stays_fastais():
    def run(rank):
        learn = classifier(metrics=Margin(), lr=0.0)
        with distributed(learn):
            plain = learn.validate()[1]
            learn.fit(1, cbs=dm.GatherMetrics(split=False))
            steps = []
            gathered = learn.validate(cbs=On(after_batch=steps.append))[1]
        with distributed(learn):
            return plain, gathered, len(steps), learn.validate()[1]

    whole = classifier(metrics=Margin())
    items = whole.dls.valid.dataset
    halves = [whole.validate(dl=TfmdDL(part, bs=4, num_workers=0))[1] for part in (items[:12], [*items[12:], items[0]])]
    for half, got in zip(halves, run_ranks(2, run), strict=True):
        assert_same(got, [half, whole.validate()[1], 6, half])


@pytest.mark.slow
def test_one_rank_turns_gathering_on_for_an_evaluation_at_no_cost_where_all_have_it():
    def run(rank):
        results = []
        for cbs in ([dm.GatherMetrics()], [dm.GatherMetrics()] * (rank == 1)):
            with distributed(classifier(metrics=accuracy)) as learn, counted_collectives() as calls:
                results.append([*learn.validate(cbs=cbs), calls.count("all_gather"), learn.get_preds(cbs=cbs)[0]])
        return results

    plain = classifier(metrics=accuracy)
    for results in run_ranks(3, run):
        assert_same(results[0], [*plain.validate(), 4, plain.get_preds()[0]])
        assert_same(results[1], [*plain.validate(), 5, plain.get_preds()[0]])


@pytest.mark.slow
def test_an_evaluation_of_the_users_own():
    def run(rank):
        with distributed(classifier(metrics=[Margin(), dm.StreamF1()])) as learn:
            whole = learn.dls.valid
            with learn.validation_context():
                learn._do_epoch_validate()
            values = learn.final_record
            with learn:
                return [*values, learn.get_preds(dl=whole, inner=True)[0]]

    want = run(0)
    for got in run_ranks(2, run):
        assert_same(got, want)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:load_learner")
def test_ranks_that_each_train_a_fold_each_write_their_files(tmp_path):
    def fold(number, folder):
        learn = classifier(seed=number, path=folder, metrics=accuracy)
        learn.dls.new_empty = lambda: learn.dls.__class__(path=folder)  # its datasets are plain lists
        learn.add_cbs([dm.NamedRun(fold=number), dm.HistoryLogger(), dm.DistSaveModel(), dm.DistCheckpoint()])
        learn.add_cbs([SaveModelCallback(fname="best"), CSVLogger("log.csv", append=True)])
        with caught_warnings() as said:
            learn.fit(2 + number)
            learn.save("last")
            learn.export()
        assert not said
        return weights(learn).tolist()

    def files(folder):
        return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())

    want = [fold(number, tmp_path / "one") for number in range(2)]
    assert run_ranks(2, lambda rank: fold(rank, tmp_path / "two"), timeout=40) == want
    assert files(tmp_path / "two") == files(tmp_path / "one")
    assert weights(load_learner(tmp_path / "two/runs/fold=1/export.pkl")).tolist() == want[1]
    assert sorted(dm.read_runs(tmp_path / "two/runs").epochs) == [2, 3]


@pytest.mark.slow
def test_the_readmes_first_example(tmp_path):
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    code = re.search(r"``` ?python\n(.*?)```", readme, re.DOTALL)[1]

    def run(size, rank):
        learn = one_batch_an_epoch(size)
        learn.dls.train.dataset = type("Items", (list,), {"loss_func": learn.loss_func})(learn.dls.train.dataset)
        learn.dls.path = tmp_path / f"{size}-{rank}"
        learn.dls.path.mkdir()
        names = {"dls": learn.dls, "model": learn.model, "my_own_metric": Margin()}
        exec(code, names)
        return [[list(row) for row in names["learn"].recorder.values], weights(names["learn"])]

    (want,) = run_ranks(1, partial(run, 1))
    for got in run_ranks(2, partial(run, 2)):
        assert_same(got, want, rtol=1e-2)
