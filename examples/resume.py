"""`fine_tune` with mixed precision, gradient accumulation and MixUp: stopped by SIGTERM, resumed, and exported.

    python examples/resume.py --sigterm-at 1    # sends itself the signal, as a scheduler would, and exits with 143
    python examples/resume.py                   # goes on from that step, and exports
    python examples/resume.py --predict         # loads the export

It ends with the weights of a run that was never stopped. fastai's mixed precision has an effect only on a GPU.
"""

import argparse
import os
import signal
from collections.abc import Sequence

from common import callbacks, parser, say, use_gpus
from fastai.vision import all as vision
from masks import small_encoder
from sklearn.datasets import load_digits

from fastai_distmetrics.all import DistCheckpoint, StreamF1

LR = 2e-2


class Preempt(vision.Callback):
    """Plays a scheduler that signals only rank 0, in the first step of the unfrozen epoch `at`."""

    def __init__(self, at: int | None) -> None:
        self.at = at

    def after_backward(self) -> None:
        is_unfrozen = self.opt.frozen_idx == 0
        if is_unfrozen and self.epoch == self.at and self.iter == 0 and vision.rank_distrib() == 0:
            os.kill(os.getpid(), signal.SIGTERM)


def pictures() -> list[tuple[object, int]]:
    digits = load_digits()  # the UCI Optical Recognition of Handwritten Digits data, by E. Alpaydin and C. Kaynak
    return [
        ((image * 15).astype("uint8")[..., None].repeat(3, 2), int(label))
        for image, label in zip(digits.images, digits.target, strict=True)
    ]


def options(argv: Sequence[str] | None = None) -> argparse.Namespace:
    known = parser("resume", epochs=4)
    known.add_argument("--sigterm-at", type=int, help="send SIGTERM to this process in that unfrozen epoch")
    known.add_argument("--workers", type=int, default=0, help="processes that load the data, for each rank")
    known.add_argument("--predict", action="store_true", help="load the export, and classify some pictures")
    known.add_argument("--pretrained", action="store_true", help="start from a ResNet-18 with ImageNet weights")
    return known.parse_args(argv)


def make_learner(args: argparse.Namespace) -> vision.Learner:
    vision.set_seed(0)
    block = vision.DataBlock(
        (vision.ImageBlock, vision.CategoryBlock),
        getters=[vision.ItemGetter(0), vision.ItemGetter(1)],
        splitter=vision.RandomSplitter(seed=0),
        item_tfms=vision.Resize(32),
    )
    dls = block.dataloaders(
        pictures()[: 90 if args.tiny else None], bs=8 if args.tiny else 32, num_workers=args.workers
    )
    arch = vision.resnet18 if args.pretrained else small_encoder
    metrics = [vision.accuracy, StreamF1()]
    return vision.vision_learner(dls, arch, pretrained=args.pretrained, metrics=metrics, path=args.out)


def predict(args: argparse.Namespace) -> list[int]:
    learn = vision.load_learner(args.out / "export.pkl")
    sample = pictures()[-10:]
    guesses = learn.get_preds(dl=learn.dls.test_dl(sample))[0].argmax(1).tolist()
    print(f"predicted {guesses}\nlabelled  {[label for _, label in sample]}")
    return list(guesses)


def main(args: argparse.Namespace) -> vision.Learner:
    sync_bn = use_gpus()
    learn = make_learner(args).to_fp16().add_cbs(callbacks("accuracy", args.trace))
    learn.add_cb(DistCheckpoint())
    cbs = [vision.GradientAccumulation(2 * learn.dls.bs), vision.MixUp(), Preempt(args.sigterm_at)]
    with learn.distrib_ctx(sync_bn=sync_bn):
        learn.fine_tune(args.epochs, LR, lr_mult=4, cbs=cbs)
    learn.export()  # a stopped run never gets here, since DistStop ends the script
    say(f"Exported the best model to {args.out / 'export.pkl'}")
    return learn


if __name__ == "__main__":
    arguments = options()
    if arguments.predict:
        predict(arguments)
    else:
        main(arguments)
