"""Stopping in the middle of an epoch, and the learning-rate sweep."""

import os
import signal
import time
from contextlib import suppress

import pytest
from fastai.callback.mixup import MixUp
from fastai.callback.schedule import slide, valley
from fastai.callback.tracker import SaveModelCallback
from fastai.optimizer import Adam
from harness import distributed, run_ranks
from learners import On, classifier, raising, scripted, weights

from fastai_distmetrics.all import (
    DistEarlyStopping,
    DistSaveModel,
    DistStop,
    DistTerminateOnNaN,
    GatherMetrics,
    HistoryLogger,
    RankZero,
    ValidateEvery,
    dist_lr_find,
)


def signalled(number):
    return lambda learn: os.kill(os.getpid(), number)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ask", "reason"),
    [
        (lambda learn: learn.dist_stop.request("by hand"), "by hand"),
        (signalled(signal.SIGTERM), "SIGTERM was received"),
    ],
)
def test_one_rank_stops_all_and_later_fits(ask, reason):
    def run(rank):
        handlers = [signal.signal(signal.SIGUSR1, print), signal.getsignal(signal.SIGTERM)]
        best = []
        cbs = [
            DistStop(every=4, exit=False),
            DistSaveModel("score"),
            HistoryLogger(),
            On(after_validate=lambda learn: best.append(weights(learn))),
        ]
        learn = scripted(classifier(n_train=80, cbs=cbs), [1, 0, 0])
        with distributed(learn):
            learn.fit(3, cbs=On(after_batch=lambda learn: rank == 1 and learn.train_iter == 13 and ask(learn)))
            steps = [learn.train_iter]
            assert (weights(learn) == best[0]).all()
            learn.fine_tune(2, cbs=MixUp())
            steps.append(learn.train_iter)
            said = learn.dist_stop.reason
            learn.dist_stop.reset()
            learn.fit(1)
        assert [signal.getsignal(signal.SIGUSR1), signal.getsignal(signal.SIGTERM)] == [print, handlers[1]]
        return [*steps, learn.train_iter], said, len(learn.history_logger.df)

    assert run_ranks(2, run) == [([16, 0, 10], reason, 2)] * 2


def test_it_stops_at_the_end_of_the_epoch_at_the_latest():
    learn = classifier(cbs=[DistStop(every=1000), On(before_validate=lambda learn: learn.dist_stop.request())])
    learn.fit(3)
    assert len(learn.recorder.values) == 1 and learn.validate()


def test_the_time_budget_spans_fits(monkeypatch, capsys):
    now = [time.monotonic()]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    learn = classifier(cbs=[DistStop(max_seconds=9.5, every=1), On(after_step=lambda learn: now.append(now.pop() + 1))])
    learn.fit(2)  # 8 steps
    learn.fit(2)
    assert learn.train_iter == 2 and "time budget of 9.5 s" in capsys.readouterr().out


def test_handlers_are_put_back_after_an_exception():
    before = signal.getsignal(signal.SIGTERM)
    for event in ("before_fit", "after_batch", "after_fit"):
        with pytest.raises(OSError):
            classifier(cbs=[DistStop(), On(101, **{event: raising(OSError("x"))})]).fit(1)
        assert signal.getsignal(signal.SIGTERM) is before


@pytest.mark.slow
def test_dist_lr_find_is_lr_find_in_one_process():
    options = {"num_it": 60, "show_plot": False, "suggest_funcs": (valley, slide)}
    assert dist_lr_find(classifier(), **options) == classifier().lr_find(**options)


@pytest.mark.slow
def test_dist_lr_find_on_ranks(tmp_path):
    def run(rank):
        cbs = [GatherMetrics(), HistoryLogger()]
        with distributed(classifier(n_train=48, norm=True, opt_func=Adam, path=tmp_path / str(rank), cbs=cbs)) as learn:
            learn.fit(1)

            def state():
                return weights(learn).tolist(), [s["grad_avg"].tolist() for s in learn.opt.state_dict()["state"]]

            before = state()
            dist_lr_find(learn, num_it=40, stop_div=False, show_plot=False)
            assert len(learn.recorder.lrs) == 40
            suggestion = dist_lr_find(learn, end_lr=1e4, num_it=60)
            assert len(learn.recorder.lrs) < 60 and state() == before
            with learn.added_cbs(On(after_step=raising(OSError("x")))), pytest.raises(OSError):
                dist_lr_find(learn)
            assert state() == before and len(learn.history_logger.df) == 1
            learn.fit(1)
        return suggestion.valley

    first, second = run_ranks(2, run)
    assert first == second and not list(tmp_path.rglob("models/*"))


def test_a_fit_that_is_stopped_before_its_first_step_leaves_the_weights():
    learn = classifier(cbs=[DistStop(), DistSaveModel(), DistEarlyStopping(restore_best=True)])
    learn.fit(1)
    learn.dist_stop.request()
    learn.model[0].weight.data += 1
    before = weights(learn)
    learn.fit(1)
    assert (weights(learn) == before).all()


@pytest.mark.slow
def test_exit_comes_on_every_rank_when_all_have_cleaned_up(tmp_path):
    asks = {
        "by hand": lambda learn: learn.dist_stop.request(),
        "SIGTERM": signalled(signal.SIGTERM),
        "SIGUSR1": signalled(signal.SIGUSR1),
    }

    def run(rank):
        handler, statuses = signal.getsignal(signal.SIGTERM), []
        for name, ask in asks.items():

            def upload(learn, name=name):
                if hasattr(learn, "gather_preds"):
                    return
                learn.get_preds()  # fires `after_fit` too
                if rank == 0:
                    time.sleep(0.05)
                    (tmp_path / name).touch()

            learn = classifier(n_train=80, cbs=[On(after_step=lambda learn, ask=ask: rank == 1 and ask(learn))])
            learn.add_cb(On(1000, after_fit=upload))
            with pytest.raises(SystemExit) as raised, distributed(learn):
                learn.fine_tune(2, cbs=DistStop(every=2, exit=True))
            assert (tmp_path / name).exists() and signal.getsignal(signal.SIGTERM) is handler
            assert learn.train_iter == 2 and learn.dl is None
            assert not {"_run", "_call_one", "dist_stop"} & set(vars(learn))
            statuses.append(raised.value.code)
        return statuses

    assert run_ranks(2, run) == [[75, 143, 128 + signal.SIGUSR1]] * 2


def test_exit_only_after_a_stop_and_also_before_the_first_step():
    learn = scripted(classifier(cbs=[DistStop(exit=True), DistEarlyStopping("score")]), [1, 0, 0])
    learn.fit(3)
    assert len(learn.recorder.values) == 2
    learn.dist_stop.request()
    for _ in range(2):
        with pytest.raises(SystemExit, match="75"):
            learn.fit(1)
        assert learn.train_iter == 0 and learn.validate()


def test_a_signal_after_the_last_check_exits_too():
    late = On(after_fit=signalled(signal.SIGUSR1))
    learn = classifier(cbs=[DistStop(exit=True), DistStop(exit=True), late])
    with pytest.raises(SystemExit) as raised:
        learn.fit(1)
    assert raised.value.code == 128 + signal.SIGUSR1 and len(learn.recorder.values) == 1


@pytest.mark.slow
def test_a_signal_ends_the_script_by_default_and_a_request_does_not():
    def run(rank):
        def stopped(ask, **options):
            with distributed(classifier()) as learn:
                learn.fit(2, cbs=[DistStop(every=1, **options), On(after_step=lambda learn: rank == 1 and ask(learn))])
            return learn

        assert stopped(lambda learn: learn.dist_stop.request()).train_iter == 1
        with pytest.raises(SystemExit, match="143"):
            stopped(signalled(signal.SIGTERM))

        with distributed(stopped(signalled(signal.SIGTERM), exit=False)) as learn:
            learn.fine_tune(1, cbs=DistStop(exit=False))
        assert learn.train_iter == 0
        DistStop().reset()
        learn.fit(1, cbs=DistStop())
        return learn.train_iter

    assert run_ranks(2, run) == [4, 4]


@pytest.mark.parametrize(("exits", "n_fits"), [(True, 2), (None, 5)])
def test_with_exit_the_time_budget_spans_learners(exits, n_fits, monkeypatch):
    now, finished = [time.monotonic()], []
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    tick = On(after_step=lambda learn: now.append(now.pop() + 1))
    with suppress(SystemExit):
        for _ in range(5):
            finished.append(classifier().fit(1, cbs=[DistStop(max_seconds=9.5, every=1, exit=exits), tick]))  # 4 steps
    assert len(finished) == n_fits


def test_it_says_how_many_steps_are_done_and_how_to_go_on(capsys):
    learn = classifier(cbs=[DistStop(every=3), On(after_step=lambda learn: learn.dist_stop.request("time is up"))])
    learn.fine_tune(1)
    stop, skip = filter(None, capsys.readouterr().out.splitlines())
    assert stop == "Stopping in epoch 0, after 3 of 4 steps: time is up."
    assert skip.startswith("Skipping this fit: time is up.") and "learn.dist_stop.reset()" in skip


@pytest.mark.slow
def test_fastais_saver_loads_only_what_it_has_saved(tmp_path):
    def ask_at(step):
        return [DistStop(every=1), On(after_step=lambda learn: learn.train_iter == step and learn.dist_stop.request())]

    def spoil(learn):
        learn.loss = learn.loss_grad = learn.loss_grad * float("nan")

    ways = [
        lambda: ask_at(0),
        lambda: [DistTerminateOnNaN(), On(after_loss=spoil)],
        lambda: [ValidateEvery(1), DistEarlyStopping(good_enough=9), GatherMetrics()],
    ]

    def run(rank):
        def ends(saver, cbs):
            seen = []

            def look(learn):
                seen.append(weights(learn))

            learn = classifier(4, path=tmp_path, cbs=[saver, *cbs, On(after_epoch=look, after_cancel_fit=look)])
            with distributed(learn):
                learn.fit(2)
            return [(weights(learn) == then).all() for then in seen]

        for _ in ("no file", "an earlier fit's"):
            for way in ways:
                assert ends(SaveModelCallback(), way())[-1]
            assert ends(RankZero(SaveModelCallback()), ask_at(0))[-1]
            assert ends(SaveModelCallback(), ask_at(2)) == [True, False]

    run_ranks(2, run)


def test_a_signal_that_one_of_two_hears_ends_the_script_if_the_other_asks_for_that():
    learn = classifier(cbs=[DistStop(), DistStop(exit=False), On(after_step=signalled(signal.SIGUSR1))])
    with pytest.raises(SystemExit, match=str(128 + signal.SIGUSR1)):
        learn.fit(1)
