"""What the wrappers of `Learner` add: a cell that is run twice, threads, and autocast after an exception."""

from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
import torch
from fastai.callback import core, tracker
from fastai.callback.core import Callback
from fastai.callback.progress import CSVLogger
from fastai.callback.training import GradientClip
from fastai.torch_core import to_detach
from harness import distributed, run_ranks
from learners import Fixed, On, classifier, raising, weights

from fastai_distmetrics import all as dm

CELL = """
class Twice(dm.ColumnsCallback):
    columns = {"twice": "rank0"}

    def column_values(self):
        return {"twice": 2}

learn.add_cbs([CSVLogger("log.csv", append=True), dm.GatherMetrics(local=["a"]), dm.HistoryLogger(), dm.PeakMem()])
learn.add_cbs([dm.LogRows(lambda row: rows.append(row)), dm.ValidateOn("test", learn.dls.valid.new()), Twice()])
learn.add_cbs([dm.RankZero(CSVLogger("zero.csv", append=True)),
    tracker.ReduceLROnPlateau(), dm.DistCheckpoint(), dm.NamedRun(fold=1)])
"""


def test_a_cell_that_is_run_twice_doubles_nothing():
    learn, rows = classifier(), []
    notebook = {"learn": learn, "rows": rows, "dm": dm, "tracker": tracker, "CSVLogger": CSVLogger}
    exec(CELL, notebook)
    once = list(learn.cbs)
    exec(CELL, notebook)
    assert list(map(repr, learn.cbs)) == list(map(repr, once)) and all(cb.learn is None for cb in once[3:])
    learn.fit(2)
    history = dm.read_history(learn.path / "history.csv")
    assert len(rows) == len(history) == len(pd.read_csv(learn.path / "log.csv")) == 2
    assert not [name for name in history if name.endswith("_2")]


def test_callbacks_that_differ_or_are_not_ours_all_stay():
    pairs = [(dm.HistoryLogger(), dm.HistoryLogger("b.csv")), (dm.LogRows([].append), dm.LogRows([].append))]
    pairs += [(Fixed(a=1), Fixed(a=2)), (Fixed(a=[]), Fixed(a=[])), (GradientClip(), GradientClip())]
    pairs += [(dm.RankZero(Callback(after_fit=id)), dm.RankZero(Callback(after_fit=repr)))]
    pairs += [(dm.DistStop(), dm.DistStop())]
    pairs[-1][1].every = 5
    for first, second in pairs:
        assert classifier(cbs=dm.GatherMetrics()).add_cb(first).add_cb(second).cbs[-2:] == [first, second]
    assert len(classifier(cbs=[CSVLogger(), CSVLogger()]).cbs) == len(classifier().cbs) + 2


def test_one_that_is_replaced_for_a_fit_comes_back():
    kept = dm.HistoryLogger()
    learn = classifier(cbs=kept)
    learn.fit(1, cbs=dm.HistoryLogger("history.csv"))
    learn.fit(1)
    assert learn.history_logger is kept and len(dm.read_history("history.csv")) == 2


def test_predictions_from_several_threads():
    learn = classifier(200, metrics=dm.StreamF1())
    batches = list(learn.dls.valid)
    want = [learn.get_preds(dl=[batch])[0].tolist() for batch in batches]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda batch: learn.get_preds(dl=[batch])[0].tolist(), batches)) == want


class Bf16(Callback):
    """fastai's `MixedPrecision`, on the CPU."""

    order = 10

    def before_fit(self):
        self.autocast = torch.autocast("cpu", torch.bfloat16)

    def before_batch(self):
        self.autocast.__enter__()

    def after_loss(self):
        self.autocast.__exit__(None, None, None)


@pytest.mark.parametrize("error", [KeyboardInterrupt, core.CancelBatchException])
def test_a_step_that_is_left_half_way_leaves_no_autocast(error):
    def trained(*cbs):
        learn = classifier(cbs=[Bf16(), dm.GatherMetrics()])
        learn.dls.train.shuffle = False
        for cb in cbs:
            with pytest.raises(KeyboardInterrupt):
                learn.fit(1, cbs=[cb, On(after_cancel_batch=raising(KeyboardInterrupt()))])
        learn.fit(3)
        return weights(learn).tolist()

    assert trained(On(after_pred=raising(error()))) == trained() and not torch.is_autocast_enabled("cpu")


@pytest.mark.slow
def test_a_validation_that_starts_again_leaves_no_autocast():
    def run(rank):
        def skip(learn):
            if not learn.training and learn.iter == 3:
                raise core.CancelBatchException

        fitted = []
        for cb in (On(), On(after_pred=skip), On(after_pred=lambda learn: learn.training or to_detach(learn.y))):
            with distributed(classifier(cbs=[Bf16(), dm.GatherMetrics(), cb])) as learn:
                learn.fit(3)
            fitted.append(weights(learn).tolist())
        return fitted

    for plain, *others in run_ranks(2, run):
        assert others == [plain] * 2
