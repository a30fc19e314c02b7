"""`learn.path` is often the folder of the data, so nothing that we leave there may pass for data."""

import shutil
from pathlib import Path

import pytest
from fastai.data.transforms import get_image_files, get_text_files
from learners import classifier

from fastai_distmetrics.all import DistCheckpoint, DistSaveModel, HistoryLogger, NamedRun, dist_report
from fastai_distmetrics.recording.store import HistoryFile, rows_by_mark

RELEASED = Path(__file__).parents[1] / "fixtures/0.2/two_ranks"


@pytest.mark.slow
def test_no_file_of_a_run_is_taken_for_an_image_or_a_text():
    learn = classifier(4, n_train=4, cbs=[NamedRun("a"), HistoryLogger(), DistSaveModel(), DistCheckpoint()])
    learn.fit(1)
    learn.fit(2)
    dist_report(learn).save(learn.path / "report")
    assert {"history.csv.marks", "run.json", "checkpoint.pth"} <= {path.name for path in Path().rglob("*")}
    assert not get_image_files(".") and not get_text_files(".")


def test_the_marks_of_0_2_are_read_and_renamed():
    for name in ("history.csv", "history.csv.fits"):
        shutil.copy(RELEASED / name, name)
    notes = Path("history.csv.fits").read_text()
    noted = [line.split(" ") for line in notes.split("\n") if line]
    history = HistoryFile(Path("history.csv"))
    assert len(get_image_files(".")) == 1 and noted[-1][1] in rows_by_mark(history.path)
    history.check()
    history.roll_back([], noted[-1][0])
    assert noted[-1][1] not in rows_by_mark(history.path)
    assert not get_image_files(".") and Path("history.csv.marks").read_text() == notes
