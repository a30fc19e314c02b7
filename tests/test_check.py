"""`python -m fastai_distmetrics.check` passes, and each of its lines can fail."""

import contextlib
import io
import os
import subprocess
from contextlib import ExitStack, redirect_stdout
from unittest import mock

import numpy as np
import pytest
from gpus import BACKEND, PYTHON
from harness import run_ranks

from fastai_distmetrics import check
from fastai_distmetrics.ranks import comm

FAULTS = {
    "Long messages": ("ranks.comm.all_reduce", lambda counts: counts),
    "Metrics and predictions": ("gathering.pool.merge_states", lambda states, ranks: None),
    "Streaming metrics": ("gathering.pool.merge_states", lambda states, ranks: None),
    "Ranks that disagree": ("control.tracker.DistEarlyStopping.decide", lambda self, value: None),
    "The best model": ("control.tracker.DistSaveModel.after_training", lambda self: None),
    "A history": ("recording.store.encode", lambda value: f"{value:.3f}" if type(value) is float else str(value)),
    "An allocation": ("profiling.probes.Gauge.hand_out", lambda self: 0),
    "A run that is stopped": ("checkpoint.checkpoint.DistCheckpoint._begin", lambda self: None),
    "The watchdog": ("watchdog.watchdog.DistWatchdog.around_run", lambda self, work: work()),
    "Validating in mid-epoch": ("loop.guard.keeping_rng", contextlib.nullcontext),
}


def checked(faults=()):
    with ExitStack() as stack, redirect_stdout(io.StringIO()) as out:
        for target, replacement in faults:
            stack.enter_context(mock.patch(f"fastai_distmetrics.{target}", replacement))
        return check.main(), out.getvalue().splitlines()


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2])
def test_it_passes_and_says_where_it_ran(size):
    (status, lines), *others = run_ranks(size, lambda rank: checked([("check._TIMEOUT", 1)]))
    assert status == 0 and others == [(0, [])] * (size - 1), lines
    assert "torch 2." in lines[0] and f"{size} rank(s), backend" in lines[1]
    first = "skipped" if "backend none" in lines[1] else "ok"
    assert [line.split()[0] for line in lines[2 + size :][: len(FAULTS)]] == [first] + ["ok"] * (len(FAULTS) - 1)


def checked_only(*checks):
    with mock.patch.object(check, "_CHECKS", checks):
        return checked()


@pytest.mark.slow
def test_it_passes_on_the_one_rank_of_a_launcher():
    def run(rank):
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        return checked_only(check._gathered)

    ((status, lines),) = run_ranks(1, run)
    assert status == 0 and "1 rank(s), backend none" not in lines[1], lines


@pytest.mark.slow
def test_it_passes_on_four_ranks_whose_sums_change_their_order():
    (status, lines), *_ = run_ranks(4, lambda rank: checked_only(check._mid_epoch, check._resuming))
    assert status == 0, lines


@pytest.mark.parametrize(
    ("wrong", "text"),
    [
        ([0.0] * 300 + [1.5, 2.25], "the weights differ by up to 0.5: value 301 of 302 is 1.5, and should be 1"),
        ([0.0] * 301 + [np.nan], "the weights differ by up to nan: value 302 of 302 is nan, and should be 2"),
        ([0.0], "the weights have the shape (1,), and should have (302,)"),
    ],
)
def test_a_failure_gives_the_largest_difference(wrong, text):
    with pytest.raises(AssertionError) as failure:
        check._require_close("the weights", wrong, [0.0] * 300 + [1.0, 2.0], 1e-5)
    assert str(failure.value) == text


@pytest.mark.slow
def test_each_line_fails_on_a_planted_fault():
    (status, lines), (other, _) = run_ranks(2, lambda rank: checked([*FAULTS.values(), ("check._TIMEOUT", 0.5)]))
    assert status == other == 1
    for start in FAULTS:
        assert any(line.startswith(f"FAILED  {start}") and "AssertionError" in line for line in lines), lines


@pytest.mark.slow
def test_a_fault_on_one_rank_fails_one_line_and_too_few_gpus_are_named():
    def run(rank):
        all_reduce = comm.all_reduce
        faults = [("ranks.comm.all_reduce", lambda counts: all_reduce(counts) + rank), ("check._count_gpus", lambda: 1)]
        with mock.patch.object(check, "_CHECKS", [check._messages, check._history]):
            return checked(faults)

    (status, lines), (other, _) = run_ranks(2, run, timeout=60)
    messages, history, total, gpus = lines[-4:]
    assert status == other == 1 and total == "1 of 2 failed."
    assert messages.endswith("rank 1: AssertionError: the sum over ranks is wrong") and history.startswith("ok ")
    assert "2 ranks but 1 GPU(s), so no GPU was tried: use --nproc_per_node 1" in gpus


@pytest.mark.parametrize(
    "verdict",
    [
        "Rank 0 has been in the model for 2 s. Rank 1 waits for it in Callback.after_step.",
        "Rank 1 has been in Callback.after_step for 2 s. Rank 0 has been in the model for 2 s.",
        "All 2 ranks have been in Callback.after_step for 2 s.",
    ],
)
def test_a_verdict_that_blames_another_rank_fails(verdict):
    check._require_blame(["Rank 1 has been in Callback.after_step for 2 s. Rank 0 waits for it in all_gather."], 1)
    with pytest.raises(AssertionError, match="only rank 1 is stuck"):
        check._require_blame([verdict], 1)


@pytest.mark.cuda
def test_one_process_on_a_gpu_uses_nccl():
    done = subprocess.run([*PYTHON, "-m", "fastai_distmetrics.check"], capture_output=True, text=True)
    assert done.returncode == 0 and f"1 rank(s), backend {BACKEND}" in done.stdout, done.stdout + done.stderr
