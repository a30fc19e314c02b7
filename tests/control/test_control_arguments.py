"""A bad argument is named when the callback is built."""

import math
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from fastai.callback.core import Callback
from learners import classifier

from fastai_distmetrics.all import (
    DistEarlyStopping,
    DistReduceLROnPlateau,
    DistSaveModel,
    DistStop,
    RankZero,
    dist_lr_find,
)


def lr_find(**options):
    return dist_lr_find(options.pop("learn", None) or classifier(), **options)


TRACKER = {"monitor": len, "comp": "less", "min_delta": "0.1", "reset_on_fit": "no", "reduce": "sum"}
BAD = [
    (DistEarlyStopping, TRACKER),
    (DistEarlyStopping, {"patience": "3", "restore_best": "no", "warmup": None, "good_enough": "1", "diverged": [9]}),
    (DistReduceLROnPlateau, {"patience": None, "factor": 0, "min_lr": "1e-6"}),
    (DistSaveModel, {"fname": ["best"], "every_epoch": "2", "at_end": "no", "with_opt": "no"}),
    (DistStop, {"max_seconds": "1h", "every": 0, "signals": ["SIGTERM"], "exit": "no"}),
    (DistStop, {"every": 2.5, "signals": [signal.SIGKILL]}),
    (DistStop, {"signals": signal.SIGTERM}),
    (partial(RankZero, Callback()), {"every": "1"}),
    (partial(RankZero, Callback()), {"every": 0}),
    (lr_find, {"learn": "a learner", "start_lr": "1e-7", "end_lr": [None], "num_it": 0, "suggest_funcs": "valley"}),
    (lr_find, {"stop_div": "no", "show_plot": "no"}),
]


@pytest.mark.parametrize(("make", "name", "value"), [(make, *item) for make, bad in BAD for item in bad.items()])
def test_a_bad_argument_is_named(make, name, value):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        make(**{name: value})


def test_what_a_sweep_or_a_released_program_passes_is_taken():
    two = np.int64(2)
    cbs = [
        DistStop(np.float32(1e6), two, [np.int64(signal.SIGUSR1)]),
        RankZero(Callback(), two),
        DistEarlyStopping(patience=math.inf, restore_best=1),
        DistSaveModel(fname=3, every_epoch=two),
        DistSaveModel(fname=Path("best"), every_epoch=None),
    ]
    classifier(4, cbs=cbs).fit(1)
    assert sorted(path.name for path in Path("models").iterdir()) == ["3_0.pth", "best.pth"]
