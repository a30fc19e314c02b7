"""No run gets another's result in silence, and an unchanged script is never refused."""

import errno
import io
import os
import shutil
import signal
import time
import zipfile
from functools import partial
from pathlib import Path

import filelock
import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.mixup import MixUp
from fastai.callback.progress import CSVLogger
from fastai.callback.tracker import SaveModelCallback
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.data.core import Datasets
from fastai.data.transforms import RandomSplitter
from fastai.optimizer import SGD, Adam
from fastai.torch_core import set_seed, trainable_params
from fastai.vision.augment import aug_transforms
from harness import run_ranks
from learners import On, caught_warnings, weights
from released_runs import described, fine_tuned
from resumable import Break, Crash, crash, noisy_learner, outcome, run_script

from fastai_distmetrics.all import (
    CheckpointError,
    DistCheckpoint,
    DistEarlyStopping,
    DistSaveModel,
    DistStop,
    DistTerminateOnNaN,
    HistoryLogger,
    NamedRun,
    read_history,
)
from fastai_distmetrics.checkpoint import checkpoint_file, fingerprint
from fastai_distmetrics.checkpoint.packing import packed
from fastai_distmetrics.core import files

FILE = Path("models/checkpoint.pth")
FIXTURE = Path(__file__).parents[1] / "fixtures/0.2"


def differences(saved, here):
    return list(fingerprint.differences(saved, here).values())


def start(*breaks, change=None, folder=".", fits=lambda learn: learn.fit(1), n=8, **options):
    """One start of a script with two steps an epoch. Returns its learner, what it printed, and its warnings."""

    def script(learn):
        if change is not None:
            change(learn)
        fits(learn)

    with caught_warnings() as texts:
        learn, said = run_script(folder, script, *breaks, n=n, **options)
    return learn, said, " ".join(texts)


class Penalty(Callback):
    def __init__(self, strength, log_dir):
        self.strength, self.log_dir, self.built_at = strength, log_dir, time.time()

    def after_loss(self):
        self.learn.loss_grad += self.strength * self.learn.pred.square().mean()


def setting(name, make):
    return lambda value: lambda learn: setattr(learn, name, make(value))


def adding(make):
    return lambda value: lambda learn: learn.add_cb(make(value))


def dropout(p):
    return lambda learn: setattr(learn.model[2], "p", p)


def frozen_to(n):
    return lambda learn: learn.freeze_to(n)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "old", "new", "named"),
    [
        (dropout, 0.1, 0.5, "p of Dropout '2' was 0.1, and is now 0.5"),
        (setting("opt_func", lambda x: partial(Adam, eps=x)), 1e-5, 1e-3, "eps of the optimiser was 1e-05"),
        (adding(MixUp), 0.4, 0.2, "alpha of MixUp was 0.4, and is now 0.2"),
        (adding(lambda kind: kind()), GradientClip, GradientAccumulation, "was [GradientClip], and is now [Gradi"),
        (adding(lambda x: Penalty(x, f"logs/{time.time()}")), 1, 2, "strength of Penalty was 1, and is now 2"),
        (setting("wd_bn_bias", bool), 0, 1, "wd_bn_bias of the learner was False, and is now True"),
        (frozen_to, 0, 1, "frozen layers was [], and is now [0.weight, 0.bias]"),
    ],
)
def test_a_plain_setting(change, old, new, named):
    for folder, breaks in {"stopped": [Break(1)], "finished": []}.items():
        start(*breaks, change=change(old), folder=folder)
        before = (folder / FILE).read_bytes()
        with pytest.raises(CheckpointError) as refusal:
            start(change=change(new), folder=folder)
        assert named in str(refusal.value) and (folder / FILE).read_bytes() == before

    _, said, warned = start(change=change(new), folder="stopped", strict=False)
    assert "step 1" in said and named in said and not warned
    assert "it has finished" in start(change=change(new), folder="stopped")[1]


def test_the_schedule_of_the_momentum():
    start(fits=lambda learn: learn.fit_one_cycle(1))
    with pytest.raises(CheckpointError, match=r"schedule of mom was 0\.95 to 0\.85"):
        start(fits=lambda learn: learn.fit_one_cycle(1, moms=(0.9, 0.8, 0.9)))


def test_the_rest_of_the_run_has_the_new_hyperparameter():
    start(Break(1))
    learn = start(opt_func=partial(Adam, mom=0.5), strict=False)[0]
    assert [group["mom"] for group in learn.opt.hypers] == [0.5, 0.5]


def test_the_arguments_inside_fastais_augmentations():
    def with_transforms(**options):
        dls = noisy_learner(".").dls
        dls.train.after_batch.add(aug_transforms(**options))
        return described(dls)

    assert not differences(with_transforms(), with_transforms())
    (rotation,) = differences(with_transforms(), with_transforms(max_rotate=20))
    assert rotation.startswith("max_deg of rotate_mat") and rotation.endswith("was 10, and is now 20")
    assert "list of transforms was [" in differences(with_transforms(), with_transforms(max_lighting=0))[0]


@pytest.mark.slow
def test_what_training_changes_is_no_setting():
    class Anneal(Callback):
        def after_epoch(self):
            self.learn.model[2].p /= 2

    def fits(learn):
        learn.fit_one_cycle(1, cbs=Anneal())
        learn.fit(1)

    start(fits=fits)
    assert not start(fits=fits)[2]
    shutil.rmtree("models/finished_fits")  # so the second fit does not find the first one's last dropout rate
    with pytest.raises(CheckpointError, match="output on a training batch"):
        start(fits=fits)


@pytest.mark.slow
def test_a_repeated_cell_that_unfreezes_between_its_fits():
    def cell():
        learn.fit(1)
        learn.unfreeze()
        learn.fit(2)

    learn = noisy_learner(".", [DistCheckpoint(every=1), Break(4, how=crash)], n=8)
    learn.freeze()
    with pytest.raises(Crash):
        cell()
    with caught_warnings() as texts:
        cell()
    assert not [text for text in texts if "heckpoint" in text]


@pytest.mark.slow
def test_on_two_ranks(tmp_path):
    def other_freezing(old, new):
        options = {"folder": tmp_path / f"{old}", "n": 24}
        stopped = start(Break(1), change=frozen_to(old), **options)[0]
        learn = start(change=frozen_to(new), strict=False, **options)[0]
        assert learn.model[0].weight.equal(stopped.model[0].weight) == bool(new)
        return [p.tolist() for p in learn.model.parameters()]

    def other_freezing_than_in_release_0_2():
        with pytest.MonkeyPatch.context() as patch, pytest.raises(CheckpointError) as refusal:
            patch.setattr("fastai.learner.Learner.unfreeze", lambda learn: None)
            fine_tuned(tmp_path / "released")
        return str(refusal.value)

    def run(rank):
        trained = other_freezing(0, 1), other_freezing(1, 0)
        start(Break(1), folder=tmp_path / f"node {rank}", n=24)
        with pytest.raises(CheckpointError, match=r"Rank 0 has no checkpoint, but rank 1.*node 0/models"):
            start(folder=tmp_path / f"node {1 - rank}", n=24)
        assert not start(folder=tmp_path / f"node {1 - rank}", n=32)[1]  # that file is another run's
        return trained, other_freezing_than_in_release_0_2()

    shutil.copytree(FIXTURE / "two_ranks", tmp_path / "released")
    (first, warned), (second, _) = run_ranks(2, run)
    assert first == second and "frozen layers was [], and is now [0.weight, 0.bias]" in warned


@pytest.mark.slow
def test_the_users_seed_takes_effect_behind_a_seeded_split_and_between_two_fits():
    def losses(folder, first, between=None):
        learn = noisy_learner(folder, [DistCheckpoint()], n=8)
        set_seed(first)
        RandomSplitter(seed=42)(range(9))
        learn.fit(1)
        if between is not None:
            set_seed(between)
        learn.fit(1)
        return outcome(learn)["losses"]

    assert losses("a", 1) == losses("b", 1) != losses("c", 2)
    assert losses("d", 1, 5) == losses("e", 1, 5) != losses("f", 1, 6)
    assert losses("d", 1, 5) == losses("e", 1, 5)
    with pytest.raises(CheckpointError, match="the seed of NumPy was 1, and is now 2"):
        losses("a", 2)
    with pytest.raises(CheckpointError, match=r"in fit 1 .*the seed of torch was 5, and is now 6"):
        losses("d", 1, 6)


def test_the_ways_out_in_their_order():
    start()
    with pytest.raises(CheckpointError, match=r"other items.*NamedRun.*undo.*strict=False.*resume=False"):
        start(first=1)
    with pytest.raises(CheckpointError, match=r"the shape of 0\.weight") as refusal:
        start(width=6, strict=False)
    assert "strict" not in str(refusal.value)


class Scaled(torch.nn.Module):
    def __init__(self, by):
        super().__init__()
        self.by = by

    def forward(self, x):
        return x * self.by


@pytest.mark.parametrize("breaks", [list, lambda: [Break(1)]], ids=["finished", "stopped"])
def test_a_learner_that_the_probe_refuses_keeps_its_own_weights_and_no_file_changes(breaks):
    def build(by):
        learn = noisy_learner(".", [DistCheckpoint(), DistSaveModel(), HistoryLogger()], n=8)
        learn.model.append(Scaled(by))
        return learn

    build(1).fit(2, cbs=[DistStop(every=1, exit=False), *breaks()])
    learn, ends = build(2), []
    files, before = {path: path.read_bytes() for path in Path().rglob("*.*")}, weights(learn)
    with pytest.raises(CheckpointError, match="the model's output on a validation batch is not what it was"):
        learn.fit(2, cbs=On(after_fit=ends.append))
    assert (weights(learn) == before).all() and not ends
    assert files == {path: path.read_bytes() for path in Path().rglob("*.*")}


@pytest.mark.slow
@pytest.mark.parametrize("edit", [{"bs": 2}, {"opt_func": SGD}, {"first": 1}, {"splitter": trainable_params}])
def test_an_edit_that_is_meant_goes_on_with_the_saved_weights(edit):
    def fits(learn):
        learn.fit(1)
        learn.fit(2)

    def note(learn):
        first.append(weights(learn))

    first, stopped = [], start(Break(5), fits=fits, cbs=lambda: [HistoryLogger()])[0]
    learn = start(Break(1, "before_batch", note), fits=fits, cbs=lambda: [HistoryLogger()], strict=False, **edit)[0]
    assert (first[0] == weights(stopped)).all() and list(learn.history_logger.df.fit) == [0, 1, 1]
    assert start(fits=fits, **edit)[1].count("Skipping") == 2


@pytest.mark.slow
def test_another_setting_just_after_a_fits_end_keeps_its_rows():
    def script(lr, *breaks):
        return start(*breaks, fits=lambda learn: [learn.fit(1), learn.fit(1, lr)], cbs=lambda: [HistoryLogger()])[0]

    script(0.1, Break(3, how=crash))
    assert list(script(0.2).history_logger.df.fit) == [0, 1] == list(read_history("history.csv").fit)


@pytest.mark.slow
def test_the_file_is_a_sound_zip_and_its_copies_keep_its_permissions():
    start()
    FILE.chmod(0o600)
    start(fits=lambda learn: [learn.fit(1), learn.fit(1, cbs=DistEarlyStopping())])
    start(cbs=lambda: [DistCheckpoint(resume=False)])
    copies = list(Path("models").rglob("*.pth"))
    assert len(copies) == 4 and {path.stat().st_mode & 0o777 for path in copies} == {0o600}
    assert all(zipfile.ZipFile(path).testzip() is None for path in copies)


def test_a_best_model_that_would_run_code_is_not_written_or_loaded():
    class Planted:
        def __reduce__(self):
            return Path("ran").touch, ()

    start(Break(3), fits=lambda learn: learn.fit(2), cbs=lambda: [DistSaveModel()])
    file, planted = checkpoint_file.CheckpointFile(FILE), io.BytesIO()
    torch.save(Planted(), planted)
    file.write(file.load().state | {"files": {"callback DistSaveModel": packed(planted.getvalue())}})
    best = Path("models/model.pth").read_bytes()
    with pytest.raises(CheckpointError, match="holds more than weights"):
        start(fits=lambda learn: learn.fit(2), cbs=lambda: [DistSaveModel()])
    assert not Path("ran").exists() and Path("models/model.pth").read_bytes() == best


def test_resume_false_keeps_the_replaced_file():
    def afresh(*breaks):
        return start(*breaks, cbs=lambda: [DistCheckpoint(resume=False)], seed=5)[2]

    trained = start()[0]
    before = FILE.read_bytes()
    assert "kept as models/checkpoint.replaced.pth" in afresh(Break(1, how=crash))
    afresh(Break(1, how=crash))  # the file that this replaces has no training
    kept = Path("models/checkpoint.replaced.pth")
    assert kept.read_bytes() == before
    kept.replace(FILE)
    assert outcome(start()[0]) == outcome(trained)


def test_files_in_a_folder_of_another_name():
    def files(train, valid, first=0):
        paths = [Path(folder, f"{i}.jpg") for folder in (*train, valid) for i in range(first, first + 6)]
        splits = [list(range(len(paths) - 6)), list(range(len(paths) - 6, len(paths)))]
        return described(Datasets(paths, [lambda path: 0.0] * 2, splits=splits).dataloaders(bs=2, num_workers=0))

    job = files(["/scratch/17"], "/scratch/17")
    assert not differences(job, files(["/scratch/18"], "/scratch/18"))
    assert len(differences(job, files(["/scratch/18"], "/scratch/18", first=1))) == 2
    patients = files(["/data/ann", "/data/bo"], "/data/cy")
    assert differences(patients, files(["/data/ann", "/data/cy"], "/data/bo"))


@pytest.mark.parametrize(
    ("fname", "saver"),
    [("model", DistSaveModel), ("model", SaveModelCallback), ("model_0", partial(DistSaveModel, every_epoch=True))],
)
def test_the_name_of_the_best_model(fname, saver):
    learn = noisy_learner(".", [DistCheckpoint(fname), saver()])
    before = weights(learn)
    with pytest.raises(CheckpointError, match=f"would both write models/{fname}.pth"):
        learn.fit(1)
    assert (weights(learn) == before).all() and not Path("models").exists()


@pytest.mark.slow
def test_a_live_job_blocks_and_a_killed_one_does_not(tmp_path):
    def wait_with_a_worker(pipe):
        if not os.fork():  # as a loader's worker, which outlives a killed job for a while
            os.write(pipe, f"{os.getpid()}".encode())
        time.sleep(60)
        os._exit(1)

    def run(rank):
        files._WAIT_S = 0.05
        reader, writer = os.pipe()
        if not (job := os.fork()):
            try:
                start(Break(2, how=lambda _: wait_with_a_worker(writer)), folder=tmp_path, every=1)
            finally:
                os._exit(1)
        os.close(writer)
        worker = int(os.read(reader, 20))
        try:
            try:
                with pytest.raises(
                    CheckpointError, match=r"Another job is training with .*NamedRun.*\.checkpoint\.pth\.lock"
                ):
                    start(folder=tmp_path)
            finally:
                os.kill(job, signal.SIGKILL)
                os.waitpid(job, 0)
            assert "epoch 0, step 1" in start(folder=tmp_path)[1]
        finally:
            os.kill(worker, signal.SIGKILL)

    run_ranks(1, run)


@pytest.mark.parametrize("error", [NotImplementedError(), OSError(errno.ENOLCK, "No locks available")])
def test_a_file_system_without_locks(error, monkeypatch):
    def acquire(*args, **kwargs):
        raise error

    monkeypatch.setattr(filelock.FileLock, "acquire", acquire)
    assert not start()[2] and torch.load(FILE, weights_only=True)["position"]["stage"] == "finished"


def test_a_scripted_layer():
    def scripted(learn):
        learn.model[2] = torch.jit.script(learn.model[2])

    start(change=scripted)
    assert "it has finished" in start(change=scripted)[1]


@pytest.mark.slow
def test_training_that_another_job_has_saved_between_two_fits():
    first = start()[0]
    start()  # it only skips
    first.fit(1)
    start(fits=lambda learn: [learn.fit(1) for _ in range(3)])
    before = FILE.read_bytes()
    for _ in range(2):
        with pytest.raises(CheckpointError, match="Another job or learner has saved"):
            first.fit(1, lr=0.5)
    assert FILE.read_bytes() == before


def test_a_refused_job_leaves_the_live_jobs_log(monkeypatch):
    monkeypatch.setattr(files, "_WAIT_S", 0.01)
    noisy_learner(".", [CSVLogger(append=True), DistCheckpoint()], n=8).fit(1)
    second = noisy_learner(".", [CSVLogger(append=True), DistCheckpoint()], n=8)
    with checkpoint_file.CheckpointFile(FILE).locked(""):
        with pytest.raises(CheckpointError, match="Another job is training"):
            second.fit(1)
        assert len(Path("history.csv").read_text().splitlines()) == 2
        second.remove_cb(CSVLogger).validate()  # which needs no lock


def test_the_advice_suits_a_learner_with_a_named_run():
    def named():
        return [NamedRun("a")]

    start(cbs=named)
    said = start(cbs=named)[1]
    assert said.startswith("Skipping this fit") and "NamedRun" not in said
    with pytest.raises(CheckpointError, match="add the value that differs to NamedRun's params") as refusal:
        start(cbs=named, lr=0.5)
    assert "in fit" not in str(refusal.value)


@pytest.mark.slow
def test_resume_false_keeps_the_ends_of_fits_and_advises_against_a_restart():
    start(fits=lambda learn: learn.fine_tune(1))
    end = Path("models/finished_fits/checkpoint.0.pth").read_bytes()
    _, said, warned = start(Break(1), cbs=lambda: [DistCheckpoint(resume=False)])
    assert "take out resume=False first" in said and "checkpoint.replaced.pth" in warned
    assert Path("models/finished_fits/checkpoint.replaced.0.pth").read_bytes() == end


@pytest.mark.slow
def test_a_fit_that_ended_on_nan_is_not_called_finished():
    def spoil(learn):
        learn.loss_grad = learn.loss = learn.loss_grad * torch.nan

    def script(n_fits):
        return {"cbs": lambda: [DistTerminateOnNaN()], "fits": lambda learn: [learn.fit(1) for _ in range(n_fits)]}

    start(Break(1, "after_loss", spoil), **script(2))
    for _ in range(2):  # the first of them saves again
        _, said, warned = start(**script(3))
        assert "Skipping fit 0: it has diverged" in said and "Skipping fit 1: it has finished" in said and not warned
