"""`torch.sim`: the part of `torch.cuda`'s interface that torch, fastai and the package use."""

import time
from contextlib import contextmanager

import torch

from simgpu.build import native

current_device = native.current_device
device_count = native.device_count


def _index(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return current_device() if index is None else index


def is_available():
    return True


def is_initialized():
    return True


def _is_in_bad_fork():
    return False


def get_device_name(device=None):
    return "simulated GPU"


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def set_device(device):
    native.set_device(_index(device))


@contextmanager
def device(device):
    before = current_device()
    set_device(device)
    try:
        yield
    finally:
        set_device(before)


# There is no queue: work is done by the time that its call returns.


class Event:
    def __init__(self, enable_timing=False):
        self.at = None

    def record(self, stream=None):
        self.at = time.perf_counter()

    def elapsed_time(self, end):
        return 1000 * (end.at - self.at)

    def query(self):
        return True

    def synchronize(self):
        pass


def current_stream(device=None):
    return None


def synchronize(device=None):
    pass


def set_sync_debug_mode(mode):
    native.refuse_waits(mode in (2, "error"))


# Each device has its own generator.


def manual_seed(seed):
    native.generator(current_device()).manual_seed(seed)


def manual_seed_all(seed):
    for index in range(device_count()):
        native.generator(index).manual_seed(seed)


def get_rng_state(device=None):
    return native.generator(_index(device)).get_state()


def set_rng_state(state, device=None):
    native.generator(_index(device)).set_state(state)


# Memory is not cached, so all that is reserved is allocated.


def memory_allocated(device=None):
    return native.memory(_index(device))[0]


def max_memory_allocated(device=None):
    return native.memory(_index(device))[1]


memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated


def reset_peak_memory_stats(device=None):
    native.reset_peak(_index(device))


def empty_cache():
    pass
