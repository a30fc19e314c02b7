"""When it saves, notebooks, other numbers of ranks, and loaders that cannot be positioned."""

import shutil
import time
from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import redirect_stdout
from fractions import Fraction
from io import StringIO
from pathlib import Path

import numpy as np
import pytest
import torch
from fastai.callback.core import CancelValidException
from fastai.callback.mixup import MixUp
from fastai.callback.rnn import ModelResetter
from fastai.callback.tracker import SaveModelCallback
from fastai.data.core import DataLoaders, TfmdDL
from fastai.data.load import DataLoader, SkipItemException
from fastai.learner import ValueMetric
from fastai.text.data import LMDataLoader
from fastcore.foundation import L
from harness import counted_collectives, distributed, run_ranks
from IPython.core.interactiveshell import InteractiveShell
from learners import On, caught_warnings, raising, weights
from resumable import Break, Crash, Items, assert_resumes_exactly, crash, noisy_learner, outcome, run_script
from torch import nn

from fastai_distmetrics.all import (
    CheckpointError,
    DistCheckpoint,
    DistEarlyStopping,
    DistSaveModel,
    DistStop,
    DistTerminateOnNaN,
    GatherMetrics,
    HistoryLogger,
    ValidateEvery,
    ValidateOn,
    read_history,
)
from fastai_distmetrics.checkpoint.checkpoint_file import CheckpointFile
from fastai_distmetrics.checkpoint.packing import checksum, packed, unpacked


def two_epochs(learn):
    learn.fit_one_cycle(2, 0.02)


def saved_steps(learn):
    """The values of `train_iter` at which a fit writes the file."""
    steps, write = [], CheckpointFile.write
    with pytest.MonkeyPatch.context() as patch, distributed(learn):
        patch.setattr(CheckpointFile, "write", lambda *args: (steps.append(learn.train_iter), write(*args)))
        learn.fit(2)
    return steps


def test_every_so_many_steps():
    assert saved_steps(noisy_learner(".", [DistCheckpoint(every=5)])) == [0, 5, 10, 11, 15, 20, 22, 22]


@pytest.mark.slow
def test_rank_0s_clock_decides_without_an_exchange_on_each_step():
    def run(rank):
        now = [0.0]
        time.monotonic = lambda: now[0]
        tick = On(after_step=lambda learn: now.append(now.pop() + 1 + 5 * rank))
        with counted_collectives() as calls:
            counts = []
            count = On(before_batch=lambda learn: learn.training and counts.append(len(calls)))
            steps = saved_steps(noisy_learner(".", [DistCheckpoint(every_s=19.5), tick, count], n=176))
        between = np.diff(counts)
        return steps, (between > between.min()).sum()

    (steps, busy), (written_by_1, _) = run_ranks(2, run)
    assert steps == [0, 20, 22, 42, 44, 44] and not written_by_1 and busy < 22


@pytest.mark.slow
@pytest.mark.parametrize(
    "cells",
    [
        ["learn.fit(1)", "learn.fit(1)", "learn.fit(1)"],
        ["learn.fit(1)\nlearn.fit(1)", "learn.fit(1)"],
        ["learn.fit(1)", "learn.fit(1, 0.01)\nlearn.fit(1)"],
        ["learn.add_cb(DistCheckpoint(every=2)).fine_tune(1)", "learn.fit(1)"],
    ],
)
def test_running_the_interrupted_cell_again(cells):
    def notebook(folder, *breaks):
        learn = noisy_learner(
            folder, [DistCheckpoint(every=2), DistStop(every=1, exit=False), MixUp(), HistoryLogger(), *breaks], n=16
        )
        shell, runs = InteractiveShell.instance(), 0
        shell.user_ns.update(learn=learn, DistCheckpoint=DistCheckpoint)
        for cell in cells:
            while (result := shell.run_cell(cell, store_history=True)).error_in_exec or learn.dist_stop.reason:
                assert isinstance(result.error_in_exec, KeyboardInterrupt | None) and runs < 1
                learn.dist_stop.reset()
                runs += 1
        assert runs == len(breaks)
        return outcome(learn), read_history(f"{folder}/history.csv")[["fit", "epoch", "valid_loss"]].to_dict()

    def run(rank):
        InteractiveShell.instance(ipython_dir="ipython").showtraceback = lambda *args, **kwargs: None
        interrupted = notebook("interrupted", Break(7, how=raising(KeyboardInterrupt())))
        assert interrupted == notebook("stopped", Break(7)) == notebook("unbroken")

    run_ranks(1, run)


@pytest.mark.slow
def test_without_a_notebook_and_with_other_settings(capsys):
    unbroken = noisy_learner("unbroken", [DistCheckpoint()])
    unbroken.fit(1)
    unbroken.fine_tune(2)
    learn = noisy_learner("broken", [DistCheckpoint(every=2), Break(27, how=crash)])
    learn.fit(1)
    with pytest.raises(Crash):
        learn.fine_tune(2)
    with pytest.raises(CheckpointError, match="epochs was 2, and is now 5"):
        learn.fine_tune(5)
    learn.fine_tune(2)
    assert outcome(learn) == outcome(unbroken) and "fit 2, epoch 0, step 4" in capsys.readouterr().out


@pytest.mark.slow
def test_a_fit_that_is_tried_again_is_the_same_fit(capsys):
    def three_fits(learn):
        for _ in range(3):
            try:
                learn.fit(2)
            except Crash:
                learn.fit(2)
        return outcome(learn)

    def cbs():
        halve = On(before_epoch=lambda learn: learn.epoch and setattr(learn.model[2], "p", learn.model[2].p / 2))
        return [DistCheckpoint(), MixUp(), halve]

    broken = three_fits(noisy_learner("broken", [*cbs(), Break(7, how=crash)], n=8))
    assert broken == three_fits(noisy_learner("unbroken", cbs(), n=8))
    assert "fit 1, epoch 1, step 0" in capsys.readouterr().out


def test_two_callbacks_with_two_files_are_refused():
    learn = noisy_learner(".", [DistCheckpoint("first"), DistCheckpoint("second")], n=8)
    with pytest.raises(CheckpointError, match="two DistCheckpoints, 'first' and 'second'"):
        learn.fit(1)
    assert not Path("models").exists()


@pytest.mark.slow
def test_a_fit_that_is_added_to_a_complete_script_trains():
    def longer(learn):
        two_epochs(learn)
        learn.fit(1)

    run_script(".", two_epochs, HistoryLogger())
    assert outcome(run_script(".", longer, HistoryLogger())[0]) == outcome(run_script("unbroken", longer)[0])
    assert list(read_history("history.csv").fit) == [0, 0, 1]


@pytest.mark.slow
def test_code_between_any_number_of_fits_finds_its_weights_and_its_best_model():
    def fits(learn):
        seen.append([])
        for number in range(8):
            saver = SaveModelCallback if number in (0, 3, 4) else DistSaveModel
            learn.fit_one_cycle(2, cbs=[saver(), *[On(after_loss=spoil), DistTerminateOnNaN()] * (number == 1)])
            best = torch.load("models/model.pth", weights_only=True)["0.weight"]
            seen[-1].append((weights(learn).tolist(), best.tolist()))

    def spoil(learn):
        if learn.epoch:
            learn.loss_grad = learn.loss = learn.loss_grad * torch.nan

    seen = []
    run_script(".", fits, n=8)
    with caught_warnings() as texts:
        said = run_script(".", fits, n=8, seed=1)[1]
    assert seen[0] == seen[1] and "fit 1: it has diverged" in said and said.count("Skipping") == 8 and not texts
    ends = [torch.load(f"models/finished_fits/checkpoint.{i}.pth", weights_only=True) for i in range(7)]
    assert [end["opt"] is not None for end in ends] == [False] * 3 + [True] * 4


@pytest.mark.slow
def test_the_run_does_not_need_the_ends_of_its_fits():
    def fits(learn):
        learn.fit_one_cycle(1)
        learn.fit(1)

    run_script(".", fits, Break(3), n=8)
    shutil.rmtree("models/finished_fits")
    with pytest.warns(UserWarning, match="code between its fits sees later weights"):
        assert outcome(run_script(".", fits, n=8)[0]) == outcome(run_script("unbroken", fits, n=8)[0])


@pytest.mark.slow
def test_other_calls_leave_the_checkpoint_alone():
    def fits(learn):
        learn.validate(), learn.get_preds(), learn.lr_find(num_it=30, show_plot=False, suggest_funcs=None)
        learn.fit(2, cbs=On(after_epoch=lambda learn: learn.validate()))

    assert "fit 0, epoch 1" in assert_resumes_exactly(Path(), fits, Break(30 + 14))[2]


@pytest.mark.slow
def test_odd_cells_and_a_dataset_that_counts_its_loads():
    hits = torch.zeros(46)

    def fits(learn):
        learn.dls.train.dataset.hits = hits
        learn.metrics = [ValueMetric(lambda: Fraction(1, 3), "third")]
        learn.fit(3, cbs=On(before_validate=raising(CancelValidException(), lambda learn: learn.epoch == 0)))
        hits.copy_(torch.arange(46))

    run_script(".", fits, Break(25), HistoryLogger())
    learn, said = run_script(".", fits, HistoryLogger())
    assert "epoch 2, step 3" in said and [str(row[-1]) for row in learn.recorder.values] == ["nan", "1/3", "1/3"]


@pytest.mark.slow
def test_a_signal_in_a_second_validation_set():
    def cbs():
        return [ValidateOn("extra", TfmdDL(Items(20), 2, num_workers=0))]

    said = assert_resumes_exactly(Path(), two_epochs, Break(4 + 2, training=False), cbs=cbs)[2]
    assert "epoch 0, validation" in said


@pytest.mark.slow
def test_with_validation_in_mid_epoch(tmp_path):
    def run(rank):
        def cbs():
            return [
                GatherMetrics(),
                ValidateEvery(2),
                HistoryLogger(),
                DistEarlyStopping(patience=99, restore_best=True),
            ]

        assert_resumes_exactly(tmp_path, two_epochs, Break(2), Break(3, how=crash), cbs=cbs, every=4)

    run_ranks(2, run)
    broken, unbroken = (read_history(tmp_path / name / "history.csv") for name in ("broken", "unbroken"))
    assert broken[["fit", "step", "valid_loss"]].equals(unbroken[["fit", "step", "valid_loss"]])


@pytest.mark.slow
def test_other_numbers_of_ranks_see_each_item_once(tmp_path):
    def start(size, *steps):
        def run(rank):
            targets = []
            note = On(before_batch=lambda learn: learn.training and targets.extend(learn.x[:, 0].tolist()))
            items = [(torch.full((5,), float(i)), torch.tensor(0)) for i in range(96)]
            train = TfmdDL(items, 4, shuffle=True, num_workers=0)
            learn, said = run_script(tmp_path, two_epochs, note, HistoryLogger(), *map(Break, steps), train=train)
            return targets, said, learn.pct_train

        targets, said, pct_train = zip(*run_ranks(size, run), strict=True)
        seen.extend(item for own in targets for item in own)
        return said[0], pct_train[0]

    seen = []
    start(2, 3)
    assert "was 2 and is 3, so the run is no longer bit for bit" in start(3, 2)[0]
    assert start(1)[1] == pytest.approx(1)
    assert Counter(seen) == dict.fromkeys(range(96), 2) and list(read_history(tmp_path / "history.csv").epoch) == [0, 1]


class Stream(torch.utils.data.IterableDataset):
    def __len__(self):
        return 44

    def __iter__(self):
        items = Items(44)
        return (items[i] for i in torch.randperm(44))


class Skipping(Items):
    def __getitem__(self, i):
        if i % 3 == 1:
            raise SkipItemException
        return super().__getitem__(i)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.hidden = nn.Embedding(9, 9), nn.GRU(9, 9, batch_first=True), None

    def forward(self, x):
        out, hidden = self.rnn(self.embed(x), self.hidden)
        self.hidden = hidden.detach()
        return out

    def reset(self):
        self.hidden = None


def as_language_model(learn):
    texts = [torch.arange(n) % 9 for n in range(3, 15)]
    learn.dls = DataLoaders(*[LMDataLoader(texts, bs=2, seq_len=5, shuffle=shuffle) for shuffle in (True, False)])
    learn.model, learn.splitter, learn.metrics = Recurrent(), lambda model: list(model.parameters()), []
    learn.add_cb(ModelResetter())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda learn: learn.dls.loaders.__setitem__(0, DataLoader(Stream(), 4)), "is an iterable"),
        (lambda learn: learn.dls.loaders.__setitem__(0, DataLoader(Skipping(64), 4, shuffle=True)), "skips items"),
        (as_language_model, "hidden state"),
    ],
)
def test_what_cannot_be_positioned_resumes_from_the_last_whole_epoch(change, reason):
    def fits(learn):
        change(learn)
        learn.fit(3)

    with caught_warnings() as texts:
        said = assert_resumes_exactly(Path(), fits, Break(2, training=False), Break(14))[2]
    assert "epoch 2, step 0" in said and any(reason in text and "last whole epoch" in text for text in texts)


@pytest.mark.slow
def test_lazy_layers():
    def fits(learn):
        learn.model[0] = nn.LazyLinear(8)
        two_epochs(learn)

    assert "step 3" in assert_resumes_exactly(Path(), fits, Break(3))[2]


def test_packed_values_come_back_through_a_safe_load():
    values = [None, True, 2**70, -0.0, "text", b"\0\xff", b"", Path("a/b"), (1, [2]), {1, 2}, L([1]), deque([1], 3)]
    values += [np.float32(0.1), np.bool_(True), np.arange(6).reshape(2, 3).T, np.array(["a"]), np.zeros((0, 2))]
    values += [{(1, 2): 3, "__packed__": 4}, OrderedDict(a=1), Counter("aab"), defaultdict(list, a=[1])]
    values += [[0.1] * 40, [np.float64(0.1)] * 40, [1] * 40, [2**63] * 40, [torch.tensor(0.5)] * 40, [True] * 40]
    values += [torch.ones(2, 3, dtype=torch.bfloat16).T, torch.tensor(True), torch.zeros(0), torch.eye(2).to_sparse()]
    torch.save(packed(values), "values.pth")
    loaded = torch.load("values.pth", weights_only=True)
    assert checksum(loaded) == checksum(packed(values))
    assert repr(unpacked(loaded, torch.device("cpu"))) == repr(values)


@pytest.mark.slow
def test_another_cell_after_an_interruption_among_fits_that_are_alike():
    def run(rank):
        shell = InteractiveShell.instance(ipython_dir="ipython")
        shell.showtraceback = lambda *args, **kwargs: None
        loop, said = "for _ in range(2): learn.fit(1)", []
        for number, cell in enumerate([f"{loop}  # again", "learn.fit(1)"]):
            shell.user_ns["learn"] = noisy_learner(f"{number}", [DistCheckpoint(every=1), Break(4, how=crash)], n=8)
            shell.run_cell(loop, store_history=True)
            with redirect_stdout(StringIO()) as out:
                shell.run_cell(cell, store_history=True)
            said.append([word in out.getvalue() for word in ("Skipping fit 0", "at fit 1, epoch 0, step 1")])
        return said

    assert run_ranks(1, run) == [[[True, True], [False, True]]]
