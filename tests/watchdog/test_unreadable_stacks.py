"""A verdict comes even where the stuck rank's source, or its objects, cannot be read."""

import linecache
import re
import threading
import time
from pathlib import Path

import pytest
from fastai.learner import Metric
from learners import On, classifier

from fastai_distmetrics.all import DistWatchdog


def verdicts():
    return [path.read_text() for path in Path().glob("hang-*")]


def until_reported(*args):
    deadline = time.monotonic() + 5
    while not any(verdicts()) and time.monotonic() < deadline:
        time.sleep(0.02)


@pytest.mark.slow
@pytest.mark.parametrize("disk_hangs", [False, True])
def test_source_lines_are_shown_if_the_disk_gives_them(disk_hangs, monkeypatch):
    disk_answers, readers, getline = threading.Event(), set(), linecache.getline

    def slow_getline(*args):
        if "Watchdog" in threading.current_thread().name and disk_hangs:
            readers.add(threading.current_thread())
            disk_answers.wait()
        return getline(*args)

    def stall(learn):
        until_reported()  # this very line
        disk_answers.set()

    monkeypatch.setattr(linecache, "getline", slow_getline)
    classifier(cbs=[DistWatchdog(0.5), On(before_validate=stall)]).validate()
    for reader in readers:
        reader.join()
    (verdict,) = verdicts()
    assert f'"{__file__}", line {stall.__code__.co_firstlineno + 1}, in stall' in verdict
    assert ("# this very line" in verdict) != disk_hangs and len(readers) == disk_hangs


def test_an_error_in_naming_the_place_leaves_the_file_and_line():
    class Shy(Metric):
        value = 0.0

        @property
        def name(self):
            if "Watchdog" in threading.current_thread().name:
                raise KeyError("name")
            return "shy"

        def accumulate(self, learn):
            until_reported()

    classifier(4, metrics=Shy(), cbs=DistWatchdog(0.3)).validate()
    (verdict,) = verdicts()
    assert re.match(r"Rank 0 has been in \S+ \(\w+\.py:\d+\) for", verdict) and "in accumulate" in verdict
