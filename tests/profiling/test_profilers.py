"""Planted allocations, frees and sleeps are found in the right column."""

import gc
import itertools
import sys
import threading
import time
import tracemalloc
from collections import UserDict
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from fastai.callback.training import ShortEpochCallback
from fastai.metrics import accuracy
from gpus import GPU, gpu
from harness import distributed, run_ranks
from learners import On, caught_warnings, classifier, raising, table
from planted import Clock, block, slowed

from fastai_distmetrics.all import DistEarlyStopping, EpochTimer, GatherMetrics, HistoryLogger, PeakMem, TraceMalloc
from fastai_distmetrics.profiling import probes, timer

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs the kernel's high-water mark")


def plan(make, hold=0.0):
    """Epoch 1 has a spike of 200; 2 keeps 80, and has a spike of 50 above that; 3 frees the 80."""
    kept = []

    def spike(mib):
        held = make(mib)
        time.sleep(hold)
        del held

    steps = {1: lambda: spike(200), 2: lambda: (kept.append(make(80)), spike(50)), 3: kept.clear}
    return On(before_validate=lambda learn: steps.get(learn.epoch, list)())


def assert_planned(rows, kind, suffix="", slack=8):
    assert [row[f"{kind}_used{suffix}"] for row in rows[1:]] == pytest.approx([0, 80, -80], abs=slack)
    assert [row[f"{kind}_peak{suffix}"] for row in rows[1:]] == pytest.approx([200, 50, 0], abs=slack)
    assert min(row[f"{kind}_peak{suffix}"] for row in rows) >= 0


@pytest.mark.slow
@linux
def test_true_peaks_with_two_profilers():
    block(400)  # an earlier, larger spike
    second = PeakMem()
    second.order = 55
    learn = classifier(cbs=[PeakMem(), plan(block), second])
    learn.fit(4)
    rows = table(learn)
    for suffix in ("", "_2"):
        assert_planned(rows, "cpu", suffix)
    assert rows[1]["cpu_max"] - rows[2]["cpu_max"] == pytest.approx(70, abs=8)
    assert not learn.peak_mem.sampled and not [name for name in rows[0] if name.startswith("gpu")]


@pytest.mark.slow
def test_sampling_where_the_kernels_mark_cannot_be_had():
    learn = classifier(cbs=[PeakMem(), plan(block, hold=0.1)])
    with mock.patch.object(probes._KERNEL, "_reset", side_effect=PermissionError):
        learn.fit(4)
        assert_planned(table(learn), "cpu")
        with pytest.raises(OSError):
            learn.fit(1, cbs=On(after_batch=raising(OSError("x"))))
    assert learn.peak_mem.sampled and not [t for t in threading.enumerate() if "PeakMem" in t.name]


@pytest.mark.slow
@linux
def test_the_table_shows_the_worst_rank_and_df_each():
    def run(rank):
        with distributed(classifier(cbs=[PeakMem(), *[plan(block)] * (rank == 1)])) as learn:
            learn.fit(2)
        return table(learn)[1]["cpu_peak"], learn.peak_mem.df

    for worst, df in run_ranks(3, run):
        peaks = df[df.epoch == 1].pivot(index="rank", columns="phase", values="cpu_peak")[["train", "valid"]]
        np.testing.assert_allclose(peaks, [[0, 0], [0, 200], [0, 0]], atol=8)
        assert worst == pytest.approx(200, abs=8)


@pytest.mark.slow
def test_older_garbage_is_not_charged_to_the_first_epoch():
    learn = classifier(cbs=[PeakMem(), On(after_train=lambda learn: gc.collect())])
    cycle = [block(150)]
    cycle.append(cycle)
    del cycle
    learn.fit(1)
    assert table(learn)[0]["cpu_used"] > -50


@pytest.mark.slow
@linux
def test_workers_private_memory():
    def run(rank):
        shared, cache = block(300), []

        def caching(item):
            if not cache:
                cache.append(block(100))
            return item

        learn = classifier(200, valid={"num_workers": 2}, cbs=PeakMem(workers=True))
        learn.dls.valid.after_item = caching
        learn.fit(1)
        return table(learn)[0]["workers_max"], int(shared[0])

    assert 200 < run_ranks(1, run)[0][0] < 280


@pytest.mark.slow
def test_growth_warns_once_and_can_stop_the_fit():
    kept = []
    leak = On(after_train=lambda learn: kept.append(block(40)))
    with caught_warnings() as said:
        classifier(cbs=[PeakMem(), leak]).fit(7)
    (text,) = said
    assert "cpu_used is 40 MiB an epoch" in text
    with caught_warnings() as said:
        classifier(cbs=PeakMem()).fit(12)
    assert not said
    learn = classifier(cbs=[DistEarlyStopping("cpu_used", diverged=30), PeakMem(), leak])
    learn.fit(5)
    assert learn.dist_early_stopping.stopped_epoch == 0


class Allocator:
    """Stands for `torch.cuda`, with its one reset for both marks."""

    now = top = 0

    def use(self, mib):
        self.now += mib * 2**20
        self.top = max(self.top, self.now)
        return self

    def module(self):
        return SimpleNamespace(
            memory_allocated=lambda device: self.now,
            max_memory_allocated=lambda device: self.top,
            memory_reserved=lambda device: 2 * self.now,
            max_memory_reserved=lambda device: 2 * self.top,
            reset_peak_memory_stats=lambda device: setattr(self, "top", self.now),
        )


def test_the_gpu_columns_with_a_simulated_allocator(monkeypatch):
    allocator = Allocator()
    monkeypatch.setattr(torch, "cuda_", allocator.module(), raising=False)
    gauges = probes.device_gauges.__wrapped__(SimpleNamespace(type="cuda_"))
    monkeypatch.setattr(probes, "device_gauges", lambda device: gauges)
    learn = classifier(cbs=[PeakMem(reserved=True), On(before_train=lambda learn: allocator.use(30).use(-20))])
    learn.fit(2)
    assert [table(learn)[1][f"gpu_{name}"] for name in ("used", "peak", "max", "reserved")] == [10, 20, 40, 80]


@pytest.mark.cuda
def test_gpu_peaks():
    learn = classifier(device=GPU, cbs=[PeakMem(reserved=True), plan(lambda mib: block(mib, GPU))])
    learn.fit(4)
    assert_planned(table(learn), "gpu", slack=2)
    assert table(learn)[1]["gpu_reserved"] >= table(learn)[1]["gpu_max"] >= 200


@pytest.mark.slow
def test_tracemalloc_sees_numpy_but_not_torch():
    def make(mib):
        return np.zeros(mib * 2**20, np.uint8)

    learn = classifier(4, n_train=4, cbs=[TraceMalloc(top=2), TraceMalloc(), plan(make), plan(block)])
    learn.fit(4)
    for suffix in ("", "_2"):
        assert_planned(table(learn), "py", suffix, slack=1)
    assert [row["py_max_used"] for row in table(learn)[1:]] == pytest.approx([200, 130, 0], abs=1)
    top = learn.cbs.filter(lambda cb: isinstance(cb, TraceMalloc))[0].top_lines.query("epoch == 2").iloc[0]
    assert top.line == f"{__file__}:{make.__code__.co_firstlineno + 1}" and round(top.grew_mib) == 80


@pytest.mark.parametrize("was_on", [False, True])
@pytest.mark.parametrize("error", [None, KeyboardInterrupt])
def test_tracing_is_left_as_it_was_found(was_on, error):
    learn = classifier(4, n_train=4, cbs=TraceMalloc())
    if was_on:
        tracemalloc.start()
    try:
        if error:
            with pytest.raises(error):
                learn.fit(1, cbs=On(after_batch=raising(error())))
        else:
            learn.fit(1)
        assert tracemalloc.is_tracing() == was_on
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("item_s", "metric_s", "hint"), [(1, 1, "loader.*CacheValidation"), (1, 10, "metric 'slow'")])
def test_sleeps_land_in_the_right_column(item_s, metric_s, hint):
    with Clock() as clock, pytest.warns(UserWarning, match=hint) as said:
        learn = slowed(clock, item_s, metric_s, [EpochTimer()])
        learn.fit(2)
    want = {
        "train_s": 8,
        "valid_s": 16 * item_s + 5 * metric_s,
        "data_s": 16 * item_s,
        "metric_s": 5 * metric_s,
        "items_per_s": 2,
    }
    assert {name: table(learn)[1][name] for name in want} == want and len(said) == 1
    assert learn.epoch_timer.df.query("epoch == 1").seconds.tolist() == [0, 5 * metric_s]


@pytest.mark.slow
def test_one_slow_rank_of_several():
    def run(rank):
        with Clock() as clock, distributed(slowed(clock, 3 * rank, rank, [GatherMetrics(), EpochTimer()])) as learn:
            learn.fit(1)
        return list(learn.final_record[-5:]), learn.epoch_timer.df.query("metric == 'slow'").seconds.tolist()

    assert run_ranks(2, run) == [([4, 29, 24, 5, 4], [0, 5])] * 2


def test_a_real_sleep_and_no_hint_for_a_short_validation():
    learn = classifier(8, metrics=lambda pred, y: time.sleep(0.02) or 0.0, cbs=EpochTimer(hint_after_s=30))
    with caught_warnings() as said:
        learn.fit(1)
    row = table(learn)[0]
    assert row["valid_s"] >= row["metric_s"] >= 0.04 and not said


def test_the_stopwatch_reads_queued_events_without_waiting():
    clock, waits = Clock(), []

    class Event:
        def __init__(self, enable_timing):
            self.at = clock.now

        def record(self, stream):
            pass

        def query(self):
            return bool(waits)

        def elapsed_time(self, end):
            return 1000 * (end.at - self.at)

    with mock.patch.multiple(torch.cuda, Event=Event, current_stream=str, synchronize=waits.append):
        watch = timer._Timesheet(torch.device("cuda"), sync=False)
        for _ in range(3):
            watch.add(clock.sleep(2, watch.mark()), "data")
        assert not waits and not watch.totals
        watch.settled()
    assert watch.totals == {(None, "data", ""): 6} and len(waits) == 1


@pytest.mark.cuda(real="a queue of work")
def test_queued_gpu_work_is_not_charged_to_the_metric():
    busy = On(after_pred=lambda learn: gpu._sleep(10**8))
    learn = classifier(device=GPU, metrics=accuracy, cbs=[EpochTimer(), busy])
    learn.fit(2)
    row = table(learn)[1]
    assert row["valid_s"] > 0.1 and row["metric_s"] + row["data_s"] < row["valid_s"] / 4


@pytest.mark.slow
@pytest.mark.parametrize("order", list(itertools.permutations([PeakMem, TraceMalloc, EpochTimer]))[::2])
def test_all_three_in_any_order_and_with_a_cancelled_phase(order):
    learn = classifier(cbs=[HistoryLogger(), *[cb() for cb in order], ShortEpochCallback(), plan(bytearray)])
    learn.fit(1)
    row = learn.history_logger.df.iloc[0]
    assert row.cpu_max > 100 > row.py_max_used > 0 and 0 < row.train_s < row.epoch_s and row.time.startswith("00:")


def test_the_timer_counts_items_of_any_mapping_and_hides_no_metric():
    def unwrap(learn):
        learn.xb = (learn.x["ids"],) if learn.training else learn.xb

    look = On(after_epoch=lambda learn: learn.recorder.metrics[0].func)
    learn = classifier(metrics=accuracy, cbs=[EpochTimer(), On(before_batch=unwrap), look])
    learn.dls.train.after_batch = lambda batch: (UserDict(ids=batch[0]), batch[1])
    learn.fit(1)
    assert table(learn)[0]["items_per_s"] * table(learn)[0]["train_s"] == pytest.approx(16)


@pytest.mark.parametrize("kind", [PeakMem, TraceMalloc, EpochTimer])
def test_one_that_joins_in_mid_fit_has_its_columns_from_the_next(kind):
    join = On(after_epoch=lambda learn: learn.epoch or learn.add_cb(kind()))
    learn = classifier(4, n_train=4, cbs=GatherMetrics())
    learn.fit(2, cbs=join)
    plain_row = table(learn)[1]
    learn.fit(1)
    assert set(table(learn)[0]) > set(plain_row)
