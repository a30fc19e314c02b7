"""The loop: what is running, its hooks, how deep it goes, and what it leaves behind."""

import gc
import inspect
import re
import signal

import pytest
from fastai.callback import core
from harness import distributed, run_ranks
from launched import all_callbacks
from learners import On, classifier, raising

from fastai_distmetrics import all as dm
from fastai_distmetrics.all import LoopCallback
from fastai_distmetrics.core import patching
from fastai_distmetrics.loop.hooks import outermost
from fastai_distmetrics.loop.loaders import LoaderView


class Passes(LoopCallback):
    def __init__(self):
        self.seen = []

    def around_batches(self, work):
        self.seen.append((self.now.kind, self.now.name, self.now.recorded, self.phase, len(self.now.loader)))
        work()


def test_the_run_says_what_is_running():
    peek = On(after_train=lambda learn: dm.dist_evaluate(learn, learn.dls.train, name="peek"))
    learn = classifier(cbs=[Passes(), peek])
    learn.fit(1)
    learn.get_preds()
    assert learn.passes.seen == [
        ("train", "train", True, "train", 4),
        ("validate", "peek", False, None, 4),
        ("validate", "valid", True, "validate", 6),
        ("validate", "", False, None, 6),
    ]


def test_the_released_scopes():
    class Scopes(LoopCallback):
        def after_pred(self):
            seen.add(tuple(self.scopes))

    seen, learn = set(), classifier(cbs=Scopes())
    learn.fit(1)
    learn.validate()
    in_fit = {("epoch", "phases", phase, "batches") for phase in ("train", "validate")}
    assert seen == in_fit | {("validate", "batches")}


def test_a_wrapped_loader_keeps_its_batches_positions():
    class Odd(LoopCallback):
        def wrap_loader(self, dl):
            return LoaderView(dl, lambda: list(dl)[1::2], range(1, len(dl), 2))

        def around_step(self, work):
            steps.append((self.iter, self.n_iter))
            work()

    steps, learn = [], classifier(cbs=Odd())
    learn.validate()
    assert steps == [(1, 6), (3, 6), (5, 6)] and learn.dl is learn.dls.valid


@pytest.mark.slow
def test_a_metric_runs_few_frames_deep_under_few_patches():
    def run(rank):
        seen = []

        class Depth(dm.MergeableMetric):
            states, value = {"n": (0, "sum")}, 0

            def accumulate(self, learn):
                names = [frame.function for frame in inspect.stack(0)]
                seen.append((names.index("fit") + 1, sum(type(o) is patching._Patch for o in gc.get_objects())))

        cbs = [dm.GatherMetrics(), dm.DistEarlyStopping(), dm.PeakMem(), dm.HistoryLogger()]
        with distributed(classifier(8, metrics=Depth(), cbs=cbs, quiet=False)) as learn:
            learn.fit(1)
        return seen[0]

    for frames, patches in run_ranks(2, run):
        assert frames <= 60 and 0 < patches <= 7


@pytest.mark.slow
def test_an_exception_in_before_fit_leaves_nothing_behind():
    class Bad(LoopCallback):
        order = 55

        def before_run(self):
            raise OSError("x")

    def ours(learn):
        holders = [learn, learn.dls, *learn.cbs]
        names = {"_run", "__getstate__", "_with_events", "_call_one", "one_batch", "validate", "_write_stats"}
        return [(holder, name) for holder in holders for name in {*names, "before_fit"} & set(vars(holder))]

    def run(rank):
        for bad in (Bad(), *[On(order, before_fit=raising(OSError("x"))) for order in (0, 30, 200)]):
            learn = classifier(cbs=all_callbacks()[:4], metrics=[], quiet=False).add_cb(dm.DistTerminateOnNaN())
            model, loaders = learn.model, list(learn.dls.loaders)
            with distributed(learn):
                with pytest.raises(OSError, match="x"):
                    learn.fit(1, cbs=bad)
                assert ours(learn) == [] and (learn.model, learn.dls.loaders) == (model, loaders)
                learn.fit(1, cbs=On(200, before_fit=raising(core.CancelFitException())))
                assert ours(learn) == []
                learn.fit(1)
            assert len(learn.history_logger.df) == 1

    run_ranks(2, run)


def test_memory_and_seconds_are_short_on_screen_and_whole_in_the_file(capsys):
    classifier(quiet=False, cbs=[dm.PeakMem(), dm.EpochTimer(), dm.HistoryLogger()]).fit(1)
    lines = re.split("[\r\n]", capsys.readouterr().out)
    header, row = (line.split() for line in lines if re.match(r"(epoch|0) ", line))
    shown, kept = dict(zip(header, row, strict=True)), dm.read_history("history.csv").iloc[0]
    assert (shown["cpu_max"], shown["train_s"]) == (f"{kept.cpu_max:.1f}", f"{kept.train_s:.2f}")
    assert shown["valid_loss"] == f"{kept.valid_loss:.6f}" and kept.train_s != round(kept.train_s, 6)


def test_a_subclass_keeps_its_own_attributes_under_names_that_we_use():
    class Own(dm.ColumnsCallback):
        columns = ["a"]

        def before_epoch(self):
            self.now, self.shares = 12.5, [0.3, 0.7]

        def column_values(self):
            return {"a": self.now + self.shares[0]}

    learn = classifier(cbs=Own())
    learn.fit(2)
    assert learn.final_record[-1] == 12.8


def test_a_loop_of_the_users_own():
    learn = classifier(cbs=dm.GatherMetrics())
    learn(["before_fit", "before_epoch", "before_validate"])
    learn.one_batch(3, learn.dls.valid.one_batch())
    assert learn.iter == 3


@pytest.mark.parametrize(
    ("event", "error"),
    [
        ("after_epoch", core.CancelEpochException),
        ("before_epoch", core.CancelValidException),
        ("after_fit", core.CancelFitException),
        ("after_step", KeyboardInterrupt),
    ],
)
def test_whatever_escapes_a_fit_ends_its_run(event, error):
    handler, learn = signal.getsignal(signal.SIGTERM), classifier(cbs=dm.DistStop())
    with pytest.raises(error):
        learn.fit(1, cbs=On(**{event: raising(error())}))
    assert "_run" not in vars(learn) and signal.getsignal(signal.SIGTERM) is handler


def test_hooks_nest_by_order_with_the_outermost_ones_first():
    class Wrap(LoopCallback):
        def __init__(self, order):
            self.order = order

        def around_step(self, work):
            entered.append(self.order)
            work()

    class Outer(Wrap):
        around_step = outermost(lambda self, work: Wrap.around_step(self, work))

    entered = []
    classifier(1, cbs=[Wrap(20), Outer(30), Wrap(10)]).validate()
    assert entered == [30, 10, 20]
