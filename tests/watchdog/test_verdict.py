"""The verdict on statuses that are written by hand."""

from fastai_distmetrics.watchdog.stacks import Place
from fastai_distmetrics.watchdog.verdict import Departure, Status, verdict_on


def waiting(rank, state="running", **fields):
    return Status(rank, state, run=2, idle=9, place=Place("the model", collective="barrier"), **fields)


def test_a_rank_that_is_between_two_calls():
    headline, advice = verdict_on([Status(0, "left", run=1), waiting(1)]).splitlines()[:2]
    assert headline == "Rank 0 has not started the fit. Rank 1 waits for it in barrier."
    assert "distrib_barrier()" in advice


def test_all_ranks_in_one_collective():
    headline, advice = verdict_on([waiting(0), waiting(1)]).splitlines()[:2]
    assert headline == "All 2 ranks have been in barrier, called from the model for 9 s."
    assert advice.startswith("No rank is seen to be missing")


def test_a_lost_connection_is_never_blamed_on_where_a_live_rank_is():
    cut_off, busy = waiting(0, "cut off"), Status(1, "running", run=2, place=Place("the loader"))
    assert verdict_on([cut_off, busy, Status(2)], has_raised=True) == ""
    gone_on = Status(2, "running", run=3, departures=[Departure(2, "at epoch 1")])
    text = verdict_on([cut_off, busy, gone_on], has_raised=True)
    assert text == "Rank 2 has left the fit at epoch 1. Rank 0 waited for it in barrier.\n\nRank 0:"
