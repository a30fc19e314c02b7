"""What lies outside the model and the callbacks' states, and what cannot be saved."""

import copy
import random
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.mixup import MixUp
from fastai.callback.progress import CSVLogger
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.data.core import TfmdDL
from fastai.losses import CrossEntropyLossFlat, LabelSmoothingCrossEntropy
from fastai.optimizer import Adam, OptimWrapper, ranger
from fastcore.foundation import L
from harness import run_ranks
from learners import On, caught_warnings, weights
from resumable import Break, Items, assert_resumes_exactly, crash, halves, noisy_learner, outcome, run_script
from torch import nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import prune
from torch.utils import data

from fastai_distmetrics.all import CheckpointError, HistoryLogger, RankZero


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


def test_a_samplers_state_that_cannot_be_stored_is_refused():
    sampler = Rounds()
    sampler.state_dict = lambda: {"odd": object()}
    with pytest.raises(CheckpointError, match="the state_dict of your Rounds"):
        run_script(".", three_epochs, Break(2), train=data.DataLoader(Items(16), 4, sampler=sampler))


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


@pytest.mark.slow
def test_a_one_off_switch_of_the_gradient_clip_is_restored(tmp_path):
    def cbs():
        return [GradientClip(), in_epoch_1(lambda learn: setattr(learn.gradient_clip, "max_norm", 1e-3))]

    assert_resumes_exactly(tmp_path, three_epochs, Break(7), cbs=cbs, n=12)


@pytest.mark.slow
@pytest.mark.parametrize("again", [False, True])
def test_a_layer_and_a_loss_that_a_callback_swaps_in(again, tmp_path):
    def change(learn):
        learn.model[2], learn.loss_func = nn.Identity(), LabelSmoothingCrossEntropy()

    def fits(learn):
        learn.fit(3, cbs=in_epoch_1(change, again))
        learn.fit(1)

    assert_resumes_exactly(tmp_path, fits, Break(4), Break(3), Break(3), cbs=lambda: [MixUp()], n=12)


def test_a_swap_that_cannot_be_made_again_is_refused_before_training():
    def cbs():
        return [On(after_step=lambda learn: learn.train_iter == 1 and setattr(learn, "loss_func", LearntLoss()))]

    run_script(".", three_epochs, Break(4), cbs=cbs, n=12)
    steps = Break(1, "before_batch")
    with pytest.raises(CheckpointError, match=r"loss function was LearntLoss, and is Cross.*in before_epoch"):
        run_script(".", three_epochs, steps, cbs=cbs, n=12)
    assert steps.left == 1


class Meter:
    def __init__(self):
        self.seen = 0


class ByHand(Callback):
    """Has no `state_dict`: two averages of the weights, a helper, and what is not plain."""

    def __init__(self):
        self.meter, self.log = Meter(), sys.stderr

    def before_fit(self):
        self.weights = list(self.model.parameters())
        self.means, self.copy = [p.detach().clone() for p in self.weights], copy.deepcopy(self.model)
        self.began, self.hook = time.perf_counter(), self.model.register_forward_hook(lambda *args: None)

    def after_step(self):
        self.meter.seen += 1
        for mean, other, weight in zip(self.means, self.copy.parameters(), self.weights, strict=True):
            mean.lerp_(weight.data, 1 / self.meter.seen)
            other.data.lerp_(weight.data, 0.1)

    def after_fit(self):
        self.hook.remove()
        for mean, other, weight in zip(self.means, self.copy.parameters(), self.weights, strict=True):
            weight.data.copy_((mean + other) / 2)


@pytest.mark.slow
def test_an_average_of_the_weights_that_is_written_by_hand(tmp_path):
    options = {"cbs": lambda: [ByHand()], "n": 12}
    unbroken, resumed, _ = assert_resumes_exactly(tmp_path, three_epochs, Break(4), Break(2, how=crash), **options)
    start = time.perf_counter()
    skipped, said = run_script(tmp_path / "broken", three_epochs, **options)
    assert "it has finished" in said and outcome(skipped) == outcome(unbroken) and skipped.by_hand.began > start
    assert resumed.by_hand.meter.seen == 9 and resumed.by_hand.weights[0] is resumed.model[0].weight

    longer = run_script(tmp_path / "broken", lambda learn: learn.fit(4), **options)[0]
    assert outcome(longer) == outcome(run_script(tmp_path / "longer", lambda learn: learn.fit(4), **options)[0])


class Centred(nn.Module):
    """Its state is neither a buffer nor a parameter."""

    def __init__(self):
        super().__init__()
        self.centre, self.steps, self.codebook = torch.zeros(3), 0, nn.Parameter(torch.zeros(3), requires_grad=False)

    def forward(self, x):
        if self.training:
            self.steps += 1
            self.centre = self.centre.lerp(x.detach().mean(0), 1 / self.steps)
            self.codebook.data += 0.01
        return x - self.centre + self.codebook * torch.arange(3)


@pytest.mark.slow
def test_a_layers_own_state_is_saved_and_the_probe_leaves_it_alone(tmp_path):
    def fits(learn):
        learn.model.append(Centred())
        learn.fit(3)

    resumed = assert_resumes_exactly(tmp_path, fits, Break(4), Break(1), n=12, every=2)[1]
    assert resumed.model[4].steps == 9 and resumed.model[4].codebook[0] == pytest.approx(0.09)


class Doubles(Callback):
    def before_fit(self):
        self.hook = self.model.register_forward_hook(lambda layer, x, out: out * 2)

    def after_fit(self):
        self.hook.remove()


@pytest.mark.slow
def test_a_hook_that_lasts_for_the_fit_is_no_edit():
    trained = run_script(".", three_epochs, Doubles(), n=8)[0]
    skipped, said = run_script(".", three_epochs, Doubles(), n=8, seed=1)
    assert "it has finished" in said and outcome(skipped) == outcome(trained)

    def edited(learn):
        learn.model[0].register_forward_hook(lambda layer, x, out: -out)
        learn.fit(3)

    with pytest.raises(CheckpointError, match="the model's output"):
        run_script(".", edited, Doubles(), n=8)


class SwapsAndSaves(Callback):
    def before_epoch(self):
        if self.epoch == 1:
            self.learn.loss_func = nn.CrossEntropyLoss(label_smoothing=0.1)

    def after_epoch(self):
        self.learn.save(f"epoch{self.epoch}")
        torch.save(self.model.state_dict(), f"mine{self.epoch}.pt")
        with Path("mine.log").open("a") as log, open("mine.txt", "w") as latest:
            log.write("an epoch\n"), latest.write(str(self.model[0].weight.sum()))


class Prunes(Callback):
    def before_fit(self):
        prune.l1_unstructured(self.model[0], "weight", 0.3)

    def after_fit(self):
        prune.remove(self.model[0], "weight")
        torch.save(self.model.state_dict(), "mine.pt")


@pytest.mark.parametrize("kind", [SwapsAndSaves, Prunes])
def test_events_that_a_restart_repeats_leave_the_users_files_alone(kind):
    def files():
        return {path: path.read_bytes() for path in [*Path().glob("mine*"), *Path().glob("models/epoch*")]}

    trained, before = run_script(".", three_epochs, kind(), n=8)[0], files()
    skipped, said = run_script(".", three_epochs, kind(), n=8, seed=1)
    assert "it has finished" in said and weights(skipped).tolist() == weights(trained).tolist()
    assert before and files() == before


def test_a_first_save_that_fails_is_an_error_before_any_training():
    Path("models").write_text("a file")
    steps = Break(1)
    with pytest.raises(CheckpointError, match=r"could not save models/checkpoint\.pth"):
        run_script(".", three_epochs, steps)
    assert steps.left == 1


def test_a_lazy_layer_that_no_batch_reaches():
    def fits(learn):
        learn.model[2].spare = nn.LazyLinear(2)
        learn.splitter = lambda model: [p for p in model.parameters() if not is_lazy(p)]
        learn.fit(1)

    run_script("broken", fits, Break(1), n=8)
    (resumed, said), (unbroken, _) = run_script("broken", fits, n=8, seed=1), run_script("unbroken", fits, n=8)
    assert "step 1" in said and resumed.model[0].weight.equal(unbroken.model[0].weight)


@pytest.mark.parametrize("wrap", [lambda cb: cb, RankZero])
def test_a_csv_logger_that_would_empty_its_file(wrap):
    Path("history.csv").write_text("earlier rows")
    with pytest.raises(CheckpointError, match=r"CSVLogger empties history\.csv.*HistoryLogger"):
        run_script(".", three_epochs, wrap(CSVLogger()))
    assert Path("history.csv").read_text() == "earlier rows"


@pytest.mark.slow
def test_states_that_cannot_be_spread_over_other_ranks(tmp_path):
    class OwnTotal(Callback):
        total = 0.0

        def after_step(self):
            self.total += self.loss.item()

        def state_dict(self):
            return {"total": self.total}

        def load_state_dict(self, state):
            self.total = state["total"]

    def fits(learn):
        learn.recorder.train_metrics = True
        learn.fit(2)

    run_ranks(2, lambda rank: run_script(tmp_path, fits, OwnTotal(), HistoryLogger(), Break(2))[1])
    with pytest.raises(CheckpointError, match="2 ranks each had their own state_dict for the callback OwnTotal"):
        run_script(tmp_path, fits, OwnTotal(), HistoryLogger())
    run_script(tmp_path, fits, OwnTotal(), HistoryLogger(), Break(1), strict=False)
    learn, said = run_script(tmp_path, fits, OwnTotal(), HistoryLogger())
    assert list(learn.history_logger.df.train_accuracy.isna()) == [True, False] and "accuracy is left empty" in said


class OwnNoise(Callback):
    """Keeps a generator, and its running mean on the learner."""

    def __init__(self, generator):
        self.generator = generator

    def before_batch(self):
        self.learn.drift = getattr(self.learn, "drift", torch.zeros(5)) * 0.9 + float(self.generator.random())
        self.learn.xb = (self.x + self.learn.drift,)


def other_data(learn):
    learn.dls = noisy_learner(".", n=12, first=50 * learn.epoch, seed=learn.epoch).dls


WEIGHT = {"of the loss": 1.0}


class Anneals(Callback):
    def before_fit(self):
        WEIGHT["of the loss"] = 1.0
        self.learn.average = copy.deepcopy(self.model).eval()

    def before_epoch(self):
        WEIGHT["of the loss"] = 1 / (1 + self.epoch)

    def after_loss(self):
        self.learn.loss_grad = (
            self.loss_grad * WEIGHT["of the loss"] + (self.pred - self.average(self.x).detach()).std()
        )

    def after_step(self):
        self.learn.average[0].weight.data.lerp_(self.model[0].weight.data, 0.3)


CHANGES = {
    "a global, and a model on the learner": Anneals,
    "other loaders in each epoch": lambda: in_epoch_1(other_data, again=True),
    "other loaders": lambda: in_epoch_1(other_data),
    "no more shuffling": lambda: in_epoch_1(lambda learn: setattr(learn.dls.train, "shuffle", False)),
    "a loss of the same class": lambda: in_epoch_1(
        lambda learn: setattr(learn, "loss_func", CrossEntropyLossFlat(label_smoothing=0.2))
    ),
    "NumPy's generator": lambda: OwnNoise(np.random.default_rng(0)),
    "Python's generator": lambda: OwnNoise(random.Random(0)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CHANGES)
def test_what_a_callback_changes_elsewhere(name, tmp_path):
    options = {"cbs": lambda: [CHANGES[name]()], "n": 12}
    assert_resumes_exactly(tmp_path, lambda learn: learn.fit(4), Break(7), Break(3), **options)
    assert "it has finished" in run_script(tmp_path / "broken", lambda learn: learn.fit(4), **options)[1]


@pytest.mark.slow
def test_a_dataset_with_an_unseeded_generator_is_the_same_run():
    class Noisy(Items):
        def __getitem__(self, i):
            return self.x[i] + self.noise.normal(), self.y[i]

    def start():
        items = Noisy(12)
        items.noise = np.random.default_rng()
        return run_script(".", three_epochs, train=TfmdDL(items, 4, num_workers=0))[1]

    assert not start() and "it has finished" in start()
