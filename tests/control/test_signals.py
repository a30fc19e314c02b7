"""Signals during validation, and what they do to child processes."""

import multiprocessing
import os
import signal
import subprocess
import time

import pytest
from harness import distributed, run_ranks
from learners import On, Trail, classifier
from resumable import sigterm

from fastai_distmetrics.all import DistStop, GatherMetrics


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "gathering", "signalled"),
    [(1, None, [0]), (2, None, [1]), (2, {"split": False}, [1]), (3, {}, [1])],
)
def test_a_signal_ends_a_validation(size, gathering, signalled):
    def run(rank):
        outcomes = []
        for metrics in ([], [Trail()]):  # merged, and replayed at each step
            steps = []

            def step(learn, steps=steps):
                steps.extend([learn.iter] * (not learn.training))
                if len(steps) == 2 and rank in signalled:
                    sigterm(learn)

            cbs = [
                DistStop(exit=False),
                On(after_batch=step),
                *([] if gathering is None else [GatherMetrics(**gathering)]),
            ]
            with distributed(classifier(n_valid=61, bs=2, metrics=metrics, cbs=cbs)) as learn:
                learn.fit(2)
                outcomes.append((len(steps), learn.dist_stop.reason, len(learn.recorder.values)))
                assert learn.validate()[0] > 0  # they are still in step
        return outcomes

    for rank, outcomes in enumerate(run_ranks(size, run)):
        for steps, reason, rows in outcomes:
            assert (reason, rows) == ("SIGTERM was received", 0) and (steps <= 5 or rank not in signalled)


@pytest.mark.slow
def test_a_process_that_is_forked_during_a_fit_can_be_terminated():
    def run(rank):
        codes = []

        def start_and_end(learn):
            child = multiprocessing.Process(target=time.sleep, args=[30])
            child.start()
            time.sleep(0.1 * learn.iter)  # at once, and when it is running
            child.terminate()
            child.join()
            codes.append(child.exitcode)

        learn = classifier(n_train=8, cbs=[DistStop(every=1), On(after_step=start_and_end)])
        learn.fit(1)
        return codes, learn.dist_stop.reason

    assert run_ranks(1, run) == [([-signal.SIGTERM] * 2, None)]


@pytest.mark.slow
def test_other_children_stay_in_the_group_and_can_start_a_session():
    def run(rank):
        def start(learn):
            subprocess.run(["true"], preexec_fn=os.setsid, check=True)
            with multiprocessing.Pool(1) as pool:
                assert pool.apply(os.getpgrp) == os.getpgrp()

        learn = classifier(n_train=4, cbs=[DistStop(), On(after_step=start)])
        learn.fit(1)
        return learn.train_iter

    assert run_ranks(1, run) == [1]
