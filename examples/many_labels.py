"""An AWD_LSTM text classifier with 10,000 labels. EpochTimer shows what the metrics cost, before and after."""

import argparse
from collections.abc import Sequence

import numpy as np
from common import callbacks, parser, say, use_gpus
from fastai.text import all as text

from fastai_distmetrics.all import StreamF1, StreamPrecision, StreamRecall

N_LABELS, N_WORDS = 10_000, 100


def documents(n: int) -> list[tuple[list[str], int]]:
    """Two words of each document spell its label, which has a long-tailed distribution. The rest are filler."""
    random = np.random.default_rng(0)
    labels = (random.zipf(1.3, n) - 1) % N_LABELS
    return [
        ([*["the"] * random.integers(6), f"w{label // N_WORDS}", f"w{label % N_WORDS}"], int(label)) for label in labels
    ]


def options(argv: Sequence[str] | None = None) -> argparse.Namespace:
    return parser("many_labels", epochs=2).parse_args(argv)


def make_learner(args: argparse.Namespace) -> text.Learner:
    text.set_seed(0)
    n_train, n_valid, bs = (32, 37, 8) if args.tiny else (3200, 3200, 128)
    words = text.Numericalize(vocab=["xxunk", "xxpad", "the", *[f"w{i}" for i in range(N_WORDS)]])
    steps = [[text.ItemGetter(0), words], [text.ItemGetter(1), text.Categorize(vocab=range(N_LABELS))]]
    sets = text.Datasets(
        documents(n_train + n_valid), steps, splits=[range(n_train), range(n_train, n_train + n_valid)]
    )
    dls = sets.dataloaders(bs=bs, dl_type=text.SortedDL, before_batch=text.Pad_Chunk(), num_workers=0)
    config = text.awd_lstm_clas_config | {"emb_sz": 32, "n_hid": 32, "n_layers": 1}
    metrics = [metric(average="macro") for metric in (text.Precision, text.Recall, text.F1Score)]
    return text.text_classifier_learner(
        dls, text.AWD_LSTM, config=config, pretrained=False, drop_mult=0.1, metrics=metrics, path=args.out
    )


def main(args: argparse.Namespace) -> text.Learner:
    sync_bn = use_gpus()
    learn = make_learner(args).add_cbs(callbacks("valid_loss", args.trace))
    with learn.distrib_ctx(sync_bn=sync_bn):
        learn.fit(args.epochs, 2e-2)
        learn.metrics = [StreamPrecision(), StreamRecall(), StreamF1()]
        learn.fit(args.epochs, 1e-2)
    last = learn.history_logger.df.groupby("fit").last()[["metric_s"]]
    say(last.set_axis(["fastai's metrics", "streaming metrics"]).round(3))
    return learn


if __name__ == "__main__":
    main(options())
