"""A U-Net on overlapping masks, with curves in constant memory, early stopping and PeakMem."""

import argparse
from collections.abc import Sequence
from typing import Any

import torch
from common import callbacks, parser, say, use_gpus
from fastai.vision.all import (
    ConvLayer,
    DataLoaders,
    Learner,
    default_device,
    rank_distrib,
    resnet18,
    set_seed,
    unet_learner,
)
from torch import Tensor, nn

from fastai_distmetrics.all import StreamAveragePrecision, StreamDice, StreamRocAuc


class Shapes:
    """Noisy pictures of a disc, a square and a band. A pixel may belong to several."""

    vocab = ["disc", "square", "band"]

    def __init__(self, seeds: range, size: int) -> None:
        self.seeds, self.size = seeds, size

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, i: int) -> tuple[Tensor, Tensor]:
        random = torch.Generator().manual_seed(self.seeds[i])
        axis = torch.linspace(0, 1, self.size)
        offsets = torch.cartesian_prod(axis, axis) - torch.rand(3, 1, 2, generator=random)
        inside = [offsets[0].norm(dim=1) < 0.25, offsets[1].abs().amax(1) < 0.15, offsets[2, :, 0].abs() < 0.05]
        masks = torch.stack(inside).view(3, self.size, self.size).float()
        return masks + 2 * torch.randn(masks.shape, generator=random), masks


def small_encoder(**kwargs: Any) -> nn.Module:
    return nn.Sequential(ConvLayer(3, 16, stride=2), ConvLayer(16, 32, stride=2), nn.AdaptiveAvgPool2d(1))


def options(argv: Sequence[str] | None = None) -> argparse.Namespace:
    known = parser("masks", epochs=4)
    known.add_argument("--size", type=int, default=32, help="pixels a side; try 512 on a GPU")
    known.add_argument("--resnet", action="store_true", help="a ResNet-18 as the encoder, which is slow on a CPU")
    return known.parse_args(argv)


def make_learner(args: argparse.Namespace) -> Learner:
    set_seed(0)
    n_train, n_valid = (16, 11) if args.tiny else (192, 61)
    sets = Shapes(range(n_train), args.size), Shapes(range(10_000, 10_000 + n_valid), args.size)
    dls = DataLoaders.from_dsets(*sets, bs=4, num_workers=0, device=default_device())
    metrics = [StreamDice(), StreamRocAuc(), StreamAveragePrecision()]
    arch, loss = resnet18 if args.resnet else small_encoder, nn.BCEWithLogitsLoss()
    return unet_learner(
        dls, arch, n_out=3, pretrained=False, normalize=False, loss_func=loss, metrics=metrics, path=args.out
    )


def main(args: argparse.Namespace) -> Learner:
    sync_bn = use_gpus()
    learn = make_learner(args).add_cbs(callbacks("avg_precision", args.trace))
    with learn.distrib_ctx(sync_bn=sync_bn):
        learn.fit(args.epochs, 1e-3)
    curves = learn.metrics[-1]
    say(curves.per_class().join(curves.best_threshold()[["threshold", "f1"]]))
    if rank_distrib() == 0:
        curves.plot().savefig(args.out / "pr_curves.png")
    return learn


if __name__ == "__main__":
    main(options())
