"""What `NamedRun` adds to a fit, and how long a large sweep takes to read."""

import tempfile
from functools import partial
from pathlib import Path

from common import alternating, quiet, seconds, show
from fastai.metrics import mae, mse
from fastai.test_utils import synth_learner

from fastai_distmetrics.all import HistoryLogger, NamedRun, plot_history, read_runs

N_RUNS, N_EPOCHS = 1000, 30


def fit_seconds(folder: str, is_named: bool) -> float:
    learn = quiet(synth_learner(n_trn=1, n_val=1, path=folder, cbs=NamedRun(fold=0) if is_named else None))
    return seconds(partial(learn.fit, 1))


def make_sweep(folder: str) -> Path:
    """One run is trained, and the others are copies of it with another fold."""
    learn = quiet(synth_learner(path=folder, metrics=[mae, mse], cbs=[NamedRun(fold=0, dropout=0.1), HistoryLogger()]))
    learn.fit(N_EPOCHS)
    record, history = ((learn.path / name).read_text() for name in ("run.json", "history.csv"))
    for fold in range(1, N_RUNS):
        copy = learn.path.with_name(f"dropout=0.1,fold={fold}")
        copy.mkdir()
        (copy / "run.json").write_text(record.replace('"fold": 0', f'"fold": {fold}'))
        (copy / "history.csv").write_text(history)
    return Path(folder, "runs")


def runs(device: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        fits = alternating({name: partial(fit_seconds, folder, name == "named") for name in ("plain", "named")}, 9)
    with tempfile.TemporaryDirectory() as folder:
        sweep = make_sweep(folder)
        assert list(read_runs(sweep).fold) == list(range(N_RUNS))
        reading = seconds(partial(read_runs, sweep, "valid_loss"))
        plotting = seconds(partial(plot_history, sweep, by="dropout"))
    rows = [
        ["`NamedRun`, for each fit", f"{fits['named'] - fits['plain']:.3f}"],
        [f"`read_runs`, {N_RUNS:,} runs of {N_EPOCHS} epochs", f"{reading:.1f}"],
        ["`plot_history` of those, with `by`", f"{plotting:.1f}"],
    ]
    show("Many runs", ["what", "seconds"], rows)
