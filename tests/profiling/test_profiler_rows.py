"""The profilers where an epoch has several rows, and evaluations with a name."""

import numpy as np
import pytest
from harness import distributed, run_ranks
from learners import On, caught_warnings, classifier, table
from planted import Clock, block, slowed

from fastai_distmetrics.all import EpochTimer, GatherMetrics, PeakMem, TraceMalloc, ValidateEvery, dist_evaluate
from fastai_distmetrics.recording.rows import RowCallback


class Rows(RowCallback):
    """Keeps every row, those in mid-epoch too."""

    def __init__(self):
        self.kept = []

    def after_row(self, row):
        self.kept.append(row.by_rank[0])


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2])
def test_each_row_has_the_time_since_the_last(size):
    def run(rank):
        timer = EpochTimer(hint_after_s=1e9)
        with Clock() as clock:
            learn = slowed(clock, 1, 10, [GatherMetrics(), timer, ValidateEvery(1), Rows()])
            with distributed(learn):
                learn.fit(1)
        return learn.rows.kept, timer.df.query("rank == 0").seconds.tolist()

    rows, metrics = run_ranks(size, run)[0]
    want = {"train_s": 2, "items_per_s": 2 * size, "valid_s": 16 / size + 50, "data_s": 16 / size, "metric_s": 50}
    assert [{name: row[name] for name in want} for row in rows] == [want] * (4 // size)
    assert metrics == [0, 200 / size]


@pytest.mark.slow
@pytest.mark.parametrize("event", ["after_batch", "after_train", "after_validate"])
@pytest.mark.parametrize(("name", "times"), [("other", (8, 132, 32)), ("", None)])
def test_only_an_evaluation_with_a_name_counts_as_validation(event, name, times):
    def evaluate(learn):
        if not done:
            done.append(event)
            dist_evaluate(learn, name=name)

    done = []
    with Clock() as clock:
        learn = slowed(clock, 1, 10, [EpochTimer(hint_after_s=1e9), On(60, **{event: evaluate})])
        learn.fit(1)
        dist_evaluate(learn, name="after the fit")
    unnamed = (8, 132, 16) if event == "after_validate" else (74, 66, 16)
    assert tuple(table(learn)[0][name] for name in ("train_s", "valid_s", "data_s")) == (times or unnamed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("profiler", "kind", "allocate"),
    [(PeakMem, "cpu", block), (TraceMalloc, "py", lambda mib: np.ones(mib * 2**20, np.uint8))],
)
def test_each_row_has_the_memory_since_the_last(profiler, kind, allocate):
    def after_step(learn):
        if learn.epoch == 1 and learn.iter in (0, 3):
            kept.append(allocate(40 + 10 * learn.iter))

    def spike(learn):
        if len(rows) == 2:
            allocate(100)

    cb, keeper, kept = profiler(), Rows(), []
    rows = keeper.kept
    learn = classifier(4, cbs=[cb, ValidateEvery(2), keeper, On(after_step=after_step, before_validate=spike)])
    learn.fit(2)
    got = [row[f"{kind}_{name}"] for row in rows[2:] for name in ("used", "peak")]
    assert got == pytest.approx([40, 100, 70, 0], abs=8)
    if profiler is PeakMem:
        by_phase = cb.df.query("epoch == 1")
        assert list(by_phase.phase) == ["train", "valid", "epoch"]
        np.testing.assert_allclose(by_phase[["cpu_used", "cpu_peak"]], [[110, 0], [0, 100], [110, 30]], atol=8)


@pytest.mark.slow
def test_growth_is_judged_by_epochs():
    for n_epoch, n_warnings in ((4, 0), (5, 1)):
        cb, kept = PeakMem(), []
        leak = On(after_step=lambda learn, kept=kept: learn.iter % 2 and kept.append(block(40)))
        with caught_warnings() as said:
            classifier(4, cbs=[cb, ValidateEvery(2), leak]).fit(n_epoch)
        assert len(said) == n_warnings
    assert "cpu_used is 80 MiB an epoch" in said[0]
