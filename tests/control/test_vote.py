"""DistStop and the save clock share their exchanges."""

import time

import pytest
from harness import counted_collectives, distributed, run_ranks
from learners import On, classifier

from fastai_distmetrics.all import DistStop, LoopCallback
from fastai_distmetrics.control.vote import SaveClock, StepVote
from fastai_distmetrics.loop.hooks import outermost
from fastai_distmetrics.loop.run import current_run


class Clocked(LoopCallback):
    """Uses the clock as DistCheckpoint does, and notes the steps at which it would save."""

    order = 110
    shares = (StepVote,)

    def __init__(self, seconds):
        self.seconds, self.due = seconds, []

    def before_training(self):
        self.clock = SaveClock(self.seconds, self.ranks, current_run(self.learn).shared(StepVote))

    @outermost
    def around_step(self, work):
        work()
        if self.phase == "train" and self.clock.is_due():
            self.due.append(self.learn.train_iter)
            self.clock.restart()


def steps_with_an_exchange(*cbs):
    """Of 60 training steps, once for each exchange that follows the step."""
    steps = []
    with counted_collectives() as calls:

        def note(learn):
            if learn.training and learn.train_iter:
                steps.extend([learn.train_iter] * len(calls))

        watching = [On(-20, before_batch=note), On(200, after_batch=lambda learn: calls.clear())]
        with distributed(classifier(n_train=480, cbs=[*cbs, *watching])) as learn:
            learn.fit(1)
    return steps


@pytest.mark.slow
def test_the_clock_uses_the_votes_of_dist_stop():
    def run(rank):
        return steps_with_an_exchange(DistStop(), Clocked(600))

    assert run_ranks(2, run) == [[1, 10, 20, 30, 40, 50]] * 2


@pytest.mark.slow
def test_a_shared_vote_moves_neither_the_save_nor_the_stop():
    def run(rank):
        now = [1.0]
        time.monotonic = lambda: now[0]
        tick = On(after_step=lambda learn: now.append(now.pop() + 1 + 5 * rank))
        ask = On(after_batch=lambda learn: rank == 1 and learn.train_iter == 41 and learn.dist_stop.request())
        with distributed(classifier(n_train=480, cbs=[DistStop(), Clocked(22.5), tick, ask])) as learn:
            learn.fit(1)
        return learn.clocked.due, learn.train_iter

    assert run_ranks(2, run) == [([23, 46], 50)] * 2
