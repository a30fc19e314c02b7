"""What one batch of a streaming metric asks of an accelerator. It is counted on the meta device, and needs no GPU."""

from functools import partial
from types import SimpleNamespace

import torch
from common import show
from operations import Operations

from fastai_distmetrics import all as dm
from fastai_distmetrics.all import StreamConfusion

# The metric, the predictions' shape, and whether the target holds class indices.
BATCHES = {
    "Dice": (dm.StreamDice, (8, 2, 512, 512), True),
    "Dice, many classes": (dm.StreamDice, (8, 21, 256, 256), True),
    "Dice of each image": (partial(dm.StreamDice, per_item=True), (8, 21, 256, 256), True),
    "Confusion matrix": (StreamConfusion, (8, 21, 256, 256), True),
    "F1": (dm.StreamF1, (128, 10_000), True),
    "F1, multi-label": (dm.StreamF1, (4, 4, 512, 512), False),
    "ROC AUC, multi-label": (dm.StreamRocAuc, (4, 4, 512, 512), False),
    "ROC AUC, multi-class": (dm.StreamRocAuc, (8, 21, 256, 256), True),
}


def device_ops(device: str) -> None:
    table = []
    for title, (make, shape, has_indices) in BATCHES.items():
        pred = torch.empty(shape, device="meta")
        y = torch.empty(shape[:1] + shape[2:] if has_indices else shape, dtype=torch.int64, device="meta")
        metric, learn = make(), SimpleNamespace(pred=pred, y=y)
        metric.accumulate(learn)  # the first batch also makes the state
        with Operations() as used:  # a wait for the host would raise
            metric.accumulate(learn)
        traffic, adds = used.traffic / (pred.nbytes + y.nbytes), used.scattered / y.numel()
        table.append(
            [title, "x".join(map(str, shape)), used.count, f"{traffic:.1f}", f"{adds:g}", f"{used.peak / 2**20:.1f}"]
        )
    header = [
        "",
        "batch",
        "operations",
        "traffic, in reads of the batch",
        "scattered adds a target",
        "temporaries, MiB",
    ]
    show("One batch on an accelerator, counted on the meta device", header, table)
