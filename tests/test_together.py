"""All callbacks at once: in any order, beside fastai's own, and for a long time."""

import gc
import random
import sys
import tracemalloc
from pathlib import Path

import pandas as pd
import pytest
from fastai.callback.progress import CSVLogger, ShowGraphCallback
from fastai.callback.tracker import SaveModelCallback
from harness import distributed, run_ranks
from launched import all_callbacks, make_learner
from learners import On, assert_same, classifier, weights

import fastai_distmetrics
from fastai_distmetrics import all as dm


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_shuffled_orders_beside_fastais_callbacks(seed, tmp_path):
    from fastai.callback.tensorboard import TensorBoardCallback
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def run(rank):
        cbs = [*all_callbacks(), SaveModelCallback("trail", fname="fastais")]
        cbs += [TensorBoardCallback(tmp_path / "board", trace_model=False, log_preds=False)]
        cbs += [CSVLogger("fastais.csv"), ShowGraphCallback()] if rank == 0 else [On(), On()]
        random.Random(seed).shuffle(cbs)
        with distributed(make_learner(path=tmp_path, quiet=False, cbs=cbs[:5])) as learn:
            learn.add_cbs(cbs[5:10]).fit(3, cbs=cbs[10:])
        return weights(learn).tolist()

    plain, ranks = make_learner(), run_ranks(2, run)
    assert ranks == [weights(plain.load("fastais", with_opt=False)).tolist()] * 2
    ours, theirs = dm.read_history("history.csv"), pd.read_csv("fastais.csv")
    assert_same(ours.loc[ours.trail.idxmax(), "valid_loss":"roc_auc"].tolist(), plain.validate())
    board = EventAccumulator(str(tmp_path / "board")).Reload()
    assert len(theirs.columns) == 19
    for name in theirs.columns[2:-1]:
        assert_same(theirs[name], ours[name])
        assert_same([event.value for event in board.Scalars(name)], ours[name])


@pytest.mark.slow
def test_many_epochs_keep_nothing_but_their_rows():
    def run(rank):
        sizes, package = [], str(Path(fastai_distmetrics.__file__).parent)

        def look(learn):
            if learn.epoch == 119:
                tracemalloc.start()
            if learn.epoch in (129, 159):
                # The records that users read are meant to grow. Nothing else may.
                for records in (
                    learn.history_logger._rows,
                    learn.peak_mem._records,
                    learn.epoch_timer._records,
                    learn.recorder.values,
                ):
                    records.clear()
                gc.collect()
                sys._clear_type_cache()  # it keeps up to 4,096 attribute names
                ours = [t for t in tracemalloc.take_snapshot().traces if t.traceback[0].filename.startswith(package)]
                # Patching makes Python move a learner's dict of attributes now and then, which is no growth.
                moved = [t for t in ours if t.size > 2048 and t.traceback[0].filename.endswith("patching.py")]
                sizes.append(sum(t.size for t in ours) - sum(t.size for t in moved[:4]))

        cbs = [cb for cb in all_callbacks() if not isinstance(cb, dm.TraceMalloc | dm.DistEarlyStopping)]
        learn = small([*cbs, dm.DistEarlyStopping(patience=999), On(200, after_epoch=look)])
        levels = []
        learn.add_cb(
            On(
                before_validate=lambda learn: (
                    learn.epoch in (20, 118) and levels.append(learn.history_logger._rows[-1]["cpu_max"])
                )
            )
        )
        with distributed(learn):
            learn.fit(160, 1e-3)
        return sizes[1] - sizes[0], levels[1] - levels[0]

    def small(cbs):
        return classifier(2, bs=1, n_train=2, metrics=[*make_learner().metrics[1:3], dm.StreamF1()], cbs=cbs)

    for python_bytes, resident_mib in run_ranks(2, run, timeout=300):
        assert python_bytes < 30 * 250 and resident_mib < 4
