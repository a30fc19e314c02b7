"""A script for real launchers: train with every callback in the current folder, and write down the outcome."""

import json
import os
from pathlib import Path

import torch
from fastai.metrics import DiceMulti, accuracy
from learners import Trail, classifier, weights

from fastai_distmetrics import all as dm


def make_learner(**kwargs):
    return classifier(n_train=32, norm=True, metrics=[accuracy, DiceMulti(), Trail(), dm.StreamRocAuc()], **kwargs)


def all_callbacks():
    return [
        *(
            dm.GatherMetrics(),
            dm.CacheValidation(),
            dm.HistoryLogger(),
            dm.PeakMem(),
            dm.TraceMalloc(),
            dm.EpochTimer(),
        ),
        *(dm.DistEarlyStopping("trail", patience=2), dm.DistSaveModel("trail"), dm.DistReduceLROnPlateau("trail")),
        *(dm.DistTerminateOnNaN(), dm.DistStop()),
    ]


def train():
    torch.set_num_threads(1)
    learn = make_learner(cbs=all_callbacks())
    with learn.distrib_ctx(cpu=True, sync_bn=False):
        learn.fit(3)
        outcome = {"size": torch.distributed.get_world_size(), "values": [float(v) for v in learn.validate()]}
    Path(f"rank{os.environ['RANK']}.json").write_text(json.dumps(outcome | {"weights": weights(learn).tolist()}))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    train()
