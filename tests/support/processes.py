"""Follow the processes that a launch has started."""

import contextlib
import os
import subprocess
import time
from pathlib import Path

import psutil
from fastai.torch_core import rank_distrib


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def note_pids(folder="."):
    """Start a child that leaves the rank's session, and write down the launcher, the rank and that child."""
    child = subprocess.Popen(["sleep", "100"], start_new_session=True)
    Path(folder, f"{rank_distrib()}.draft").write_text(f"{os.getppid()} {os.getpid()} {child.pid}")
    Path(folder, f"{rank_distrib()}.draft").rename(Path(folder, f"{rank_distrib()}.pids"))


def noted_pids(folder="."):
    return [int(pid) for path in Path(folder).glob("*.pids") for pid in path.read_text().split()]
