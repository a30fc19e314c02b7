"""Import this before fastai, and a script runs as on a machine with GPUs, on the device "sim". See README.md."""

import os

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # torch has one accelerator at a time

import torch
import torch.distributed as dist

from simgpu import kernels, module  # noqa: F401
from simgpu.build import native

host_reads = native.host_reads  # how often the host has had to wait for a value from the device so far


def _local_rank():
    return int(os.environ.get("LOCAL_RANK", 0))


def _register_device():
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    # Autograd starts a thread for each device that its first call sees, and forbids forks from then on.
    # So that call comes while there are none.
    torch.ones((), requires_grad=True).backward()
    torch.autograd.set_multithreading_enabled(False)
    native.set_device_count(int(os.environ.get("SIMGPU") or 2))


def _register_backend():
    def create(store, rank, size, timeout):
        return native.collectives(dist.ProcessGroupGloo(store, rank, size, timeout), _local_rank())

    dist.Backend.register_backend("simccl", create, devices=["sim"])


def _tell_fastai():
    """fastai knows its devices by name."""
    from fastai import torch_core

    def default_device(use=-1):
        if use != -1:
            torch_core.defaults.use_cuda = use
        if torch_core.defaults.use_cuda is False:
            return torch.device("cpu")
        return torch.device("sim", module.current_device())

    torch_core.default_device = default_device


def _tell_accelerate():
    """So does accelerate. Where the CPU is asked for, it goes its own way."""
    from accelerate.state import DistributedType, PartialState

    own_backend, own_device = PartialState._prepare_backend, PartialState.set_device

    def prepare_backend(state, cpu=False, *args, **kwargs):
        if cpu:
            return own_backend(state, cpu, *args, **kwargs)
        return ("simccl", DistributedType.MULTI_CPU) if "WORLD_SIZE" in os.environ else (None, DistributedType.NO)

    def set_device(state):
        if state._cpu:
            own_device(state)
        else:
            state.device = torch.device("sim", _local_rank())
            module.set_device(state.device)

    PartialState._prepare_backend, PartialState.set_device = prepare_backend, set_device


_register_device()
_register_backend()
_tell_fastai()
_tell_accelerate()
