"""Checkpoints that must be refused, saves that fail, and kills."""

import errno
import os
import random
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.mixup import MixUp
from fastai.callback.training import GradientAccumulation
from fastai.losses import FocalLossFlat, L1LossFlat, MSELossFlat
from fastai.optimizer import SGD
from fastcore.imports import noop
from harness import run_ranks
from learners import caught_warnings, weights
from released_runs import SPLITS, described
from resumable import Break, crash, noisy_learner, outcome, run_script
from torch import nn

from fastai_distmetrics.all import (
    CheckpointError,
    DistCheckpoint,
    DistEarlyStopping,
    DistSaveModel,
    DistTerminateOnNaN,
    HistoryLogger,
    read_history,
)
from fastai_distmetrics.checkpoint.fingerprint import differences, fingerprint_of

FILE = Path("models/checkpoint.pth")
FIXTURE = Path(__file__).parents[1] / "fixtures/0.2"


def two_epochs(learn):
    learn.fit_one_cycle(2, 0.02)


def two_epochs_with(owner, name, value):
    def fits(learn):
        setattr(owner(learn), name, value)
        two_epochs(learn)

    return fits


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"width": 6}, r"the shape of 0.weight was \(8, 5\), and is now \(6, 5\)"),
        (
            {"fits": lambda learn: learn.fit_one_cycle(2, 0.03)},
            "learning rate was 0.0008 to 0.02 to .*, and is now 0.0012 to 0.03",
        ),
        ({"fits": lambda learn: learn.fit_flat_cos(2, 0.02)}, "learning rate"),
        ({"bs": 8}, "batch size was 4, and is now 8"),
        ({"n": 47}, "training data was 46, and is now 47"),
        ({"opt_func": SGD}, "optimiser was .*adam_step.*, and is now .*sgd_step"),
        (
            {"fits": two_epochs_with(noop, "loss_func", FocalLossFlat())},
            "was CrossEntropyLossFlat, and is now FocalLoss",
        ),
        (
            {"fits": two_epochs_with(lambda learn: learn.model, "2", nn.Tanh())},
            "type of layer 2 was Dropout, and is now Tanh",
        ),
    ],
)
def test_a_checkpoint_of_something_else(change, named):
    run_script(".", two_epochs, Break(3))
    before, steps = FILE.read_bytes(), Break(1, "before_batch", crash)
    options = {"fits": two_epochs} | change
    with pytest.raises(CheckpointError, match=f"{named}.*resume=False"):
        run_script(".", options.pop("fits"), steps, **options)
    assert FILE.read_bytes() == before and steps.left == 1


def test_losses_in_fastais_wrapper_are_told_apart():
    learn, fits = noisy_learner("."), []
    learn.create_opt()
    for learn.loss_func in (MSELossFlat(), L1LossFlat()):
        fits.append(fingerprint_of(learn, {}))
    assert list(differences(*fits).values()) == ["the loss function was MSELoss, and is now L1Loss"]


@pytest.mark.slow
def test_sync_batch_norm_and_compile_make_no_other_model():
    def wrapped(learn):
        learn.create_opt()
        learn.model = torch.compile(nn.SyncBatchNorm.convert_sync_batchnorm(learn.model), backend="eager")
        two_epochs(learn)

    trained = run_script(".", two_epochs, n=8)[0]
    learn, said = run_script(".", wrapped, n=8, seed=1)
    assert "it has finished" in said and outcome(learn) == outcome(trained)


@pytest.mark.slow
def test_all_ranks_refuse_and_resume_false_is_the_way_out(tmp_path):
    def run(rank):
        folder, afresh = tmp_path / str(rank), lambda: [DistCheckpoint(resume=False)]
        run_script(folder, two_epochs, Break(3))
        with pytest.raises(CheckpointError, match="batch size"):
            run_script(folder, two_epochs, bs=8)
        learn, said = run_script(folder, two_epochs, bs=8, cbs=afresh)
        assert not said and outcome(learn) == outcome(run_script(folder / "other", two_epochs, bs=8)[0])
        assert outcome(learn) == outcome(run_script(folder, two_epochs, bs=8, seed=1)[0])

    run_ranks(2, run)


@pytest.mark.parametrize("make", SPLITS)
def test_another_split_is_noticed_and_moved_data_is_not(make):
    first = described(make(0))
    assert not differences(first, described(make(0, "/scratch/job")))
    assert sum("a split without a seed" in phrase for phrase in differences(first, described(make(1))).values()) == 2


@pytest.mark.slow
def test_damage_is_an_error():
    first, _ = run_script(".", two_epochs)
    whole = FILE.read_bytes()
    at = whole.index(first.model[0].weight.detach().numpy().tobytes())
    flipped = whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
    first.save("weights")
    for damaged in (b"", b"text", whole[: len(whole) // 2], flipped, Path("models/weights.pth").read_bytes()):
        FILE.write_bytes(damaged)
        with pytest.raises(CheckpointError, match=r"checkpoint\.pth is damaged.*resume=False"):
            run_script(".", two_epochs)
        assert FILE.read_bytes() == damaged
    FILE.write_bytes(whole)
    torch.save(torch.load(FILE, weights_only=True) | {"format": 3}, FILE)
    with pytest.raises(CheckpointError, match="has format 3"):
        run_script(".", two_epochs)


class Unstorable(Callback):
    def __init__(self, rank, after):
        self.rank, self.after = rank, after

    def state_dict(self):
        return {"thing": object() if self.rank == 1 and self.learn.train_iter > self.after else None}

    def load_state_dict(self, state):
        pass


def full_disk(learn):
    def fsync(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    os.fsync = fsync


@pytest.mark.slow
def test_a_failed_save_keeps_the_last_good_file_and_raises_if_training_would_be_lost(tmp_path):
    def run(rank):
        unbroken, fsync = outcome(run_script(tmp_path / "unbroken", two_epochs)[0]), os.fsync
        faults = {
            "last": ([Break(5, how=full_disk)], "in epoch 1 .*No space left"),
            "stop": ([Break(5, how=full_disk), Break(5)], "in epoch 0 .*No space left"),
            "state": ([Unstorable(rank, 4)], "callback Unstorable"),
        }
        warned = []
        for name, (cbs, cause) in faults.items():
            with caught_warnings() as texts, pytest.raises(CheckpointError, match=cause):
                run_script(tmp_path / name, two_epochs, *cbs, every=2)
            os.fsync = fsync
            resumed, said = run_script(tmp_path / name, two_epochs)
            assert outcome(resumed) == unbroken and (rank or "epoch 0, step 4" in said)
            warned.append("Training goes on" in " ".join(texts))

        steps = Break(2)
        with pytest.raises(CheckpointError, match="callback Unstorable"):
            run_script(tmp_path / "early", two_epochs, Unstorable(rank, 0), steps)
        return warned[0], steps.left

    assert run_ranks(2, run) == [(True, 1), (False, 1)]
    assert set(os.listdir(tmp_path / "last/models")) - {".checkpoint.pth.lock"} == {"checkpoint.pth"}


@pytest.mark.slow
@pytest.mark.parametrize("cbs", [list, lambda: [GradientAccumulation(12)], lambda: [DistTerminateOnNaN()]])
def test_spoiled_weights_are_never_saved(cbs, tmp_path):
    def poison(learn):
        learn.loss_grad, learn.loss = learn.loss_grad * torch.nan, learn.loss * torch.nan

    with caught_warnings() as texts:
        spoiled, _ = run_script(".", two_epochs, Break(5, "after_loss", poison), every=1, cbs=cbs)
    assert np.isfinite(weights(spoiled)).all() or any("is NaN" in text for text in texts)
    resumed, said = run_script(".", two_epochs, cbs=cbs)
    assert "epoch 0, step 4" in said and outcome(resumed) == outcome(run_script("unbroken", two_epochs, cbs=cbs)[0])


@pytest.mark.slow
def test_a_buffer_may_hold_an_infinity():
    def fits(learn):
        learn.model.register_buffer("mask", torch.tensor([-torch.inf]))
        two_epochs(learn)

    run_script(".", fits, Break(3))
    assert "step 3" in run_script(".", fits)[1]


@pytest.mark.slow
@pytest.mark.parametrize("epoch", [0, 1])
def test_a_crash_between_the_row_and_the_checkpoint(epoch):
    run_script(".", two_epochs, Break(epoch + 1, "after_epoch", crash, False), HistoryLogger())
    assert len(read_history("history.csv")) == epoch + 1
    run_script(".", two_epochs, HistoryLogger())
    assert read_history("history.csv")[["fit", "epoch"]].to_numpy().tolist() == [[0, 0], [0, 1]]


@pytest.mark.slow
def test_kills_at_any_moment(tmp_path):
    def script(folder, *more):
        cbs = [MixUp(), GradientAccumulation(8), HistoryLogger(), DistSaveModel(), *more]
        return run_script(folder, lambda learn: learn.fine_tune(4, 0.02, 2), *cbs, every=1, n=32)[0]

    def until_killed(pipe):
        """Says when its first step is about to be saved. After a second step and its save, it only waits."""
        script(
            tmp_path / "killed", Break(1, how=lambda _: os.write(pipe, b".")), Break(3, how=lambda _: time.sleep(99))
        )

    def run(rank):
        start, chance = time.perf_counter(), random.Random(0)
        unbroken = outcome(script(tmp_path / "unbroken"))
        step = (time.perf_counter() - start) / (6 * 8)
        for _ in range(20):
            reader, writer = os.pipe()
            if not (child := os.fork()):
                try:
                    until_killed(writer)
                finally:
                    os._exit(1)
            os.close(writer)
            assert os.read(reader, 1), "it could not resume"
            os.close(reader)
            time.sleep(chance.uniform(0, 3 * step))
            os.kill(child, signal.SIGKILL)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        assert outcome(script(tmp_path / "killed")) == unbroken

    run_ranks(1, run, timeout=300)
    killed, unbroken = (read_history(tmp_path / name / "history.csv") for name in ("killed", "unbroken"))
    assert killed[["fit", "epoch", "valid_loss"]].equals(unbroken[["fit", "epoch", "valid_loss"]])
    assert not list(tmp_path.rglob("*.tmp"))


def released_script(*breaks):
    cbs = [GradientAccumulation(8), DistEarlyStopping(patience=9, restore_best=True), DistSaveModel()]
    return run_script(".", lambda learn: learn.fit_one_cycle(3, 0.02), *cbs, *breaks, valid_bs=2)


def test_the_checkpoint_of_release_0_2():
    """The fixture is the file of `released_script(Break(14))`."""
    FILE.parent.mkdir()
    shutil.copy(FIXTURE / "checkpoint.pth", FILE)
    state = torch.load(FILE, weights_only=True)
    starts = []
    learn, said = released_script(Break(1, "before_batch", lambda learn: starts.append(learn.model[0].weight.clone())))
    assert state["format"] == 1 and "fit 0, epoch 1, step 3" in said and starts[0].equal(state["model"]["0.weight"])
    assert len(learn.recorder.losses) == 33 and len(learn.recorder.values) == 3


@pytest.mark.parametrize(
    "options",
    [
        {"every": 0},
        {"every": 2.5},
        {"every": True},
        {"every_s": -1},
        {"every_s": "1"},
        {"fname": 3},
        {"resume": "no"},
        {"strict": "no"},
    ],
)
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        DistCheckpoint(**options)
