"""What users' callbacks and models meet in a validation in the middle of an epoch."""

import pytest
from fastai.callback.core import Callback
from harness import distributed, run_ranks
from learners import On, caught_warnings, classifier, weights

from fastai_distmetrics.all import GatherMetrics, ValidateEvery, dist_evaluate

GLOBAL = {"scale": 1}


class Doubling(Callback):
    """Doubles the inputs in training, by a switch that `holder` has."""

    def __init__(self, holder):
        self.holder = holder

    def before_train(self):
        self.holder(self)["scale"] = 2

    def before_validate(self):
        self.holder(self)["scale"] = 1

    def before_batch(self):
        self.learn.xb = (self.x * self.holder(self)["scale"],)


HOLDERS = {
    "itself": vars,
    "a dict of its own": lambda cb: vars(cb).setdefault("options", {}),
    "the learner": lambda cb: vars(cb.learn),
    "a global": lambda cb: GLOBAL,
}


def trained(*cbs):
    learn = classifier(cbs=cbs)
    with caught_warnings() as said:
        learn.fit(2)
    return weights(learn).tolist(), said


@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
def test_a_switch_that_waits_for_before_train_gets_a_warning_whose_cure_works(holder):
    class Cured(Doubling):
        after_validate = Doubling.before_train

    plain, _ = trained(Doubling(holder))
    for evaluating in (ValidateEvery(2), On(after_step=dist_evaluate)):
        changed, (said,) = trained(Doubling(holder), evaluating)
        assert changed != plain and said.startswith("Doubling has before_validate") and "after_validate" in said
    assert trained(Cured(holder), ValidateEvery(2)) == (plain, [])


def test_an_after_validate_that_leaves_the_switch_and_a_switch_that_waits_for_before_epoch():
    class Logging(Doubling):
        def after_validate(self):
            pass

    assert "It has left options changed" in trained(Logging(HOLDERS["a dict of its own"]), ValidateEvery(2))[1][0]
    assert "no before_epoch follows" in trained(On(before_epoch=id, before_validate=id), ValidateEvery(2))[1][0]


@pytest.mark.parametrize("size", [1, 2])
def test_a_bare_assert_in_the_model_arrives_as_itself(size):
    def check(model, inputs):
        assert_false = AssertionError()  # pytest would give a real `assert` a message
        if not model.training:
            raise assert_false

    def run(rank):
        for evaluating in (ValidateEvery(1), On(after_step=dist_evaluate)):
            learn = classifier(cbs=[GatherMetrics(), evaluating])
            learn.model.register_forward_pre_hook(check)
            with distributed(learn), pytest.raises(AssertionError) as caught:
                learn.fit(1)
            assert caught.traceback[-1].name == "check" and not isinstance(caught.value.__context__, IndexError)

    run_ranks(size, run)


def test_a_users_own_index_error_stays_one():
    def index(learn):
        try:
            raise KeyError
        except KeyError:
            return learn.xb[5]

    with pytest.raises(IndexError, match="tuple index out of range"):
        classifier(cbs=[GatherMetrics(), On(after_step=index)]).fit(1)
