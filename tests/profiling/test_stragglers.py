"""One of two real ranks is slowed. Only a slow loader is named, and never the rank that waits for the other."""

import time

import pytest
from harness import distributed, run_ranks
from learners import On, caught_warnings, classifier

from fastai_distmetrics.all import DistStop, EpochTimer


@pytest.mark.slow
def test_the_rank_with_the_slow_loader_is_named_once():
    def said(rank, where, culprits, seconds):
        def pause(result=None):
            time.sleep(seconds * (rank in culprits))
            return result

        learn = classifier(4, n_train=40, norm=True, cbs=[DistStop(), EpochTimer(hint_after_s=0.2)])
        if where == "loader":
            learn.dls.train.after_batch = pause
        else:
            learn.add_cb(On(**{where: pause}))
        with caught_warnings() as texts, distributed(learn):
            learn.fit(2)
        return [text[:6] for text in texts if "training batches" in text]

    cases = [("loader", [1], 0.1), ("loader", [0, 1], 0.1), ("after_step", [0], 0.1), ("before_train", [0], 0.5)]
    first, second = run_ranks(2, lambda rank: [said(rank, *case) for case in cases])
    assert first == [["Rank 1"], [], [], []] and not any(second)
