"""The README's first example, as it is printed there, on two GPUs."""

import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from fastai.data.core import DataLoaders
from fastai.losses import CrossEntropyLossFlat
from fastai.torch_core import TensorCategory, TensorImage, defaults, set_seed
from gpus import GPU, SIMULATED
from harness import run_ranks
from learners import On, weights
from torch import nn

from fastai_distmetrics.all import read_history

README = (Path(__file__).parents[1] / "README.md").read_text()
STOCK, WITH_OURS = re.findall(r"``` ?python\n(.*?)```", README, re.DOTALL)
EXAMPLE = STOCK.partition("\n\n")[0] + "\n" + WITH_OURS  # with the imports
STEPS = 12  # of an epoch, on each of 2 ranks

pytestmark = pytest.mark.cuda


class Items(list):
    loss_func = CrossEntropyLossFlat()  # the example leaves it to the dataset


def my_own_metric(pred, y):
    return pred.softmax(1).amax(1).mean()


def run_example(code, folder, **events):
    """The learner that `code` has trained, with a callback of these events among fastai's own; and its exit status."""
    set_seed(0, reproducible=True)
    x = torch.randn(8 * STEPS + 23, 1, 4, 4)
    y = (x.flatten(1)[:, :3] + torch.randn(len(x), 3)).argmax(1)
    items = [(TensorImage(image), TensorCategory(label)) for image, label in zip(x, y, strict=True)]
    dls = DataLoaders.from_dsets(Items(items[:-23]), items[-23:], bs=4, num_workers=0, device=GPU, path=folder)
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Dropout(0.2), nn.Flatten(), nn.Linear(16, 3))
    defaults.callbacks.append(On(**events))
    names = {"dls": dls, "model": model, "my_own_metric": my_own_metric}
    try:
        exec(code, names)
    except SystemExit as stop:
        return names["learn"], stop.code
    return names["learn"], 0


def shortened(epochs):
    code, found = re.subn(r"fine_tune\(\d+\)", f"fine_tune({epochs})", EXAMPLE)
    assert found == 1
    return code


def test_a_stop_and_a_resume_end_as_the_unbroken_run(tmp_path):
    def launch(name, stop_at=None):
        def run(rank):
            steps = []

            def after_step(learn):
                steps.append(learn.iter)
                if rank == 1 and len(steps) == stop_at:
                    os.kill(os.getpid(), signal.SIGTERM)

            learn, status = run_example(shortened(2), tmp_path / name, after_step=after_step)
            assert status == (143 if stop_at else 0)
            assert next(learn.model.parameters()).device.type == GPU
            assert isinstance(learn.model[1], nn.SyncBatchNorm)
            return len(steps), weights(learn).tolist()

        first, second = run_ranks(2, run, backend="gpu")
        assert first == second
        return first

    def history(name):
        return read_history(tmp_path / name / "history.csv").loc[:, "epoch":"my_own_metric"]

    n_unbroken, unbroken = launch("unbroken")
    n_stopped, _ = launch("stopped", stop_at=STEPS + 3)
    n_resumed, resumed = launch("stopped")
    assert STEPS < n_stopped < n_unbroken == n_stopped + n_resumed == 3 * STEPS
    assert resumed == unbroken
    assert len(history("unbroken")) == 3 and history("stopped").equals(history("unbroken"))


@pytest.mark.skipif(not SIMULATED, reason="only the simulated GPU counts the host's reads")
def test_the_host_reads_of_a_training_step(tmp_path):
    """The figures are those of the guide "Validation is slow"."""

    def reads_of_each_step(code, name):
        def run(rank):
            from simgpu import host_reads

            totals = []
            run_example(code, tmp_path / name, after_step=lambda learn: totals.append(host_reads()))
            return np.diff(totals[-STEPS:])

        return np.array(run_ranks(2, run, backend="gpu"))

    fastai_alone, found = re.subn(r"learn\.add_cbs\(.*?\]\s*\)|read_history\(.*?\)", "", shortened(2), flags=re.DOTALL)
    assert found
    # The second epoch begins just after a save, and DistStop votes at each tenth step of the fit.
    allowed = [2 if step == STEPS + 1 or step % 10 == 0 else 0 for step in range(STEPS + 1, 2 * STEPS)]
    ours, fastais = reads_of_each_step(shortened(2), "ours"), reads_of_each_step(fastai_alone, "fastai")
    assert (fastais > 0).all() and (ours - fastais <= allowed).all(), (ours, fastais)
