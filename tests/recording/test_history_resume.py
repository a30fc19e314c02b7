"""A history goes on after a crash: in the same fit, with each row once."""

import errno
import io
import os
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
from harness import distributed, run_ranks
from learners import Fixed, On, classifier, raising

from fastai_distmetrics.all import HistoryLogger, read_history

FILE = Path("history.csv")


def logged(*cbs, append=True, **kwargs):
    return classifier(4, n_train=4, cbs=[HistoryLogger(append=append), *cbs], **kwargs)


def places(df):
    return list(zip(df.fit, df.epoch, strict=True))


def saved(learn):
    file = io.BytesIO()
    torch.save(learn.history_logger.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def crash(learn, state_in, last_row):
    """Fit until the row of epoch `last_row` is out. Returns the state in the middle of epoch `state_in`."""
    states = {}
    events = {"after_train": lambda learn: states.update({learn.epoch: saved(learn)})}
    events["after_epoch"] = raising(KeyboardInterrupt(), lambda learn: learn.epoch == last_row)
    with pytest.raises(KeyboardInterrupt):
        learn.fit(4, cbs=On(**events))
    return states[state_in]


def resume(learn, state, epoch, by_hand=False):
    def load(learn):
        if by_hand or learn.epoch == 0:
            learn.history_logger.load_state_dict(state)

    if by_hand:
        load(learn)
    learn.fit(4, start_epoch=epoch, cbs=[] if by_hand else On(-20, before_epoch=load))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("epoch", "same_learner", "by_hand"), [(0, False, False), (0, True, True), (2, False, True), (2, True, False)]
)
def test_each_epoch_has_one_row_and_other_runs_keep_theirs(epoch, same_learner, by_hand):
    logged().fit(1)  # which `append=False` drops
    learn = logged(append=False)
    learn.fit(1)
    state = crash(learn, epoch, last_row=2)
    logged(Fixed(other=1)).fit(2)
    before = read_history(FILE)
    learn = learn if same_learner else logged(append=False)
    resume(learn, state, epoch, by_hand)
    learn.fit(1)
    df = read_history(FILE)
    assert sorted(places(df)) == [(0, 0), (1, 0), (1, 1), (1, 2), (1, 3), (2, 0), (2, 1), (3, 0)]
    kept = before[(before.fit != 1) | (before.epoch < epoch)].reset_index(drop=True)
    assert df[: len(kept)].equals(kept)
    assert df[df.fit != 2].drop(columns="other").reset_index(drop=True).equals(learn.history_logger.df)
    assert len(Path("history.csv.aside").read_text().splitlines()) == 3 - epoch


def test_another_run_took_the_number_before_the_first_row():
    learn, states = logged(), []
    with pytest.raises(KeyboardInterrupt):
        learn.fit(4, cbs=On(after_pred=lambda _: states.append(saved(learn)), after_loss=raising(KeyboardInterrupt())))
    logged().fit(2)
    other = read_history(FILE)
    resume(logged(), states[0], 0)
    df = read_history(FILE)
    assert df[:2].equals(other) and places(df[2:]) == [(1, epoch) for epoch in range(4)]


@pytest.mark.parametrize("runs_the_finished_fit", [False, True])
def test_a_crash_after_the_next_fits_first_row(runs_the_finished_fit):
    learn = logged()
    learn.fit(4)
    state = saved(learn)
    for _ in range(2):
        crash(learn, 0, last_row=0)
        learn = logged()
        if runs_the_finished_fit:
            resume(learn, state, 4)
        else:
            learn.history_logger.load_state_dict(state)
        assert places(learn.history_logger.df) == [(0, epoch) for epoch in range(4)]
    learn.fit(2)
    assert places(read_history(FILE)[4:]) == [(1, 0), (1, 1)] and read_history(FILE).equals(learn.history_logger.df)


def full_disk(when):
    def fsync(fd, fsync=os.fsync):
        if when():
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(fd)

    return mock.patch("os.fsync", fsync)


@pytest.mark.parametrize("last_failure", [1, 2])
def test_rows_that_waited_in_the_state_go_out_once(last_failure):
    learn = logged()
    with full_disk(lambda: 1 <= learn.epoch <= last_failure), pytest.warns(UserWarning, match="No space"):
        state = crash(learn, 2, last_row=2)
    resume(resumed := logged(), state, 2)
    df = read_history(FILE)
    assert places(df) == [(0, epoch) for epoch in range(4)] and df.equals(resumed.history_logger.df)
    assert df[:2].equals(learn.history_logger.df[:2])


@pytest.mark.parametrize("error", [KeyboardInterrupt(), RuntimeError("out of memory")])
def test_rows_that_wait_go_out_when_an_exception_ends_the_fit(error):
    learn = logged(On(before_batch=raising(error, lambda learn: learn.epoch == 4)))
    with full_disk(lambda: 1 <= learn.epoch < 4), pytest.warns(UserWarning), pytest.raises(type(error)):
        learn.fit(9)
    assert list(read_history(FILE).epoch) == [0, 1, 2, 3]


def test_a_file_that_another_run_has_started_afresh_is_left_to_it():
    state = crash(logged(), 1, last_row=2)
    logged(append=False).fit(3)
    other = read_history(FILE)
    with pytest.warns(UserWarning, match="no longer has 1 earlier row"):
        resume(logged(append=False), state, 1)
    df = read_history(FILE)
    assert df[:3].equals(other) and places(df[3:]) == [(1, 1), (1, 2), (1, 3)]


def test_the_state_does_not_grow_with_the_rows_and_has_a_format():
    learn, sizes = logged(), []
    learn.fit(9, cbs=On(after_epoch=lambda learn: sizes.append(len(repr(saved(learn))))))
    assert len(set(sizes)) == 1
    with pytest.raises(ValueError, match="format 1, not 2"):
        learn.history_logger.load_state_dict(saved(learn) | {"format": 2})


@pytest.mark.slow
def test_ranks_resume_with_no_shared_disk(tmp_path):
    def run(rank):
        dfs = []
        for by_hand in (False, True):
            path = tmp_path / f"node{rank}" / str(by_hand)
            with distributed(logged(path=path)) as learn:
                state = crash(learn, 1, last_row=2)
            with distributed(logged(path=path, append=False)) as learn:
                resume(learn, state, 1, by_hand)
            dfs.append(learn.history_logger.df)
        return dfs

    for dfs in run_ranks(2, run):
        for by_hand, df in zip((False, True), dfs, strict=True):
            assert df.equals(read_history(f"node0/{by_hand}/history.csv")) and places(df) == [(0, i) for i in range(4)]
    assert not Path("node1").exists()


def test_lock_files_of_earlier_runs_do_not_block_a_mount_without_flock(recwarn):
    Path("history.csv.lock").touch(), Path("history.csv.busy").write_text("1\nanother-host\n")
    no_flock = mock.patch("fcntl.flock", side_effect=OSError(errno.ENOSYS, "Function not implemented"))
    with no_flock, mock.patch("fastai_distmetrics.recording.store._BUSY_S", 0.1):
        logged().fit(2)
    assert len(read_history(FILE)) == 2 and not Path("history.csv.busy").exists()
    assert not [w for w in recwarn if w.category is UserWarning]


@pytest.mark.slow
def test_two_runs_that_log_to_one_file_lose_no_row_with_flock_or_without(tmp_path):
    def run(rank):
        os.environ.update(RANK="0", WORLD_SIZE="1")  # two runs, not two ranks
        no_flock = mock.patch("fcntl.flock", side_effect=OSError(errno.ENOSYS, "Function not implemented"))
        fits = []
        for folder, locks in (("flock", nullcontext()), ("busy", no_flock)):
            learn = logged(Fixed(**{f"run{rank}": rank}), path=tmp_path / folder)
            torch.distributed.barrier()
            with locks:
                learn.fit(15)
            fits.append(learn.history_logger.df.fit.unique().tolist())
        return fits

    for folder, fits in zip(("flock", "busy"), zip(*run_ranks(2, run), strict=True), strict=True):
        assert sorted(fits) == [[0], [1]]
        assert [list(rows.epoch) for _, rows in read_history(folder / FILE).groupby("fit")] == [list(range(15))] * 2
