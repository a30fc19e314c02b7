"""Ranks that hang, exit or freeze, which `run_ranks` would take for a failure."""

import multiprocessing
import os
import pickle
import sys
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
import torch
import torch.distributed as dist
from harness import CONTEXT

BY_WATCHDOG, BY_EXCEPTION = (
    1,
    7,
)  # exit codes; Python's own for an exception is 1 too, which would not tell who ended it


def _main(job, rank, size, folder, rank_0_hosts):
    os.chdir(folder)
    os.dup2(os.open(f"{rank}.err", os.O_WRONLY | os.O_CREAT), sys.stderr.fileno())
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", OMP_NUM_THREADS="1")
    os.environ.update(ACCELERATE_USE_CPU="1", CUDA_VISIBLE_DEVICES="")
    store = files = dist.FileStore("store", size)
    if rank_0_hosts and rank == 0:
        store = dist.TCPStore("127.0.0.1", 0, size, is_master=True, wait_for_workers=False)
        files.set("port", str(store.port))
    elif rank_0_hosts:
        store = dist.TCPStore("127.0.0.1", int(files.get("port")), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    try:
        pickle.loads(job)(rank)
    except Exception:
        traceback.print_exc()
        sys.exit(BY_EXCEPTION)


@dataclass
class Outcome:
    codes: list  # `None` for a rank that was still there
    errors: list  # each rank's standard error
    verdicts: list  # the text of each file

    @property
    def headline(self):
        (verdict,) = self.verdicts
        assert sum(error.count("DistWatchdog has written") for error in self.errors) == 1
        assert verdict.strip() in "".join(self.errors)
        return verdict.splitlines()[0]


def run_until_exit(size, func, ending=None, rank_0_hosts=False):
    """Run `func(rank)` in the current folder, until the ranks in `ending` (by default all) have exited."""
    job, folder = cloudpickle.dumps(func), Path.cwd()
    ranks = [CONTEXT.Process(target=_main, args=(job, r, size, folder, rank_0_hosts)) for r in range(size)]
    try:
        for process in ranks:
            process.start()
        deadline = time.monotonic() + 90
        for rank in range(size) if ending is None else ending:
            ranks[rank].join(max(0, deadline - time.monotonic()))
        codes = [process.exitcode for process in ranks]
    finally:
        for process in ranks:
            process.kill()
    errors = [Path(f"{rank}.err").read_text() for rank in range(size)]
    return Outcome(codes, errors, [path.read_text() for path in folder.glob("hang-*.txt")])
