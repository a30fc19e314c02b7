"""Scripts whose files, as a release wrote them, are in `fixtures/`.

To pin a release, run `python tests/support/released_runs.py tests/fixtures/X.Y` with that release on the path. It
makes what that folder lacks, with `released_files.py`, and leaves the rest alone.
"""

import shutil
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.callback.mixup import MixUp
from fastai.callback.training import GradientAccumulation
from fastai.data.core import DataLoaders, Datasets
from fastai.data.transforms import RandomSplitter
from fastai.metrics import F1Score, accuracy
from fastai.tabular.all import TabularDataLoaders
from harness import run_ranks
from learners import weights
from released_files import copy_folder, in_empty_folder, pin_checkpoints, pin_exports, pin_reports, pin_runs, write_json
from resumable import Break, hold_idle_bias, noisy_learner, run_script

from fastai_distmetrics import all as dm
from fastai_distmetrics.checkpoint.fingerprint import fingerprint_of


def skip_if_torch_draws_otherwise():
    """From one seed, torch 2.6 gives other dropout masks and integers than 2.14, which made the files."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        torch.nn.functional.dropout(torch.ones(80))
        if torch.randint(2**31, ()) != 1634131518:
            pytest.skip("it resumes, but this torch draws other random numbers than the one that made the file")


def fine_tuned(folder, *breaks, seed=0):
    """One rank's part. Each epoch has 5 steps on 2 ranks."""

    def fits(learn):
        hold_idle_bias(learn)
        learn.metrics = [accuracy, F1Score(average="macro"), dm.StreamF1(), dm.StreamRocAuc()]
        learn.recorder.train_metrics = True
        learn.fine_tune(3, 0.02, lr_mult=4)

    trackers = [dm.DistEarlyStopping(patience=9), dm.DistSaveModel(), dm.DistReduceLROnPlateau(patience=9)]
    cbs = [MixUp(), GradientAccumulation(12), dm.GatherMetrics(), dm.HistoryLogger(), *trackers]
    learn, said = run_script(folder, fits, *cbs, *breaks, seed=seed, valid_bs=2)
    losses = torch.stack(learn.recorder.losses).tolist()
    rows = [list(map(float, row)) for row in learn.recorder.values]
    return {"weights": weights(learn).tolist(), "losses": losses, "rows": rows}, said


def files(seed, root="/data"):
    paths = [Path(root, "cats", f"{i}.jpg") for i in range(2000)]
    return Datasets(paths, [lambda path: 0.0] * 2, splits=RandomSplitter(seed=seed)(paths)).dataloaders(num_workers=0)


def rows(seed, root=None):
    table = pd.DataFrame({"x": np.arange(99.0) * (1 + 1e-7 * bool(root)), "y": np.arange(99.0)})
    return TabularDataLoaders.from_df(
        table, y_names="y", cont_names=["x"], valid_idx=RandomSplitter(seed=seed)(table)[1]
    )


def subsets(seed, root=None):
    whole = torch.utils.data.TensorDataset(torch.arange(50.0), torch.zeros(50))
    parts = torch.utils.data.random_split(whole, [40, 10], torch.Generator().manual_seed(seed))
    return DataLoaders(*[torch.utils.data.DataLoader(part, 4) for part in parts])


def tensors(seed, root=None):
    whole = torch.rand(50, 7, 9, generator=torch.Generator().manual_seed(seed))
    parts = [torch.utils.data.TensorDataset(x, x[:, 0].argmax(1)) for x in whole.split(40)]
    return DataLoaders(*[torch.utils.data.DataLoader(part, 4) for part in parts])


class Records:
    """A user's dataset, with its lists under names of its own."""

    def __init__(self, numbers, root):
        self.cache = [root] * len(numbers)
        self.notes = [{"scan": f"{root}/scans/{i}.png", "ages": np.arange(40) + i} for i in numbers]
        self.labels = pd.Series(numbers) % 3

    def __len__(self):
        return len(self.notes)

    def __getitem__(self, i):
        raise AssertionError("nothing is to be loaded")


def records(seed, root="/data"):
    splits = RandomSplitter(seed=seed)(range(60))
    return DataLoaders(*[torch.utils.data.DataLoader(Records(list(numbers), root), 4) for numbers in splits])


SPLITS = [files, rows, subsets, tensors, records]


def learner_on(dls):
    learn = noisy_learner(".")
    learn.dls = dls
    learn.create_opt()
    return learn


def described(dls):
    """What a checkpoint would say of a fit on `dls`."""
    return fingerprint_of(learner_on(dls), {})


def pin_two_ranks(target):
    folder = Path.cwd()
    unbroken = run_ranks(2, lambda rank: fine_tuned(folder / "unbroken")[0])
    run_ranks(2, lambda rank: fine_tuned(folder / "stopped", Break(5 + 5 + 2)))
    copy_folder(folder / "stopped", target)
    write_json(target / "unbroken.json", unbroken)


def pin_splits(target):
    write_json(target, {make.__name__: asdict(described(make(0))) for make in SPLITS})


PINS = {
    "two_ranks": pin_two_ranks,
    "splits.json": pin_splits,
    "exports": pin_exports,
    "reports": pin_reports,
    "runs": pin_runs,
    "checkpoints": pin_checkpoints,
}


def main(target):
    """Each is made elsewhere and then moved, so that a failure leaves no half of it."""
    print(f"Pinning {Path(dm.__file__).parent}")
    target.mkdir(parents=True, exist_ok=True)
    for name, pin in PINS.items():
        if (target / name).exists():
            print(f"{target / name} exists, and is left as it is")
            continue
        with in_empty_folder() as folder:
            pin(folder / "pinned")
            shutil.move(folder / "pinned", target / name)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
