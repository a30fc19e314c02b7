"""One of several real ranks is slowed, in each place where the others then wait somewhere else."""

import time

import pytest
import torch
import torch.distributed as dist
from harness import distributed, run_ranks
from learners import On, caught_warnings, classifier, weights

from fastai_distmetrics.all import DistStop, EpochTimer, GatherMetrics
from fastai_distmetrics.profiling.stragglers import slow_rank


@pytest.mark.slow
@pytest.mark.parametrize(
    ("where", "culprit", "cause"),
    [("loader", 0, "loader"), ("backward", 1, "own computing"), ("after_step", 1, "own computing"), ("all", None, "")],
)
def test_the_slow_rank_and_its_cause_are_named_once(where, culprit, cause):
    def run(rank):
        def pause(result=None):
            time.sleep(0.1 * (rank == culprit or where == "all"))
            return result

        learn = classifier(4, n_train=40, norm=True, cbs=[GatherMetrics(), DistStop(), EpochTimer()])
        if where == "loader":
            learn.dls.train.after_batch = pause
        elif where == "backward":
            learn.model[0].weight.register_hook(pause)
        else:
            learn.add_cb(On(after_step=lambda learn: pause()))
            learn.add_cb(On(after_step=lambda learn: dist.all_reduce(torch.ones(1))))
        with caught_warnings() as said, distributed(learn):
            learn.fit(2)
        return [text for text in said if "slower" in text]

    said, none = run_ranks(2, run)
    assert len(said) == (culprit is not None) and not none
    assert all(text.startswith(f"Rank {culprit} is") and f"is its {cause}:" in text for text in said)


@pytest.mark.slow
def test_measuring_changes_no_weight_and_leaves_torch_as_it_was():
    def run(rank):
        before, found = dict(vars(dist.ProcessGroup)) | dict(vars(dist.Work)), []
        for cbs in ([], EpochTimer()):
            with distributed(classifier(n_train=40, norm=True, cbs=cbs)) as learn:
                learn.fit(1)
            found.append(weights(learn).tolist())
        return found[0] == found[1] and before == dict(vars(dist.ProcessGroup)) | dict(vars(dist.Work))

    assert run_ranks(2, run) == [True, True]


@pytest.mark.parametrize(
    ("seconds", "named"), [([0.2] * 4, True), ([0.1, 9, 9, 9], False), ([0.14] * 4, False), ([0.2] * 4, "short")]
)
def test_only_a_steady_large_and_costly_gap_counts(seconds, named):
    usual = [(8, 0.0, 0.1)] * 4
    said = slow_rank([usual, usual, [(8, 0.0, s) for s in seconds]], least_s=9 if named == "short" else 0.5)
    assert (said is not None) == (named is True)
