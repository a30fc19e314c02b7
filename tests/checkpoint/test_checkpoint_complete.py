"""What lies outside the model and the callbacks' states, and runs that have no checkpoint at all."""

from functools import partial
from pathlib import Path

import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.mixup import MixUp
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.data.core import TfmdDL
from fastai.losses import LabelSmoothingCrossEntropy
from fastai.optimizer import Adam, OptimWrapper, ranger
from fastcore.foundation import L
from learners import On, caught_warnings
from resumable import Break, Items, assert_resumes_exactly, crash, halves, run_script
from torch import nn
from torch.utils import data


def three_epochs(learn):
    learn.fit(3)


class LearntLoss(nn.Module):
    y_int = True  # for MixUp

    def __init__(self):
        super().__init__()
        self.reduction, self.weight = "mean", nn.Parameter(torch.rand(()))
        self.register_buffer("mean", torch.ones(()))

    def forward(self, pred, y):
        loss = nn.functional.cross_entropy(pred, y, reduction=self.reduction)
        if loss.requires_grad:
            self.mean.lerp_(loss.detach().mean(), 0.3)
        return loss * self.weight.exp() / self.mean.item() - self.weight


@pytest.mark.slow
def test_a_loss_with_a_parameter_and_a_buffer_behind_mixup(tmp_path):
    def fits(learn):
        loss = learn.loss_func = LearntLoss()
        learn.splitter = lambda model: [*halves(model), [loss.weight]]
        learn.fit(2)

    def cbs():
        return [MixUp(), GradientAccumulation(8)]

    unbroken, resumed, _ = assert_resumes_exactly(tmp_path, fits, Break(5), cbs=cbs, n=16)
    assert resumed.loss_func.weight == unbroken.loss_func.weight


class Rounds(data.Sampler):
    """Each pass has its own order. Training changes `offset`, which the later passes depend on."""

    def __init__(self):
        self.round, self.offset = 0, 0

    def __len__(self):
        return 16

    def __iter__(self):
        self.round += 1
        return iter(torch.randperm(16, generator=torch.Generator().manual_seed(self.round + self.offset)).tolist())

    def state_dict(self):
        return {"round": self.round, "offset": self.offset}

    def load_state_dict(self, state):
        self.round, self.offset = state["round"], state["offset"]


class RoundsDL(TfmdDL):
    round = 0
    offset = 0
    state_dict, load_state_dict, get_idxs = Rounds.state_dict, Rounds.load_state_dict, Rounds.__iter__


@pytest.mark.slow
@pytest.mark.parametrize("is_torchs", [True, False])
def test_a_samplers_or_loaders_own_state(is_torchs, tmp_path):
    def fits(learn):
        dl = data.DataLoader(Items(16), 4, sampler=Rounds()) if is_torchs else RoundsDL(Items(16), 4, num_workers=0)
        learn.dls.loaders[0], holder = dl, dl.sampler if is_torchs else dl
        learn.fit(3, cbs=On(after_step=lambda _: setattr(holder, "offset", holder.offset + 10)))

    assert_resumes_exactly(tmp_path, fits, Break(5), Break(1), Break(1, "before_epoch", crash, False))


def test_a_samplers_state_that_cannot_be_stored_is_named():
    sampler = Rounds()
    sampler.state_dict = lambda: {"odd": object()}
    with pytest.warns(UserWarning, match="cannot save the state_dict of your Rounds"):
        run_script(".", three_epochs, Break(2), train=data.DataLoader(Items(16), 4, sampler=sampler))
    assert Path("models/checkpoint.pth").exists()


class AddsGroups(Callback):
    """Hands the optimiser the model's first layers in epoch 1, and a parameter of its own in epoch 2."""

    def __init__(self):
        self.scale = nn.Parameter(torch.ones(3), requires_grad=False)

    def after_pred(self):
        self.learn.pred = self.pred * self.scale

    def before_epoch(self):
        group = {1: halves(self.model)[0], 2: [self.scale]}.get(self.epoch)
        self.scale.requires_grad_(self.epoch >= 2)
        if group and isinstance(self.opt, OptimWrapper):
            self.opt.opt.add_param_group({"params": group, "lr": 0.005})
        elif group:
            self.opt.param_lists.append(L(group))
            self.opt.hypers.append(self.opt.hypers[0] | {"lr": 0.005})


@pytest.mark.slow
@pytest.mark.parametrize("opt_func", [Adam, partial(OptimWrapper, opt=torch.optim.Adam)])
def test_parameter_groups_that_a_callback_adds(opt_func, tmp_path):
    options = {"cbs": lambda: [AddsGroups()], "n": 12, "opt_func": opt_func, "splitter": lambda net: halves(net)[1:]}
    unbroken, resumed, _ = assert_resumes_exactly(tmp_path, three_epochs, Break(4), Break(3), **options)
    assert resumed.adds_groups.scale.equal(unbroken.adds_groups.scale) and len(resumed.opt.param_lists) == 3


def in_epoch_1(change, again=False):
    return On(before_epoch=lambda learn: change(learn) if learn.epoch == 1 or (again and learn.epoch) else None)


@pytest.mark.slow
def test_a_one_off_dropout_rate_is_restored_and_a_caches_size_is_not(tmp_path):
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.n_cached, self.cache = 0, None

        def forward(self, x):
            if self.n_cached < 3:
                self.n_cached, self.cache = 3, torch.arange(3.0)
            return x + self.cache

    def fits(learn):
        learn.model.append(Cached())
        learn.fit(3, cbs=in_epoch_1(lambda learn: setattr(learn.model[2], "p", 0.6)))

    with caught_warnings() as texts:
        resumed = assert_resumes_exactly(tmp_path, fits, Break(7), Break(1), n=12, opt_func=ranger)[1]
    assert resumed.model[2].p == 0.6 and not [text for text in texts if "DistCheckpoint" in text]


def test_a_one_off_switch_of_the_gradient_clip_is_restored(tmp_path):
    def cbs():
        return [GradientClip(), in_epoch_1(lambda learn: setattr(learn.gradient_clip, "max_norm", 1e-3))]

    assert_resumes_exactly(tmp_path, three_epochs, Break(7), cbs=cbs, n=12)


@pytest.mark.slow
@pytest.mark.parametrize("again", [False, True])
def test_a_switch_that_cannot_be_restored_is_named_unless_it_is_made_again(again):
    def change(learn):
        learn.model[2], learn.loss_func = nn.Identity(), LabelSmoothingCrossEntropy()

    options = {"cbs": lambda: [in_epoch_1(change, again), MixUp()], "n": 12}
    run_script(".", three_epochs, Break(7), **options)
    with caught_warnings() as texts:
        run_script(".", three_epochs, **options)
    named = "layer 2 was Identity, and is Dropout; the loss function was LabelSmoothingCrossEntropy, and is Cross"
    assert [named in text for text in texts if "DistCheckpoint" in text] == ([] if again else [True])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda learn: Path("models").write_text("a file"), "could not save models/checkpoint.pth"),
        (lambda learn: setattr(learn.model[0], "spare", nn.LazyLinear(2)), "0.spare.weight has no values"),
    ],
)
def test_a_run_with_no_checkpoint_says_that_it_cannot_be_resumed(spoil, cause):
    with caught_warnings() as texts:
        run_script(".", lambda learn: [spoil(learn), learn.fit(1)], n=8)
    texts = [text for text in texts if cause in text]
    assert texts and all("cannot be resumed" in text and "left as it" not in text for text in texts)
