"""Ranks that pass other hyperparameters to a fit are told so before the first step."""

from functools import partial

import pytest
import torch
from fastai.callback.training import GradientClip
from fastai.optimizer import Adam, OptimWrapper
from harness import distributed, run_ranks
from learners import classifier, weights

from fastai_distmetrics import all as dm

FITS = {  # what the message says, and a fit that depends on the rank
    "lr is 0.01 on rank 0, 0.02 on rank 1": lambda learn, rank: learn.fit(1, [0.01, 0.02][rank]),
    "GradientClip's max_norm is 1 on rank 0, 2 on": lambda learn, rank: learn.fit(1, cbs=GradientClip(1 + rank)),
    "wd is 0 on rank 0, 0.1 on rank 1": lambda learn, rank: learn.fit(1, wd=[0, 0.1][rank]),
    "the number of epochs is 1 on rank 0, 2 on rank 1": lambda learn, rank: learn.fit(1 + rank),
    "reaches 0.01 after 25% on rank 0, .* reaches 0.03 after 25% on rank 1": lambda learn, rank: learn.fit_one_cycle(
        1, [0.01, 0.03][rank]
    ),
    "after 25% on rank 0, .* after 50% on rank 1": lambda learn, rank: learn.fit_one_cycle(1, pct_start=(1 + rank) / 4),
    "mom is .* 0.8 after .* 0.7 after": lambda learn, rank: learn.fit_one_cycle(1, moms=(0.9, 0.8 - rank / 10, 0.9)),
}


@pytest.mark.slow
def test_each_difference_is_named_on_all_ranks_and_nothing_is_trained():
    def run(rank):
        deciders = [dm.GatherMetrics, dm.DistEarlyStopping, dm.DistStop, dm.DistCheckpoint, dm.DistTerminateOnNaN]
        for (said, fit), decider in zip(FITS.items(), deciders * 2, strict=False):
            learn = classifier(cbs=decider(), opt_func=Adam)
            before = weights(learn).tolist()
            with distributed(learn):
                with pytest.raises(ValueError, match=f"different settings for this fit.*{said}"):
                    fit(learn, rank)
                assert weights(learn).tolist() == before
                fit(learn, 0)  # the ranks are still in step
            assert learn.train_iter == 2

    run_ranks(2, run)


@pytest.mark.slow
def test_a_torch_optimisers_settings_and_a_difference_in_the_last_digit():
    def run(rank):
        adam = partial(OptimWrapper, opt=torch.optim.Adam, betas=(0.9, [0.99, 0.999][rank]))
        with distributed(classifier(cbs=dm.GatherMetrics(), opt_func=adam)) as learn:
            with pytest.raises(ValueError, match=r"0\.99 on rank 0, 0\.999 on rank 1"):
                learn.fit(1)
        with distributed(classifier(cbs=dm.GatherMetrics())) as learn:
            with pytest.raises(ValueError, match=r"\[0\.3\] on rank 0, \[0\.30000000000000004\] on rank 1"):
                learn.fit(1, [0.3, 0.1 + 0.2][rank])

    run_ranks(2, run)
