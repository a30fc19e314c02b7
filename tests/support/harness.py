"""Run a function on real gloo ranks, with a timeout."""

import faulthandler
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import cloudpickle
import torch
import torch.distributed as dist
from gpus import BACKEND, SIMULATED, gpu

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["preload"])
# The server is a new interpreter, which does not inherit `sys.path`.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
COLLECTIVES = ("all_gather", "all_gather_object", "all_gather_into_tensor", "all_reduce", "broadcast", "barrier")


def _take_a_gpu(rank, size):
    """Make this rank's GPU the current one, and name the backend. Short of one for each rank, all share the first."""
    enough = gpu.device_count() >= size
    device = rank if enough else 0
    os.environ["LOCAL_RANK"] = str(device)
    gpu.set_device(device)
    return BACKEND if enough or SIMULATED else "gloo"  # NCCL cannot share a GPU


def _main(job, rank, size, folder, timeout, backend):
    with open(folder / f"{rank}.stack", "w") as stack:
        faulthandler.dump_traceback_later(timeout, file=stack, exit=True)
        multiprocessing.set_start_method("fork", force=True)  # for loaders' workers, as in a script
        os.chdir(folder)
        torch.set_num_threads(1)
        if size > 1:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", OMP_NUM_THREADS="1")
            if backend == "gpu":
                backend = _take_a_gpu(rank, size)
            else:
                os.environ.update(ACCELERATE_USE_CPU="1", CUDA_VISIBLE_DEVICES="")
            dist.init_process_group(
                backend, store=dist.FileStore(str(folder / "store"), size), rank=rank, world_size=size
            )
        try:
            outcome = cloudpickle.dumps((True, pickle.loads(job)(rank)))
        except BaseException:
            outcome = pickle.dumps((False, traceback.format_exc()))
        (folder / f"{rank}.out").write_bytes(outcome)


def run_ranks(size, func, timeout=90, backend="gloo"):
    """`func(rank)` from each of `size` processes, which start in an empty folder. One rank is a plain process.

    With `backend="gpu"`, each rank's GPU is the current one, `gpus.GPU`.
    """
    with tempfile.TemporaryDirectory() as name:
        folder, job = Path(name), cloudpickle.dumps(func)
        ranks = [CONTEXT.Process(target=_main, args=(job, r, size, folder, timeout, backend)) for r in range(size)]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + timeout + 5
        for process in ranks:
            process.join(max(0, deadline - time.monotonic()))
            process.kill()
        outcomes = [
            pickle.loads(out.read_bytes())
            if (out := folder / f"{r}.out").exists()
            else (False, "hung or died\n" + (folder / f"{r}.stack").read_text())
            for r in range(size)
        ]
    failures = [f"--- rank {r} ---\n{text}" for r, (ok, text) in enumerate(outcomes) if not ok]
    assert not failures, "\n".join(failures)
    return [value for _, value in outcomes]


@contextmanager
def distributed(learn):
    """`distrib_ctx`, checked to have the number of ranks that the harness started."""
    with learn.distrib_ctx(sync_bn=False):
        if dist.is_initialized():
            assert learn.distributed_trainer.accelerator.num_processes == int(os.environ["WORLD_SIZE"])
        yield learn


@contextmanager
def counted_collectives():
    """A list that gains the name of each collective made from Python."""
    calls = []

    def counting(name, real):
        def call(*args, **kwargs):
            calls.append(name)
            return real(*args, **kwargs)

        return call

    with mock.patch.multiple(dist, **{name: counting(name, getattr(dist, name)) for name in COLLECTIVES}):
        yield calls
