"""The examples at a tiny size on 2 ranks, with all callbacks, against one plain process on the saved weights."""

import importlib

import pytest
from harness import run_ranks
from learners import assert_same

from fastai_distmetrics.all import read_history


def trained(name, *argv):
    def run(rank):
        example = importlib.import_module(name)
        return example.main(example.options(argv)).history_logger.df

    first, second = run_ranks(2, run)
    assert first.equals(second)


def assert_last_row_is_that_of_one_process(name, argv, columns):
    def run(rank):
        example = importlib.import_module(name)
        learn = example.make_learner(example.options(argv))
        return list(learn.load("last", with_opt=False).validate())

    assert_same(read_history(f"{argv[1]}/history.csv").iloc[-1][columns].tolist(), run_ranks(1, run)[0], rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("masks", ["valid_loss", "dice", "roc_auc", "avg_precision"]),
        ("many_labels", ["valid_loss", "precision", "recall", "f1"]),  # the plain process has scikit-learn's
    ],
)
def test_an_example(name, columns, tmp_path):
    argv = ["--out", str(tmp_path), "--tiny", "--trace", "--epochs", "2"]
    trained(name, *argv)
    assert_last_row_is_that_of_one_process(name, argv, columns)
