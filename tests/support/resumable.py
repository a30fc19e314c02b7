"""A script with every source of randomness, and ways to break it off."""

import os
import random
import signal
from contextlib import redirect_stdout
from io import StringIO

import numpy as np
import torch
from fastai.callback.core import Callback
from fastai.callback.progress import ProgressCallback
from fastai.data.core import DataLoaders, TfmdDL
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.metrics import accuracy
from fastai.torch_core import set_seed
from harness import distributed
from learners import ignore, weights
from torch import nn

from fastai_distmetrics.all import DistCheckpoint, DistStop


class Items:
    """Adds noise from all three generators, and notes what this process has loaded."""

    def __init__(self, n, first=0):
        numbers = torch.arange(first, first + n)
        self.x = (numbers[:, None] * torch.tensor([1.0, 2.3, 3.7, 5.1, 7.9])).sin()
        self.y, self.log = self.x[:, :3].argmax(1), {"loaded": []}

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        self.log["loaded"].append(int(i))
        return self.x[i] + 0.1 * (torch.randn(5) + random.random() + np.random.rand()), self.y[i]


def jitter(x):
    return x + 0.05 * (torch.randn_like(x) + random.random() + np.random.rand()) if x.is_floating_point() else x


def halves(model):
    return [list(model[:2].parameters()), list(model[2:].parameters())]


def hide_seed(seed):
    """Make the generators look unseeded, so that a start with other first weights is still the same run."""
    torch.manual_seed(2**50 + seed)
    np.random.seed([np.random.randint(2**31), 0])  # from a list, it cannot be told from no seed


def noisy_learner(path, cbs=(), seed=0, n=46, bs=4, width=8, workers=0, first=0, train=None, valid_bs=5, **kwargs):
    set_seed(seed)
    model = nn.Sequential(nn.Linear(5, width), nn.BatchNorm1d(width), nn.Dropout(0.3), nn.Linear(width, 3))
    if train is None:
        train = TfmdDL(Items(n, first), bs, shuffle=True, drop_last=True, num_workers=workers, after_batch=jitter)
    dls = DataLoaders(train, TfmdDL(Items(19, 1000), valid_bs, num_workers=0))
    options = {"splitter": halves, "metrics": accuracy, "lr": 0.02} | kwargs
    learn = Learner(dls, model, CrossEntropyLossFlat(), path=path, cbs=list(cbs), **options)
    learn.logger = ignore
    hide_seed(seed)
    return learn.remove_cb(ProgressCallback)


def hold_idle_bias(learn):
    """For a run that is compared with a file from another processor.

    BatchNorm cancels the bias before it, whose gradient is therefore only rounding error. Adam would scale that up to
    real steps, which differ by processor, and reach validation through the running mean.
    """
    learn.model[0].bias.register_hook(torch.zeros_like)


class Crash(BaseException):
    """Like Ctrl-C, it leaves no time to save."""


def crash(learn):
    raise Crash


def sigterm(learn):
    os.kill(os.getpid(), signal.SIGTERM)


class Break(Callback):
    """Calls `how` at the `nth` `event` of this process, counted from 1, in training or in validation."""

    order = 105

    def __init__(self, nth, event="after_batch", how=sigterm, training=True):
        self.left, self.at, self.how = nth, (event, training), how

    def state_dict(self):
        return {}  # or the next start would get this one's count

    def load_state_dict(self, state):
        pass

    def __call__(self, event):
        if (event, self.learn.training) == self.at:
            self.left -= 1
            if self.left == 0:
                self.how(self.learn)


def outcome(learn):
    """What a run ends with, in values that `==` compares bit for bit."""
    recorder = learn.recorder
    return {
        "weights": weights(learn).tolist(),
        "losses": torch.stack(recorder.losses).tolist(),
        "lrs": list(recorder.lrs),
        "iters": list(recorder.iters),
        "values": [[repr(value) for value in row] for row in recorder.values],
    }


def run_script(path, fits, *breaks, cbs=list, every=None, strict=True, **kwargs):
    """One start of a script. Returns its learner and what it printed."""
    learn = noisy_learner(
        path, [DistCheckpoint(every=every, strict=strict), DistStop(every=1, exit=False), *cbs(), *breaks], **kwargs
    )
    with redirect_stdout(StringIO()) as said, distributed(learn):
        try:
            fits(learn)
        except Crash:
            print("crashed")
    return learn, said.getvalue()


def assert_resumes_exactly(folder, fits, *breaks, **kwargs):
    """Break one run off at each of `breaks` in turn. Later starts have another seed, so all must come from the file."""
    unbroken, _ = run_script(folder / "unbroken", fits, **kwargs)
    for seed, stop in enumerate(breaks):
        _, said = run_script(folder / "broken", fits, stop, seed=seed, **kwargs)
        assert stop.left <= 0, f"break {seed} never came: {said}"
    resumed, said = run_script(folder / "broken", fits, seed=99, **kwargs)
    for name, got in outcome(resumed).items():
        assert got == outcome(unbroken)[name], f"{name}: {got} != {outcome(unbroken)[name]}"
    return unbroken, resumed, said
