"""A callback that only some ranks have works, or is named at once."""

import pytest
from fastai.callback.core import FetchPredsCallback
from harness import distributed, run_ranks
from learners import On, classifier, weights

from fastai_distmetrics import all as dm
from fastai_distmetrics.all import LoopCallback
from fastai_distmetrics.ranks.one_process import on_its_own
from fastai_distmetrics.ranks.ranks import ranks_of


@pytest.mark.slow
@pytest.mark.parametrize("beside", [[], ["GatherMetrics", "DistEarlyStopping"]])
def test_one_that_all_must_have_is_named_on_every_rank_before_the_first_step(beside):
    def run(rank):
        for name, where in (("HistoryLogger", 0), ("DistSaveModel", 0), ("PeakMem", 1), ("DistStop", 0)):
            steps = []
            cbs = [getattr(dm, kind)() for kind in beside + [name] * (rank == where)]
            with distributed(classifier(cbs=[*cbs, On(before_batch=steps.append)])) as learn:
                with pytest.raises(ValueError, match=f"Rank {where} has {name}, and rank {1 - where} has not"):
                    learn.fit(1)
            assert not steps

    run_ranks(2, run, timeout=40)


@pytest.mark.slow
def test_any_other_works_and_evaluates_on_its_own():
    def run(rank):
        fitted = []
        for extra in ([], [LoopCallback(), FetchPredsCallback()] * (rank == 0)):
            with distributed(classifier(norm=True, cbs=[dm.GatherMetrics(), *extra])) as learn:
                learn.fit(2)
            fitted.append(weights(learn).tolist())
        assert fitted[0] == fitted[1]
        return rank or (
            learn.fetch_preds.preds[0].tolist(),
            learn.remove_cb(FetchPredsCallback).get_preds()[0].tolist(),
        )

    fetched, alone = run_ranks(2, run)[0]
    assert fetched == alone


@pytest.mark.slow
def test_on_its_own_a_rank_sees_one_process():
    def run(rank):
        def look(learn):
            before = list(learn.cbs), learn.model, learn.dls.train, learn.dl
            with on_its_own(learn):
                seen.append((ranks_of(learn).size, type(learn.model).__name__, len(learn.dls.train), len(learn.dl)))
            assert (list(learn.cbs), learn.model, learn.dls.train, learn.dl) == before

        seen = []
        with distributed(classifier(cbs=On(after_train=look))) as learn:
            learn.fit(1)
        return seen

    assert run_ranks(2, run) == [[(1, "Sequential", 4, 4)]] * 2


@pytest.mark.slow
def test_a_second_callback_of_one_class_on_one_rank_evaluates_on_its_own():
    def run(rank):
        seen = []
        peek = On(before_epoch=lambda learn: seen.append(len(learn.get_preds()[0])))
        with distributed(classifier(cbs=[dm.DistStop(), On(), *[peek] * (rank == 0)])) as learn:
            learn.fit(2)
        return seen, weights(learn).tolist()

    (seen, first), (_, second) = run_ranks(2, run, timeout=30)
    assert seen == [23, 23] and first == second
