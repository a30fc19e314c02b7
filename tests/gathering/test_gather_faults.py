"""Errors reach every rank, and leave the learner fit for use."""

import gc
import os
import time
import weakref
from unittest import mock

import pytest
import torch
from applications import seeded
from fastai.callback.training import ShortEpochCallback
from fastai.learner import load_learner
from fastai.metrics import F1Score, accuracy, error_rate
from harness import distributed, run_ranks
from learners import On, Trail, assert_same, caught_warnings, classifier, raising

from fastai_distmetrics.all import GatherMetrics, MergeableMetric, StreamRocAuc
from fastai_distmetrics.ranks import comm
from fastai_distmetrics.ranks.ranks import Ranks


@pytest.mark.slow
@pytest.mark.parametrize("train_metrics", [False, True])
def test_a_metric_that_raises_on_one_rank_raises_on_all(train_metrics):
    def run(rank):
        for kind in ("merged", "replayed", "local"):
            for method in ("reset", "accumulate", "value"):

                def check(now, method=method):
                    if rank == 1 and now == method:
                        raise ZeroDivisionError

                class Flaky(MergeableMetric):
                    states = {"n": (0, "sum")} if kind == "merged" else {}
                    stay_local = kind == "local"

                    def reset(self):
                        super().reset()
                        check("reset")

                    def accumulate(self, learn):
                        check("accumulate")

                    @property
                    def value(self):
                        return check("value")

                learn = classifier(metrics=[accuracy, Flaky()], cbs=GatherMetrics())
                learn.recorder.train_metrics = train_metrics
                with distributed(learn), pytest.raises(ZeroDivisionError, match="metric 'flaky' failed on rank 1"):
                    learn.fit(1)

    run_ranks(2, run)


@pytest.mark.slow
def test_ranks_that_differ_are_told_so():
    def run(rank):
        learn = classifier(metrics=[accuracy, error_rate][: rank + 1], cbs=GatherMetrics())
        with distributed(learn), pytest.raises(ValueError, match=r"differ in their metrics.*error_rate"):
            learn.validate()
        with distributed(classifier(22 + rank, cbs=GatherMetrics())) as learn:
            with pytest.raises(ValueError, match=r"different validation items .22 on rank 0, 23 on rank 1"):
                learn.fit(1)
        with pytest.raises(ValueError, match=r"what they are doing.*'a'.*'b'"):
            Ranks(rank, 2).gather("ab"[rank], None)

    run_ranks(2, run)


@pytest.mark.slow
def test_the_next_run_is_right_after_an_interruption():
    error = KeyboardInterrupt  # which is no `Exception`

    def make():
        return classifier(metrics=[accuracy, F1Score(average="macro"), Trail()])

    def run(rank):
        learn = make().add_cb(GatherMetrics())
        clean = set(vars(learn.recorder)), list(learn.dls.loaders), learn.model
        in_validation = On(after_pred=raising(error("x"), lambda learn: not learn.training and learn.iter == 3))
        with distributed(learn):
            with pytest.raises(error):
                learn.validate(cbs=in_validation)  # batch 3 is on one rank only
            for cb in (in_validation, On(after_batch=raising(error("x")))):
                with pytest.raises(error):
                    learn.fit(1, cbs=cb)
                assert (list(learn.dls.loaders), learn.model) == clean[1:]
                assert os.environ["WORLD_SIZE"] == "2"
                assert not {"_run", "one_batch", "_with_events", "to_detach"} & set(vars(learn))
                assert "metrics" not in vars(learn.recorder)
            learn.fit(1)
            return list(learn.final_record[1:]), list(learn.validate()), learn.model.state_dict()

    for in_fit, in_validate, state in run_ranks(2, run):
        plain = make()
        plain.model.load_state_dict(state)
        assert_same(in_fit, plain.validate())
        assert_same(in_validate, plain.validate())


@pytest.mark.slow
def test_a_cancelled_validation_is_cancelled_on_every_rank():
    def run(rank):
        with distributed(classifier(6, metrics=Trail(), cbs=[GatherMetrics(), ShortEpochCallback()])) as learn:
            learn.fit(2)  # only rank 1 gets as far as the batch that cancels
        return learn.recorder.cancel_valid, len(learn.recorder.values)

    assert run_ranks(3, run) == [(True, 2)] * 3


@pytest.mark.slow
def test_an_export_holds_no_gathered_data(tmp_path):
    def run(rank):
        learn = seeded("tabular").add_cb(GatherMetrics())
        learn.metrics, learn.path = [F1Score(), StreamRocAuc()], tmp_path
        with distributed(learn):
            learn.fit(1)
        learn.export()
        return sum(map(len, learn.metrics[0].preds))

    assert run_ranks(2, run) == [29, 29]
    assert (tmp_path / "export.pkl").stat().st_size < 100_000
    with pytest.warns(UserWarning, match="pickle"):
        loaded = load_learner(tmp_path / "export.pkl")
    assert loaded.metrics[0].preds == []
    assert len(loaded.get_preds(dl=loaded.dls.test_dl(seeded("tabular").dls.valid.items[["a", "b"]]))[0]) == 29


@pytest.mark.slow
def test_nothing_refers_to_a_batch_once_its_step_is_over():
    def run(rank):
        refs, checks = [], []

        class Watching(Trail):
            def accumulate(self, learn):
                refs.extend(map(weakref.ref, (learn.pred, learn.x, learn.y, learn.loss)))

        def check(learn):  # by now the learner has let go of the step before
            checks.append(len(refs))
            assert [ref() for ref in refs if ref() is not None] == []
            refs.extend(map(weakref.ref, (learn.pred, learn.x, learn.loss)))

        learn = classifier(metrics=[accuracy, Watching()], cbs=[GatherMetrics(), On(after_loss=check)])
        learn.recorder.train_metrics = True
        gc.disable()
        with distributed(learn), torch.enable_grad():
            learn.fit(2)
        return checks[-1]

    assert min(run_ranks(2, run)) > 50


@pytest.mark.slow
@pytest.mark.parametrize("how", ["in the last step", "from C++"])
def test_a_collective_in_a_step_is_an_error_and_not_a_hang(how):
    def reduce(learn):
        if how == "from C++":
            torch.distributed._broadcast_coalesced(torch.distributed.group.WORLD, [torch.ones(1)], 1024)
        elif learn.iter == learn.n_iter - 1:
            torch.distributed.all_reduce(torch.ones(1))

    def run(rank):
        reducing = On(after_batch=reduce)
        with distributed(classifier(12, cbs=[GatherMetrics(), reducing])) as learn:
            with pytest.raises(RuntimeError, match=r"made a collective.*split=False"):
                learn.validate()
            return learn.remove_cb(GatherMetrics).validate(cbs=GatherMetrics(split=False))

    for got in run_ranks(2, run):
        assert_same(got, classifier(12).validate())


@pytest.mark.slow
@pytest.mark.parametrize("in_metric", [False, True])
def test_a_collective_is_refused_when_a_rank_has_no_batch(in_metric):
    def run(rank):
        dist, one = torch.distributed, torch.ones(1)
        for collective in (
            lambda: dist.all_reduce(one),
            lambda: dist.all_gather([one.clone() for _ in range(3)], one),
            lambda: dist.all_gather_into_tensor(torch.empty(3), one),
            lambda: dist.all_gather_object([None] * 3, rank),
            lambda: dist.broadcast(one, 0),
            lambda: dist.reduce(one, 0),
            lambda: dist.barrier(),
        ):

            def reducing(*args, collective=collective):
                collective()
                return 0.0

            learn = classifier(8, metrics=[reducing] * in_metric, cbs=GatherMetrics(local="reducing"))
            assert len(learn.dls.valid) == 2
            with distributed(learn), pytest.raises(RuntimeError, match=r"made a collective.*split=False"):
                learn.validate(cbs=[] if in_metric else On(after_batch=reducing))
        with distributed(classifier(8, cbs=GatherMetrics())) as learn:
            return learn.validate()

    for got in run_ranks(3, run, timeout=30):
        assert_same(got, classifier(8).validate())


@pytest.mark.slow
def test_gloos_threads_are_not_left_to_free_the_last_buffers():
    """One that did so during the interpreter's shutdown, or in `destroy_process_group`, would abort or hang."""

    def run(rank):
        ranks, buffers, alive, stage = Ranks(rank, 2), [], [], comm._staged

        def staged(tensor):
            buffers.append(weakref.ref(tensor := stage(tensor)))
            return tensor

        with mock.patch.object(comm, "_staged", staged):
            for exchange in (
                lambda: ranks.gather("short", rank),
                lambda: ranks.from_first("long", lambda: bytes(10_000)),
                lambda: ranks.sum(torch.ones(3, dtype=torch.int64)),
            ):
                exchange()
                time.sleep(0.05)  # for the thread to let go
                alive.append(buffers[-1]() is not None)
        return alive, buffers[0]() is None

    assert run_ranks(2, run) == [([True] * 3, True)] * 2


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["a reset method", "another order"])
def test_a_validation_that_is_not_sharded_starts_one_pass_over_its_loader(cause):
    def calls(rank, cbs):
        learn, seen = classifier(cbs=cbs), []
        if cause == "another order" and rank:
            learn.dls.valid.dataset.reverse()
        if cause == "a reset method":
            learn.model.reset = list
        for hook in ("randomize", "before_iter", "after_iter"):
            setattr(learn.dls.valid, hook, lambda hook=hook: seen.append(hook))
        with distributed(learn), caught_warnings() as said:
            values = learn.validate()
        return seen, list(values), len(said)

    once, values, _ = calls(0, [])
    for rank, got in enumerate(run_ranks(2, lambda rank: calls(rank, [GatherMetrics()]))):
        assert got == (once, pytest.approx(values), rank == 0)


@pytest.mark.slow
def test_a_reason_that_one_rank_finds_reaches_rank_0_word_for_word():
    class Piped(On):
        def __repr__(self):
            return "a|b NotDealable: c"

    def run(rank):
        collecting = Piped(after_batch=lambda learn: learn.iter == 1 and learn.to_detach(learn.y))
        with distributed(classifier(cbs=[GatherMetrics(), collecting])) as learn, caught_warnings() as said:
            learn.fit(1)
        return said

    (said,), _ = run_ranks(2, run)
    assert "because a|b NotDealable: c.after_batch calls to_detach" in said
    assert said.endswith("To share the work again, collect the batches in a Metric class instead.")
