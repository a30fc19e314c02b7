"""A hang is planted on real ranks, and the verdict names it."""

import inspect
import os
import re
import signal
import threading
import time
from contextlib import nullcontext
from pathlib import Path

import cloudpickle
import pytest
import torch
import torch.distributed as dist
from fastai.callback import core
from fastai.callback.core import Callback
from gpus import GPU
from hanging import BY_EXCEPTION, BY_WATCHDOG, run_until_exit
from harness import counted_collectives, distributed, run_ranks
from learners import On, classifier, raising, weights

from fastai_distmetrics.all import (
    DistWatchdog,
    GatherMetrics,
    LoopCallback,
    RankZero,
    ValidateEvery,
    ValidateOn,
)
from fastai_distmetrics.watchdog.stacks import Place
from fastai_distmetrics.watchdog.verdict import Status, verdict_on

TIMEOUT = 1


def watchdog(abort=True):
    return DistWatchdog(TIMEOUT, abort)


def warm(learn):
    """A first fit without the watchdog, so that a busy machine's slow start is no hang."""
    with distributed(learn):
        learn.fit(1)
    return learn


def hang(*args):
    time.sleep(1000)


HANG = f"test_watchdog.py:{inspect.getsourcelines(hang)[1] + 1}"


def uploading(stuck):
    class Upload(Callback):
        def after_batch(self):
            if self.training and (self.epoch, self.iter) == (1, 1):
                stuck()

    return Upload()


def fitting(cbs, then=None, **kwargs):
    """What each rank runs: a fit with `cbs(rank, learn)`, and `then(learn)` inside the same `distrib_ctx`."""

    def run(rank):
        learn = warm(classifier(n_train=36, **kwargs))
        with distributed(learn):
            learn.fit(3, cbs=cbs(rank, learn))
            if then:
                then(learn)

    return run


@pytest.mark.slow
def test_a_rank_in_the_users_callback():
    outcome = run_until_exit(3, fitting(lambda rank, learn: [watchdog(), *[uploading(hang)] * (rank == 2)]))
    assert re.fullmatch(
        rf"Rank 2 has been in Upload.after_batch \({HANG}\) for \d+ s, at epoch 1, step 1. "
        "Ranks 0 and 1 wait for it in all_gather.",
        outcome.headline,
    )
    assert re.findall("^Ranks? [^.\n]*:$", outcome.verdicts[0], re.MULTILINE) == [
        "Rank 2, at epoch 1, step 1:",
        "Ranks 0 and 1, at epoch 1, step 1:",
    ]
    assert outcome.codes == [BY_WATCHDOG] * 3


@pytest.mark.slow
@pytest.mark.parametrize(("part", "call"), [("loader", "get_preds"), ("metric", "validate")])
def test_the_stores_host_in_a_loader_or_a_metric_outside_a_fit(part, call):
    def run(rank):
        def score(pred, y):
            return hang() if rank == 0 else 0.0

        learn = warm(classifier(cbs=GatherMetrics())).add_cb(watchdog())
        if part == "metric":
            learn.metrics = score
        elif rank == 0:
            learn.dls.valid.after_item = lambda item: hang() if learn.dist_watchdog.now.kind == "validate" else item
        with distributed(learn):
            getattr(learn, call)()

    outcome = run_until_exit(2, run, rank_0_hosts=True)
    assert re.match(rf"Rank 0 has been in the {part}( 'score')? \({HANG}\) for \d+ s, in {call}, ", outcome.headline)
    assert re.search(r"Rank 1 waits for it in all_gather \(\w+ the metrics\)\.$", outcome.headline)
    assert outcome.codes == [BY_WATCHDOG] * 2


@pytest.mark.slow
def test_an_extra_validation_is_named_with_the_training_step():
    def cbs(rank, learn):
        other = classifier().dls.valid
        stuck = On(after_pred=lambda learn: rank == 1 and learn.dl.dataset is other.dataset and hang())
        return [watchdog(), ValidateEvery(2), ValidateOn("other", other), stuck]

    headline = run_until_exit(2, fitting(cbs)).headline
    assert re.match(r"Rank 1 .* at epoch 0, evaluating 'other' after 2 training steps, validation step \d", headline)


@pytest.mark.slow
def test_ranks_in_different_collectives():
    outcome = run_until_exit(3, fitting(lambda rank, learn: [watchdog(), *[uploading(dist.barrier)] * (rank == 1)]))
    assert re.match(r"Rank 1 has been in barrier, called from Upload.after_batch \(test_watchdog", outcome.headline)
    assert "a different collective. Ranks 0 and 2 have been in all_gather, called from Recorder" in outcome.headline


def in_a_later_collective(learn):
    learn.validate(cbs=[watchdog(), On(before_fit=lambda learn: dist.barrier())])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("culprit", "then", "code"),
    [(1, hang, BY_WATCHDOG), (1, in_a_later_collective, BY_WATCHDOG), (0, lambda learn: os._exit(0), BY_EXCEPTION)],
)
def test_a_rank_that_stopped_early_alone_and_went_on(culprit, then, code):
    def cbs(rank, learn):
        stop = raising(core.CancelFitException(), lambda learn: rank == culprit and learn.epoch == 1)
        return [watchdog(), On(after_epoch=stop)]

    outcome = run_until_exit(2, fitting(cbs, then), ending=[1 - culprit], rank_0_hosts=True)
    assert outcome.headline.startswith(f"Rank {culprit} has left the fit at epoch 1: On.after_epoch")
    assert "Add DistStop" in outcome.verdicts[0] and outcome.codes[1 - culprit] == code
    has_note = f"DistWatchdog: {outcome.headline}" in outcome.errors[1 - culprit]
    assert has_note == (code == BY_EXCEPTION)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("culprit", "how", "hosted", "code"),
    [
        (1, signal.SIGSTOP, False, BY_WATCHDOG),
        (0, signal.SIGSTOP, True, BY_WATCHDOG),
        (1, signal.SIGKILL, True, BY_EXCEPTION),
    ],
)
def test_a_frozen_or_dead_rank(culprit, how, hosted, code):
    def cbs(rank, learn):
        return [watchdog(), *[uploading(lambda: (time.sleep(0.3), os.kill(os.getpid(), how)))] * (rank == culprit)]

    others = [rank for rank in range(3) if rank != culprit]
    outcome = run_until_exit(3, fitting(cbs), ending=others, rank_0_hosts=hosted)
    assert re.match(f"Rank {culprit} does not answer.*frozen or dead", outcome.headline)
    assert [outcome.codes[rank] for rank in others] == [code] * 2


@pytest.mark.slow
def test_all_ranks_in_one_place_report_once_and_wait():
    def until_reported():
        while not list(Path().glob("hang-*")):
            time.sleep(0.05)
        time.sleep(1.2 * TIMEOUT)

    outcome = run_until_exit(2, fitting(lambda rank, learn: [watchdog(abort=False), uploading(until_reported)]))
    assert outcome.headline.startswith("All 2 ranks have been in Upload.after_batch (")
    assert outcome.codes == [0, 0]


@pytest.mark.slow
def test_the_stores_host_is_blamed_for_its_cancel_though_it_then_raises():
    def cbs(rank, learn):
        stop = raising(core.CancelFitException(), lambda learn: learn.epoch == 1)
        return [watchdog(), *[On(after_epoch=stop, after_fit=raising(OSError("late")))] * (rank == 0)]

    outcome = run_until_exit(2, fitting(cbs), rank_0_hosts=True)
    assert outcome.headline.startswith("Rank 0 has left the fit at epoch 1: On.after_epoch")


@pytest.mark.slow
def test_a_run_gets_one_verdict_though_the_stuck_rank_then_raises():
    def stuck():
        until_reported()
        time.sleep(TIMEOUT)
        raise OSError("late")

    outcome = run_until_exit(2, fitting(lambda rank, learn: [watchdog(False), *[uploading(stuck)] * (rank == 0)]))
    assert outcome.headline.startswith("Rank 0 has been in Upload.after_batch")


@pytest.mark.slow
def test_a_watchdog_on_one_rank_names_the_others():
    outcome = run_until_exit(2, fitting(lambda rank, learn: [uploading(hang) if rank else watchdog()]), ending=[0])
    assert outcome.headline.startswith("Rank 1 has never reported") and outcome.codes[0] == BY_WATCHDOG


def test_a_failure_that_all_ranks_share_gets_no_verdict_and_a_pickle_holds_no_thread():
    def run(rank):
        cbs = [GatherMetrics(), DistWatchdog(), On(after_pred=raising(OSError("x"), lambda learn: rank == 1))]
        with distributed(classifier(cbs=cbs)) as learn, pytest.raises(OSError) as caught:
            learn.validate()
        learn = classifier(cbs=[DistWatchdog(), On(after_epoch=lambda learn: cloudpickle.dumps(learn.cbs))])
        learn.fit(1)
        return getattr(caught.value, "__notes__", []), list(Path().glob("hang-*"))

    assert run_ranks(2, run) == [([], [])] * 2


@pytest.mark.slow
def test_no_alarm_no_collective_and_no_thread_left():
    def run(rank):
        def crawl(learn):
            if learn.epoch == 0 and not learn.training:
                time.sleep(0.3)

        # Rank 1 has no validation batch, and waits for longer than the timeout.
        slow = On(**dict.fromkeys(("before_batch", "after_pred", "after_loss", "after_batch"), crawl))
        save = On(after_epoch=lambda learn: time.sleep(0.3 * (rank == 0)))
        outcomes = []
        for cbs in ([], [], [watchdog(), slow, On(after_pred=crawl, after_loss=crawl), save]):
            with distributed(classifier(3, cbs=[GatherMetrics(), *cbs])) as learn, counted_collectives() as calls:
                learn.fit(1)
            outcomes.append((len(calls), weights(learn).tolist()))
        assert outcomes[1] == outcomes[2]
        return list(Path().glob("hang-*")), [t.name for t in threading.enumerate() if "Watchdog" in t.name]

    assert run_ranks(2, run) == [([], [])] * 2


def test_one_process_reports_and_goes_on(capsys):
    def until_reported(learn):
        while not list(learn.path.glob("hang-*")):
            time.sleep(0.05)

    learn = classifier(cbs=[DistWatchdog(0.3), DistWatchdog(0.4)], path="new/folder")
    learn.model.register_forward_hook(lambda *args: until_reported(learn))
    learn.fit(1)
    assert capsys.readouterr().err.count("Rank 0 has been in the model (test_watchdog.py") == 1
    for call in (learn.validate, lambda cbs: learn.fit(1, cbs=cbs)):
        with pytest.raises(KeyboardInterrupt):
            call(cbs=On(after_pred=raising(KeyboardInterrupt())))
        assert not [thread for thread in threading.enumerate() if "Watchdog" in thread.name]


def until_reported(*args):
    while not list(Path().glob("hang-*")):
        time.sleep(0.05)


class Hooked(LoopCallback):
    def before_training(self):
        until_reported()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cb", "call", "said"),
    [
        (lambda: Callback(after_pred=until_reported), "fit", r"Callback.after_pred \(.*at epoch 0, step 0"),
        (lambda: Callback(before_fit=until_reported), "validate", r"Callback.before_fit \(.*in validate"),
        (lambda: RankZero(Callback(after_epoch=until_reported)), "fit", r"\S*Callback\)?.after_epoch \("),
        (Hooked, "fit", r"Hooked.before_training \("),
        (lambda: Callback(after_pred=until_reported), "tta", r"Callback.after_pred \(.*in get_preds, step 0"),
    ],
)
def test_the_callback_and_the_call_are_named(cb, call, said):
    learn = classifier(cbs=[DistWatchdog(0.5), cb()])
    learn.dls.valid.dataset = type("Items", (list,), {"set_split_idx": nullcontext})(learn.dls.valid.dataset)
    learn.fit(1) if call == "fit" else getattr(learn, call)()
    assert re.match(f"Rank 0 has been in {said}", min(Path().glob("hang-*")).read_text())


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), float("inf"), "300", None, True])
def test_a_bad_timeout(timeout):
    with pytest.raises(ValueError, match="timeout must be"):
        DistWatchdog(timeout)


def test_on_gpus_the_rank_with_the_fewest_collectives_is_blamed():
    logging = Place("Log.after_batch", "t.py:3")
    statuses = [Status(r, "running", run=1, idle=9, place=logging, collectives=8) for r in range(8)]
    statuses[1].place, statuses[1].collectives = Place("the loader"), 7
    said = "Rank 1 has been in the loader for 9 s. Ranks 0 and 2 to 7 wait for it in Log.after_batch (t.py:3)."
    assert verdict_on(statuses).splitlines()[0] == said


@pytest.mark.cuda
def test_in_the_first_fit_on_gpus_a_rank_that_waits_for_a_result_is_not_blamed():
    """Rank 0 has queued an `all_reduce` and waits in its own code, as at `.item()`. Rank 1 has not reached it."""

    def run(rank):
        def stuck():
            total = torch.ones(1, device=GPU)
            work = dist.all_reduce(total, async_op=True) if rank == 0 else None
            until_reported()
            (work or dist.all_reduce(total, async_op=True)).wait()

        warm(classifier())
        learn = classifier(n_train=36, cbs=[watchdog(abort=False), uploading(stuck)])
        assert next(learn.model.parameters()).is_cpu
        with distributed(learn):
            learn.fit(2)
        return min(Path().glob("hang-*")).read_text().splitlines()[0]

    for headline in run_ranks(2, run, backend="gpu"):
        assert re.fullmatch(r"Rank 1 has been in Upload.after_batch .* Rank 0 waits for it in Upload.*", headline)
