"""The run knows which call started it and which callbacks are under way."""

import fastai.callback.hook  # noqa: F401 (it adds `summary`)
from fastai.learner import Learner
from learners import On, classifier, weights

from fastai_distmetrics.all import GatherMetrics
from fastai_distmetrics.loop.hooks import callers_of
from fastai_distmetrics.loop.run import run_of


def test_the_call_that_started_the_run():
    calls = []
    learn = classifier(cbs=[GatherMetrics(), On(before_validate=lambda learn: calls.append(run_of(learn).call))])
    learn.fit(1)
    learn.validate()
    learn.get_preds()
    learn.summary()
    learn.lr_find(num_it=3, show_plot=False, suggest_funcs=())
    assert calls == ["fit", "validate", "get_preds", "get_preds", "lr_find"]


def test_the_callers_outermost_first():
    seen = set()
    inner = On(20, after_pred=lambda learn: seen.add(tuple(callers_of(learn))[::-1]))
    outer = On(20, before_fit=lambda learn: learn.get_preds(), after_epoch=lambda learn: learn.get_preds())
    classifier(cbs=[GatherMetrics(), inner, outer]).fit(1)
    last = (inner, "after_pred")
    assert seen == {(last,), ((outer, "before_fit"), last), ((outer, "after_epoch"), last)}


def test_a_subclass_that_fires_events_its_own_way_still_does_and_is_guarded():
    class Counting(Learner):
        def _call_one(self, event):
            fired.append(event)
            super()._call_one(event)

    fired, plain = [], classifier()
    plain.fit(2)
    learn = classifier(cbs=[GatherMetrics(), On(after_step=lambda learn: learn.validate())])
    learn.__class__ = Counting
    learn.fit(2)
    assert fired.count("after_step") == 8 and weights(learn).tolist() == weights(plain).tolist()
