"""The verdict on statuses that are written by hand."""

from fastai_distmetrics.watchdog.stacks import Place
from fastai_distmetrics.watchdog.status import Departure, RankState, Status
from fastai_distmetrics.watchdog.verdict import verdict_on, verdict_on_lost_rank


def waiting(rank, state=RankState.RUNNING, **fields):
    return Status(rank, state, run=2, idle=9, place=Place("the model", collective="barrier"), **fields)


def test_a_rank_that_is_between_two_calls():
    headline, advice = verdict_on([Status(0, RankState.LEFT, run=1), waiting(1)]).splitlines()[:2]
    assert headline == "Rank 0 has not started the fit. Rank 1 waits for it in barrier."
    assert "distrib_barrier()" in advice


def test_all_ranks_in_one_collective():
    headline, advice = verdict_on([waiting(0), waiting(1)]).splitlines()[:2]
    assert headline == "All 2 ranks have been in barrier, called from the model for 9 s."
    assert advice.startswith("No rank is seen to be missing")


def test_a_lost_connection_is_never_blamed_on_where_a_live_rank_is():
    cut_off, busy = waiting(0, RankState.CUT_OFF), Status(1, RankState.RUNNING, run=2, place=Place("the loader"))
    assert verdict_on_lost_rank([cut_off, busy, Status(2)], None, True) == ""
    gone_on = Status(2, RankState.RUNNING, run=3, departures={2: Departure("at epoch 1")})
    text = verdict_on_lost_rank([cut_off, busy, gone_on], None, True)
    assert text == "Rank 2 has left the fit at epoch 1. Rank 0 waited for it in barrier.\n\nRank 0:"
