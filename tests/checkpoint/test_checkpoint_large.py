"""States that are large enough to be mapped, sent in pieces and set aside in a file."""

import errno
import os

import pytest
import torch
from fastai.callback.core import Callback
from gpus import GPU
from harness import run_ranks
from learners import scripted
from resumable import Break, assert_resumes_exactly, crash, noisy_learner, outcome, run_script
from torch import nn

from fastai_distmetrics.all import CheckpointError, DistCheckpoint, DistSaveModel, DistStop, PeakMem
from fastai_distmetrics.checkpoint import packing
from fastai_distmetrics.checkpoint.checkpoint_file import CheckpointFile, Position
from fastai_distmetrics.checkpoint.packing import checksum, packed
from fastai_distmetrics.profiling.probes import MIB, Window, kernel_gauge


class AverageInPlace(Callback):
    """Validates with an average, which it copies into the weights behind autograd's back. Each rank has its own."""

    order = 20  # the model is on its device by then

    def before_fit(self):
        self.weight = max(self.model.parameters(), key=torch.numel).data
        self.mean = torch.zeros_like(self.weight)

    def after_step(self):
        self.mean.lerp_(self.weight + self.loss.item(), 0.5)

    def _swap(self):
        weight = self.weight.clone()
        self.weight.copy_(self.mean)
        self.mean.copy_(weight)

    after_train = after_validate = _swap

    def state_dict(self):
        return {"mean": self.mean}

    def load_state_dict(self, state):
        self.mean = state["mean"]


def widened(learn, width):
    learn.model.insert(3, nn.Sequential(nn.Linear(8, width), nn.Linear(width, width), nn.Linear(width, 8)))
    return learn


@pytest.mark.slow
def test_a_stop_in_a_validation_that_has_overwritten_the_weights(tmp_path):
    def run(rank):
        def cbs():
            return [AverageInPlace(), DistSaveModel()]

        def fits(learn):
            widened(learn, 600).fit(3)

        breaks = Break(3, training=False), Break(1)
        runs = assert_resumes_exactly(tmp_path / str(rank), fits, *breaks, cbs=cbs, n=16)
        assert runs[0].average_in_place.mean.equal(runs[1].average_in_place.mean)
        return runs[2]

    assert "epoch 2, step 1" in run_ranks(2, run)[0]
    assert not [name for name in os.listdir(tmp_path / "0/broken/models") if "tmp" in name]


@pytest.mark.cuda
def test_on_an_accelerator_with_a_file_that_loads_on_the_cpu(tmp_path):
    def script(folder, *breaks, seed=0):
        learn = widened(
            noisy_learner(folder, [DistCheckpoint(), DistStop(exit=False), AverageInPlace(), *breaks], seed, n=8), 600
        )
        learn.dls.to(GPU)
        learn.fit(2)
        return learn

    script(tmp_path / "broken", Break(2, training=False))
    state = torch.load(tmp_path / "broken/models/checkpoint.pth", weights_only=True)
    assert state["model"]["3.1.weight"]["args"][0].is_cpu
    resumed, unbroken = script(tmp_path / "broken", seed=1), script(tmp_path / "unbroken")
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict())
    torch.testing.assert_close(resumed.average_in_place.mean, unbroken.average_in_place.mean)


@pytest.mark.slow
def test_the_checkpoint_has_our_best_model_though_another_job_has_replaced_its_file():
    def fits(learn):
        scripted(learn, [2, 1]).fit(2)

    def replace(learn):
        (learn.path / "models/model.pth").write_text("another job's")

    options = {"cbs": lambda: [DistSaveModel("score")], "n": 8, "every": 1}
    run_script("broken", fits, Break(3, how=replace), Break(4, how=crash), **options)
    assert outcome(run_script("broken", fits, **options)[0]) == outcome(run_script("unbroken", fits, **options)[0])


def test_an_optimiser_that_is_changed_in_validation_is_not_saved_as_if_it_were_not():
    def spoil(learn):
        for state in learn.opt.state.values():
            state["grad_avg"].zero_()

    with pytest.raises(CheckpointError, match="has changed the optimiser's tensors"):
        breaks = Break(1, how=spoil, training=False), Break(2, training=False)
        run_script(".", lambda learn: widened(learn, 200).fit(1), *breaks, n=8)


@pytest.mark.slow
def test_a_disk_that_is_too_full_to_set_the_state_aside_does_not_end_the_fit(monkeypatch):
    def write(self, data, write=packing._PiecewiseWriter.write):
        if not torch.serialization.get_crc32_options() and self.file.tell() > 1000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(self, data)

    monkeypatch.setattr(packing._PiecewiseWriter, "write", write)
    with pytest.warns(UserWarning, match="No space left.*Training goes on"):
        learn = run_script(".", lambda learn: widened(learn, 600).fit(1), n=4)[0]
    assert len(learn.recorder.values) == 1 and not [name for name in os.listdir("models") if "tmp" in name]


def as_checkpoint(state):
    return packed(state | {"fits": [], "ranks": [], "position": vars(Position())})


@pytest.mark.slow
@pytest.mark.skipif(kernel_gauge() is None, reason="it needs Linux's high-water mark")
def test_writing_and_checking_a_file_hold_no_copy_of_it(tmp_path):
    state, file = {"weight": [torch.ones(MIB) for _ in range(16)]}, CheckpointFile(tmp_path / "large.pth")  # 64 MiB
    window = Window(kernel_gauge())
    file.write(as_checkpoint(state))
    loaded = file.load()
    CheckpointFile(tmp_path / "again.pth").write(loaded.state)
    assert window.close()["max_used"] < 24
    assert torch.load(tmp_path / "again.pth", weights_only=True)["weight"][-1].equal(state["weight"][-1])


@pytest.mark.slow
def test_the_learners_state_is_not_copied_for_a_validation():
    class Mark(Callback):
        order = 0

        def after_batch(self):
            if self.training:
                self.window = Window(self.peak_mem._gauges["cpu"])

        def after_validate(self):
            self.kept = self.window.close()["used"]

    learn, _ = run_script(".", lambda learn: widened(learn, 3000).fit(1), Mark(), PeakMem(), n=4)
    assert learn.mark.kept < 20  # MiB; the weights take 34, and the state 103


def test_views_and_layouts_are_saved_as_their_elements(tmp_path):
    base, images = torch.rand(2**18), torch.rand(4, 3, 64, 64)
    state = {"view": base[:5], "images": images.to(memory_format=torch.channels_last), "tied": [images, images]}
    file = CheckpointFile(tmp_path / "file.pth")
    file.write(as_checkpoint(state))
    assert file.path.stat().st_size < 2.1 * images.nbytes and file.load().state["view"].equal(base[:5])
    assert checksum(state["images"]) == checksum(images)
