"""`examples/resume.py`, stopped through a real `torchrun`."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import run_ranks
from learners import assert_same, weights

from fastai_distmetrics.all import read_history

TESTS = Path(__file__).parents[1]


def argv(folder):
    return ["--out", str(folder), "--tiny", "--epochs", "2"]


def trained(*options):
    def run(rank):
        example = importlib.import_module("resume")
        try:
            return weights(example.main(example.options(options))).tolist()
        except SystemExit as stop:
            return stop.code

    first, second = run_ranks(2, run)
    assert first == second
    return first


@pytest.mark.slow
def test_stopped_by_sigterm_to_torchrun_resumed_and_exported(tmp_path):
    folder, paths = tmp_path / "broken", [str(TESTS.parent / "examples"), os.environ["PYTHONPATH"]]
    settings = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "300"}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc_per_node=2", str(TESTS / "support/preempted.py"), *argv(folder), "--workers=1"]
    environment = os.environ | settings | {"PYTHONPATH": os.pathsep.join(paths)}
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert ended.stdout.count("ended in good order: status 143") == 2, ended.stdout + ended.stderr
    assert "Stopping in epoch 0, after 3 of 5 steps" in ended.stdout and not (folder / "export.pkl").exists()

    assert trained(*argv(folder), "--sigterm-at", "1") == 143
    assert len(read_history(folder / "history.csv")) < 3 and not (folder / "export.pkl").exists()
    assert trained(*argv(folder)) == trained(*argv(tmp_path / "unbroken"))
    history, unbroken = (read_history(path / "history.csv") for path in (folder, tmp_path / "unbroken"))
    assert list(history.epoch) == [0, 0, 1] and list(history.fit) == [0, 1, 1]
    columns = ["valid_loss", "accuracy", "f1"]
    assert history[["train_loss", *columns]].equals(unbroken[["train_loss", *columns]])

    def run(rank):
        example = importlib.import_module("resume")
        args = example.options(argv(folder))
        learn = example.make_learner(args)
        assert_same(history.iloc[-1][columns].tolist(), learn.load("last", with_opt=False).validate(), rtol=1e-4)
        scores = learn.load("best", with_opt=False).get_preds(dl=learn.dls.test_dl(example.pictures()[-10:]))[0]
        assert example.predict(args) == scores.argmax(1).tolist()

    run_ranks(1, run)
