"""fastai's TensorBoard and W&B callbacks on 2 ranks, with the real libraries."""

import json
import re
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import applications
import pytest
import torch
from fastai.learner import Learner, ValueMetric
from fastai.metrics import accuracy
from fastai.torch_core import set_seed
from harness import distributed, run_ranks
from learners import On, table, weights
from offline import keep_wandb_offline, tensorboard_events, wandb_history, wandb_records, wandb_run

from fastai_distmetrics.all import DistSaveModel, GatherMetrics, PeakMem, RankZero


def fitted(folder, first=(), later=()):
    """Three epochs, of which the second has the best `score` and the third the best loss."""
    set_seed(0)
    plain, by_epoch = applications.images(), []
    for dl in plain.dls.loaders:
        dl.fake_l.num_workers = 0
    metrics = [accuracy, ValueMetric(lambda: [1, 3, 2][learn.epoch], "score")]
    note = On(after_epoch=lambda learn: by_epoch.append(weights(learn).tolist()))
    learn = Learner(plain.dls, plain.model, metrics=metrics, path=folder, cbs=[GatherMetrics(), note, *first])
    learn.add_cbs(later)
    with distributed(learn), learn.no_bar(), learn.no_logging():
        learn.fit(3)
    return {"rows": table(learn), "by_epoch": by_epoch, "final": weights(learn).tolist()}


@pytest.mark.slow
def test_tensorboard_gets_its_trace_its_samples_and_every_column(tmp_path):
    def run(rank):
        from fastai.callback.tensorboard import TensorBoardCallback

        logged = fitted(tmp_path, [RankZero(TensorBoardCallback(tmp_path / f"rank{rank}", n_preds=1)), PeakMem()])
        assert logged["final"] == fitted(tmp_path)["final"]
        return logged

    first, second = run_ranks(2, run)
    board = tensorboard_events("rank0")
    assert first == second and not Path("rank1").exists()
    assert board.Tags()["graph"] and len(board.Images("Sample results")) == 3
    for name in ("valid_loss", "accuracy", "score", "cpu_peak"):
        assert [event.value for event in board.Scalars(name)] == pytest.approx([row[name] for row in first["rows"]])


WAYS = {  # the callbacks for `Learner(cbs=)` and for `add_cbs`, given the rank and a `WandbCallback` factory
    "wrapped_before_ours": lambda rank, make: ([RankZero(make())], [DistSaveModel("score")]),
    "wrapped_without_ours": lambda rank, make: ([RankZero(make())], []),
    "renamed_beside_the_last": lambda rank, make: (
        [DistSaveModel("score"), DistSaveModel("score", fname="last", at_end=True)],
        [RankZero(make(model_name="renamed"))],
    ),
    "bare": lambda rank, make: ([*[make()] * (rank == 0), DistSaveModel("score")], []),
    "bare_before_ours": lambda rank, make: ([make()] * (rank == 0), [DistSaveModel("score")]),
}
GUIDE = Path(__file__).parents[2] / "nbs/guides/experiment_trackers.ipynb"


def the_guides_mend():
    """The lines that users are told to run before they use `WandbCallback`."""
    text = "".join(line for cell in json.loads(GUIDE.read_text())["cells"] for line in cell["source"])
    (code,) = [code for code in re.findall("```python(.*?)```", text, re.S) if "init_args" in code]
    return code


@pytest.mark.slow
def test_wandb_logs_rows_and_samples_and_uploads_the_best_model(tmp_path):
    """One test for all ways of adding it, since `wandb` takes seconds to import."""
    mend = the_guides_mend()

    def run(rank):
        keep_wandb_offline(tmp_path)
        from fastai.callback import wandb as fastai_wandb

        exec(mend, {})
        make, outcomes = partial(fastai_wandb.WandbCallback, log_model=True, n_preds=2), {}
        for way, callbacks in WAYS.items():
            with wandb_run(tmp_path / way) if rank == 0 else nullcontext():
                outcomes[way] = fitted(tmp_path / way, *callbacks(rank, make))
        return outcomes

    first, second = run_ranks(2, run, timeout=180)
    assert first == second
    for way, outcome in first.items():
        losses, history = [row["valid_loss"] for row in outcome["rows"]], wandb_history(way)
        best = losses.index(min(losses)) if way == "wrapped_without_ours" else 1
        assert losses.index(min(losses)) != 1 and outcome["final"] == outcome["by_epoch"][best], way
        assert [row["valid_loss"] for row in history if "valid_loss" in row] == losses, way
        assert history[-1]["Prediction_Samples.nrows"] == 2, way
        assert any(item.key == "batch size" for record in wandb_records(way, "config") for item in record.update), way
        (model,) = [artifact for artifact in wandb_records(way, "artifact") if artifact.type == "model"]
        uploaded = torch.load(model.manifest.contents[0].local_path)
        assert torch.cat([value.flatten().float() for value in uploaded.values()]).tolist() == outcome["final"], way
