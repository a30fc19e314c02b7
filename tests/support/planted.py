"""Memory and time that a test plants, for the diagnostics to find."""

import mmap
from types import SimpleNamespace
from unittest import mock

import torch
from fastai.metrics import accuracy
from learners import On, Trail, classifier

from fastai_distmetrics.profiling import timer


def block(mib, device="cpu"):
    """On the CPU it has pages of its own: malloc might reuse what an earlier test freed, and nothing would grow."""
    if device == "cpu":
        return torch.frombuffer(mmap.mmap(-1, mib * 2**20, mmap.MAP_PRIVATE), dtype=torch.uint8).fill_(1)
    return torch.ones(mib * 2**20, dtype=torch.uint8, device=device)


class Clock:
    """Time that passes only when a test says so, which makes planted sleeps exact."""

    now = 0.0

    def sleep(self, seconds, result=None):
        self.now += seconds
        return result

    def __enter__(self):
        self.patch = mock.patch.object(timer, "time", SimpleNamespace(perf_counter=lambda: self.now))
        self.patch.start()
        return self

    def __exit__(self, *error):
        self.patch.stop()


def slowed(clock, item_s, metric_s, cbs):
    class Slow(Trail):
        def accumulate(self, learn):
            clock.sleep(metric_s)

        @property
        def value(self):
            return clock.sleep(metric_s, 0.0)

    learn = classifier(16, metrics=[accuracy, Slow()], cbs=[*cbs, On(after_step=lambda learn: clock.sleep(2))])
    learn.dls.valid.after_item = lambda item: clock.sleep(item_s, item)
    return learn
