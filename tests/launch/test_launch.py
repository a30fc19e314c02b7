"""`dist_launch` from a plain process. Its cell in a notebook is in test_launch_jupyter.py."""

import contextlib
import io
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
from unittest import mock

import psutil
import pytest
import torch
from accelerate import Accelerator, notebook_launcher
from fastai.callback.progress import ShowGraphCallback
from fastai.metrics import accuracy
from fastai.torch_core import num_distrib, rank_distrib
from gpus import GPU, gpu
from harness import run_ranks
from learners import Trail, assert_same, caught_warnings, classifier, weights
from processes import has_ended, note_pids, noted_pids, until

from fastai_distmetrics.all import GatherMetrics, dist_launch
from fastai_distmetrics.ranks.ranks import Ranks


def in_a_fresh_process(func):
    return run_ranks(1, lambda rank: func())[0]


@pytest.mark.slow
def test_it_trains_after_the_caller_has_used_torch_and_leaves_the_caller_as_it_was():
    def train(epochs):
        torch.randn(300, 300) @ torch.randn(300, 300)
        learn = classifier(
            norm=True, metrics=[accuracy, Trail()], quiet=False, cbs=[GatherMetrics(), ShowGraphCallback()]
        )
        torch.nn.SyncBatchNorm.convert_sync_batchnorm(learn.model, process_group=None)
        with caught_warnings() as texts, learn.distrib_ctx(in_notebook=True):
            learn.fit(epochs)
            return learn, learn.validate(), torch.distributed.get_world_size(), texts

    def run():
        torch.set_num_threads(2)
        (torch.randn(300, 300, requires_grad=True) @ torch.randn(300, 300)).exp().sum().backward()
        Accelerator()
        before = dict(os.environ), signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
        learn, values, size, texts = dist_launch(train, 3, 2, cpu=True)
        assert (dict(os.environ), signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == before
        assert torch.get_num_threads() == 2 and not psutil.Process().children()
        assert size == 3 and not [text for text in texts if "BatchNorm" in text]
        assert (weights(learn) != weights(classifier(norm=True))).any()
        assert_same(values, learn.remove_cb(GatherMetrics).validate())

    in_a_fresh_process(run)


@pytest.mark.slow
@pytest.mark.parametrize("nproc", [1, 2])
def test_ranks_print_whole_lines_and_start_from_the_callers_random_state(nproc):
    def talk():
        for i in range(50):
            print("rank", rank_distrib(), "line", i)
        print("unfinished", end="", file=sys.stderr)
        return Ranks(rank_distrib(), nproc).gather("draws", (random.random(), torch.rand(1).item(), os.getpid()))

    def run():
        with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
            draws = dist_launch(talk, nproc, cpu=True)
        assert {draw[:2] for draw in draws} == {(random.random(), torch.rand(1).item())}
        assert len({os.getpid(), *(draw[2] for draw in draws)}) == nproc + 1
        return out.getvalue(), err.getvalue()

    out, err = in_a_fresh_process(run)
    assert sorted(out.splitlines()) == sorted(f"rank {r} line {i}" for r in range(nproc) for i in range(50))
    assert err == "unfinished" * nproc


class Odd(Exception):
    def __init__(self, *, size):
        super().__init__(f"size {size}")


def planted_fault():
    raise KeyError("planted")


def raise_odd():
    raise Odd(size=3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "kind", "text", "frame"),
    [
        (planted_fault, KeyError, "planted", "in planted_fault"),
        ("shared", KeyError, "planted", "in planted_fault"),
        (raise_odd, RuntimeError, "Odd: size 3", "in raise_odd"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), RuntimeError, "Rank 1 was killed by SIGKILL", ""),
        (lambda: os._exit(3), RuntimeError, r"Rank 1 exited \(code 3\)", ""),
    ],
    ids=["raised", "raised on all", "not picklable", "killed", "exited"],
)
def test_the_cause_of_a_failure_is_raised_and_not_its_effect_on_rank_0(fault, kind, text, frame):
    def work():
        if fault == "shared":
            Ranks(rank_distrib(), 2).together("a step", planted_fault if rank_distrib() else list)
        elif rank_distrib():
            fault()
        torch.distributed.barrier()

    def run():
        with pytest.raises(kind, match=text) as caught:
            dist_launch(work, 2, cpu=True)
        assert not psutil.Process().children()
        return str(caught.value.__cause__)

    trace = in_a_fresh_process(run)
    assert not frame or (frame in trace and trace.startswith("on rank 1"))


@pytest.mark.slow
def test_training_the_callers_learner_says_how_to_get_its_weights():
    outside = classifier()

    def train(is_outside):
        learn = outside if is_outside else classifier()
        with contextlib.redirect_stdout(io.StringIO()) as said, learn.distrib_ctx():
            learn.validate()
            learn.fit(2)
        return said.getvalue(), learn.model.state_dict()

    said, state = dist_launch(train, 2, True, cpu=True)
    assert said.count("load_state_dict(dist_launch") == 1
    assert not torch.equal(outside.model[0].weight, state["0.weight"])
    assert "dist_launch" not in dist_launch(train, 2, False, cpu=True)[0]
    outside.model.load_state_dict(state)


@pytest.mark.slow
def test_a_result_that_cannot_be_sent_is_named():
    def run():
        with pytest.raises(TypeError, match=r"has finished, but its result cannot be sent.*lock"):
            dist_launch(threading.Lock, 2, cpu=True)

    in_a_fresh_process(run)


@pytest.mark.slow
def test_ranks_end_when_their_caller_is_killed(tmp_path):
    def work():
        note_pids(tmp_path)
        time.sleep(100)

    def run():
        caller = multiprocessing.Process(target=dist_launch, args=(work, 2), kwargs={"cpu": True})
        caller.start()
        until(lambda: len(noted_pids(tmp_path)) == 6)
        caller.kill()
        until(lambda: all(map(has_ended, noted_pids(tmp_path))))

    in_a_fresh_process(run)


@pytest.mark.slow
def test_colab_gets_its_ranks_too():
    def run():
        with mock.patch("IPython.get_ipython", return_value="<google.colab._shell.Shell>"):
            return dist_launch(num_distrib, 2, cpu=True)

    assert in_a_fresh_process(run) == 2


@pytest.mark.slow
def test_a_launcher_that_asks_for_cuda_before_it_forks_does_not_start_the_driver():
    def launcher_before_accelerate_1_14(*args, **kwargs):
        driver = mock.Mock(side_effect=RuntimeError("the driver was started"))
        with (
            mock.patch("torch.cuda._is_compiled", return_value=True),
            mock.patch("torch.cuda.device_count", return_value=0),  # it asks NVML, which is safe
            mock.patch("torch._C._cuda_getDeviceCount", driver, create=True),
        ):
            torch.cuda.is_available()
        notebook_launcher(*args, **kwargs)

    def run():
        os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
        with mock.patch("fastai_distmetrics.launch.launch.notebook_launcher", launcher_before_accelerate_1_14):
            return dist_launch(num_distrib, 2, cpu=True)

    assert in_a_fresh_process(run) == 2


def test_bad_calls_are_refused_before_anything_starts(monkeypatch):
    with pytest.raises(TypeError, match="without calling it"):
        dist_launch(None, 2)
    for nproc in (0, 1.5, None):
        with pytest.raises(ValueError, match="nproc must be"):
            dist_launch(list, nproc)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(ValueError, match="3 ranks need 3 GPUs, and this machine has 2"):
        dist_launch(list, 3)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    with pytest.raises(RuntimeError, match=r"already used CUDA.*Restart the kernel"):
        dist_launch(list, 2)
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(RuntimeError, match="already one of 4 ranks"):
        dist_launch(list, 2)


@pytest.mark.cuda(gpus=2, real="a driver that starts on first use, and not in a fork")
def test_each_rank_gets_its_own_gpu_and_the_caller_none():
    def work():
        return Ranks(rank_distrib(), 2).gather("devices", gpu.current_device()), torch.ones(1).to(GPU)

    def run():
        devices, ones = dist_launch(work, 2)
        assert devices == [0, 1] and ones.is_cpu and not gpu.is_initialized()

    in_a_fresh_process(run)
