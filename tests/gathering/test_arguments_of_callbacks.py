"""A bad argument of the gathering, profiling, watchdog and launch names is refused at once, by its name."""

import numpy as np
import pytest
from learners import classifier

from fastai_distmetrics import all as dm


class Counter:
    update = compute = reset = print


def evaluate(**kwargs):
    return dm.dist_evaluate(classifier(), **kwargs)


def torch_metric(**kwargs):
    return dm.TorchMetric(Counter(), **kwargs)


def launch(nproc=2, **kwargs):
    return dm.dist_launch(list, nproc, **kwargs)


@pytest.mark.parametrize(
    ("build", "name", "value"),
    [
        (dm.GatherMetrics, "local", len),
        (dm.GatherMetrics, "split", "False"),
        (dm.CacheValidation, "max_mib", "2GB"),
        (dm.CacheValidation, "max_mib", float("nan")),
        (dm.CacheValidation, "device", "gpu"),
        (torch_metric, "device", "gpu"),
        (dm.dist_evaluate, "learn", "model.pkl"),
        (evaluate, "dl", 1),
        (evaluate, "dl", "valid"),
        (torch_metric, "inputs", "probabilities"),
        (torch_metric, "name", ["f1"]),
        (dm.PeakMem, "reserved", "no"),
        (dm.PeakMem, "workers", "no"),
        (dm.PeakMem, "sample", "no"),
        (dm.TraceMalloc, "top", "5"),
        (dm.TraceMalloc, "top", 2.5),
        (dm.EpochTimer, "sync", "no"),
        (dm.EpochTimer, "hint_after_s", "1m"),
        (dm.memory_holders, "learn", None),
        (dm.DistWatchdog, "abort", "False"),
        (launch, "nproc", "2"),
        (launch, "cpu", "False"),
    ],
)
def test_a_bad_argument_is_named(build, name, value):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        build(**{name: value})


def test_numpy_numbers_and_the_switches_of_released_programs_are_taken():
    assert dm.DistWatchdog(np.int64(30)).timeout == 30 and dm.CacheValidation(np.inf).max_mib == np.inf
    assert [dm.TraceMalloc(top).n_lines for top in (np.int64(3), None, True)] == [3, 0, 1]
