"""examples/fine_tune.py at a tiny size on 2 ranks: its history, against both trackers and one plain process."""

import importlib
import os

import pytest
import torch
from harness import run_ranks
from learners import assert_same, weights
from offline import keep_wandb_offline, tensorboard_events, wandb_history

from fastai_distmetrics.all import read_history


@pytest.mark.slow
def test_it_stops_in_mid_epoch_and_both_trackers_get_every_column(tmp_path):
    argv = ["--out", str(tmp_path), "--tiny", "--steps", "2", "--min-delta", "0.2"]

    def run(rank):
        keep_wandb_offline(tmp_path)
        example = importlib.import_module("fine_tune")
        learn = example.main(example.options(argv))
        stop = learn.train_iter, learn.dist_early_stopping.reason, weights(learn).tolist()
        if rank:
            return stop
        plain, noisy = example.make_learner(example.options(argv))
        plain.model.load_state_dict(torch.load(tmp_path / "models" / "best.pth"))
        os.environ["WORLD_SIZE"] = "1"
        return stop, len(plain.dls.train) // 2, [*plain.validate(), *plain.validate(dl=noisy)]

    (stop, steps_in_epoch, plain), other = run_ranks(2, run, timeout=180)
    history = read_history("history.csv")
    assert stop == other and "top1" in stop[1] and stop[0] == history.step.iloc[-1] < steps_in_epoch
    assert list(history[history.fit == 1].step) == list(range(2, stop[0] + 1, 2))

    scores = ["valid_loss", "top1", "top3", "noisy_loss", "noisy_top1", "noisy_top3"]
    assert_same(history.loc[history.top1.idxmax(), scores].tolist(), plain, rtol=1e-4)
    columns = list(history.select_dtypes("number").columns.drop("fit"))
    board, logged = tensorboard_events("tensorboard/rows"), wandb_history(tmp_path)
    assert {"epoch", "step", "train_loss", "cpu_peak", *scores} <= set(columns)
    for name in columns:
        assert [row[name] for row in logged] == pytest.approx(list(history[name])), name
        assert [event.value for event in board.Scalars(f"rows/{name}")] == pytest.approx(list(history[name])), name
    assert tensorboard_events("tensorboard/model").Tags()["graph"]
