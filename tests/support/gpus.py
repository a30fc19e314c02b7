"""The accelerator of the tests marked `cuda`: a real GPU, or with SIMGPU=2 the two simulated ones of `simgpu/`."""

import os
import sys
from contextlib import contextmanager

import torch

SIMULATED = bool(os.environ.get("SIMGPU"))
if SIMULATED:
    import simgpu  # noqa: F401

GPU = "sim" if SIMULATED else "cuda"  # the type of device, as in `tensor.to(GPU)`
BACKEND = "simccl" if SIMULATED else "nccl"
PYTHON = [sys.executable, "-m", "simgpu"] if SIMULATED else [sys.executable]  # starts a script that has the device
gpu = getattr(torch, GPU)  # the device's own module, as `torch.cuda` is


@contextmanager
def no_host_reads(enforce=True):
    """Inside, an operation that makes the host wait for the GPU raises."""
    gpu.set_sync_debug_mode("error" if enforce else "default")
    try:
        yield
    finally:
        gpu.set_sync_debug_mode("default")
