"""What users' callbacks and models meet in a validation in the middle of an epoch."""

from functools import partial
from itertools import product

import pytest
from fastai.callback.core import Callback
from fastai.learner import Learner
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
    "the loss": lambda cb: vars(cb.loss_func.func),
    "a global": lambda cb: GLOBAL,
}


def trained(*cbs):
    learn = classifier(cbs=[GatherMetrics(), *cbs])
    with caught_warnings() as said:
        learn.fit(2)
    return weights(learn).tolist(), said


@pytest.mark.slow
@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
def test_a_switch_that_waits_for_before_train_is_put_back(holder):
    class Cured(Doubling):
        after_validate = Doubling.before_train

    class ByEpoch(Callback):
        __init__, before_epoch = Doubling.__init__, Doubling.before_train
        before_validate, before_batch = Doubling.before_validate, Doubling.before_batch

    plain = trained(Doubling(holder))
    assert plain != trained()
    kinds = Doubling, Cured, ByEpoch
    ways = partial(ValidateEvery, 2), partial(On, after_step=dist_evaluate), partial(On, after_step=Learner.get_preds)
    for kind, way in product(kinds, ways) if holder is vars else zip(kinds, ways, strict=True):
        assert trained(kind(holder), way()) == plain, (kind, way)


class Averaging(Callback):
    """Validates an average of the weights, and swaps the real ones back at the epoch's end."""

    def __init__(self, swap):
        self.swap = swap

    def before_fit(self):
        self.other = [p.detach().clone() for p in self.model.parameters()]

    def after_step(self):
        for average, p in zip(self.other, self.model.parameters(), strict=True):
            average.lerp_(p.detach(), 0.1)

    def before_validate(self):
        for i, p in enumerate(self.model.parameters()):
            self.other[i] = self.swap(p, self.other[i])

    after_epoch = before_validate


def by_copy(p, other):
    old = p.detach().clone()
    p.data.copy_(other)
    return old


def by_data(p, other):
    p.data, other.data = other.data, p.data
    return other


@pytest.mark.slow
@pytest.mark.parametrize(("swap", "size"), [(by_copy, 1), (by_data, 2)])
def test_weights_that_are_swapped_in_until_after_epoch_are_swapped_out(swap, size):
    def run(rank):
        fitted = []
        for extra in ([], [ValidateEvery(1)]):
            with distributed(classifier(cbs=[GatherMetrics(), Averaging(swap), *extra])) as learn:
                learn.fit(2)
            fitted.append((weights(learn).tolist(), learn.final_record[1]))
        return fitted

    for plain, validated in run_ranks(size, run):
        assert validated == plain


def test_what_a_callback_counts_or_collects_is_no_switch():
    class Counting(Callback):
        passes, started = 0, []

        def before_epoch(self):
            pass

        def before_validate(self):
            self.passes += 1
            self.started.append(self.train_iter)
            self.sizes = []

        def after_batch(self):
            if not self.training:
                self.sizes.append(len(self.y))

    def peek(learn):
        dist_evaluate(learn)
        seen.append(sum(cb.sizes))

    cb, seen = Counting(), []
    trained(cb, On(after_step=peek))
    assert cb.passes == len(cb.started) == 10 and seen == [23] * 8


@pytest.mark.slow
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
