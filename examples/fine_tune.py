"""`fine_tune` on long epochs: validated every few steps on two sets, stopped early, and logged to two trackers.

    torchrun --standalone --nproc_per_node 2 examples/fine_tune.py
    tensorboard --logdir out/fine_tune/tensorboard

It needs `tensorboard` and `wandb`. W&B stays offline; `wandb sync` uploads the run.
"""

import argparse
import itertools
import os
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
from common import parser, say, use_gpus
from fastai.callback.tensorboard import TensorBoardCallback
from fastai.vision import all as vision
from masks import small_encoder
from sklearn.datasets import load_digits
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from fastai_distmetrics.all import (
    DistEarlyStopping,
    DistSaveModel,
    DistStop,
    GatherMetrics,
    HistoryLogger,
    LogRows,
    PeakMem,
    RankZero,
    TraceMalloc,
    ValidateEvery,
    ValidateOn,
    metric_columns,
)


def hits(pred: Tensor, targ: Tensor) -> dict[str, Tensor]:
    """A metric that returns a dict."""
    return {"top1": vision.accuracy(pred, targ), "top3": vision.top_k_accuracy(pred, targ, k=3)}


def pictures(noise: float = 0) -> list[tuple[np.ndarray, int]]:
    digits = load_digits()  # the UCI Optical Recognition of Handwritten Digits data, by E. Alpaydin and C. Kaynak
    images = digits.images + np.random.default_rng(0).normal(0, noise, digits.images.shape)
    images = (images.clip(0, 16) * 15).astype("uint8")[..., None].repeat(3, 3)
    return list(zip(images, digits.target.tolist(), strict=True))


def options(argv: Sequence[str] | None = None) -> argparse.Namespace:
    known = parser("fine_tune", epochs=2)
    known.add_argument("--steps", type=int, default=25, help="training steps between validations")
    known.add_argument("--min-delta", type=float, default=0.005, help="by how much top1 must improve")
    known.add_argument("--pretrained", action="store_true", help="start from a ResNet-18 with ImageNet weights")
    return known.parse_args(argv)


def make_learner(args: argparse.Namespace) -> tuple[vision.Learner, vision.TfmdDL]:
    """The learner, and a loader of its validation pictures with noise on them."""
    vision.set_seed(0)
    n_valid, n_train = (21, 50) if args.tiny else (397, 1400)
    items = pictures()[:n_valid] + pictures()[-n_train:] * 10  # repeated, to stand for a large training set
    block = vision.DataBlock(
        (vision.ImageBlock, vision.CategoryBlock),
        getters=[vision.ItemGetter(0), vision.ItemGetter(1)],
        splitter=vision.IndexSplitter(range(n_valid)),
        item_tfms=vision.Resize(32),
    )
    dls = block.dataloaders(items, bs=8 if args.tiny else 32, num_workers=0)
    arch, metrics = vision.resnet18 if args.pretrained else small_encoder, metric_columns(hits, ["top1", "top3"])
    learn = vision.vision_learner(dls, arch, pretrained=args.pretrained, metrics=metrics, path=args.out)
    return learn, dls.test_dl(pictures(noise=3)[:n_valid], with_labels=True)


def trackers(args: argparse.Namespace, stack: ExitStack) -> list[LogRows]:
    """For rank 0. Both plot against the row's number, since `step` starts again in `fine_tune`'s second fit."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    args.out.mkdir(parents=True, exist_ok=True)
    quiet = wandb.Settings(x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True)
    run = stack.enter_context(wandb.init(dir=args.out, mode="offline", settings=quiet))
    writer, numbers = stack.enter_context(SummaryWriter(args.out / "tensorboard" / "rows")), itertools.count()

    def to_tensorboard(row: dict[str, float]) -> None:
        number = next(numbers)
        for name, value in row.items():
            writer.add_scalar(f"rows/{name}", value, number)

    return [LogRows(run.log), LogRows(to_tensorboard)]


def main(args: argparse.Namespace) -> vision.Learner:
    sync_bn = use_gpus()
    learn, noisy = make_learner(args)
    stopper = DistEarlyStopping("top1", min_delta=args.min_delta, patience=3)
    learn.add_cbs([GatherMetrics(), ValidateEvery(args.steps), ValidateOn("noisy", noisy), stopper])
    learn.add_cbs([DistSaveModel("top1", fname="best", reset_on_fit=False), HistoryLogger(), PeakMem()])
    learn.add_cb(DistStop())
    if args.trace:
        learn.add_cb(TraceMalloc())
    learn.add_cb(RankZero(TensorBoardCallback(args.out / "tensorboard" / "model")))  # the graph, and each step's loss
    with ExitStack() as stack, learn.distrib_ctx(sync_bn=sync_bn):
        learn.fine_tune(args.epochs, 2e-2, cbs=trackers(args, stack) if vision.rank_distrib() == 0 else [])
    say(f"The best model is {learn.save_model.last_saved_path}")
    return learn


if __name__ == "__main__":
    main(options())
