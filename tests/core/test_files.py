"""A file is replaced whole, a failure names its cause, and only dead writers' drafts are cleared."""

import errno
import os
import resource
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from harness import CONTEXT, run_ranks

from fastai_distmetrics.core.files import replacing

FILE = Path("best.pth")


def write(path=FILE):
    with replacing(path) as file:
        file.write(b"good")


def drafts():
    return set(Path().glob(".*.tmp"))


def age(paths, hours):
    for path in paths:
        os.utime(path, (time.time() - hours * 3600,) * 2)


def write_slowly(path, begun):
    with replacing(path):
        begun.set()
        time.sleep(60)


@pytest.mark.slow
def test_a_full_disk_is_an_oserror_with_the_file_and_the_cause(tmp_path):
    write()

    def run(rank):
        errors, hard = [], resource.getrlimit(resource.RLIMIT_FSIZE)[1]
        for size in (100, 10_000, 1_000_000):  # the disk fills in the last flush, or inside `torch.save`
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, hard))
            try:
                with pytest.raises(OSError) as caught, replacing(tmp_path / FILE) as file:
                    torch.save([torch.zeros(size), torch.ones(size)], file)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, (hard, hard))
            errors.append((caught.value.errno, caught.value.filename))
        return errors

    assert run_ranks(2, run) == [[(errno.EFBIG, str(FILE.resolve()))] * 3] * 2
    assert FILE.read_bytes() == b"good" and not drafts()


def test_an_error_names_the_file_that_it_is_about():
    with pytest.raises(FileNotFoundError, match=r"nowhere/best\.pth'"):
        write("nowhere" / FILE)
    with pytest.raises(FileNotFoundError, match=r"'input\.txt'"), replacing(FILE):
        Path("input.txt").read_text()


@pytest.mark.slow
def test_a_draft_is_cleared_once_its_writer_is_killed(tmp_path):
    begun = CONTEXT.Event()
    writer = CONTEXT.Process(target=write_slowly, args=(tmp_path / "epoch_3.pth", begun))
    writer.start()
    try:
        assert begun.wait(60)
        age(live := drafts(), hours=100)
        write()
        assert drafts() == live and len(live) == 1
    finally:
        writer.kill()
        writer.join()
    write()
    assert not drafts()


def test_a_later_process_with_the_same_id_is_not_the_writer():
    with mock.patch("psutil.Process.create_time", return_value=time.time() + 1000), mock.patch("os.replace"):
        with mock.patch("pathlib.Path.unlink"):
            write()
    assert len(drafts()) == 1
    write()
    assert not drafts()


def test_a_writer_that_cannot_be_seen_gets_a_day():
    foreign = Path(f".notes.txt.{'0' * 32}.tmp")
    with mock.patch("socket.gethostname", return_value="elsewhere"), mock.patch("os.getpid", return_value=1):
        with mock.patch("os.replace"), mock.patch("pathlib.Path.unlink"):
            write()
    foreign.touch()
    age(drafts(), hours=23)
    write()
    assert len(drafts()) == 2
    age(drafts(), hours=25)
    write()
    assert drafts() == {foreign}
