"""Each row is drawn where it happened."""

import numpy as np
import pandas as pd
import pytest
from harness import run_ranks
from learners import classifier

from fastai_distmetrics.all import HistoryLogger, dist_launch, plot_history, read_history


def drawn(**columns):
    (ax,) = plot_history(pd.DataFrame(columns).assign(loss=1.0)).axes
    return list(ax.lines[0].get_xdata())


def test_a_column_that_is_filled_every_second_epoch_is_a_line():
    df = pd.DataFrame({"epoch": range(100), "fid": [epoch if epoch % 2 else None for epoch in range(100)]})
    assert plot_history(df).axes[0].lines[0].get_xydata().tolist() == [[epoch] * 2 for epoch in range(1, 100, 2)]


def test_the_axis_is_the_epoch_and_runs_on_across_fits():
    assert drawn(epoch=[2, 3]) == [2, 3]
    assert drawn(epoch=[0, 0, 1], fit=[0, 1, 1]) == [0, 1, 2]
    assert drawn(epoch=[0, 1, 4, 5], fit=[0, 0, 1, 1]) == [0, 1, 4, 5]
    assert drawn(epoch=[0, 0, 1, 1], fit=[0, 1, 0, 1]) == [0, 1, 2, 3]  # two runs at once
    assert drawn(epoch=[0, 1, 0, 1]) == [0, 1, 2, 3]  # as Keras appends
    assert drawn(epoch=[0, 1, 2], step=[3, 1, 2]) == [0, 1, 2]  # a user's own column of that name
    learn = classifier()
    learn.fit(4, start_epoch=2)
    assert list(plot_history(learn).axes[0].lines[0].get_xdata()) == [2, 3]


@pytest.mark.parametrize(
    ("every", "first", "last", "skipped"),
    [(4, 0, 30, 0), (4, 0, 24, 0), (4, 0, 12, 0), (25, 0, 25, 0), (4, 20, 36, 0), (4, 20, 34, 20), (7, 10, 38, 10)],
)
def test_rows_in_mid_epoch_are_at_their_fraction(every, first, last, skipped):
    steps = np.array([s for s in range(first + 1, last + 1) if s % 10 == 0 or (s - skipped) % every == 0])
    assert drawn(epoch=(steps - 1) // 10, step=steps - skipped) == pytest.approx(steps / 10 - 1)


def test_fits_with_and_without_steps_in_one_file():
    got = drawn(epoch=[0, 0, 0, 1, 0, 0], step=[None, 5, 10, 15, 2, 8], fit=[0, 1, 1, 1, 2, 2])
    assert got == [0, 0.5, 1, 1.5, 2.25, 3]


def test_memory_and_time_have_units():
    names = ["dice", "gpu_max", "py_max_used", "cpu_peak_2", "epoch_s", "data_s", "items_per_s"]
    units = [ax.get_ylabel() for ax in plot_history(pd.DataFrame(1.0, [0], names)).axes]
    assert units == ["", "MiB", "MiB", "MiB", "seconds", "seconds", "items a second"]


def test_an_empty_history_has_nothing_to_plot():
    for df in (pd.DataFrame(), pd.DataFrame(columns=["epoch", "loss", "fit"])):
        with pytest.raises(ValueError, match="nothing to plot"):
            plot_history(df)


def test_a_history_with_steps_and_no_epochs_is_drawn_by_step():
    assert drawn(step=[10, 50, 20]) == [10, 50, 20]
    assert drawn(step=[5, 10, 5, 10, 30], fit=[0, 0, 1, 1, 2]) == [5, 10, 15, 20, 30]
    names = ["Wall time", "a - loss", "a - loss__MIN", "a - loss__MAX", "a - _step"]
    steps = pd.DataFrame(1.0, pd.Index([4, 8], name="step"), names)
    ours = pd.DataFrame({"epoch": [0, 1], "step": [3, 6], "a - loss": 1.0})
    (ax,) = plot_history(steps, ours).axes
    assert ax.get_xlabel() == "step" and [list(line.get_xdata()) for line in ax.lines] == [[4, 8], [3, 6]]
    with pytest.raises(ValueError, match=r"\['run 2'\] only epochs"):
        plot_history(steps, ours.drop(columns="step"))


@pytest.mark.slow
def test_the_learners_that_dist_launch_returns_can_be_plotted():
    def train():
        learners = [classifier(24), classifier(24, cbs=HistoryLogger())]
        for learn in learners:
            with learn.distrib_ctx():
                learn.fit(1)
                learn.fit(2)
        return learners

    (plain, logged), losses = run_ranks(1, lambda rank: launched_and_plotted(train))[0]
    assert logged == losses and plain == pytest.approx(losses[1:])


def launched_and_plotted(train):
    learners = dist_launch(train, 2, cpu=True)
    figures = [plot_history(learn, columns="valid_loss") for learn in learners]
    return [list(figure.axes[0].lines[0].get_ydata()) for figure in figures], list(
        read_history("history.csv").valid_loss
    )


def test_a_new_models_rows_are_a_line_of_their_own():
    first, second = classifier(), classifier()
    for learn, n_epochs in ((first, 2), (second, 1), (first, 1), (second, 3)):
        learn.fit(n_epochs, cbs=HistoryLogger())
    for source in ("history.csv", read_history("history.csv")):
        (ax,) = plot_history(source, columns="valid_loss").axes
        assert [list(line.get_xdata()) for line in ax.lines] == [[0, 1, 2], [0, 1, 2, 3]]
