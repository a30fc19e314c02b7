"""A loader's workers survive a scheduler's signal during a fit with DistStop, and nothing else about them changes."""

import copy
import ctypes
import multiprocessing
import os
import pickle
import signal
import subprocess
import time
from multiprocessing import forkserver
from pathlib import Path

import psutil
import pytest
import torch
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from harness import distributed, run_ranks
from learners import On, caught_warnings, classifier
from processes import has_ended, until
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fastai_distmetrics.all import DistCheckpoint, DistStop, GatherMetrics


def torch_learner(cbs, **options):
    items = TensorDataset(torch.randn(30, 2), torch.randn(30, 1))
    dls = DataLoaders(DataLoader(items, 1, num_workers=1, **options), DataLoader(items, 30), device="cpu")
    return Learner(dls, nn.Linear(2, 1), nn.MSELoss(), cbs=cbs)


def signal_as_slurm_does(number):
    """To this process and all that it has started, from a process that is not their parent."""
    pids = [os.getpid(), *[child.pid for child in psutil.Process().children(recursive=True)]]
    subprocess.run(["sh", "-c", f"kill -{int(number)} {' '.join(map(str, pids))}"], check=True)
    return pids


def use_a_fork_server():
    forkserver._forkserver.__init__()  # this process has inherited the harness's
    multiprocessing.set_start_method("forkserver", force=True)
    multiprocessing.set_forkserver_preload([])


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_workers_survive_a_scheduler_that_signals_every_process(number):
    def run(rank):
        def signal_all(learn):
            if learn.train_iter == 3:
                assert len(signal_as_slurm_does(number)) == 3

        learn = classifier(n_train=200, cbs=[DistStop(every=20, exit=False), On(after_batch=signal_all)])
        learn.dls.train.fake_l.num_workers = 2
        learn.fit(1)
        return learn.train_iter, learn.dist_stop.reason

    assert run_ranks(1, run) == [(20, f"{number.name} was received")]


@pytest.mark.slow
def test_the_copies_that_other_callbacks_make_of_a_loader_are_shielded_too():
    def run(rank):
        outside = []

        def look(learn):
            if learn.iter // (1 if learn.training else 2) == 1:  # a shard has every second position
                outside.extend(os.getpgid(child.pid) != os.getpgrp() for child in psutil.Process().children())

        cbs = [DistStop(), DistCheckpoint(), GatherMetrics(), On(after_batch=look)]
        learn = classifier(n_train=80, n_valid=80, cbs=cbs)
        learn.dls.train.fake_l.num_workers = learn.dls.valid.fake_l.num_workers = 1
        with distributed(learn):
            learn.fit(1)
        return outside

    assert run_ranks(2, run) == [[True, True]] * 2


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_new_interpreters_survive_from_their_start(method):
    def run(rank):
        os.setpgrp()  # as torchrun starts a rank; a signal to the group then reaches only it and its children
        if method == "forkserver":
            use_a_fork_server()
            forkserver.ensure_running()  # as an `lr_find` before the fit would

        class Sampler:
            """torch asks it for the first index once the worker has been started, long before its init hook."""

            def __len__(self):
                return 30

            def __iter__(self):
                if method == "forkserver":
                    until(lambda: os.getpgid(forkserver._forkserver._forkserver_pid) != os.getpgrp())
                os.killpg(os.getpid(), signal.SIGTERM)
                yield from range(30)

        signal_all = On(after_batch=lambda learn: learn.train_iter == 3 and signal_as_slurm_does(signal.SIGTERM))
        learn = torch_learner(
            [DistStop(every=20, exit=False), signal_all], sampler=Sampler(), multiprocessing_context=method
        )
        learn.fit(1)
        assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])

        child = multiprocessing.get_context(method).Process(target=time.sleep, args=[30])
        child.start()
        child.terminate()
        child.join()
        return learn.train_iter, learn.dist_stop.reason, child.exitcode

    assert run_ranks(1, run, timeout=200) == [(20, "SIGTERM was received", -signal.SIGTERM)]


@pytest.mark.slow
def test_a_fork_server_that_is_in_use_is_left_alone_with_a_warning():
    def run(rank):
        use_a_fork_server()
        learn = torch_learner([DistStop()])
        learn.all_batches = list  # no worker needs to start
        with multiprocessing.Pool(1) as pool, caught_warnings() as texts:
            server = pool.apply(os.getppid)
            learn.fit(1)
            assert pool.apply(os.getppid) == server
        return sum("cannot protect the loaders' workers" in text for text in texts)

    assert run_ranks(1, run) == [1]


@pytest.mark.slow
def test_a_workers_children_obey_terminate():
    def start_and_end(worker_id):
        program = subprocess.Popen(["sleep", "5"])
        program.terminate()
        if (fork := os.fork()) == 0:
            time.sleep(5)
            os._exit(0)
        os.kill(fork, signal.SIGTERM)
        Path("codes").write_text(f"{program.wait()} {os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])}")

    def run(rank):
        torch_learner([DistStop()], worker_init_fn=start_and_end).fit(1)
        return Path("codes").read_text()

    assert run_ranks(1, run) == ["-15 -15"]


@pytest.mark.slow
def test_the_users_hook_is_called_and_is_all_that_stays():
    def run(rank):
        learn = classifier(cbs=DistStop())
        settings = learn.dls.train.fake_l
        settings.num_workers, fastais = 1, settings.worker_init_fn
        learn.dls.train.wif = Path("called").touch
        before, copies = dict(vars(settings)), []

        def copy_it(learn):
            assert settings.worker_init_fn is not fastais and b"distmetrics" not in pickle.dumps(
                settings.worker_init_fn
            )
            copies.append(copy.deepcopy(settings).worker_init_fn)

        learn.fit(1, cbs=On(after_step=copy_it))
        return Path("called").exists(), vars(settings) == before, set(copies) == {fastais}

    assert run_ranks(1, run) == [(True, True, True)]


@pytest.mark.slow
def test_after_the_fit_even_a_stuck_worker_obeys_terminate():
    def collate(items):
        if Path("hang").exists():
            mutex = ctypes.create_string_buffer(64)
            Path("hanging").touch()
            while True:  # a lock that is taken twice: no signal ends this call, and so no Python handler runs
                ctypes.CDLL(None).pthread_mutex_lock(mutex)
        return torch.utils.data.default_collate(items)

    def run(rank):
        learn = torch_learner([DistStop()], persistent_workers=True, collate_fn=collate)
        learn.fit(1)
        (worker,) = multiprocessing.active_children()
        Path("hang").touch()
        iter(learn.dls.train)
        until(Path("hanging").exists)
        worker.terminate()  # as Python does at exit
        worker.join(20)
        return worker.exitcode

    assert run_ranks(1, run) == [0]


@pytest.mark.slow
def test_a_worker_ends_with_its_rank_even_if_it_is_busy(tmp_path):
    def stay_busy(worker_id):
        (tmp_path / "draft").write_text(str(os.getpid()))
        (tmp_path / "draft").rename(tmp_path / "pid")
        time.sleep(100)

    def run(rank):
        victim = multiprocessing.Process(target=torch_learner([DistStop()], worker_init_fn=stay_busy).fit, args=[1])
        victim.start()
        until((tmp_path / "pid").exists)
        victim.kill()
        until(lambda: has_ended(int((tmp_path / "pid").read_text())))

    run_ranks(1, run)
