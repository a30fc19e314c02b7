"""Train on scikit-learn's digits on 2 ranks, and compare each metric with one plain process. Run it with `python`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import use_gpus
from fastai.callback.core import Callback
from fastai.callback.progress import ProgressCallback
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.metrics import DiceMulti, accuracy
from fastai.torch_core import default_device, rank_distrib, set_seed
from fastcore.imports import noop
from sklearn.datasets import load_digits
from torch import nn

from fastai_distmetrics import all as dm

OUT = Path(sys.argv[1] if len(sys.argv) > 1 else "out/demo")
PLOTTED = ["train_loss", "valid_loss", "accuracy", "worst_recall", "roc_auc"]  # the losses share a panel
SHOWN = [*PLOTTED, "dice_multi", "cpu_max"]


class WorstRecall(dm.MergeableMetric):
    """A user's own metric, which knows nothing of ranks: the recall of the digit that is found least often."""

    states = {"found": (torch.zeros(10), "sum"), "seen": (torch.zeros(10), "sum")}

    def accumulate(self, learn: Learner) -> None:
        self.found += learn.y[learn.pred.argmax(1) == learn.y].bincount(minlength=10).cpu()
        self.seen += learn.y.bincount(minlength=10).cpu()

    @property
    def value(self) -> float:
        return float((self.found / self.seen).min())


def make_learner() -> Learner:
    set_seed(0)
    digits = load_digits()  # the UCI Optical Recognition of Handwritten Digits data, by E. Alpaydin and C. Kaynak
    items = list(zip(torch.tensor(digits.data / 16).float(), torch.tensor(digits.target), strict=True))
    dls = DataLoaders.from_dsets(items[:1400], items[1400:], bs=64, num_workers=0, device=default_device())
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    metrics = [accuracy, DiceMulti(), WorstRecall(), dm.StreamRocAuc()]
    learn = Learner(dls, model, CrossEntropyLossFlat(), metrics=metrics, path=OUT)
    learn.logger = noop  # `print_row` makes the table: fastai's comes with bars, which litter a log file
    return learn.remove_cb(ProgressCallback)


def print_row(row: dict[str, float]) -> None:
    if row["epoch"] == 0:
        print("epoch", *[f"{name:>13}" for name in SHOWN])
    print(f"{row['epoch']:5.0f}", *[f"{row[name]:13.6f}" for name in SHOWN], flush=True)


def validated(learn: Learner) -> dict[str, float]:
    values = learn.validate()
    return dict(zip(["valid_loss", *[metric.name for metric in learn.metrics]], map(float, values), strict=True))


def on_each_rank() -> None:
    sync_bn = use_gpus()
    learn, stopper = make_learner(), dm.DistEarlyStopping("worst_recall", patience=2)
    cbs: list[Callback] = [dm.CacheValidation(), stopper, dm.DistSaveModel("worst_recall")]
    cbs += [dm.HistoryLogger(append=False), dm.PeakMem(), dm.LogRows(print_row)]
    with learn.distrib_ctx(sync_bn=sync_bn):
        learn.fit(30, 2e-2, cbs=cbs)
        ours = validated(learn)
    stock = make_learner()  # with the same weights, and no metric or callback of ours
    stock.metrics = [accuracy, DiceMulti()]
    stock.model.load_state_dict(learn.model.state_dict())
    with stock.distrib_ctx(sync_bn=sync_bn):
        plain = validated(stock)
    result = {"plain fastai": plain, "distmetrics": ours, "stopped": stopper.stopped_epoch, "sum": weight_sum(learn)}
    (OUT / f"rank{rank_distrib()}.json").write_text(json.dumps(result))
    torch.distributed.destroy_process_group()


def weight_sum(learn: Learner) -> float:
    return sum(p.cpu().double().sum().item() for p in learn.model.parameters())


def main() -> None:
    OUT.mkdir(parents=True, exist_ok=True)
    print(f"Training on 2 {'GPUs' if torch.cuda.device_count() > 1 else 'CPU ranks'}", flush=True)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*torchrun, "--nproc_per_node=2", __file__, str(OUT)], check=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    ranks = [json.loads((OUT / f"rank{rank}.json").read_text()) for rank in range(2)]

    default_device(torch.cuda.device_count() > 1)
    plain = make_learner().load("model", with_opt=False)
    table = pd.DataFrame({("one process", ""): validated(plain)})
    for way in ("plain fastai", "distmetrics"):
        for rank, result in enumerate(ranks):
            table[way, f"rank {rank}"] = pd.Series(result[way])
    print(f"\n{table.to_string(na_rep='', float_format='{:.6f}'.format)}\n")
    for rank, result in enumerate(ranks):
        np.testing.assert_allclose(table["distmetrics", f"rank {rank}"], table["one process", ""], rtol=1e-5)
        assert result["plain fastai"]["dice_multi"] != result["distmetrics"]["dice_multi"]
        assert result["sum"] == weight_sum(plain) and result["stopped"] is not None
        print(
            f"Rank {rank} stopped after epoch {result['stopped']}, has the best weights, and agrees with one process."
        )

    history = dm.read_history(OUT / "history.csv")
    dm.plot_history(history, columns=PLOTTED, ncols=4).savefig(OUT / "history.png")
    print(f"\nThe history of {len(history)} epochs is in {OUT / 'history.csv'}, and its plot in {OUT / 'history.png'}.")


if __name__ == "__main__":
    on_each_rank() if "LOCAL_RANK" in os.environ else main()
