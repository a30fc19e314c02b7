"""A wrong argument is named at once, and a sweep's NumPy number is as good as a typed one."""

import os

import numpy as np
import pytest

from fastai_distmetrics.all import LogRows, ValidateEvery, ValidateOn, read_history

WRONG = {
    "func must be a function, not 'wandb'": lambda: LogRows("wandb"),
    "step must be True or False, not 'epoch'": lambda: LogRows(print, step="epoch"),
    r"func must be a function that can be called as func\(row, step=n\)": lambda: LogRows(lambda row: 0, step=True),
    r"not <lambda>\(row, n\). Name its second parameter step": lambda: LogRows(lambda row, n: 0, step=True),
    r"<lambda>\(row, step\) needs a step. Pass step=True": lambda: LogRows(lambda row, step: 0),
    r"For a row every 10 steps, add ValidateEvery\(10\)": lambda: LogRows(print, step=10),
    "safe_names must be True or False": lambda: LogRows(print, safe_names="False"),
    "steps must be a whole number of training steps, at least 1, not '5'": lambda: ValidateEvery("5"),
    "name must be a string, not 1": lambda: ValidateOn(1, [0]),
    "path must be a file name or a path, not None": lambda: read_history(None),
    "decimal must be one of '.', ',', None, not ';'": lambda: read_history(os.devnull, decimal=";"),
}


@pytest.mark.parametrize("message", WRONG)
def test_a_wrong_argument_is_named(message):
    with pytest.raises(ValueError, match=message):
        WRONG[message]()


def test_other_forms_of_a_number_are_taken():
    steps = [ValidateEvery(value).every for value in (np.int64(1000), 1e3)]
    assert steps == [1000, 1000] and set(map(type, steps)) == {int}
